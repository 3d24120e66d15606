// SPDX-License-Identifier: GPL-2.0

//! The formats that two ends exchange.

pub mod frame;
pub mod hello;
pub mod info_line;
pub mod number;
pub mod refusal;
pub mod seal;

/// Which end this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// It connects, and sends first.
    Primary,
    /// It listens.
    Secondary,
}

impl Side {
    /// Its name in settings.
    pub fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
        }
    }
}

/// The largest message.
pub const MAX_MESSAGE: usize = 1 << 20;

/// Something that a correct peer never sends. It ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

impl core::fmt::Display for Violation {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.0)
    }
}

/// Fails with `complaint` unless `condition` holds.
#[inline]
pub(crate) fn require(condition: bool, complaint: &'static str) -> Result<(), Violation> {
    condition.then_some(()).ok_or(Violation(complaint))
}

// SPDX-License-Identifier: GPL-2.0

//! The formats on the wire.
//!
//! Each end starts a connection with a [`hello`], or rejects it with a [`refusal`]. After the
//! handshake, every SEND carries one [`frame`] and its [`seal`]. A channel's frames hold
//! [`segment`]s. Without the CM, the hellos travel in an [`info_line`].

pub mod frame;
pub mod hello;
pub mod info_line;
pub mod layout;
pub mod number;
pub mod refusal;
pub mod seal;
pub mod segment;

/// One of the two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that connects and sends first.
    Primary,
    /// The end that listens.
    Secondary,
}

impl Side {
    /// The name used in settings and in the log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
        }
    }
}

/// The maximum size of a message in bytes.
pub const MAX_MESSAGE: usize = 1 << 20;

/// A protocol violation: something that a correct peer never sends. It ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

impl core::fmt::Display for Violation {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.0)
    }
}

/// Fails with `message` unless `condition` holds.
#[inline]
pub(crate) fn require(condition: bool, message: &'static str) -> Result<(), Violation> {
    condition.then_some(()).ok_or(Violation(message))
}

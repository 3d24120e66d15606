// SPDX-License-Identifier: GPL-2.0

//! The result of a check, and the record in which a secondary reports a failure.

use super::pattern::Corruption;
use crate::wire::{
    frame::{Kind, Writer},
    Side, Violation,
};
use zerocopy::{
    little_endian::{U32, U64},
    FromBytes, IntoBytes,
};

/// How a check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every message was verified.
    Pass,
    /// The given side received a wrong byte.
    Corrupt(Side, Corruption),
}

/// The content of a [`Kind::Corrupt`] record.
#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub(super) struct CorruptionReport {
    message: U64,
    offset: U32,
    expected: u8,
    found: u8,
}

impl CorruptionReport {
    pub(super) fn write(frame: &mut Writer<'_>, wrong: Corruption) {
        let report = Self {
            message: wrong.message.into(),
            offset: wrong.offset.into(),
            expected: wrong.expected,
            found: wrong.found,
        };
        frame.put(Kind::Corrupt, report.as_bytes());
    }

    /// Parses a report that the side `reader` received. Only a secondary may send a report.
    pub(super) fn read(bytes: &[u8], reader: Side) -> Result<Verdict, Violation> {
        let report = Self::read_from_bytes(bytes)
            .ok()
            .filter(|_| reader == Side::Primary);
        let report = report.ok_or(Violation("a report of corruption is malformed"))?;
        let corruption = Corruption {
            message: report.message.get(),
            offset: report.offset.get(),
            expected: report.expected,
            found: report.found,
        };
        Ok(Verdict::Corrupt(Side::Secondary, corruption))
    }
}

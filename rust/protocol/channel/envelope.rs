// SPDX-License-Identifier: GPL-2.0

//! The label of a device's stream.

use crate::stream::Label;

/// As an addressee: any reader that has not written. An asker would take the stream for its answer.
pub(super) const ANY_READER: u64 = u64::MAX;

/// Says which transfer a stream belongs to, who wrote it, and for whom.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Envelope {
    pub(super) transfer: u64,
    /// The number of the file that wrote the stream, if that file can read an answer. Otherwise 0.
    pub(super) asker: u64,
    /// The asker at the receiving end whom the stream answers, [`ANY_READER`], or 0 for everybody.
    pub(super) addressee: u64,
}

impl Envelope {
    /// No transfer has this number.
    pub(super) const NONE: Self = Self {
        transfer: 0,
        asker: 0,
        addressee: 0,
    };

    /// Whether it answers one asker.
    pub(super) fn is_answer(&self) -> bool {
        !matches!(self.addressee, 0 | ANY_READER)
    }
}

impl From<Label> for Envelope {
    fn from([transfer, asker, addressee]: Label) -> Self {
        Self {
            transfer,
            asker,
            addressee,
        }
    }
}

impl From<Envelope> for Label {
    fn from(envelope: Envelope) -> Self {
        [envelope.transfer, envelope.asker, envelope.addressee]
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The files that are open on one end of a channel.

use super::{envelope::ANY_READER, Envelope, Error, Exit, Mark};
use crate::stream::Memory;
use core::ops::{Index, IndexMut, Range};

/// The most files that can be open on one end.
pub const MAX_FILES: usize = 1024;

/// What a file was opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only for reading.
    Read,
    /// Only for writing. It is a writer from the start, so it can send an empty transfer.
    Write,
    /// For both. It becomes a writer when it first writes, and can then get answers.
    Both,
}

/// An open file. It is valid until [`Channel::release`](super::Channel::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId(pub(super) usize);

/// A file's part in the outgoing transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It has none.
    Idle,
    /// The transfer goes on at least until this file closes.
    Writer,
    /// Its transfer's reader has left.
    Broken(Loss),
}

/// What was dropped of a file's messages.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Loss {
    None,
    /// Only answers. That one client has left is no reason to fail the answer to the next.
    Answers,
    Messages,
}

#[derive(Clone)]
pub(super) struct File {
    /// Never used again, and never 0 while the entry is in use.
    pub(super) number: u64,
    pub(super) access: Access,
    /// It is closed, and only waits for the peer's acknowledgement.
    pub(super) is_closed: bool,
    /// After a reset: the position in the inbox where this file's messages end.
    pub(super) reset_at: Option<u64>,
    /// After a reset: how far the peer had acknowledged.
    pub(super) delivered_at_reset: Mark,
    /// For a writer that a stop or a reset has cut off: all its messages lie before this mark.
    pub(super) needed: Option<Mark>,

    pub(super) role: Role,
    /// No call has failed for this yet.
    pub(super) unreported: Loss,
    /// A file that only writes counts as having written from the start.
    pub(super) has_written: bool,
    /// The transfer that it last joined, and the addressee of its last message.
    pub(super) written_transfer: u64,
    pub(super) written_to: u64,
    /// The addressee of its next message.
    pub(super) addressee: u64,
    /// Since its last write, it has started to read a request in another envelope.
    pub(super) has_new_request: bool,

    /// The envelope of the last message that it read.
    pub(super) reading: Envelope,
    /// It has missed a message of that transfer, or its abort.
    pub(super) has_gap: bool,
    /// Every asker in this range that has closed did so in good order, while this file was open.
    pub(super) heir_of: Range<u64>,
}

impl File {
    const FREE: Self = Self {
        number: 0,
        access: Access::Read,
        is_closed: true,
        reset_at: None,
        delivered_at_reset: Mark::START,
        needed: None,
        role: Role::Idle,
        unreported: Loss::None,
        has_written: false,
        written_transfer: 0,
        written_to: 0,
        addressee: 0,
        has_new_request: false,
        reading: Envelope::NONE,
        has_gap: false,
        heir_of: 0..0,
    };

    pub(super) fn can_read(&self) -> bool {
        !self.is_closed && self.access != Access::Write
    }

    /// Whether it has written, and may be waiting for an answer.
    pub(super) fn is_asker(&self) -> bool {
        self.can_read() && self.has_written && self.reset_at.is_none()
    }

    /// Whether it may read the answers to `addressee`, which is not an asker any more.
    pub(super) fn inherits(&self, addressee: u64) -> bool {
        let is_heir = addressee == ANY_READER || self.heir_of.contains(&addressee);
        self.can_read() && (self.number == addressee || (is_heir && !self.has_written))
    }
}

pub(super) struct Files<M: Memory> {
    table: M::Array<File>,
    /// No entry from here on is in use.
    used: usize,
    /// No asker with a higher number has closed.
    last_asker: u64,
}

impl<M: Memory> Files<M> {
    /// All files will have numbers above `base`.
    pub(super) fn new(base: u64) -> Option<Self> {
        Some(Self {
            table: M::array(MAX_FILES, File::FREE)?,
            used: 0,
            last_asker: base,
        })
    }

    pub(super) fn add(&mut self, number: u64, access: Access) -> Result<FileId, Error> {
        let index = self.table.iter().position(|file| file.number == 0);
        let index = index.ok_or(Error::TooManyFiles)?;
        self.table[index] = File {
            number,
            access,
            is_closed: false,
            has_written: access == Access::Write,
            heir_of: self.last_asker + 1..self.last_asker + 1,
            ..File::FREE
        };
        self.used = self.used.max(index + 1);
        Ok(FileId(index))
    }

    pub(super) fn remove(&mut self, id: FileId) {
        self[id] = File::FREE;
        let last = self.table[..self.used]
            .iter()
            .rposition(|it| it.number != 0);
        self.used = last.map_or(0, |index| index + 1);
    }

    /// Decides who may read the answers to `asker`, which has closed.
    pub(super) fn bequeath(&mut self, asker: u64, exit: Exit) {
        self.last_asker = self.last_asker.max(asker);
        for askers in self.iter_mut().map(|it| &mut it.heir_of) {
            match exit {
                Exit::Clean => askers.end = askers.end.max(asker + 1),
                _ => askers.start = askers.start.max(asker + 1),
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &File> {
        self.table[..self.used].iter().filter(|it| it.number != 0)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut File> {
        let used = &mut self.table[..self.used];
        used.iter_mut().filter(|it| it.number != 0)
    }
}

impl<M: Memory> Index<FileId> for Files<M> {
    type Output = File;

    #[inline]
    fn index(&self, id: FileId) -> &File {
        &self.table[id.0]
    }
}

impl<M: Memory> IndexMut<FileId> for Files<M> {
    #[inline]
    fn index_mut(&mut self, id: FileId) -> &mut File {
        &mut self.table[id.0]
    }
}

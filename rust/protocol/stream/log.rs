// SPDX-License-Identifier: GPL-2.0

//! The segments that the peer has not acknowledged, in the order in which they were first sent.
//!
//! Sequence numbers count each word of data, and each other segment as one. So a new connection,
//! whose frames may hold less, can cut data differently.

use super::{deque::Deque, Memory};
use crate::wire::{
    require,
    segment::{Segment, WORD},
    Violation,
};

/// The most segments in flight. A single stream needs one for each frame.
const CAPACITY: usize = 512;

/// A piece of a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Data {
    pub(super) slot: u16,
    pub(super) offset: u64,
    pub(super) len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Entry {
    Data(Data),
    Control(Segment),
}

impl Entry {
    /// How many sequence numbers it takes.
    #[inline]
    fn weight(&self) -> u64 {
        match self {
            Self::Data(data) => (data.len / WORD) as u64,
            Self::Control(_) => 1,
        }
    }
}

/// `start <= acknowledged <= sent <= end`.
pub(super) struct Log<M: Memory> {
    entries: Deque<M, Entry>,
    /// The sequence numbers at the start of the first entry and after the last.
    start: u64,
    end: u64,
    acknowledged: u64,
    /// How far this connection has got: `sent` lies `cursor_sent` bytes into the entry `cursor`.
    sent: u64,
    cursor: usize,
    cursor_sent: usize,
}

impl<M: Memory> Log<M> {
    pub(super) fn new() -> Option<Self> {
        Some(Self {
            entries: Deque::new(CAPACITY, Entry::Control(Segment::Goodbye))?,
            start: 0,
            end: 0,
            acknowledged: 0,
            sent: 0,
            cursor: 0,
            cursor_sent: 0,
        })
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        (self.start, self.end, self.acknowledged, self.sent) = (0, 0, 0, 0);
        (self.cursor, self.cursor_sent) = (0, 0);
    }

    #[inline]
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.sent != self.end
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.entries.len() == CAPACITY
    }

    /// Whether it is time to ask for an acknowledgement, before the log is full.
    #[inline]
    pub(super) fn is_filling(&self) -> bool {
        self.entries.len() >= CAPACITY / 2
    }

    /// Adds a segment that is not data. The log must not be full.
    pub(super) fn push(&mut self, segment: Segment) {
        self.end += 1;
        self.entries.push(Entry::Control(segment));
    }

    /// Adds data that is being sent. The log must not be full, nor have anything unsent.
    #[inline(always)]
    pub(super) fn push_sent(&mut self, data: Data) {
        self.entries.push(Entry::Data(data));
        self.end += (data.len / WORD) as u64;
        (self.sent, self.cursor) = (self.end, self.entries.len());
    }

    /// Takes the next entry to send, with at most `room` bytes of data.
    pub(super) fn send(&mut self, room: usize) -> Option<Entry> {
        let mut entry = *self.entries.get(self.cursor)?;
        let mut is_whole = true;
        if let Entry::Data(Data { offset, len, .. }) = &mut entry {
            let left = *len - self.cursor_sent;
            *offset += self.cursor_sent as u64;
            (*len, is_whole) = (left.min(room), left <= room);
            self.cursor_sent += *len;
        }
        if is_whole {
            (self.cursor, self.cursor_sent) = (self.cursor + 1, 0);
        }
        self.sent += entry.weight();
        Some(entry)
    }

    /// On a new connection: continues from `sequence`, up to which the peer has everything.
    #[cold]
    pub(super) fn resume(&mut self, sequence: u64) -> Result<(), Violation> {
        self.check(sequence, self.end)?;
        let mut ahead = sequence - self.start;
        self.cursor = 0;
        while let Some(entry) = self.entries.get(self.cursor) {
            let Some(rest) = ahead.checked_sub(entry.weight()) else {
                break;
            };
            (ahead, self.cursor) = (rest, self.cursor + 1);
        }
        (self.sent, self.cursor_sent) = (sequence, ahead as usize * WORD);
        Ok(())
    }

    #[inline]
    fn check(&self, acknowledged: u64, sent: u64) -> Result<(), Violation> {
        require(
            acknowledged <= sent,
            "a segment was acknowledged before it was sent",
        )?;
        require(
            acknowledged >= self.acknowledged,
            "the acknowledgement went down",
        )
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, sequence: u64) -> Result<(), Violation> {
        self.check(sequence, self.sent)?;
        self.acknowledged = sequence;
        Ok(())
    }

    /// Removes the first entry, if all of it is acknowledged.
    #[inline(always)]
    pub(super) fn pop_acknowledged(&mut self) -> Option<&Entry> {
        if self.start == self.acknowledged {
            return None;
        }
        let after = self.start + self.entries.front()?.weight();
        if after > self.acknowledged {
            return None;
        }
        (self.start, self.cursor) = (after, self.cursor - 1);
        self.entries.pop()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The messages that the peer has not acknowledged. Their streams lie end to end in one ring.

use super::{
    buffers::Chunks,
    ring::{footprint, Ring, PREFIX},
    Backlog, Buffers, Envelope,
};
use crate::{flow::Traffic, stream::Outgoing, wire::frame::padded};
use core::{mem, ops::Range};

/// What the outbox knows of one stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    pub(super) envelope: Envelope,
    /// Positions in the ring. `end` is set when the stream ends.
    start: u64,
    end: u64,
}

/// A point in what was written: the position in the ring, and how many streams had ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    position: u64,
    ends: u64,
}

impl Mark {
    pub(super) const START: Self = Self {
        position: 0,
        ends: 0,
    };

    #[inline]
    pub(super) fn has_reached(&self, other: &Self) -> bool {
        self.position >= other.position && self.ends >= other.ends
    }
}

pub(super) struct Outbox<M: Buffers> {
    ring: Ring<Chunks<M>>,
    parts: M::Array<Part>,
    /// The stream that takes new messages, and a copy of its envelope.
    pub(super) current: Option<Outgoing>,
    pub(super) envelope: Envelope,
    /// How far the peer has acknowledged whole messages, and where the next message will go.
    pub(super) oldest: Mark,
    pub(super) newest: Mark,
    /// The position of the first message that [`Traffic`] has not counted.
    counted: u64,
    /// That message's length once its start is sent, since a seal may then stand there. Otherwise 0.
    entered: u64,
    /// The messages that are not wholly sent, and those that are but await their acknowledgement.
    unsent: Backlog,
    in_flight: Backlog,
}

impl<M: Buffers> Outbox<M> {
    pub(super) fn new(buffer: usize, streams: u16) -> Option<Self> {
        Some(Self {
            ring: Ring::new(Chunks(M::chunks(buffer)?), buffer),
            parts: M::array(streams.into(), Part::default())?,
            current: None,
            envelope: Envelope::default(),
            oldest: Mark::default(),
            newest: Mark::default(),
            counted: 0,
            entered: 0,
            unsent: Backlog::default(),
            in_flight: Backlog::default(),
        })
    }

    pub(super) fn clear(&mut self) {
        (self.current, self.oldest) = (None, self.newest);
        (self.unsent, self.in_flight) = Default::default();
        self.ring.start_at(self.oldest.position);
    }

    #[inline]
    pub(super) fn max_message(&self) -> usize {
        self.ring.max_message()
    }

    #[inline]
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.newest.position - self.oldest.position + footprint(len) <= self.ring.capacity()
    }

    #[inline]
    pub(super) fn part(&self, stream: Outgoing) -> &Part {
        &self.parts[stream.slot()]
    }

    /// Makes `stream` the current one. There must be no other.
    pub(super) fn start(&mut self, stream: Outgoing, envelope: Envelope) {
        let start = self.newest.position;
        self.parts[stream.slot()] = Part {
            envelope,
            start,
            end: start,
        };
        (self.current, self.envelope) = (Some(stream), envelope);
    }

    /// Ends the current stream, and returns it.
    pub(super) fn end(&mut self) -> Option<Outgoing> {
        let stream = self.current.take()?;
        self.parts[stream.slot()].end = self.newest.position;
        self.newest.ends += 1;
        Some(stream)
    }

    /// The length of `stream`, which has ended.
    pub(super) fn len_of(&self, stream: Outgoing) -> u64 {
        self.part(stream).end - self.part(stream).start
    }

    #[inline(always)]
    pub(super) fn draft(&mut self, offset: usize, len: usize) -> &mut [u8] {
        let position = self.newest.position + PREFIX + offset as u64;
        self.ring.piece_mut(position, len)
    }

    /// Keeps the drafted message of `len` bytes, and returns its footprint.
    #[inline(always)]
    pub(super) fn commit(&mut self, len: usize) -> u64 {
        if len != padded(len) {
            // Zeroes the padding, which would otherwise resend bytes of an earlier message.
            self.draft(len, padded(len) - len).fill(0);
        }
        self.ring.set_word(self.newest.position, len as u64);
        self.newest.position += footprint(len);
        self.unsent.add(len as u64);
        footprint(len)
    }

    /// Steps over the messages from `position` that end at or before `end`. Returns the position
    /// after them, and how much they hold.
    #[inline(always)]
    fn step(&self, mut position: u64, end: u64) -> (u64, Backlog) {
        let mut passed = Backlog::default();
        while position < end {
            let len = self.ring.word(position);
            let after = position + footprint(len as usize);
            if after > end {
                break;
            }
            passed.add(len);
            position = after;
        }
        (position, passed)
    }

    pub(super) fn backlog(&self) -> Backlog {
        let mut all = self.unsent;
        all += self.in_flight;
        all
    }

    #[inline(always)]
    pub(super) fn piece(
        &mut self,
        stream: Outgoing,
        offset: u64,
        len: usize,
    ) -> Option<(&mut M::Chunk, Range<usize>)> {
        let index = self.ring.index(self.part(stream).start + offset);
        let (chunk, start) = self.ring.bytes.locate(index)?;
        let end = chunk.len().min(start + len);
        Some((chunk, start..end))
    }

    #[inline(always)]
    pub(super) fn sent(&mut self, stream: Outgoing, offset: u64, traffic: &mut Traffic) {
        let (start, mut sent) = (self.part(stream).start, Backlog::default());
        let (mut position, mut len, end) = (self.counted, self.entered, start + offset);
        // The rest of a stream that was stopped is never sent.
        if position < start {
            (position, len) = (start, 0);
        }
        while position < end {
            if len == 0 {
                len = self.ring.word(position);
            }
            let after = position + footprint(len as usize);
            if after > end {
                break;
            }
            sent.add(mem::take(&mut len));
            position = after;
        }
        (self.counted, self.entered) = (position, len);
        self.unsent -= sent;
        self.in_flight += sent;
        traffic.tx_messages += sent.messages;
        traffic.tx_bytes += sent.bytes;
    }

    #[inline(always)]
    pub(super) fn acknowledged(&mut self, stream: Outgoing, offset: u64) {
        let end = self.part(stream).start + offset;
        // If that is where counting stands, it is the end of a message.
        let (position, passed) = match end == self.counted {
            true => (end, self.in_flight),
            false => self.step(self.oldest.position, end),
        };
        self.in_flight -= passed;
        self.oldest.position = position;
        self.ring.start_at(position);
    }

    /// Frees `stream`. Returns what was written to it but never sent whole.
    pub(super) fn finished(&mut self, stream: Outgoing) -> Backlog {
        let unsent = self.step(self.oldest.position, self.part(stream).end).1;
        self.unsent -= unsent;
        self.oldest = Mark {
            position: self.part(stream).end,
            ends: self.oldest.ends + 1,
        };
        self.ring.start_at(self.oldest.position);
        unsent
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The receiving half of a channel.

use super::ring::{footprint, Ring, PREFIX};
use crate::{
    flow::Traffic,
    wire::{
        frame::{Header, Kind, Record, Records, ACKNOWLEDGE_NOW},
        require, Violation,
    },
};
use core::ops::DerefMut;

/// What a reader gets next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// This many bytes: a message, or the rest of one.
    Bytes(usize),
    /// An end mark.
    End,
}

/// Messages that have arrived whole and are unread, and the start of the one that is arriving.
pub struct Inbox<B> {
    ring: Ring<B>,
    /// The position of the oldest message, of which `taken` bytes have been read.
    oldest: u64,
    taken: usize,
    /// The position after the newest whole message, and how many have ever arrived.
    whole: u64,
    arrived: u64,
    /// The number of the message that the last frame left unfinished, and its bytes so far.
    partial: Option<(u64, usize)>,
    /// What the peer was last told.
    told_limit: u64,
    told_arrived: u64,
    answer_due: bool,
    /// The smallest step in which room is reported.
    least_news: u64,
}

impl<B: DerefMut<Target = [u8]>> Inbox<B> {
    pub(super) fn new(buffer: B) -> Self {
        let ring = Ring::new(buffer);
        Self {
            told_limit: ring.capacity(),
            least_news: ring.capacity() / 18,
            ring,
            oldest: 0,
            taken: 0,
            whole: 0,
            arrived: 0,
            partial: None,
            told_arrived: 0,
            answer_due: false,
        }
    }

    /// Whether there is nothing to read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest == self.whole
    }

    /// What there is to read.
    #[inline]
    pub fn peek(&self) -> Option<Next> {
        (!self.is_empty()).then(|| match self.ring.len_at(self.oldest) {
            0 => Next::End,
            len => Next::Bytes(len - self.taken),
        })
    }

    /// Up to `len` of the bytes that [`Self::peek`] counted, from `offset` on.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        self.ring
            .piece(self.oldest + PREFIX + (self.taken + offset) as u64, len)
    }

    /// Removes `len` of the bytes that [`Self::peek`] counted, or with 0 the end mark.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        let message = self.ring.len_at(self.oldest);
        self.taken += len;
        if self.taken >= message {
            (self.oldest, self.taken) = (self.oldest + footprint(message), 0);
            self.ring.start_at(self.oldest);
        }
    }

    /// How many messages, not counting end marks, are unread.
    pub fn unread(&self) -> u64 {
        let (mut position, mut count) = (self.oldest, 0);
        while position < self.whole {
            let len = self.ring.len_at(position);
            count += u64::from(len != 0);
            position += footprint(len);
        }
        count
    }

    /// Has the peer told soon of messages that it does not know to have arrived.
    pub fn acknowledge_soon(&mut self) {
        self.answer_due |= self.told_arrived < self.arrived;
    }

    #[inline]
    fn limit(&self) -> u64 {
        self.oldest + self.ring.capacity()
    }

    /// Whether the peer is to be told something, which is all that reading can make due.
    ///
    /// Room is reported in large steps, or in smaller ones to a peer that has run out. Those are still
    /// less than what the buffer has beyond the largest message, so a message can always be finished.
    #[inline]
    pub fn has_news(&self) -> bool {
        let freed = self.limit().wrapping_sub(self.told_limit);
        self.answer_due || (freed >= self.least_news && self.is_worth_telling(freed))
    }

    fn is_worth_telling(&self, freed: u64) -> bool {
        let filled = match self.partial {
            Some((sequence, len)) if sequence == self.arrived => self.whole + footprint(len),
            _ => self.whole + PREFIX,
        };
        freed >= self.ring.capacity() / 2 || filled >= self.told_limit
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, header: &mut Header) {
        (self.told_limit, self.told_arrived, self.answer_due) = (self.limit(), self.arrived, false);
        header.limit = (self.told_limit as u32).into();
        header.acknowledged = self.arrived.into();
    }

    pub(super) fn rewind(&mut self) {
        (self.partial, self.answer_due) = (None, true);
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        header: &Header,
        mut records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.answer_due |= header.flags.get() & ACKNOWLEDGE_NOW != 0;
        let mut sequence = header.sequence.get();
        let in_order = self
            .partial
            .map_or(sequence <= self.arrived, |(open, _)| sequence == open);
        require(
            in_order || records.is_empty(),
            "a frame has the wrong sequence number",
        )?;
        while let Some(record) = records.take()? {
            let offset = self.partial.map_or(0, |(_, len)| len);
            let len = offset + record.bytes.len();
            let well_formed = match record.kind {
                Kind::Data => (1..=self.ring.max_message()).contains(&len),
                Kind::End => len == 0,
                Kind::Corrupt | Kind::Grant | Kind::Alternate => false,
            };
            require(
                well_formed,
                "a message is empty, too long or of the wrong kind",
            )?;
            let is_replay = sequence < self.arrived;
            if !is_replay {
                self.store(offset, record, traffic)?;
            }
            self.partial = (!record.last).then_some((sequence, len));
            sequence += u64::from(record.last);
        }
        Ok(())
    }

    #[inline]
    fn store(
        &mut self,
        offset: usize,
        record: Record<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        let len = offset + record.bytes.len();
        require(
            self.whole + footprint(len) <= self.limit(),
            "the peer sent more than we had room for",
        )?;
        self.ring
            .write(self.whole + PREFIX + offset as u64, record.bytes);
        if record.last {
            self.ring.set_len_at(self.whole, len);
            self.whole += footprint(len);
            self.arrived += 1;
            traffic.rx_messages += u64::from(len != 0);
            traffic.rx_bytes += len as u64;
        }
        Ok(())
    }
}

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

/// Holds the complete messages that are unread, and the start of a message that is still arriving.
pub struct Inbox<B> {
    ring: Ring<B>,
    /// The position of the oldest message, of which `taken` bytes have been read.
    oldest: u64,
    taken: usize,
    /// The position after the newest complete message, and the number of messages ever completed.
    end: u64,
    arrived: u64,
    /// The sequence number and the length so far of a message that the last frame left unfinished.
    partial: Option<(u64, usize)>,
    /// The limit and the acknowledgement that were last sent to the peer.
    sent_limit: u64,
    sent_arrived: u64,
    acknowledgement_due: bool,
    /// The minimum increase of the limit that justifies a frame.
    min_step: u64,
}

impl<B: DerefMut<Target = [u8]>> Inbox<B> {
    pub(super) fn new(buffer: B) -> Self {
        let ring = Ring::new(buffer);
        Self {
            sent_limit: ring.capacity(),
            min_step: ring.capacity() / 18,
            ring,
            oldest: 0,
            taken: 0,
            end: 0,
            arrived: 0,
            partial: None,
            sent_arrived: 0,
            acknowledgement_due: false,
        }
    }

    /// Whether there is nothing to read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest == self.end
    }

    /// The next item to read, if any.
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

    /// Removes `len` of the bytes that [`Self::peek`] counted. To remove an end mark, pass 0.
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
        while position < self.end {
            let len = self.ring.len_at(position);
            count += u64::from(len != 0);
            position += footprint(len);
        }
        count
    }

    /// Makes a frame due if any message has arrived since the last acknowledgement.
    pub fn acknowledge_soon(&mut self) {
        self.acknowledgement_due |= self.sent_arrived < self.arrived;
    }

    #[inline]
    fn limit(&self) -> u64 {
        self.oldest + self.ring.capacity()
    }

    /// Whether an acknowledgement or a new limit is due. Reading can make no other frame due.
    ///
    /// The limit normally rises by half the buffer at a time. If the peer has reached the limit, a
    /// step of 1/18 is enough. That step is smaller than the buffer's excess over the largest
    /// message, so the peer can always finish a message.
    #[inline]
    pub fn is_update_due(&self) -> bool {
        let freed = self.limit().wrapping_sub(self.sent_limit);
        self.acknowledgement_due || (freed >= self.min_step && self.is_update_useful(freed))
    }

    fn is_update_useful(&self, freed: u64) -> bool {
        let filled = match self.partial {
            Some((sequence, len)) if sequence == self.arrived => self.end + footprint(len),
            _ => self.end + PREFIX,
        };
        freed >= self.ring.capacity() / 2 || filled >= self.sent_limit
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, header: &mut Header) {
        (self.sent_limit, self.sent_arrived, self.acknowledgement_due) =
            (self.limit(), self.arrived, false);
        header.limit = (self.sent_limit as u32).into();
        header.acknowledged = self.arrived.into();
    }

    pub(super) fn rewind(&mut self) {
        (self.partial, self.acknowledgement_due) = (None, true);
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        header: &Header,
        mut records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.acknowledgement_due |= header.flags.get() & ACKNOWLEDGE_NOW != 0;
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
            self.end + footprint(len) <= self.limit(),
            "the peer sent data beyond the advertised limit",
        )?;
        self.ring
            .write(self.end + PREFIX + offset as u64, record.bytes);
        if record.last {
            self.ring.set_len_at(self.end, len);
            self.end += footprint(len);
            self.arrived += 1;
            traffic.rx_messages += u64::from(len != 0);
            traffic.rx_bytes += len as u64;
        }
        Ok(())
    }
}

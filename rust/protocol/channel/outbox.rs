// SPDX-License-Identifier: GPL-2.0

//! The sending half of a channel.

use super::ring::{footprint, Ring, PREFIX};
use crate::{
    flow::Traffic,
    wire::{
        frame::{padded, record_len, Header, Kind, Writer},
        require, Violation,
    },
};
use core::ops::DerefMut;

/// The sequence number and stream position of a message.
#[derive(Clone, Copy, Default)]
struct Mark {
    sequence: u64,
    position: u64,
}

impl Mark {
    #[inline]
    fn step_over(&mut self, len: usize) {
        self.sequence += 1;
        self.position += footprint(len);
    }
}

/// Holds the messages that the peer has not acknowledged. `oldest <= cursor <= newest`.
pub struct Outbox<B> {
    ring: Ring<B>,
    oldest: Mark,
    /// The message being sent. `cursor_sent` of its bytes are already in frames.
    cursor: Mark,
    cursor_sent: usize,
    /// Where the next message will go.
    newest: Mark,
    /// How many messages have been sent completely at least once, and how many are acknowledged.
    sent: u64,
    acknowledged: u64,
    /// The stream position up to which the peer has room.
    limit: u64,
    /// A user waits until `awaited` messages are acknowledged. The last `ACKNOWLEDGE_NOW` covered
    /// `asked` messages.
    awaited: u64,
    asked: u64,
}

impl<B: DerefMut<Target = [u8]>> Outbox<B> {
    pub(super) fn new(buffer: B) -> Self {
        let ring = Ring::new(buffer);
        Self {
            limit: ring.capacity(),
            ring,
            oldest: Mark::default(),
            cursor: Mark::default(),
            cursor_sent: 0,
            newest: Mark::default(),
            sent: 0,
            acknowledged: 0,
            awaited: 0,
            asked: 0,
        }
    }

    /// The maximum size of a message.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.ring.max_message()
    }

    /// Whether a message of `len` fits now, with room for an end mark after it.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        let used = self.newest.position - self.oldest.position;
        len <= self.max_message() && used + footprint(len) + PREFIX <= self.ring.capacity()
    }

    /// The space for up to `len` bytes of the next message, from `offset` on. Check
    /// [`Self::has_room`] first. Nothing is sent before [`Self::commit`], so a draft can be
    /// abandoned.
    #[inline(always)]
    pub fn draft(&mut self, offset: usize, len: usize) -> &mut [u8] {
        self.ring
            .piece_mut(self.newest.position + PREFIX + offset as u64, len)
    }

    /// Queues the drafted message of `len` bytes. A `len` of 0 queues an end mark, which must
    /// follow a message.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        if len != padded(len) {
            // Zeroes the padding, which would otherwise resend bytes of an earlier message.
            self.draft(len, padded(len) - len).fill(0);
        }
        self.ring.set_len_at(self.newest.position, len);
        self.newest.step_over(len);
    }

    /// How many messages and end marks have been committed.
    pub fn accepted(&self) -> u64 {
        self.newest.sequence
    }

    /// How many messages and end marks the peer has acknowledged.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// A number that changes whenever space is freed or a message is acknowledged.
    #[inline]
    pub fn progress(&self) -> u64 {
        self.oldest.sequence + self.acknowledged
    }

    /// How many messages, not counting end marks, are unacknowledged.
    pub fn unacknowledged(&self) -> u64 {
        let (mut mark, mut count) = (self.oldest, 0);
        while mark.sequence < self.newest.sequence {
            let len = self.ring.len_at(mark.position);
            count += u64::from(len != 0 && mark.sequence >= self.acknowledged);
            mark.step_over(len);
        }
        count
    }

    /// Asks the peer to acknowledge everything committed without delay, because a user is about to
    /// wait.
    pub fn await_acknowledgement(&mut self) {
        self.awaited = self.newest.sequence;
    }

    /// Whether to send `ACKNOWLEDGE_NOW`. Not while more can be sent, since the peer then
    /// acknowledges anyway.
    #[inline]
    pub(super) fn needs_acknowledgement(&self) -> bool {
        let known = self.asked.max(self.acknowledged);
        known < self.awaited && known < self.cursor.sequence && self.sendable() == 0
    }

    pub(super) fn acknowledgement_requested(&mut self) {
        self.asked = self.cursor.sequence;
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.cursor.sequence < self.newest.sequence
    }

    /// How many unsent bytes of the stream are below the peer's limit.
    #[inline]
    pub(super) fn sendable(&self) -> usize {
        if !self.has_unsent() {
            return 0;
        }
        let next = self.cursor.position + PREFIX + self.cursor_sent as u64;
        let end = self.limit.min(self.newest.position);
        match end.checked_sub(next) {
            // A prefix alone is worth sending only if it is an end mark.
            Some(0) => usize::from(self.ring.len_at(self.cursor.position) == 0),
            bytes => bytes.unwrap_or(0) as usize,
        }
    }

    pub(super) fn rewind(&mut self) {
        (self.cursor, self.cursor_sent, self.asked) = (self.oldest, 0, 0);
        self.discard_acknowledged();
    }

    /// Frees acknowledged messages. A partly sent message stays, because its last record is still
    /// due.
    #[inline]
    fn discard_acknowledged(&mut self) {
        while self.oldest.sequence < self.acknowledged {
            let at_cursor = self.oldest.sequence == self.cursor.sequence;
            if at_cursor && self.cursor_sent != 0 {
                break;
            }
            self.oldest
                .step_over(self.ring.len_at(self.oldest.position));
            self.ring.start_at(self.oldest.position);
            if at_cursor {
                self.cursor = self.oldest;
            }
        }
    }

    #[inline]
    pub(super) fn take_acknowledgement(&mut self, header: &Header) -> Result<(), Violation> {
        let acknowledged = header.acknowledged.get();
        require(
            acknowledged <= self.sent,
            "a message was acknowledged before it was sent",
        )?;
        require(
            acknowledged >= self.acknowledged,
            "the count of acknowledged messages went down",
        )?;
        // Extends the limit to 64 bits. The peer cannot have freed more than this end has written.
        let limit = self.limit + u64::from(header.limit.get().wrapping_sub(self.limit as u32));
        require(
            limit <= self.newest.position + self.ring.capacity(),
            "the peer's limit advertises impossible room",
        )?;
        (self.acknowledged, self.limit) = (acknowledged, limit);
        self.discard_acknowledged();
        Ok(())
    }

    /// The fast path: copies as many whole messages as fit in one contiguous piece. None of them
    /// may have been sent before.
    #[inline]
    fn fill_contiguous(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        let end = self.limit.min(self.newest.position);
        let allowed = end.saturating_sub(self.cursor.position) as usize;
        let run = self
            .ring
            .piece(self.cursor.position, allowed.min(frame.room()));
        let (mut rest, mut messages, mut bytes) = (run, 0, 0);
        while let Some((prefix, body)) = rest.split_first_chunk() {
            let len = record_len(prefix);
            let Some(next) = body.get(padded(len)..).filter(|_| len != 0) else {
                break;
            };
            (rest, messages, bytes) = (next, messages + 1, bytes + len as u64);
        }
        let run = &run[..run.len() - rest.len()];
        frame.append(run);
        self.cursor.position += run.len() as u64;
        self.cursor.sequence += messages;
        self.sent = self.cursor.sequence;
        traffic.tx_messages += messages;
        traffic.tx_bytes += bytes;
    }

    #[inline]
    pub(super) fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        frame.header.sequence = self.cursor.sequence.into();
        while self.has_unsent() {
            if self.cursor_sent == 0 && self.cursor.sequence == self.sent {
                self.fill_contiguous(frame, traffic);
                if !self.has_unsent() {
                    break;
                }
            }
            let len = self.ring.len_at(self.cursor.position);
            let position = self.cursor.position + PREFIX + self.cursor_sent as u64;
            let kind = if len == 0 { Kind::End } else { Kind::Data };
            let room = self
                .limit
                .checked_sub(position)
                .map(|room| room as usize & !7);
            let Some(bytes) =
                room.and_then(|room| frame.record(kind, len - self.cursor_sent, room))
            else {
                break;
            };
            self.ring.read(position, bytes);
            self.cursor_sent += bytes.len();
            if self.cursor_sent < len {
                break;
            }
            self.cursor_sent = 0;
            self.cursor.step_over(len);
            if self.cursor.sequence > self.sent {
                self.sent = self.cursor.sequence;
                traffic.tx_messages += u64::from(len != 0);
                traffic.tx_bytes += len as u64;
            } else if self.cursor.sequence <= self.acknowledged {
                // The replay now skips what is acknowledged. Sequence numbers within a frame are
                // consecutive, so this frame ends here.
                self.discard_acknowledged();
                break;
            }
        }
    }
}

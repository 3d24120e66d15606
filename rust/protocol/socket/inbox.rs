// SPDX-License-Identifier: GPL-2.0

//! What has arrived on a connection and is not read yet, and the window that bounds it.
//!
//! A `SOCK_SEQPACKET` socket keeps its records as they arrive. A `SOCK_STREAM` keeps only their bytes.

use super::{buffer::Buffer, Kind, Owner, Urgency, MAX_BUFFER, MIN_BUFFER};
use crate::{
    flow::Traffic,
    wire::{
        frame::padded,
        segment::{Reader, WORD},
        MAX_MESSAGE,
    },
};

/// A sender with less room than this may be stuck, since the streams announce no smaller step.
const STEP: usize = MIN_BUFFER / 16;

pub(super) struct Inbox<O: Owner> {
    buffer: Buffer<O>,
    has_messages: bool,
    /// How much of the buffer can be read, and the program's bytes in that.
    whole: usize,
    pub(super) bytes: usize,
    /// The length of the record that is arriving, and how much of it is still to come, with padding.
    record: usize,
    left: usize,
    /// The most that the buffer normally holds: what the owner has granted, plus [`MIN_BUFFER`].
    window: usize,
    /// What the owner has granted beyond the window, for a read that needs more.
    extra: usize,
    /// The owner has refused that, so it must be asked again later.
    pub(super) is_denied: bool,
    /// How many more bytes the sender has been allowed.
    room: usize,
    /// The reader waits for this many bytes.
    pub(super) wanted: usize,
}

/// Drops the next `len` bytes.
#[cold]
pub(super) fn skip(data: &mut Reader<'_>, len: usize) {
    let mut scratch = [0; 128];
    for done in (0..len).step_by(scratch.len()) {
        data.data(&mut scratch[..(len - done).min(128)]);
    }
}

impl<O: Owner> Inbox<O> {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            buffer: Buffer::new(),
            has_messages: kind == Kind::SeqPacket,
            whole: 0,
            bytes: 0,
            record: 0,
            left: 0,
            window: MIN_BUFFER,
            extra: 0,
            is_denied: false,
            room: MIN_BUFFER,
            wanted: 0,
        }
    }

    /// Frees all, since nobody will read it.
    pub(super) fn clear(&mut self, owner: &mut O) {
        owner.unreserve(self.window - MIN_BUFFER + core::mem::take(&mut self.extra));
        (self.buffer, self.window) = (Buffer::new(), MIN_BUFFER);
        (self.whole, self.bytes) = (0, 0);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffer.len() == 0
    }

    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.buffer.has_excess()
    }

    pub(super) fn trim(&mut self) {
        self.buffer.trim();
    }

    pub(super) fn is_inside_record(&self) -> bool {
        self.left != 0
    }

    #[inline]
    pub(super) fn reserve(&mut self, owner: &O, len: usize) -> bool {
        self.buffer.reserve(owner, len, Urgency::High)
    }

    /// Takes the next `len` bytes, for which room is reserved. Returns whether they were well-formed.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        mut len: usize,
        data: &mut Reader<'_>,
        traffic: &mut Traffic,
    ) -> bool {
        self.room = self.room.saturating_sub(len);
        while len != 0 {
            if self.left == 0 {
                let mut word = [0; WORD];
                data.data(&mut word);
                len -= WORD;
                if !self.start_record(u64::from_le_bytes(word)) {
                    skip(data, len);
                    return false;
                }
            }
            let taken = len.min(self.left);
            (len, self.left) = (len - taken, self.left - taken);
            let is_padded = self.left == 0 && !self.has_messages;
            let padding = usize::from(is_padded) * (padded(self.record) - self.record);
            self.buffer.append(taken - padding, |piece| {
                data.data(piece);
                piece.len()
            });
            if padding != 0 {
                data.data(&mut [0; WORD][..padding]);
            }
            if !self.has_messages {
                (self.whole, self.bytes) = (self.buffer.len(), self.buffer.len());
            } else if self.left == 0 {
                (self.whole, self.bytes) = (self.buffer.len(), self.bytes + self.record);
            }
            if self.left == 0 {
                traffic.rx_messages += 1;
                traffic.rx_bytes += self.record as u64;
            }
        }
        true
    }

    #[inline(always)]
    fn start_record(&mut self, len: u64) -> bool {
        if len > MAX_MESSAGE as u64 {
            return false;
        }
        (self.record, self.left) = (len as usize, padded(len as usize));
        if self.has_messages {
            self.buffer.set_word(self.buffer.len(), len);
            self.buffer.append(WORD, |word| word.len());
        }
        true
    }

    /// The length of the next message, or the number of bytes, if there is anything to read.
    #[inline]
    pub(super) fn peek(&self) -> Option<usize> {
        (self.whole != 0).then(|| match self.has_messages {
            true => self.buffer.word(0) as usize,
            false => self.whole,
        })
    }

    /// Up to `len` of the bytes that [`Self::peek`] counted, from `offset` on.
    #[inline]
    pub(super) fn piece(&self, offset: usize, len: usize) -> &[u8] {
        let prefix = usize::from(self.has_messages) * WORD;
        self.buffer.piece(prefix + offset, len)
    }

    /// Removes `len` bytes, or the whole next message. `limit` is the socket's `SO_RCVBUF`.
    #[inline(always)]
    pub(super) fn remove(&mut self, owner: &mut O, len: usize, limit: usize) {
        let Some(next) = self.peek() else {
            return;
        };
        // Only a reader earns a larger window, and only when data comes in bulk.
        if self.buffer.len() >= self.window / 8 {
            let more = limit.min(MAX_BUFFER).saturating_sub(self.window);
            let more = more.min(self.window);
            if more != 0 && owner.reserve(more) {
                self.window += more;
            }
        }
        let (bytes, size) = match self.has_messages {
            true => (next, WORD + padded(next)),
            false => (len.min(next), len.min(next)),
        };
        self.buffer.remove(size);
        (self.whole, self.bytes) = (self.whole - size, self.bytes - bytes);
        if self.extra != 0 {
            self.cover(owner, self.buffer.len() + self.room);
        }
    }

    /// Makes `extra` what `len` bytes need beyond the window. Returns whether the owner allows that.
    #[cold]
    fn cover(&mut self, owner: &mut O, len: usize) -> bool {
        let extra = len.saturating_sub(self.window);
        if extra > self.extra && !owner.insist(extra - self.extra, Urgency::High) {
            return false;
        }
        owner.unreserve(self.extra.saturating_sub(extra));
        self.extra = extra;
        true
    }

    /// By how much to move the window now. A program that waits for more than the window holds gets
    /// room for that, but a connection that waits for `accept` does not.
    #[inline(always)]
    pub(super) fn take_grant(&mut self, owner: &mut O) -> Option<u64> {
        if self.room > self.window / 2 && self.left == 0 {
            return None;
        }
        let needed = match (self.has_messages, self.whole) {
            (true, 0) => self.buffer.len() + self.left,
            (true, _) => 0,
            (false, _) => self.wanted.min(MAX_MESSAGE),
        };
        let is_starved = self.buffer.len() < needed && owner.is_attached();
        let window = self
            .window
            .max(usize::from(is_starved) * (needed + 2 * STEP));
        let free = window.saturating_sub(self.buffer.len() + self.room);
        let is_due = free >= window / 2
            || (self.room < STEP && (free >= window / 4 || (is_starved && free != 0)));
        self.is_denied = is_due && window > self.window && !self.cover(owner, window);
        let is_granted = is_due && !self.is_denied;
        self.room += usize::from(is_granted) * free;
        is_granted.then_some(free as u64)
    }
}

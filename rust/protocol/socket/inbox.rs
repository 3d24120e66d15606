// SPDX-License-Identifier: GPL-2.0

//! What has arrived on a connection and is not read yet, and the window that bounds it.
//!
//! A `SOCK_SEQPACKET` socket keeps its records as they arrive. A `SOCK_STREAM` keeps only their bytes.

use super::{buffer::Buffer, Kind, Owner, Urgency, MAX_BUFFER, MIN_BUFFER};
use crate::{
    flow::Traffic,
    stream::{Loan, Loans, Place, LOANS},
    wire::{frame::padded, segment::WORD, MAX_MESSAGE},
};

/// A sender with less room than this may be stuck, since the streams announce no smaller step.
const STEP: usize = MIN_BUFFER / 16;

type Table<O> = <O as Owner>::Slice<Option<Loan<<O as Owner>::Frame>>>;

pub(super) struct Inbox<O: Owner> {
    /// It has each record's length, also where the rest is lent.
    buffer: Buffer<O>,
    /// Once data has come in bulk. The buffer starts at the position `removed`.
    loans: Option<Loans<Table<O>>>,
    removed: u64,
    /// The position up to which data had arrived at the last [`Self::trim`].
    old: u64,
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

impl<O: Owner> Inbox<O> {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            buffer: Buffer::new(),
            loans: None,
            removed: 0,
            old: 0,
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
        (self.loans, self.whole, self.bytes) = (None, 0, 0);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffer.len() == 0
    }

    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.buffer.has_excess() || self.loans.is_some()
    }

    pub(super) fn trim(&mut self) {
        self.buffer.trim();
        self.loans.take_if(|loans| loans.is_empty());
        self.old = self.removed + self.buffer.len() as u64;
    }

    /// Copies out of the oldest frame, if that was unread at the last [`Self::trim`]. A slow reader would
    /// otherwise take the connection's spare receives from the others. Returns whether it did.
    pub(super) fn return_frame(&mut self) -> bool {
        let Some(loan) = self.loans.as_mut().and_then(|it| it.pop_before(self.old)) else {
            return false;
        };
        let offset = loan.position().saturating_sub(self.removed) as usize;
        self.buffer.write(offset, loan.bytes_from(self.removed));
        true
    }

    pub(super) fn is_inside_record(&self) -> bool {
        self.left != 0
    }

    #[inline]
    pub(super) fn reserve(&mut self, owner: &O, len: usize) -> bool {
        self.buffer.reserve(owner, len, Urgency::High, false)
    }

    /// Appends `data`, which holds part of a record of `record` bytes. Returns whether it stays in `frame`.
    #[inline(always)]
    fn append(&mut self, owner: &O, data: &[u8], frame: Option<&O::Frame>, record: usize) -> bool {
        let is_lent = frame.is_some_and(|frame| self.borrow(owner, data, frame, record).is_some());
        if !is_lent {
            self.buffer.write(self.buffer.len(), data);
        }
        self.buffer.extend(data.len());
        is_lent
    }

    #[inline]
    fn borrow(&mut self, owner: &O, data: &[u8], frame: &O::Frame, record: usize) -> Option<()> {
        let loan = Loan::of(frame, data, self.removed + self.buffer.len() as u64, record)?;
        if self.loans.is_none() {
            self.loans = Some(Loans::new(owner.slice(LOANS)?));
        }
        self.loans.as_mut()?.push(loan).then_some(())
    }

    /// Takes `data`, for which room is reserved. It lies in `frame`, if that can be kept. Returns whether
    /// it was well-formed.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        owner: &O,
        mut data: &[u8],
        frame: Option<&O::Frame>,
        traffic: &mut Traffic,
    ) -> bool {
        self.room = self.room.saturating_sub(data.len());
        let is_lent = self.has_messages && {
            let first = data.first_chunk().filter(|_| self.left == 0);
            let record = first.map_or(self.record, |it| u64::from_le_bytes(*it) as usize);
            self.append(owner, data, frame, record)
        };
        loop {
            if self.left == 0 {
                let Some((word, rest)) = data.split_first_chunk() else {
                    return true;
                };
                let len = u64::from_le_bytes(*word);
                if len > MAX_MESSAGE as u64 {
                    return false;
                }
                if is_lent {
                    self.buffer.set_word(self.buffer.len() - data.len(), len);
                }
                (self.record, self.left, data) = (len as usize, padded(len as usize), rest);
            }
            let (content, rest) = data.split_at(data.len().min(self.left));
            (self.left, data) = (self.left - content.len(), rest);
            if !self.has_messages {
                let padding = usize::from(self.left == 0) * (padded(self.record) - self.record);
                self.append(
                    owner,
                    &content[..content.len() - padding],
                    frame,
                    self.record,
                );
                (self.whole, self.bytes) = (self.buffer.len(), self.buffer.len());
            } else if self.left == 0 {
                (self.whole, self.bytes) =
                    (self.buffer.len() - data.len(), self.bytes + self.record);
            }
            if self.left != 0 {
                return true;
            }
            traffic.rx_messages += 1;
            traffic.rx_bytes += self.record as u64;
        }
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
        let place =
            (self.loans.as_ref()).map(|it| it.find(self.removed + (prefix + offset) as u64, len));
        match place.unwrap_or(Place::Own(len)) {
            Place::Lent(bytes) => bytes,
            Place::Own(len) => self.buffer.piece(prefix + offset, len),
        }
    }

    /// Passes the next message, or up to `room` bytes, to `take` and removes them. It does nothing unless
    /// they are in one page or frame, are at least `least` or a message, and `take` succeeds.
    #[inline(always)]
    pub(super) fn pop(
        &mut self,
        owner: &mut O,
        (least, room): (usize, usize),
        limit: usize,
        take: impl FnOnce(&[u8]) -> bool,
    ) -> Option<usize> {
        (self.whole != 0).then_some(())?;
        let loans = self.loans.as_ref().filter(|it| !it.is_empty());
        let (tail, has_loans) = match loans.map(|it| it.find(self.removed, self.whole)) {
            None => (self.buffer.tail(0)?, false),
            Some(Place::Own(len)) => (self.buffer.piece(0, len), true),
            Some(Place::Lent(bytes)) => (bytes, true),
        };
        let (bytes, size) = if self.has_messages {
            let (len, rest) = tail.split_first_chunk()?;
            let message = rest.get(..u64::from_le_bytes(*len) as usize)?;
            (message.len() <= room).then_some((message, WORD + padded(message.len())))?
        } else {
            let len = self.whole.min(room);
            (len >= least.max(1)).then_some((tail.get(..len)?, len))?
        };
        let len = bytes.len();
        take(bytes).then_some(())?;
        self.advance(owner, len, size, limit);
        if has_loans {
            self.release_loans();
        }
        Some(len)
    }

    /// Removes `len` bytes, or the whole next message. `limit` is the socket's `SO_RCVBUF`.
    #[inline(always)]
    pub(super) fn remove(&mut self, owner: &mut O, len: usize, limit: usize) {
        let Some(next) = self.peek() else {
            return;
        };
        match self.has_messages {
            true => self.advance(owner, next, WORD + padded(next), limit),
            false => self.advance(owner, len.min(next), len.min(next), limit),
        }
        self.release_loans();
    }

    #[inline]
    fn release_loans(&mut self) {
        self.loans
            .iter_mut()
            .for_each(|it| it.release(self.removed));
    }

    /// Removes `size` bytes of the buffer, of which the program gets `bytes`.
    #[inline(always)]
    fn advance(&mut self, owner: &mut O, bytes: usize, size: usize, limit: usize) {
        // Only a reader earns a larger window, and only when data comes in bulk.
        if self.window < limit && self.buffer.len() >= self.window / 8 {
            let more = (limit.min(MAX_BUFFER) - self.window).min(self.window);
            if more != 0 && owner.reserve(more) {
                self.window += more;
            }
        }
        self.buffer.remove(size, self.window);
        (self.whole, self.bytes) = (self.whole - size, self.bytes - bytes);
        self.removed += size as u64;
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
        (!self.has_no_grant()).then(|| self.weigh_grant(owner))?
    }

    /// Whether no grant can be due: the sender is not stuck, and less than half of the window is free.
    #[inline(always)]
    pub(super) fn has_no_grant(&self) -> bool {
        let is_plain = self.wanted == 0 && (self.left == 0 || self.whole != 0) && !self.is_denied;
        is_plain && self.room >= STEP && self.buffer.len() + self.room > self.window / 2
    }

    #[inline(never)]
    fn weigh_grant(&mut self, owner: &mut O) -> Option<u64> {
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

// SPDX-License-Identifier: GPL-2.0

//! What a connection has written and the peer has not acknowledged, as it goes on the wire.
//!
//! A stream consists of words, so bytes travel in *records*: a word with their length, the bytes, and
//! zeros up to a whole word. On a `SOCK_SEQPACKET` socket a record is a message.

use super::{buffer::Buffer, Owner, Urgency, LARGE_PAGE, MAX_BUFFER, MIN_BUFFER, PAGE};
use crate::{
    flow::Traffic,
    wire::{frame::padded, segment::WORD},
};
use core::ops::Range;

/// Short writes on a `SOCK_STREAM` socket share a record up to this length.
const MERGED: usize = 1024;

pub(super) struct Outbox<O: Owner> {
    buffer: Buffer<O>,
    /// The length of the buffer without the record that is being drafted.
    committed: usize,
    /// Offsets in the stream. The buffer starts at `acknowledged`.
    acknowledged: u64,
    sent: u64,
    /// Where the first record starts that is not wholly sent, and the same for acknowledged.
    next_sent: Cursor,
    next_acknowledged: Cursor,
    /// The program's bytes in the records that are not wholly acknowledged.
    bytes: usize,
    /// The length of the last record, if [`Self::merge`] may add to it. Otherwise 0.
    last: usize,
    /// What the owner has granted, plus [`MIN_BUFFER`].
    granted: usize,
    /// A draft waits for a page, so an empty buffer still needs what was granted.
    awaits_page: bool,
}

/// Follows the records, although the start of one may have left the buffer.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The end of the current record, and its length, if it has been entered.
    end: u64,
    len: Option<usize>,
}

impl Cursor {
    /// Moves to `offset`, and returns the number and the bytes of the records that end on the way.
    /// `tail` gives the buffer from an offset to the end of that page.
    #[inline(always)]
    fn advance<'a>(&mut self, offset: u64, tail: impl Fn(u64) -> Option<&'a [u8]>) -> (u64, usize) {
        let (mut end, mut len, mut page) = (self.end, self.len, &[][..]);
        let (mut records, mut bytes) = (0u64, 0usize);
        while end <= offset {
            if let Some(len) = len.take() {
                (records, bytes) = (records.wrapping_add(1), bytes.wrapping_add(len));
            }
            if end == offset {
                break;
            }
            let word = page.first_chunk().or_else(|| {
                page = tail(end)?;
                page.first_chunk()
            });
            let next = word.map_or(0, |word| u64::from_le_bytes(*word) as u32 as usize);
            let size = WORD + padded(next);
            (end, len) = (end.wrapping_add(size as u64), Some(next));
            page = page.get(size..).unwrap_or_default();
        }
        *self = Self { end, len };
        (records, bytes)
    }
}

impl<O: Owner> Outbox<O> {
    pub(super) fn new() -> Self {
        Self {
            buffer: Buffer::new(),
            committed: 0,
            acknowledged: 0,
            sent: 0,
            next_sent: Cursor::default(),
            next_acknowledged: Cursor::default(),
            bytes: 0,
            last: 0,
            granted: MIN_BUFFER,
            awaits_page: false,
        }
    }

    pub(super) fn clear(&mut self, owner: &mut O) {
        owner.unreserve(self.granted - MIN_BUFFER);
        *self = Self::new();
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.committed == 0
    }

    /// The program's bytes that the peer has not acknowledged.
    pub(super) fn bytes(&self) -> usize {
        let Cursor { end, len } = self.next_acknowledged;
        let arrived = len.map(|len| len.min(padded(len) - (end - self.acknowledged) as usize));
        self.bytes - arrived.unwrap_or(0)
    }

    /// A number that grows whenever the peer acknowledges something.
    #[inline]
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub(super) fn is_in_flight(&self) -> bool {
        self.sent != self.acknowledged
    }

    /// Whether a third of the buffer is free. `limit` is the socket's `SO_SNDBUF`.
    #[inline]
    pub(super) fn is_writable(&self, limit: usize) -> bool {
        self.committed <= self.granted.min(limit) / 3 * 2
    }

    /// As [`Self::is_writable`], but the buffer grows if that helps.
    #[inline]
    pub(super) fn make_writable(&mut self, owner: &mut O, limit: usize) -> bool {
        self.is_writable(limit) || {
            self.room(owner, self.committed / 2 + WORD, limit);
            self.is_writable(limit)
        }
    }

    /// How many bytes may be written now. The buffer grows if that is less than `wanted`.
    #[inline]
    pub(super) fn room(&mut self, owner: &mut O, wanted: usize, limit: usize) -> usize {
        let limit = limit.min(MAX_BUFFER);
        while self.committed + wanted > self.granted && self.granted < limit {
            let more = self.granted.min(limit - self.granted);
            if !owner.reserve(more) {
                break;
            }
            self.granted += more;
        }
        self.granted.min(limit).saturating_sub(self.committed)
    }

    /// Lets a message of `len` bytes exceed the [room](Self::room), since it cannot be split.
    #[inline]
    pub(super) fn stretch(&mut self, owner: &mut O, len: usize) -> bool {
        let excess = (self.committed + len).saturating_sub(self.granted);
        let is_granted = excess == 0 || owner.insist(excess, Urgency::Low);
        self.granted += usize::from(is_granted) * excess;
        is_granted
    }

    /// Adds a whole record of `len` bytes, if it fits in the current page and `fill` writes all of it.
    /// There must be no draft. Returns its size in the stream.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        len: usize,
        limit: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<u64> {
        let size = WORD + padded(len);
        (self.committed + size <= self.granted.min(limit) && self.buffer.spare() >= size)
            .then_some(())?;
        let record = self
            .buffer
            .piece_mut(self.committed, size)
            .get_mut(..size)?;
        *record.last_chunk_mut()? = [0; WORD];
        let (prefix, content) = record.split_first_chunk_mut()?;
        *prefix = (len as u64).to_le_bytes();
        fill(content.get_mut(..len)?).then_some(())?;
        self.buffer.extend(size);
        (self.committed, self.bytes, self.last) = (self.committed + size, self.bytes + len, len);
        Some(size as u64)
    }

    /// Whether `len` more bytes fit in the last record, of which nothing is sent yet.
    #[inline(always)]
    pub(super) fn can_merge(&self, len: usize) -> bool {
        self.last != 0 && len <= MERGED.saturating_sub(self.last)
    }

    /// As [`Self::push`], but it lengthens the last record. Returns by how much the stream grows.
    #[inline(always)]
    pub(super) fn merge(
        &mut self,
        len: usize,
        limit: usize,
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> Option<u64> {
        let (old, new) = (self.last, self.last + len);
        let (size, growth) = (WORD + padded(new), padded(new) - padded(old));
        (self.committed + growth <= self.granted.min(limit) && self.buffer.spare() >= growth)
            .then_some(())?;
        let record = self.buffer.piece_mut(self.committed + growth - size, size);
        let (prefix, content) = record.get_mut(..size)?.split_first_chunk_mut()?;
        if growth != 0 {
            *content.last_chunk_mut()? = [0; WORD];
        }
        if !fill(content.get_mut(old..new)?) {
            content[old..].fill(0);
            return None;
        }
        *prefix = (new as u64).to_le_bytes();
        self.buffer.extend(growth);
        (self.committed, self.bytes, self.last) = (self.committed + growth, self.bytes + len, new);
        Some(growth as u64)
    }

    pub(super) fn add_page(&mut self, owner: &O, page: O::Page) -> Option<()> {
        self.awaits_page = false;
        self.buffer.add_page(owner, page)
    }

    /// Adds up to `len` bytes to the draft of the next record, through `fill`. Returns how many, or
    /// `None` if there is no memory for any.
    #[inline(always)]
    pub(super) fn draft(
        &mut self,
        owner: &O,
        len: usize,
        fill: impl FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let prefix = if self.buffer.len() == self.committed {
            WORD
        } else {
            0
        };
        let is_bulk = len >= 2 * PAGE && self.granted >= 2 * LARGE_PAGE;

        if !self
            .buffer
            .reserve(owner, prefix + len, Urgency::Low, is_bulk)
            && self.buffer.spare() <= prefix
        {
            self.awaits_page = true;
            return None;
        }
        self.buffer.extend(prefix);
        Some(self.buffer.append(len, fill))
    }

    pub(super) fn discard_draft(&mut self, owner: &mut O) {
        self.awaits_page = false;
        self.buffer.truncate(self.committed);
        self.shrink(owner);
    }

    /// Whether [`Self::trim`] would do anything.
    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.buffer.has_excess() || (self.buffer.len() == 0 && self.granted != MIN_BUFFER)
    }

    /// Frees the spare pages. An empty buffer also gives back what it was granted.
    pub(super) fn trim(&mut self, owner: &mut O) {
        match self.buffer.len() {
            0 if !self.awaits_page => self.shrink(owner),
            _ => self.buffer.trim(),
        }
    }

    /// Gives back the spare pages, and all that is granted and not used.
    #[cold]
    pub(super) fn shrink(&mut self, owner: &mut O) {
        self.buffer.trim();
        let needed = self.buffer.len().clamp(MIN_BUFFER, self.granted);
        owner.unreserve(self.granted - needed);
        self.granted = needed;
    }

    /// Makes a record of the draft. Returns its size in the stream.
    #[inline(always)]
    pub(super) fn commit(&mut self) -> Option<u64> {
        let len = (self.buffer.len() - self.committed).checked_sub(WORD)?;
        // Pages have whole words, so the padding has room.
        self.buffer.append(padded(len) - len, |padding| {
            padding.fill(0);
            padding.len()
        });
        self.buffer.set_word(self.committed, len as u64);
        (self.committed, self.bytes) = (self.buffer.len(), self.bytes + len);
        self.last = 0;
        Some((WORD + padded(len)) as u64)
    }

    #[inline(always)]
    pub(super) fn piece(
        &mut self,
        offset: u64,
        len: usize,
    ) -> Option<(&mut O::Page, Range<usize>)> {
        self.buffer
            .locate((offset - self.acknowledged) as usize, len)
    }

    #[inline(always)]
    pub(super) fn send(&mut self, offset: u64, traffic: &mut Traffic) {
        let tail = |at| self.buffer.tail((at - self.acknowledged) as usize);
        let (records, bytes) = self.next_sent.advance(offset, tail);
        traffic.tx_messages += records;
        traffic.tx_bytes += bytes as u64;
        (self.sent, self.last) = (offset, 0);
    }

    #[inline(always)]
    pub(super) fn acknowledge(&mut self, offset: u64) {
        if offset - self.acknowledged == self.committed as u64 {
            (self.next_acknowledged, self.bytes) = (self.next_sent, 0);
        } else {
            let tail = |at| self.buffer.tail((at - self.acknowledged) as usize);
            self.bytes -= self.next_acknowledged.advance(offset, tail).1;
        }
        let len = (offset - self.acknowledged) as usize;
        self.buffer.remove(len, self.granted);
        (self.acknowledged, self.committed) = (offset, self.committed - len);
    }
}

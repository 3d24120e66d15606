// SPDX-License-Identifier: GPL-2.0

//! A queue of bytes that holds only the pages that it needs, so that an idle socket is small.

use super::{Owner, Urgency, LARGE_PAGE, PAGE};
use crate::wire::segment::WORD;
use core::ops::Range;

/// A trimmed, empty buffer keeps an index of at most this many pages.
const KEPT_SLOTS: usize = 64;
/// A buffer may keep this much room for more data until it is trimmed, or more if its limit allows.
const MOST_SPARE: usize = 256 << 10;

pub(super) struct Buffer<O: Owner> {
    /// A ring, whose length is a power of two. The `count` slots from `first` on each stand for [`PAGE`]
    /// bytes. A large page is in the first of its slots, and the others are empty.
    slots: Option<O::Slice<Option<O::Page>>>,
    first: usize,
    count: usize,
    /// The bytes start this far into the first page.
    start: usize,
    len: usize,
}

impl<O: Owner> Buffer<O> {
    pub(super) fn new() -> Self {
        Self {
            slots: None,
            first: 0,
            count: 0,
            start: 0,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// How many more bytes fit in the pages that it has.
    #[inline(always)]
    pub(super) fn spare(&self) -> usize {
        (self.count.wrapping_mul(PAGE)).wrapping_sub(self.start.wrapping_add(self.len))
    }

    /// The slot that is `index` places behind the first.
    #[inline(always)]
    fn slot(&mut self, index: usize) -> Option<&mut Option<O::Page>> {
        let slots = self.slots.as_deref_mut()?;
        slots.get_mut(self.first.wrapping_add(index) & slots.len().wrapping_sub(1))
    }

    /// The page that is `at` bytes from the start of the first, the index of its slot, and the offset in it.
    #[inline(always)]
    fn find(&self, at: usize) -> Option<(&O::Page, usize, usize)> {
        let (slots, mut index) = (self.slots.as_deref()?, at / PAGE);
        loop {
            match slots.get(self.first.wrapping_add(index) & slots.len().wrapping_sub(1))? {
                Some(page) => {
                    return Some((page, index, at.wrapping_sub(index.wrapping_mul(PAGE))))
                }
                None => index = index.checked_sub(1)?,
            }
        }
    }

    /// Adds a page at the end. It fails only if memory for the index is short.
    pub(super) fn add_page(&mut self, owner: &O, page: O::Page) -> Option<()> {
        let count = self.count + page.len() / PAGE;
        if count > self.slots.as_deref().map_or(0, <[_]>::len) {
            let mut slots = owner.slice(count.max(4).next_power_of_two())?;
            for (index, slot) in slots[..self.count].iter_mut().enumerate() {
                *slot = self.slot(index).and_then(Option::take);
            }
            (self.slots, self.first) = (Some(slots), 0);
        }
        *self.slot(self.count)? = Some(page);
        self.count = count;
        Some(())
    }

    /// Makes room for `len` more bytes, with `is_bulk` in large pages as long as those are at hand. Returns
    /// whether it could.
    #[inline(always)]
    pub(super) fn reserve(
        &mut self,
        owner: &O,
        len: usize,
        urgency: Urgency,
        is_bulk: bool,
    ) -> bool {
        self.spare() >= len || self.grow(owner, len, urgency, is_bulk)
    }

    #[inline(never)]
    fn grow(&mut self, owner: &O, len: usize, urgency: Urgency, mut is_bulk: bool) -> bool {
        while self.spare() < len {
            let large = is_bulk
                .then(|| owner.page(LARGE_PAGE, Urgency::Low))
                .flatten();
            is_bulk = large.is_some();
            let page = large.or_else(|| owner.page(PAGE, urgency));
            if page.and_then(|page| self.add_page(owner, page)).is_none() {
                return false;
            }
        }
        true
    }

    /// The bytes from `offset` to the end of their page.
    #[inline(always)]
    pub(super) fn tail(&self, offset: usize) -> Option<&[u8]> {
        let (page, _, start) = self.find(self.start.wrapping_add(offset))?;
        page.get(start..)
    }

    /// Up to `len` bytes from `offset` on; fewer where a page ends.
    #[inline(always)]
    pub(super) fn piece(&self, offset: usize, len: usize) -> &[u8] {
        let tail = self.tail(offset).unwrap_or_default();
        &tail[..len.min(tail.len())]
    }

    /// The page that has the same bytes, and their place in it. They may lie in the spare room.
    #[inline(always)]
    pub(super) fn locate(
        &mut self,
        offset: usize,
        len: usize,
    ) -> Option<(&mut O::Page, Range<usize>)> {
        let (_, index, start) = self.find(self.start.wrapping_add(offset))?;
        let page = self.slot(index)?.as_mut()?;
        let end = page.len().min(start + len);
        Some((page, start..end))
    }

    #[inline(always)]
    pub(super) fn piece_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        let piece = self.locate(offset, len);
        (piece.and_then(|(page, range)| page.get_mut(range))).unwrap_or_default()
    }

    /// Copies `bytes` to `offset`, where there is room for them.
    #[inline(always)]
    pub(super) fn write(&mut self, mut offset: usize, mut bytes: &[u8]) {
        loop {
            let piece = self.piece_mut(offset, bytes.len());
            let (now, later) = bytes.split_at(piece.len());
            piece.copy_from_slice(now);
            if later.is_empty() || now.is_empty() {
                return;
            }
            (offset, bytes) = (offset + now.len(), later);
        }
    }

    /// Appends `len` bytes of the spare room as they are.
    #[inline(always)]
    pub(super) fn extend(&mut self, len: usize) {
        self.len += len;
    }

    /// The word at `offset`, in a buffer that is only used in whole words.
    #[inline]
    pub(super) fn word(&self, offset: usize) -> u64 {
        let word = self.tail(offset).and_then(<[u8]>::first_chunk);
        word.map_or(0, |word| u64::from_le_bytes(*word))
    }

    #[inline]
    pub(super) fn set_word(&mut self, offset: usize, value: u64) {
        if let Some(word) = self.piece_mut(offset, WORD).first_chunk_mut() {
            *word = value.to_le_bytes();
        }
    }

    /// Appends up to `len` bytes of the spare room, which `fill` writes piece by piece. It stops when
    /// `fill` returns less than a piece's length. Returns how many bytes it has appended.
    #[inline(always)]
    pub(super) fn append(&mut self, len: usize, mut fill: impl FnMut(&mut [u8]) -> usize) -> usize {
        let (before, end) = (self.len, self.len + len.min(self.spare()));
        while self.len < end {
            let piece = self.piece_mut(self.len, end - self.len);
            let (size, filled) = (piece.len(), fill(piece));
            self.len += filled.min(size);
            if filled < size || size == 0 {
                break;
            }
        }
        self.len - before
    }

    /// Keeps only the first `len` bytes.
    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.remove(0, 0);
    }

    /// Removes the first `len` bytes. `limit` is how many bytes the buffer may hold.
    #[inline(always)]
    pub(super) fn remove(&mut self, len: usize, limit: usize) {
        let len = len.min(self.len);
        self.len -= len;
        self.start = if self.len == 0 { 0 } else { self.start + len };
        if self.start >= PAGE || (self.len == 0 && self.spare() > MOST_SPARE) {
            self.recycle(limit);
        }
    }

    /// Moves the pages before the start to the end, since a new page costs more than filling it.
    #[inline(never)]
    fn recycle(&mut self, limit: usize) {
        let slots = self.slots.as_deref_mut().unwrap_or(&mut []);
        let (mask, mut first, mut start) = (slots.len().wrapping_sub(1), self.first, self.start);
        while let Some(Some(page)) = slots.get(first & mask) {
            let Some(rest) = start.checked_sub(page.len()) else {
                break;
            };
            let next = first.wrapping_add(page.len() / PAGE);
            slots.swap(first & mask, first.wrapping_add(self.count) & mask);
            (first, start) = (next, rest);
        }
        (self.first, self.start) = (first, start);
        self.free_spare(MOST_SPARE.max(limit.saturating_sub(self.len)));
    }

    /// Frees unused pages while there is room for more than `kept` bytes.
    #[inline(always)]
    fn free_spare(&mut self, kept: usize) {
        while self.spare() > kept {
            let last = self.find((self.count - 1) * PAGE);
            let Some((_, index, _)) = last.filter(|it| it.0.len() <= self.spare()) else {
                return;
            };
            self.count = index;
            drop(self.slot(index).and_then(Option::take));
        }
    }

    fn has_large_index(&self) -> bool {
        self.len == 0 && self.slots.as_ref().is_some_and(|it| it.len() > KEPT_SLOTS)
    }

    /// Whether [`Self::trim`] may free anything.
    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.spare() > PAGE || self.has_large_index()
    }

    /// Frees the spare pages. One small one stays, so that small messages allocate nothing.
    pub(super) fn trim(&mut self) {
        self.free_spare(PAGE);
        if self.has_large_index() {
            *self = Self::new();
        }
    }
}

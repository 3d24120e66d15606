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
    /// A ring, whose length is a power of two. The `count` slots from `first` on have pages.
    slots: Option<O::Slice<Option<O::Page>>>,
    first: usize,
    count: usize,
    /// All its pages have 2 to this power of bytes.
    shift: u32,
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
            shift: PAGE.ilog2(),
            start: 0,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn page_size(&self) -> usize {
        1 << self.shift
    }

    /// Changes an empty buffer to large pages, if one is at hand.
    #[cold]
    pub(super) fn enlarge(&mut self, owner: &O) {
        if let Some(page) = owner.page(LARGE_PAGE, Urgency::Low) {
            *self = Self::new();
            self.add_page(owner, page);
        }
    }

    /// How many more bytes fit in the pages that it has.
    #[inline(always)]
    pub(super) fn spare(&self) -> usize {
        self.count
            .wrapping_shl(self.shift)
            .wrapping_sub(self.start)
            .wrapping_sub(self.len)
    }

    /// The slot of the page that is `index` places behind the first.
    #[inline(always)]
    fn slot(&mut self, index: usize) -> Option<&mut Option<O::Page>> {
        let slots = self.slots.as_deref_mut()?;
        slots.get_mut(self.first.wrapping_add(index) & slots.len().wrapping_sub(1))
    }

    /// Adds a page at the end, unless the others have another size. It fails only if memory for the index
    /// is short.
    pub(super) fn add_page(&mut self, owner: &O, page: O::Page) -> Option<()> {
        let shift = page.len().trailing_zeros();
        if self.count != 0 && shift != self.shift {
            return Some(());
        }
        if self.count == self.slots.as_deref().map_or(0, <[_]>::len) {
            let mut slots = owner.slice(self.count.max(1) * 4)?;
            for (index, slot) in slots[..self.count].iter_mut().enumerate() {
                *slot = self.slot(index).and_then(Option::take);
            }
            (self.slots, self.first) = (Some(slots), 0);
        }
        *self.slot(self.count)? = Some(page);
        (self.count, self.shift) = (self.count + 1, shift);
        Some(())
    }

    /// Makes room for `len` more bytes. Returns whether it could.
    #[inline(always)]
    pub(super) fn reserve(&mut self, owner: &O, len: usize, urgency: Urgency) -> bool {
        self.spare() >= len || self.grow(owner, len, urgency)
    }

    #[inline(never)]
    fn grow(&mut self, owner: &O, len: usize, urgency: Urgency) -> bool {
        while self.spare() < len {
            let page = owner.page(self.page_size(), urgency);
            if page.and_then(|page| self.add_page(owner, page)).is_none() {
                return false;
            }
        }
        true
    }

    /// The bytes from `offset` to the end of their page.
    #[inline(always)]
    pub(super) fn tail(&self, offset: usize) -> Option<&[u8]> {
        let (at, slots) = (self.start.wrapping_add(offset), self.slots.as_deref()?);
        let slot = slots.get(
            self.first.wrapping_add(at.wrapping_shr(self.shift)) & slots.len().wrapping_sub(1),
        );
        let page = slot?.as_deref()?;
        page.get(at & page.len().wrapping_sub(1)..)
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
        let at = self.start.wrapping_add(offset);
        let page = self.slot(at.wrapping_shr(self.shift))?.as_mut()?;
        let start = at & page.len().wrapping_sub(1);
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
        if self.start >> self.shift != 0 || (self.len == 0 && self.spare() > MOST_SPARE) {
            self.recycle(limit);
        }
    }

    /// Moves the pages before the start to the end, since a new page costs more than filling it.
    #[inline(never)]
    fn recycle(&mut self, limit: usize) {
        let (passed, slots) = (
            self.start >> self.shift,
            self.slots.as_deref_mut().unwrap_or(&mut []),
        );
        let mask = slots.len().wrapping_sub(1);
        for first in self.first..self.first + passed {
            slots.swap(first & mask, first.wrapping_add(self.count) & mask);
        }
        self.first += passed;
        self.start &= self.page_size() - 1;
        self.free_spare(MOST_SPARE.max(limit.saturating_sub(self.len)));
    }

    fn free_spare(&mut self, kept: usize) {
        while self.spare() > kept {
            self.count -= 1;
            drop(self.slot(self.count).and_then(Option::take));
        }
    }

    /// Whether it is empty, and has a large index or large pages.
    fn is_oversized(&self) -> bool {
        let has_large_index = self.slots.as_ref().is_some_and(|it| it.len() > KEPT_SLOTS);
        self.len == 0 && (has_large_index || self.page_size() != PAGE)
    }

    /// Whether [`Self::trim`] would free anything.
    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.spare() > self.page_size() || self.is_oversized()
    }

    /// Frees the spare pages. One stays, so that small messages allocate nothing.
    pub(super) fn trim(&mut self) {
        self.free_spare(self.page_size());
        if self.is_oversized() {
            *self = Self::new();
        }
    }
}

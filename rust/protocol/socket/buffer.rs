// SPDX-License-Identifier: GPL-2.0

//! A queue of bytes that holds only the pages that it needs, so that an idle socket is small.

use super::{Owner, Urgency, PAGE};
use crate::wire::segment::WORD;

/// A trimmed, empty buffer keeps an index of at most this many pages.
const KEPT_SLOTS: usize = 64;
/// The most room that a buffer keeps for more data, until it is trimmed.
const MOST_SPARE: usize = 256 << 10;

pub(super) struct Buffer<O: Owner> {
    /// A ring, whose length is a power of two. The `count` slots from `first` on have pages.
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
    #[inline]
    pub(super) fn spare(&self) -> usize {
        self.count * PAGE - self.start - self.len
    }

    /// The slot of the page that is `index` places behind the first.
    #[inline]
    fn slot(&mut self, index: usize) -> Option<&mut Option<O::Page>> {
        let slots = self.slots.as_deref_mut()?;
        slots.get_mut((self.first + index) & slots.len().wrapping_sub(1))
    }

    /// Adds a page at the end. It fails only if memory for the index is short.
    pub(super) fn add_page(&mut self, owner: &O, page: O::Page) -> Option<()> {
        if self.count == self.slots.as_deref().map_or(0, <[_]>::len) {
            let mut slots = owner.slice(self.count.max(1) * 4)?;
            for (index, slot) in slots[..self.count].iter_mut().enumerate() {
                *slot = self.slot(index).and_then(Option::take);
            }
            (self.slots, self.first) = (Some(slots), 0);
        }
        *self.slot(self.count)? = Some(page);
        self.count += 1;
        Some(())
    }

    /// Makes room for `len` more bytes. Returns whether it could.
    #[inline]
    pub(super) fn reserve(&mut self, owner: &O, len: usize, urgency: Urgency) -> bool {
        while self.spare() < len {
            let page = owner.page(urgency);
            if page.and_then(|page| self.add_page(owner, page)).is_none() {
                return false;
            }
        }
        true
    }

    /// Up to `len` bytes from `offset` on; fewer where a page ends.
    #[inline]
    pub(super) fn piece(&self, offset: usize, len: usize) -> &[u8] {
        let (at, slots) = (self.start + offset, self.slots.as_deref().unwrap_or(&[]));
        match slots.get((self.first + at / PAGE) & slots.len().wrapping_sub(1)) {
            Some(Some(page)) => &page[at % PAGE..][..len.min(PAGE - at % PAGE)],
            _ => &[],
        }
    }

    /// As [`Self::piece`]. It may lie in the spare room.
    #[inline]
    pub(super) fn piece_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        let at = self.start + offset;
        match self.slot(at / PAGE) {
            Some(Some(page)) => &mut page[at % PAGE..][..len.min(PAGE - at % PAGE)],
            _ => &mut [],
        }
    }

    /// The word at `offset`, in a buffer that is only used in whole words.
    #[inline]
    pub(super) fn word(&self, offset: usize) -> u64 {
        let word = self.piece(offset, WORD).first_chunk();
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
        self.remove(0);
    }

    /// Removes the first `len` bytes.
    #[inline(always)]
    pub(super) fn remove(&mut self, len: usize) {
        let len = len.min(self.len);
        self.len -= len;
        self.start = if self.len == 0 { 0 } else { self.start + len };
        if self.start >= PAGE || self.spare() > MOST_SPARE {
            self.recycle();
        }
    }

    /// Moves the pages before the start to the end, since a new page costs more than filling it.
    #[inline(never)]
    fn recycle(&mut self) {
        for _ in 0..self.start / PAGE {
            let page = self.slot(0).and_then(Option::take);
            self.first += 1;
            if let Some(last) = self.slot(self.count - 1) {
                *last = page;
            }
        }
        self.start %= PAGE;
        self.free_spare(MOST_SPARE);
    }

    fn free_spare(&mut self, kept: usize) {
        while self.spare() > kept {
            self.count -= 1;
            drop(self.slot(self.count).and_then(Option::take));
        }
    }

    fn has_large_index(&self) -> bool {
        self.len == 0 && self.slots.as_ref().is_some_and(|it| it.len() > KEPT_SLOTS)
    }

    /// Whether [`Self::trim`] would free anything.
    #[inline]
    pub(super) fn has_excess(&self) -> bool {
        self.spare() > PAGE || self.has_large_index()
    }

    /// Frees the spare pages. One stays, so that small messages allocate nothing.
    pub(super) fn trim(&mut self) {
        self.free_spare(PAGE);
        if self.has_large_index() {
            *self = Self::new();
        }
    }
}

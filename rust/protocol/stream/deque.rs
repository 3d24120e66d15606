// SPDX-License-Identifier: GPL-2.0

//! A first-in, first-out queue with a fixed capacity.

use super::Memory;

pub(super) struct Deque<M: Memory, T> {
    items: M::Array<T>,
    first: usize,
    len: usize,
}

impl<M: Memory, T: Copy> Deque<M, T> {
    pub(super) fn new(capacity: usize, filler: T) -> Option<Self> {
        Some(Self {
            items: M::array(capacity, filler)?,
            first: 0,
            len: 0,
        })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        let index = self.first.wrapping_add(offset);
        index.checked_sub(self.items.len()).unwrap_or(index)
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&T> {
        self.items.get(self.first).filter(|_| self.len != 0)
    }

    /// The item that is `offset` places behind the first.
    #[inline]
    pub(super) fn get(&self, offset: usize) -> Option<&T> {
        (offset < self.len).then(|| &self.items[self.index(offset)])
    }

    /// Adds an item at the back. The queue must not be full.
    #[inline(always)]
    pub(super) fn push(&mut self, item: T) {
        debug_assert!(self.len < self.items.len());
        let index = self.index(self.len);
        self.items[index] = item;
        self.len += 1;
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<&T> {
        self.len = self.len.checked_sub(1)?;
        let first = self.first;
        self.first = self.index(1);
        self.items.get(first)
    }
}

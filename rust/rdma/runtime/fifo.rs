// SPDX-License-Identifier: GPL-2.0

//! A first-in, first-out queue of a fixed size, which never allocates after it is made. Its memory is
//! from kmalloc, so it can be dropped in any context.

use super::CauseResult;
use kernel::prelude::*;

pub(crate) struct Fifo<T> {
    items: KVec<Option<T>>,
    first: usize,
    len: usize,
}

impl<T> Fifo<T> {
    pub(crate) fn new(capacity: usize) -> CauseResult<Self> {
        let mut items = KVec::with_capacity(capacity, GFP_KERNEL)?;
        for _ in 0..capacity {
            items.push(None, GFP_KERNEL)?;
        }
        Ok(Self {
            items,
            first: 0,
            len: 0,
        })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        let index = self.first + offset;
        index.checked_sub(self.items.len()).unwrap_or(index)
    }

    /// Gives `item` back if the queue is full.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> Result<(), T> {
        if self.len == self.items.len() {
            return Err(item);
        }
        let index = self.index(self.len);
        self.items[index] = Some(item);
        self.len += 1;
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let item = self.items.get_mut(self.first)?.take()?;
        (self.first, self.len) = (self.index(1), self.len - 1);
        Some(item)
    }

    #[inline]
    pub(crate) fn oldest(&mut self) -> Option<&mut T> {
        self.items.get_mut(self.first)?.as_mut()
    }

    #[inline]
    pub(crate) fn newest(&mut self) -> Option<&mut T> {
        let index = self.index(self.len.checked_sub(1)?);
        self.items[index].as_mut()
    }

    /// The items, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|offset| self.items[self.index(offset)].as_ref())
    }
}

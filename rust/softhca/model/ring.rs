// SPDX-License-Identifier: GPL-2.0

//! FIFO queues of fixed capacity, which allocate only when they are created.

use crate::bus::Bus;
use crate::error::{Error, Result};
use crate::{owner::Owner, table::slot_count};

pub(crate) struct Ring<B: Bus, T> {
    slots: B::Array<Option<T>>,
    head: usize,
    len: usize,
}

impl<B: Bus, T> Ring<B, T> {
    pub(crate) fn new(owner: Owner, capacity: usize) -> Result<Self> {
        Ok(Self {
            slots: B::new_array(owner, capacity)?,
            head: 0,
            len: 0,
        })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The slot `index` places after the head. `index` must not exceed the capacity.
    fn after_head(&self, index: usize) -> usize {
        let slot = self.head + index;
        slot.checked_sub(self.capacity()).unwrap_or(slot)
    }

    fn slot(&self, index: usize) -> Option<usize> {
        (index < self.len).then(|| self.after_head(index))
    }

    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        self.slots[self.slot(index)?].as_ref()
    }

    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        let slot = self.slot(index)?;
        self.slots[slot].as_mut()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    /// Fails if the ring is full.
    pub(crate) fn push(&mut self, item: T) -> Result {
        if self.len == self.capacity() {
            return Err(Error::NoMemory);
        }
        let slot = self.after_head(self.len);
        self.slots[slot] = Some(item);
        self.len += 1;
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let slot = self.slot(0)?;
        self.head = self.after_head(1);
        self.len -= 1;
        self.slots[slot].take()
    }

    /// Removes the oldest `count` items at once. They stay in their slots until those are reused.
    pub(crate) fn skip(&mut self, count: usize) {
        let count = count.min(self.len);
        self.head = self.after_head(count);
        self.len -= count;
    }

    pub(crate) fn clear(&mut self) {
        self.skip(self.len);
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(item) = self.pop().filter(&keep) {
                // The pop has made room.
                let _ = self.push(item);
            }
        }
    }
}

/// The IDs of a table's objects that have work to do, oldest first. Each ID appears at most once.
///
/// `EACH` is the table's limit per owner, so adding an ID never fails.
pub(crate) struct IdQueue<B: Bus, const EACH: u32> {
    ids: Ring<B, u32>,
    /// For each slot of the table, whether its object is in `ids`.
    listed: B::Array<bool>,
}

impl<B: Bus, const EACH: u32> IdQueue<B, EACH> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            ids: Ring::new(Owner::Kernel, slot_count(EACH))?,
            listed: B::new_array(Owner::Kernel, slot_count(EACH))?,
        })
    }

    /// Returns whether `id` was listed before.
    fn set_listed(&mut self, id: u32, listed: bool) -> bool {
        let slot = id as usize % slot_count(EACH);
        core::mem::replace(&mut self.listed[slot], listed)
    }

    pub(crate) fn add(&mut self, id: u32) {
        if !self.set_listed(id, true) {
            let _ = self.ids.push(id);
        }
    }

    /// `id` must be that of an object which is in the table, or has just left it.
    pub(crate) fn remove(&mut self, id: u32) {
        if self.set_listed(id, false) {
            self.ids.retain(|&listed| listed != id);
        }
    }

    pub(crate) fn pop(&mut self) -> Option<u32> {
        let id = self.ids.pop()?;
        self.set_listed(id, false);
        Some(id)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }
}

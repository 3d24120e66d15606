// SPDX-License-Identifier: GPL-2.0

//! FIFO queues of fixed capacity, which allocate only when they are created.

use crate::bus::Bus;
use crate::error::{Error, Result};

pub(crate) struct Ring<B: Bus, T> {
    slots: B::Array<Option<T>>,
    head: usize,
    len: usize,
}

impl<B: Bus, T> Ring<B, T> {
    pub(crate) fn new(capacity: usize) -> Result<Self> {
        Ok(Self {
            slots: B::new_array(capacity)?,
            head: 0,
            len: 0,
        })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.slots.len()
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

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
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

    pub(crate) fn clear(&mut self) {
        while self.pop().is_some() {}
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

/// The IDs of the objects that have work to do, oldest first. Each ID appears at most once.
pub(crate) struct IdQueue<B: Bus>(Ring<B, u32>);

impl<B: Bus> IdQueue<B> {
    /// `objects` is the most objects that can exist at once, so adding an ID never fails.
    pub(crate) fn new(objects: u32) -> Result<Self> {
        Ring::new(objects as usize).map(Self)
    }

    pub(crate) fn add(&mut self, id: u32) {
        if !self.0.iter().any(|&listed| listed == id) {
            let _ = self.0.push(id);
        }
    }

    pub(crate) fn remove(&mut self, id: u32) {
        self.0.retain(|&listed| listed != id);
    }

    pub(crate) fn pop(&mut self) -> Option<u32> {
        self.0.pop()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A table that finds objects by their 24-bit ID.

use crate::{bus::Bus, error::Result};
use core::ops::Range;

/// A QP's ID is also its QP number, where 0, 1 and 0xffffff are reserved.
const IDS: Range<u32> = 0x10..0xff_ffff;

/// An object and its ID.
type Entry<B, T> = (u32, <B as Bus>::Box<T>);

/// IDs count up from a fixed start, so the ID of a removed object is not reused for a long time.
pub(crate) struct Table<B: Bus, T, const CAPACITY: u32> {
    slots: B::Array<Option<Entry<B, T>>>,
    next_id: u32,
}

impl<B: Bus, T, const CAPACITY: u32> Table<B, T, CAPACITY> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            slots: B::new_array(CAPACITY as usize)?,
            next_id: IDS.start,
        })
    }

    fn slot(id: u32) -> usize {
        (id % CAPACITY) as usize
    }

    /// Returns the new ID. A full table returns `object` to the caller, since freeing it may sleep.
    pub(crate) fn insert(&mut self, object: B::Box<T>) -> Result<u32, B::Box<T>> {
        let mut ids = Iterator::chain(self.next_id..IDS.end, IDS).take(2 * self.slots.len());
        let Some(id) = ids.find(|&id| self.slots[Self::slot(id)].is_none()) else {
            return Err(object);
        };
        let slot = Self::slot(id);
        self.slots[slot] = Some((id, object));
        self.next_id = id + 1;
        Ok(id)
    }

    pub(crate) fn remove(&mut self, id: u32) -> Option<B::Box<T>> {
        let slot = Self::slot(id);
        Some(self.slots[slot].take_if(|entry| entry.0 == id)?.1)
    }

    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let (found, object) = self.slots[Self::slot(id)].as_ref()?;
        (*found == id).then_some(object)
    }

    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        let slot = Self::slot(id);
        let (found, object) = self.slots[slot].as_mut()?;
        (*found == id).then_some(object)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten().map(|entry| &mut *entry.1)
    }
}

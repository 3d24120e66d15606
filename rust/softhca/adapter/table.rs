// SPDX-License-Identifier: GPL-2.0

//! Objects by their 24-bit number.

use core::ops::Range;
use kernel::prelude::*;

/// QP numbers 0, 1 and 0xffffff mean something else.
const IDS: Range<u32> = 0x10..0xff_ffff;

pub(super) fn empty_slots<T>(count: usize) -> Result<KVVec<Option<T>>> {
    let mut slots = KVVec::with_capacity(count, GFP_KERNEL)?;
    for _ in 0..count {
        slots.push_within_capacity(None)?;
    }
    Ok(slots)
}

/// Numbers count up from a fixed start, so a stale one names nothing for a long time.
pub(crate) struct Table<T, const CAPACITY: u32> {
    slots: KVVec<Option<(u32, KBox<T>)>>,
    next_id: u32,
}

impl<T, const CAPACITY: u32> Table<T, CAPACITY> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            slots: empty_slots(CAPACITY as usize)?,
            next_id: IDS.start,
        })
    }

    fn slot(id: u32) -> usize {
        (id % CAPACITY) as usize
    }

    /// A full table gives `object` back, because freeing it may sleep.
    pub(crate) fn insert(&mut self, object: KBox<T>) -> Result<u32, KBox<T>> {
        let mut ids = Iterator::chain(self.next_id..IDS.end, IDS).take(2 * self.slots.len());
        let Some(id) = ids.find(|&id| self.slots[Self::slot(id)].is_none()) else {
            return Err(object);
        };
        let slot = Self::slot(id);
        self.slots[slot] = Some((id, object));
        self.next_id = id + 1;
        Ok(id)
    }

    pub(crate) fn remove(&mut self, id: u32) -> Option<KBox<T>> {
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

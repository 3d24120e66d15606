// SPDX-License-Identifier: GPL-2.0

//! A table that finds objects by their 24-bit ID.

use crate::owner::{Owner, Quota};
use crate::{bus::Bus, error::Result};
use core::ops::Range;

/// A QP's ID is also its QP number, where 0, 1 and 0xffffff are reserved.
const IDS: Range<u32> = 0x10..0xff_ffff;

/// The size of a table in which each owner may have `each` objects. No two of its objects have the
/// same ID modulo this size.
pub(crate) const fn slot_count(each: u32) -> usize {
    Owner::COUNT * each as usize
}

struct Entry<B: Bus, T> {
    id: u32,
    owner: Owner,
    object: B::Box<T>,
}

/// IDs count up from a fixed start, so the ID of a removed object is not reused for a long time.
pub(crate) struct Table<B: Bus, T, const EACH: u32> {
    slots: B::Array<Option<Entry<B, T>>>,
    quota: Quota<EACH>,
    next_id: u32,
}

impl<B: Bus, T, const EACH: u32> Table<B, T, EACH> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            slots: B::new_array(Owner::Kernel, slot_count(EACH))?,
            quota: Quota::default(),
            next_id: IDS.start,
        })
    }

    fn slot(id: u32) -> usize {
        id as usize % slot_count(EACH)
    }

    /// Returns the new ID. If `owner` has its share, returns `object` to the caller, since freeing
    /// it may sleep.
    pub(crate) fn insert(&mut self, owner: Owner, object: B::Box<T>) -> Result<u32, B::Box<T>> {
        let mut ids = Iterator::chain(self.next_id..IDS.end, IDS).take(2 * self.slots.len());
        let free = ids.find(|&id| self.slots[Self::slot(id)].is_none());
        let Some(id) = free.filter(|_| self.quota.take(owner)) else {
            return Err(object);
        };
        self.slots[Self::slot(id)] = Some(Entry { id, owner, object });
        self.next_id = id + 1;
        Ok(id)
    }

    pub(crate) fn remove(&mut self, id: u32) -> Option<B::Box<T>> {
        let entry = self.slots[Self::slot(id)].take_if(|entry| entry.id == id)?;
        self.quota.give_back(entry.owner);
        Some(entry.object)
    }

    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let entry = self.slots[Self::slot(id)].as_ref()?;
        (entry.id == id).then_some(&entry.object)
    }

    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        let entry = self.slots[Self::slot(id)].as_mut()?;
        (entry.id == id).then_some(&mut entry.object)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|entry| &*entry.object)
    }
}

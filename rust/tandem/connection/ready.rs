// SPDX-License-Identifier: GPL-2.0

//! The set of an endpoint's connections that have work for its worker.

use kernel::sync::atomic::{Atomic, Full, Relaxed};

/// Each connection of an endpoint has a slot number below this.
pub(crate) const SLOTS: usize = 320;
const BITS: usize = u64::BITS as usize;

/// One bit for each slot. It needs no lock and no allocation, so any context can add to it.
pub(crate) struct ReadySet([Atomic<u64>; SLOTS / BITS]);

impl ReadySet {
    pub(super) const fn new() -> Self {
        Self([const { Atomic::new(0) }; SLOTS / BITS])
    }

    pub(crate) fn insert(&self, slot: usize) {
        let Some(word) = self.0.get(slot / BITS) else {
            return;
        };
        let mut old = word.load(Relaxed);
        while let Err(current) = word.cmpxchg(old, old | 1 << (slot % BITS), Full) {
            old = current;
        }
    }

    /// Empties the set, and returns the slots that were in it.
    pub(crate) fn take(&self) -> Slots {
        Slots(self.0.each_ref().map(|word| word.xchg(0, Full)))
    }
}

/// The slots taken from a [`ReadySet`], lowest first.
pub(crate) struct Slots([u64; SLOTS / BITS]);

impl Iterator for Slots {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let index = self.0.iter().position(|&word| word != 0)?;
        let bit = self.0[index].trailing_zeros() as usize;
        self.0[index] &= !(1 << bit);
        Some(index * BITS + bit)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The entries of a completion queue.

use crate::bus::Bus;
use crate::completion::Completion;
use crate::error::{require, Result};
use crate::{limits::Limits, owner::Owner, ring::Ring};
use core::mem::{swap, take};

/// The most entries that one step of a sweep looks at.
pub const SWEEP_BATCH: usize = 256;
/// The most completions that a CQ can hold while it grows. They are all moved in one call.
pub const MAX_MOVED: usize = 16384;

/// The memory of a completion queue.
///
/// A *sweep* removes unwanted entries in steps, between which the queue stays in use. It goes from
/// the newest entry to the oldest, and moves those that stay towards the tail. So `slots` holds, in
/// order, `unswept` entries, `gap` empty slots, and the other entries.
pub struct CqBuffer<B: Bus> {
    slots: Ring<B, Option<Completion>>,
    unswept: usize,
    /// Zero if `unswept` is zero.
    gap: usize,
}

impl<B: Bus> CqBuffer<B> {
    /// Allocates room for exactly `entries` completions.
    pub fn new(owner: Owner, entries: u32, limits: &Limits) -> Result<Self> {
        let fits = (1..=limits.completions).contains(&entries);
        require(fits, "the CQ's size is outside the adapter's limits")?;
        let slots = Ring::new(owner, entries as usize)?;
        Ok(Self {
            slots,
            unswept: 0,
            gap: 0,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Fails if the queue is full.
    pub(super) fn push(&mut self, completion: Completion) -> Result {
        self.slots.push(Some(completion))
    }

    pub(super) fn pop(&mut self) -> Option<Completion> {
        let oldest = self.slots.pop()?;
        self.unswept = self.unswept.saturating_sub(1);
        self.close_gap();
        oldest
    }

    fn close_gap(&mut self) {
        if self.unswept == 0 {
            self.slots.skip(take(&mut self.gap));
        }
    }

    pub(super) fn is_sweeping(&self) -> bool {
        self.unswept > 0
    }

    /// Does one step of the current sweep, or of a new one.
    pub(super) fn sweep(&mut self, mut keep: impl FnMut(&Completion) -> bool) {
        if !self.is_sweeping() {
            self.unswept = self.slots.len();
        }
        for _ in 0..self.unswept.min(SWEEP_BATCH) {
            self.unswept -= 1;
            let entry = self.slots.get_mut(self.unswept).and_then(take);
            match (
                entry.filter(&mut keep),
                self.slots.get_mut(self.unswept + self.gap),
            ) {
                (Some(entry), Some(slot)) => *slot = Some(entry),
                _ => self.gap += 1,
            }
        }
        self.close_gap();
    }

    fn held(&self) -> usize {
        self.slots.len() - self.gap
    }

    /// A CQ never shrinks, since it could then overrun with work that is already posted.
    pub(super) fn must_grow(&self, entries: usize) -> Result<bool> {
        require(
            self.held() <= entries,
            "the CQ holds more than its new size",
        )?;
        Ok(entries > self.slots.capacity())
    }

    /// Moves the entries to the empty buffer `spare` and changes places with it, if that is larger.
    /// Returns the size.
    pub(super) fn resize(&mut self, spare: &mut Self) -> Result<usize> {
        if self.must_grow(spare.slots.capacity())? {
            require(
                self.held() <= MAX_MOVED,
                "the CQ holds more than 16384 completions: poll it first",
            )?;
            while let Some(completion) = self.pop() {
                spare.push(completion)?;
            }
            swap(self, spare);
        }
        Ok(self.slots.capacity())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Where a one-sided check's messages lie in the secondary's memory.
//!
//! Every region has the same slots, and messages take the slots of all regions in turn. A deep check
//! has several regions, because an adapter may not register more than [`MAX_MESSAGE`] bytes as one.

use crate::wire::{frame::padded, MAX_MESSAGE};

/// The most bytes in one RDMA READ or WRITE.
pub const MAX_PIECE: usize = 128 << 10;
const MAX_SLOTS: usize = 64;

/// The slots of one region, for one size of message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    size: usize,
    /// A power of two.
    slots: usize,
}

impl Layout {
    /// The layout for messages of `size` bytes.
    pub fn new(size: u32) -> Self {
        let size = size as usize;
        let stride = padded(size).next_power_of_two();
        let slots = (MAX_MESSAGE >> stride.trailing_zeros()).clamp(1, MAX_SLOTS);
        Self { size, slots }
    }

    /// The size of each message.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of slots in a region.
    #[inline]
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The size of a region: 1 to [`MAX_MESSAGE`] bytes.
    pub fn region_size(&self) -> usize {
        (self.slots * padded(self.size)).max(1)
    }

    /// How many READs or WRITEs it takes to move all slots of a region.
    pub fn depth_of_region(&self) -> usize {
        self.slots * self.size.div_ceil(MAX_PIECE).max(1)
    }

    /// How many regions a check of `count` messages needs, to have `depth` READs or WRITEs in flight.
    pub fn regions(&self, count: u64, depth: u16) -> usize {
        // Neither divisor is 0. Saying so keeps a panic out of the module.
        let (each, slots) = (self.depth_of_region().max(1), self.slots.max(1));
        let regions = usize::from(depth).div_ceil(each).max(1);
        match count {
            0 => regions,
            _ => count.div_ceil(slots as u64).min(regions as u64) as usize,
        }
    }

    /// Which of `regions` holds `message`, and at what offset.
    #[inline]
    pub fn locate(&self, message: u64, regions: usize) -> (usize, usize) {
        let region = (message >> self.slots.trailing_zeros()).checked_rem(regions as u64);
        let slot = message as usize & (self.slots - 1);
        (region.unwrap_or(0) as usize, slot * padded(self.size))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What the send ring and the receive ring have in common.

use crate::{memory::dma::Block, runtime::CauseResult};
use kernel::prelude::*;

/// The index `offset` places behind `first` in a ring of `len`. Neither is more than `len`.
#[inline(always)]
pub(super) fn wrap(first: usize, offset: usize, len: usize) -> usize {
    let index = first.wrapping_add(offset);
    index.min(index.wrapping_sub(len))
}

/// All the memory of a ring with entries of type `T`, not yet mapped. Allocating it needs no device.
pub(super) struct RingMemory<T> {
    /// Empty, with room for one entry for each block.
    pub(super) entries: KVVec<T>,
    pub(super) blocks: KVVec<Block>,
}

impl<T> RingMemory<T> {
    /// Allocates `count` zeroed buffers of `size` bytes.
    pub(super) fn new(count: usize, size: usize) -> CauseResult<Self> {
        let entries = KVVec::with_capacity(count, GFP_KERNEL)?;
        let mut blocks = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            blocks.push(Block::new(size)?, GFP_KERNEL)?;
        }
        Ok(Self { entries, blocks })
    }
}

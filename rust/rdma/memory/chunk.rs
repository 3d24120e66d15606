// SPDX-License-Identifier: GPL-2.0

//! Memory that its owner keeps while an adapter sends from it.

use super::dma::Block;
use crate::runtime::{During, Phrase, Result};
use core::ops::{Deref, DerefMut};
use kernel::{alloc::Flags, sync::Arc};

/// Physically contiguous bytes that can be sent without a copy; see [`crate::qp::Gather`].
///
/// A chunk belongs to no device, so it can be sent again on another. It can be dropped in any context,
/// and its memory then stays until no send needs it.
///
/// An adapter only reads a chunk. If you change bytes before the peer has them, the peer gets either
/// the old or the new value of each.
///
/// # Invariants
///
/// Other references to `block` only keep it allocated, for an adapter to read.
pub struct Chunk {
    pub(crate) block: Arc<Block>,
}

impl Chunk {
    /// Allocates `len` zeros. It sleeps if `flags` allow that.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`](crate::Cause::Limit) if `len` is 0 or more than [`crate::qp::MAX_MESSAGE_SIZE`].
    /// - [`Cause::Errno`](crate::Cause::Errno) if memory runs out. Above 32 KiB, that can happen on a
    ///   machine whose memory is only fragmented.
    pub fn new(len: usize, flags: Flags) -> Result<Self> {
        const STEP: Phrase = phrase!("allocating a chunk");
        let block = Block::with_flags(len, flags).during(STEP)?;
        // INVARIANT: There is no other reference yet.
        Ok(Self {
            block: Arc::new(block, flags).during(STEP)?,
        })
    }
}

impl Deref for Chunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: The block is allocated, and by the type invariant only `self` writes to them.
        unsafe { &*self.block.bytes() }
    }
}

impl DerefMut for Chunk {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: The block is allocated, and by the type invariant no other reference to its bytes exists.
        // An adapter may be reading them, which no Rust code can observe.
        unsafe { &mut *self.block.bytes() }
    }
}

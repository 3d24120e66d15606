// SPDX-License-Identifier: GPL-2.0

//! The memory under a channel's two rings.

use crate::stream::Memory;
use core::ops::{Deref, DerefMut};

/// The allocator of a channel's data.
pub trait Buffers: Memory {
    /// Memory that an adapter can send from.
    type Chunk: DerefMut<Target = [u8]>;
    /// A received frame that can be kept.
    type Frame: Deref<Target = [u8]> + Clone + 'static;

    /// The size of a chunk: a whole number of words.
    const CHUNK: usize;

    /// `len` zeros, or `None` if memory is short.
    fn bytes(len: usize) -> Option<Self::Array<u8>>;

    /// The same, in chunks. Only the last can be shorter than [`Self::CHUNK`].
    fn chunks(len: usize) -> Option<Self::Array<Self::Chunk>>;
}

/// Bytes that need not be contiguous.
pub(super) trait Store {
    /// The bytes from `index` on, as far as they are contiguous.
    fn tail(&self, index: usize) -> Option<&[u8]>;

    fn tail_mut(&mut self, index: usize) -> Option<&mut [u8]>;
}

pub(super) struct Flat<M: Buffers>(pub(super) M::Array<u8>);

impl<M: Buffers> Store for Flat<M> {
    #[inline(always)]
    fn tail(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index..)
    }

    #[inline(always)]
    fn tail_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        self.0.get_mut(index..)
    }
}

pub(super) struct Chunks<M: Buffers>(pub(super) M::Array<M::Chunk>);

impl<M: Buffers> Chunks<M> {
    /// The chunk that has the byte `index`, and that byte's offset in it.
    #[inline(always)]
    pub(super) fn locate(&mut self, index: usize) -> Option<(&mut M::Chunk, usize)> {
        Some((self.0.get_mut(index / M::CHUNK)?, index % M::CHUNK))
    }
}

impl<M: Buffers> Store for Chunks<M> {
    #[inline(always)]
    fn tail(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index / M::CHUNK)?.get(index % M::CHUNK..)
    }

    #[inline(always)]
    fn tail_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        let (chunk, start) = self.locate(index)?;
        chunk.get_mut(start..)
    }
}

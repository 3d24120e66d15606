// SPDX-License-Identifier: GPL-2.0

//! What the model needs from the machine that it runs on.

use crate::error::{Denied, Result};
use crate::owner::Owner;
use core::ops::{Deref, DerefMut};

/// A range of DMA addresses that a consumer has given to the adapter.
///
/// The model can only copy such a value or make an empty one, so it cannot name other memory.
pub trait DmaBuffer: Copy + Default {
    /// The address of the first byte.
    fn address(&self) -> u64;

    /// The length in bytes.
    fn size(&self) -> usize;
}

/// Memory access and allocation. The driver implements it for the kernel, and the tests for a
/// simulated machine.
pub trait Bus {
    /// The size of the CPU's pages.
    const PAGE_SIZE: usize;

    /// The memory of an SGE, or a page of a memory region.
    type DmaBuffer: DmaBuffer;
    /// Identifies a QP in upcalls and completions. The model only stores it.
    type QpHandle: Copy;
    /// Identifies a CQ in upcalls. The model only stores it.
    type CqHandle: Copy;
    /// Identifies an SRQ in upcalls. The model only stores it.
    type SrqHandle: Copy;
    /// Keeps a program's pages in memory. Each has [`Self::PAGE_SIZE`] bytes.
    type PinnedPages: Deref<Target = [Self::DmaBuffer]>;
    /// Owns a QP, a CQ, an SRQ or a memory region. The caller allocates and frees these.
    type Box<T>: DerefMut<Target = T>;
    /// Owns an array of fixed length.
    type Array<T>: DerefMut<Target = [T]>;

    /// Allocates an array of `len` default values, and charges it to `owner`. Only constructors
    /// call this, so it may sleep.
    fn new_array<T: Default>(owner: Owner, len: usize) -> Result<Self::Array<T>>;

    /// Fills `to` from `offset` in `buffer`. Fails if the bus cannot reach those bytes.
    fn read(&self, buffer: &Self::DmaBuffer, offset: usize, to: &mut [u8]) -> Result<(), Denied>;

    /// Copies `from` to `offset` in `buffer`. Fails if the bus cannot reach those bytes.
    fn write(&self, buffer: &Self::DmaBuffer, offset: usize, from: &[u8]) -> Result<(), Denied>;
}

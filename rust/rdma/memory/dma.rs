// SPDX-License-Identifier: GPL-2.0

//! Memory that an adapter reads or writes, and its DMA mappings.

use crate::runtime::{Cause, CauseResult};
use core::{
    ops::Range,
    ptr::{self, NonNull},
};
use kernel::{alloc::Flags, dma::DataDirection, prelude::*};
use rdma_support::compat::zeroed_vec;
use rdma_sys::{self as sys, dma_data_direction};

/// The largest message that a queue pair can send or receive, in bytes.
pub const MAX_MESSAGE_SIZE: usize = 1 << 20;

/// Zeroed, physically contiguous memory. It gives out only raw pointers, because an adapter may be
/// accessing it.
///
/// # Invariants
///
/// `start` points to a `kmalloc` allocation of `len` bytes, which `self` owns.
pub(crate) struct Block {
    start: NonNull<u8>,
    len: usize,
}

impl Block {
    /// Fails instead of calling the OOM killer, because a peer can cause many of these allocations.
    pub(crate) fn new(len: usize) -> CauseResult<Self> {
        // SAFETY: The function has no requirements.
        let start = unsafe { sys::kzalloc_mayfail(len) };
        // INVARIANT: Allocated above.
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(ENOMEM)?,
            len,
        })
    }

    /// Allocates with the caller's `flags`. `len` is 1 to [`MAX_MESSAGE_SIZE`].
    pub(crate) fn with_flags(len: usize, flags: Flags) -> CauseResult<Self> {
        Cause::limit(phrase!("bytes"), len, 1..=MAX_MESSAGE_SIZE)?;
        let bytes: KVec<u8> = zeroed_vec(len, flags)?;
        // INVARIANT: A `KVec` that is not empty comes from `kmalloc`.
        Ok(Self {
            start: NonNull::new(bytes.into_raw_parts().0).ok_or(ENOMEM)?,
            len,
        })
    }

    #[inline]
    pub(crate) fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len)
    }
}

// SAFETY: The allocation may be used from any thread, and a block gives out only raw pointers.
unsafe impl Send for Block {}
// SAFETY: As above.
unsafe impl Sync for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `self` owns this `kmalloc` allocation, by the type invariant.
        unsafe { sys::kfree(self.start.as_ptr().cast()) };
    }
}

/// A streaming DMA mapping of a [`Block`].
///
/// # Invariants
///
/// `len` bytes are mapped at `address` for `device`. The memory and the device outlive `self`.
pub(crate) struct Mapping {
    address: u64,
    len: usize,
    device: *mut sys::ib_device,
    direction: dma_data_direction,
    /// Not if the machine is coherent and the mapping is not bounced.
    needs_sync: bool,
}

impl Mapping {
    /// Maps `block`. The memory starts out synced for the adapter.
    ///
    /// # Safety
    ///
    /// The result is dropped before `block`, while `device` is still registered, and only after the
    /// adapter has stopped using the mapping.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        block: &Block,
        direction: DataDirection,
    ) -> CauseResult<Self> {
        // SAFETY: By this function's requirements.
        unsafe { Self::of_range(device, block, 0..block.len, direction) }
    }

    /// Maps part of `block`.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`], and `range` lies in `block`.
    #[inline]
    pub(crate) unsafe fn of_range(
        device: *mut sys::ib_device,
        block: &Block,
        range: Range<usize>,
        direction: DataDirection,
    ) -> CauseResult<Self> {
        let (direction, len) = (direction.into(), range.len());
        let start = block.start.as_ptr().wrapping_add(range.start).cast();
        // SAFETY: The device is registered.
        let largest = unsafe { sys::ib_dma_max_mapping_size(device) };
        Cause::limit(phrase!("bytes in one DMA mapping"), len, 0..=largest)?;
        // SAFETY: The device is registered, and kmalloc memory can be mapped.
        let address = unsafe { sys::ib_dma_map_single(device, start, len, direction) };
        // SAFETY: As above.
        if unsafe { sys::ib_dma_mapping_error(device, address) } != 0 {
            return Err(ENOMEM.into());
        }
        // SAFETY: The device is registered, and has mapped `address`.
        let needs_sync = unsafe { sys::ib_dma_need_sync(device, address) };
        // INVARIANT: Mapped above, and by this function's requirements.
        Ok(Self {
            address,
            len,
            device,
            direction,
            needs_sync,
        })
    }

    /// The address for the adapter.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// Whether mapping and syncing cost the CPU something for each byte.
    #[inline]
    pub(crate) fn needs_sync(&self) -> bool {
        self.needs_sync
    }

    /// The DMA address and length of `len` bytes at `offset`, cut off at the end of the mapping.
    /// `None` if nothing is left.
    #[inline(never)]
    fn part(&self, offset: usize, len: usize) -> Option<(u64, usize)> {
        let len = len.min(self.len.checked_sub(offset)?);
        (len != 0).then(|| (self.address + offset as u64, len))
    }

    /// Syncs `len` bytes at `offset` for the CPU.
    ///
    /// # Safety
    ///
    /// No reference to those bytes exists, because the sync may copy a bounce buffer over them.
    #[inline(always)]
    pub(crate) unsafe fn for_cpu(&self, offset: usize, len: usize) {
        if let Some(Some((address, len))) = self.needs_sync.then(|| self.part(offset, len)) {
            // SAFETY: The range is mapped, by the type invariant.
            unsafe { sys::ib_dma_sync_single_for_cpu(self.device, address, len, self.direction) };
        }
    }

    /// Syncs `len` bytes at `offset` for the adapter.
    #[inline(always)]
    pub(crate) fn for_device(&self, offset: usize, len: usize) {
        if let Some(Some((address, len))) = self.needs_sync.then(|| self.part(offset, len)) {
            // SAFETY: The range is mapped, by the type invariant.
            unsafe {
                sys::ib_dma_sync_single_for_device(self.device, address, len, self.direction)
            };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: The range is mapped, by the type invariant. The unmap does not sync, so it does
        // not write to memory that its owner may be using while the device is removed.
        unsafe { sys::ib_dma_unmap_unsynced(self.device, self.address, self.len, self.direction) };
    }
}

/// One buffer of a send or receive ring. Fields drop in order: the memory is unmapped before it is
/// freed.
pub(crate) struct DmaBuffer {
    mapping: Mapping,
    block: Block,
}

impl DmaBuffer {
    /// # Safety
    ///
    /// The result is dropped while `device` is registered, and not while it is posted.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        block: Block,
        direction: DataDirection,
    ) -> CauseResult<Self> {
        // SAFETY: By this function's requirements, and the order of the fields.
        let mapping = unsafe { Mapping::new(device, &block, direction) }?;
        Ok(Self { mapping, block })
    }

    /// Exchanges the memory and its mapping with `block` and `mapping`.
    ///
    /// # Safety
    ///
    /// `mapping` maps all of `block`, for the same device and direction as `self`. Neither is posted.
    pub(crate) unsafe fn swap(&mut self, block: &mut Block, mapping: &mut Mapping) {
        core::mem::swap(&mut self.block, block);
        core::mem::swap(&mut self.mapping, mapping);
    }

    /// One byte, for READs whose data nobody wants.
    ///
    /// # Safety
    ///
    /// As for [`Self::new`].
    pub(crate) unsafe fn sink(device: *mut sys::ib_device) -> CauseResult<Self> {
        // SAFETY: By this function's requirements.
        unsafe { Self::new(device, Block::new(1)?, DataDirection::FromDevice) }
    }

    /// The address for the adapter.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.mapping.address
    }

    /// The address for an inline send, which the driver copies with the CPU.
    #[inline]
    pub(crate) fn cpu_address(&self) -> u64 {
        self.block.start.as_ptr().expose_provenance() as u64
    }

    /// Syncs up to `len` bytes for the CPU, and returns the whole buffer. The pointer may be used
    /// while the buffer is not posted, until the next call.
    #[inline]
    pub(crate) fn for_cpu(&mut self, len: usize) -> *mut [u8] {
        // SAFETY: The pointer from the previous call may no longer be used, so no reference exists.
        unsafe { self.mapping.for_cpu(0, len) };
        self.block.bytes()
    }

    /// Syncs up to `len` bytes for the adapter.
    #[inline]
    pub(crate) fn for_device(&mut self, len: usize) {
        self.mapping.for_device(0, len);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Memory that an adapter reads or writes.

use crate::error::Outcome;
use core::ptr::NonNull;
use kernel::{alloc::flags::__GFP_NOWARN, prelude::*};
use rdma_sys::{self as sys, dma_data_direction};

/// Zeroed memory from the linear map, and its DMA mapping.
///
/// # Invariants
///
/// `memory` is a leaked `KVec` of `len` bytes and `capacity`, mapped at `address` for `device`, which
/// outlives `self`.
pub(crate) struct DmaBuffer {
    memory: NonNull<u8>,
    len: usize,
    capacity: usize,
    address: u64,
    device: *mut sys::ib_device,
    direction: dma_data_direction,
}

impl DmaBuffer {
    /// # Safety
    ///
    /// The result is dropped while `device` is registered, and not while it is posted.
    pub(crate) unsafe fn new(
        device: *mut sys::ib_device,
        len: usize,
        direction: dma_data_direction,
    ) -> Outcome<Self> {
        let mut memory = KVec::<u8>::zeroed(len, GFP_KERNEL | __GFP_NOWARN)?;
        // SAFETY: The device is registered, and kmalloc memory can be mapped.
        let address =
            unsafe { sys::ib_dma_map_single(device, memory.as_mut_ptr().cast(), len, direction) };
        // SAFETY: As above.
        if unsafe { sys::ib_dma_mapping_error(device, address) } != 0 {
            return Err(ENOMEM.into());
        }
        let (memory, len, capacity) = memory.into_raw_parts();
        // INVARIANT: Allocated and mapped above.
        Ok(Self {
            // SAFETY: A vector's pointer is never null.
            memory: unsafe { NonNull::new_unchecked(memory) },
            len,
            capacity,
            address,
            device,
            direction,
        })
    }

    /// The address for the adapter.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// The address for an inline send, which the driver copies with the CPU.
    #[inline]
    pub(crate) fn cpu_address(&self) -> u64 {
        self.memory.as_ptr().expose_provenance() as u64
    }

    /// Takes back up to `len` bytes that the adapter had. The result is the whole buffer, which may
    /// be used while it is not posted.
    #[inline]
    pub(crate) fn for_cpu(&mut self, len: usize) -> *mut [u8] {
        let len = len.min(self.len);
        if len != 0 {
            // SAFETY: The range is mapped, by the type invariant.
            unsafe {
                sys::ib_dma_sync_single_for_cpu(self.device, self.address, len, self.direction)
            };
        }
        core::ptr::slice_from_raw_parts_mut(self.memory.as_ptr(), self.len)
    }

    /// Hands up to `len` bytes to the adapter.
    #[inline]
    pub(crate) fn for_device(&mut self, len: usize) {
        let len = len.min(self.len);
        if len != 0 {
            // SAFETY: The range is mapped, by the type invariant.
            unsafe {
                sys::ib_dma_sync_single_for_device(self.device, self.address, len, self.direction)
            };
        }
    }
}

impl Drop for DmaBuffer {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, this undoes what `new` did.
        unsafe {
            sys::ib_dma_unmap_single(self.device, self.address, self.len, self.direction);
            drop(KVec::from_raw_parts(
                self.memory.as_ptr(),
                self.len,
                self.capacity,
            ));
        }
    }
}

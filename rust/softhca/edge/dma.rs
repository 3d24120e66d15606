// SPDX-License-Identifier: GPL-2.0

//! Memory access by DMA address.

use super::shim::{softhca_enable_dma, softhca_is_memory, BouncePool};
use core::ptr;
use kernel::{error::to_result, faux, page::PAGE_SIZE, prelude::*};
use rdma_sys::{self as c, copy_shared};

/// The `struct device` of an adapter's parent.
pub(super) fn raw_device(parent: &faux::Registration) -> *mut c::device {
    // A Rust `Device` is a transparent wrapper of it.
    let device: &kernel::device::Device<_> = parent.as_ref().as_ref();
    ptr::from_ref(device).cast_mut().cast()
}

/// What an adapter's DMA addresses mean.
#[derive(Clone, Copy)]
pub(crate) struct Bus {
    /// Without one, they are the CPU's.
    pool: Option<BouncePool>,
}

// SAFETY: The pool is the kernel's, and belongs to no thread.
unsafe impl Send for Bus {}

impl Bus {
    pub(super) const VIRTUAL: Self = Self { pool: None };

    /// Makes `parent` a DMA device that reaches nothing but swiotlb's bounce buffers.
    ///
    /// # Safety
    ///
    /// Nothing may be using `parent` for DMA yet.
    pub(super) unsafe fn strict(parent: &faux::Registration) -> Result<Self> {
        let mut pool = BouncePool {
            address: 0,
            memory: ptr::null_mut(),
            len: 0,
        };
        // SAFETY: A registered faux device is bound, its DMA settings are ours as the caller
        // promises, and `pool` is writable.
        let status = unsafe { softhca_enable_dma(raw_device(parent), &raw mut pool) };
        if status == ENODEV.to_errno() {
            pr_err!("dma=strict: boot the kernel with swiotlb=force\n");
        }
        to_result(status).map(|()| Self { pool: Some(pool) })
    }

    /// Where the CPU finds `len` bytes at `address`, if the bus reaches them all.
    fn translate(&self, address: u64, len: usize) -> Option<*mut u8> {
        let end = address.checked_add(len as u64)?;
        if let Some(pool) = self.pool {
            let offset = address.checked_sub(pool.address)?;
            let inside = end - pool.address <= pool.len as u64;
            return inside.then(|| pool.memory.wrapping_add(offset as usize));
        }
        let mut pages = (address & !(PAGE_SIZE as u64 - 1)..end).step_by(PAGE_SIZE);
        // SAFETY: It takes any number.
        let mapped = pages.all(|page| unsafe { softhca_is_memory(page) });
        mapped.then_some(address as *mut u8)
    }
}

/// A range of addresses from a consumer's work request or memory region.
///
/// # Invariants
///
/// Wherever its key makes the adapter treat it as DMA addresses and the bus reaches it, the
/// consumer lets the adapter access it until the request completes or the region is invalidated.
/// The adapter does not access it after that.
#[derive(Clone, Copy, Default)]
pub(crate) struct DmaBuffer {
    address: u64,
    len: u32,
}

impl DmaBuffer {
    /// # Safety
    ///
    /// A consumer must have handed this range to the adapter, under the rules of the verbs.
    pub(super) unsafe fn new(address: u64, len: u32) -> Self {
        // INVARIANT: Those rules are the invariant.
        Self { address, len }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    /// Where `len` bytes at `offset` are, if they are inside the buffer and `bus` reaches them.
    fn locate(&self, bus: &Bus, offset: usize, len: usize) -> Option<*mut u8> {
        offset.checked_add(len).filter(|&end| end <= self.len())?;
        bus.translate(self.address.checked_add(offset as u64)?, len)
    }

    pub(crate) fn read(&self, bus: &Bus, offset: usize, to: &mut [u8]) -> Result {
        let from = self.locate(bus, offset, to.len()).ok_or(EFAULT)?;
        // SAFETY: `from` is in the buffer and on the bus, so by the invariant we may read it. `to`
        // is the adapter's own memory. C copies, since a consumer may use a region meanwhile.
        unsafe { copy_shared(to.as_mut_ptr(), from, to.len()) };
        Ok(())
    }

    pub(crate) fn write(&self, bus: &Bus, offset: usize, from: &[u8]) -> Result {
        let to = self.locate(bus, offset, from.len()).ok_or(EFAULT)?;
        // SAFETY: `to` is in the buffer and on the bus, so by the invariant we may write it.
        // `from` is a packet, which no consumer can name.
        unsafe { copy_shared(to, from.as_ptr(), from.len()) };
        Ok(())
    }
}

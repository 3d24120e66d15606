// SPDX-License-Identifier: GPL-2.0

//! Memory access: by DMA address, and to a program's pinned pages.

use super::shim::{softhca_enable_dma, softhca_is_memory, BouncePool};
use core::ptr;
use kernel::{error::to_result, faux, page::PAGE_SIZE, prelude::*};
use rdma_support::compat::{faux_device, Io, SysMem};
use rdma_sys as c;
use softhca_model::{bus, error::Denied};

/// The `struct device` of an adapter's parent.
pub(super) fn raw_device(parent: &faux::Registration) -> *mut c::device {
    // A Rust `Device` is a transparent wrapper of `struct device`.
    ptr::from_ref(faux_device(parent)).cast_mut().cast()
}

/// The memory that an adapter can reach, and how DMA addresses map to it.
#[derive(Clone, Copy)]
pub(super) struct DmaSpace {
    /// swiotlb's pool. If `None`, a DMA address is a CPU address in the linear map.
    pool: Option<BouncePool>,
}

// SAFETY: Any thread may access swiotlb's pool.
unsafe impl Send for DmaSpace {}

impl DmaSpace {
    pub(super) const VIRTUAL: Self = Self { pool: None };

    /// Makes `parent` a DMA device that can reach only swiotlb's bounce buffers.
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
        // SAFETY: A registered faux device is bound, the caller guarantees that nothing uses its
        // DMA settings, and `pool` is writable.
        let status = unsafe { softhca_enable_dma(raw_device(parent), &raw mut pool) };
        if status == ENODEV.to_errno() {
            pr_err!("dma=strict: boot the kernel with swiotlb=force\n");
        }
        to_result(status).map(|()| Self { pool: Some(pool) })
    }

    /// The CPU address of `len` bytes at `address`, if the adapter can reach them all.
    fn translate(&self, address: u64, len: usize) -> Option<*mut u8> {
        let end = address.checked_add(len as u64)?;
        if let Some(pool) = self.pool {
            let offset = address.checked_sub(pool.address)?;
            let inside = end - pool.address <= pool.len as u64;
            return inside.then(|| pool.memory.wrapping_add(offset as usize));
        }
        let mut pages = (address & !(PAGE_SIZE as u64 - 1)..end).step_by(PAGE_SIZE);
        // SAFETY: `softhca_is_memory` accepts any address.
        let mapped = pages.all(|page| unsafe { softhca_is_memory(page) });
        mapped.then_some(address as *mut u8)
    }
}

/// What kind of addresses a [`DmaBuffer`] has.
#[derive(Clone, Copy, Default)]
enum Addresses {
    /// A program's. They only name a part of a region.
    #[default]
    User,
    /// DMA addresses, unless their key makes them a part of a region.
    Dma,
    /// Those of a pinned page, in the linear map.
    Pinned { writable: bool },
}

/// A range of addresses from a consumer's work request or memory region.
///
/// # Invariants
///
/// - If the range is one of DMA addresses, the consumer allows the adapter to access whatever part
///   is in its [`DmaSpace`]. That lasts until the request completes or the region is invalidated,
///   and the model makes no access after that.
/// - A pinned page stays pinned for as long as the model accesses it.
#[derive(Clone, Copy, Default)]
pub(super) struct DmaBuffer {
    address: u64,
    len: u32,
    kind: Addresses,
}

impl DmaBuffer {
    /// # Safety
    ///
    /// A consumer in the kernel must have passed this range to the adapter in a work request or a
    /// memory region.
    pub(super) unsafe fn new(address: u64, len: u32) -> Self {
        // INVARIANT: The verbs API requires this of a consumer that passes a range.
        Self {
            address,
            len,
            kind: Addresses::Dma,
        }
    }

    /// A range that a program has named. Every access to it fails.
    pub(super) fn user(address: u64, len: u32) -> Self {
        Self {
            address,
            len,
            kind: Addresses::User,
        }
    }

    /// # Safety
    ///
    /// `page` must stay pinned, for writing if `writable`, for as long as the model accesses it.
    pub(super) unsafe fn pinned(page: *mut u8, writable: bool) -> Self {
        // INVARIANT: The caller guarantees it.
        Self {
            address: page as u64,
            len: PAGE_SIZE as u32,
            kind: Addresses::Pinned { writable },
        }
    }

    /// The CPU address of `len` bytes at `offset`, if they are inside the buffer and the adapter
    /// may access them so.
    fn locate(
        &self,
        space: &DmaSpace,
        offset: usize,
        len: usize,
        write: bool,
    ) -> Option<*mut [u8]> {
        offset
            .checked_add(len)
            .filter(|&end| end <= self.len as usize)?;
        let address = self.address.checked_add(offset as u64)?;
        let start = match self.kind {
            Addresses::User => None,
            Addresses::Dma => space.translate(address, len),
            Addresses::Pinned { writable } => (writable || !write).then_some(address as *mut u8),
        };
        Some(ptr::slice_from_raw_parts_mut(start?, len))
    }

    pub(super) fn read(
        &self,
        space: &DmaSpace,
        offset: usize,
        to: &mut [u8],
    ) -> Result<(), Denied> {
        let from = self.locate(space, offset, to.len(), false).ok_or(Denied)?;
        // SAFETY: `locate` has returned `from`, so the type invariants allow the access.
        // `SysMem` allows the consumer to change the bytes meanwhile.
        unsafe { SysMem::new(from) }.copy_to_slice(to);
        Ok(())
    }

    pub(super) fn write(&self, space: &DmaSpace, offset: usize, from: &[u8]) -> Result<(), Denied> {
        let to = self.locate(space, offset, from.len(), true).ok_or(Denied)?;
        // SAFETY: `locate` has returned `to` for writing, so the type invariants allow the access.
        unsafe { SysMem::new(to) }.copy_from_slice(from);
        Ok(())
    }
}

impl bus::DmaBuffer for DmaBuffer {
    fn address(&self) -> u64 {
        self.address
    }

    fn size(&self) -> usize {
        self.len as usize
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Memory access. The adapter has no DMA device, so a DMA address is a kernel virtual address.

use super::shim::softhca_is_memory;
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_sys::copy_shared;

/// A range of addresses from a consumer's work request or memory region.
///
/// # Invariants
///
/// Wherever its key makes the adapter treat it as DMA addresses and it is in the linear map, the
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

    /// The address of `len` bytes at `offset`, if they are inside the buffer and the linear map.
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len());
        let end = end.and_then(|end| self.address.checked_add(end as u64));
        let (end, start) = (end.ok_or(EFAULT)?, self.address + offset as u64);
        let mut pages = (start & !(PAGE_SIZE as u64 - 1)..end).step_by(PAGE_SIZE);
        // SAFETY: It takes any number.
        let mapped = pages.all(|page| unsafe { softhca_is_memory(page) });
        mapped.then_some(start as *mut u8).ok_or(EFAULT)
    }

    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) -> Result {
        let from = self.locate(offset, to.len())?;
        // SAFETY: `from` is in the buffer and the linear map, so by the invariant we may read it.
        // `to` is the adapter's own memory. C copies, since a consumer may use a region meanwhile.
        unsafe { copy_shared(to.as_mut_ptr(), from, to.len()) };
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, from: &[u8]) -> Result {
        let to = self.locate(offset, from.len())?;
        // SAFETY: `to` is in the buffer and the linear map, so by the invariant we may write it.
        // `from` is a packet, which no consumer can name.
        unsafe { copy_shared(to, from.as_ptr(), from.len()) };
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Pinning a program's pages.
//!
//! `ib_umem` would also map them for DMA. With `dma=strict` that gives bounce buffers, which a
//! program has no way to sync.

use super::charge::Charge;
use super::dma::DmaBuffer;
use super::shim::{softhca_pin_pages, softhca_unpin_page};
use core::{ops::Deref, ptr};
use kernel::{
    alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN},
    page::PAGE_SIZE,
    prelude::*,
};
use softhca_model::bus::DmaBuffer as _;
use softhca_model::error::{require, Error, Result};

const CANNOT_PIN: Error =
    Error::BadAddress("the region is unmapped or read-only, or its file does not allow pinning");
/// The pages that one call pins.
const BATCH: usize = 32;

/// # Invariants
///
/// This value holds a pin on each of `pages`, for writing if `writable`.
pub(super) struct PinnedPages {
    pages: KVVec<DmaBuffer>,
    writable: bool,
    _charge: Charge,
}

impl PinnedPages {
    /// Pins the pages of `len` bytes at `start`, in the calling process.
    pub(super) fn new(start: u64, len: u64, writable: bool) -> Result<Self> {
        let end = start
            .checked_add(len)
            .and_then(|end| usize::try_from(end).ok());
        let end = end.ok_or(Error::Invalid("the region's addresses wrap around"))?;
        let first = start as usize / PAGE_SIZE;
        let count = end.div_ceil(PAGE_SIZE) - first;
        require(count > 0, "the region is empty")?;
        let charge = Charge::new(count)?;
        // INVARIANT: There is no page yet.
        let mut this = Self {
            pages: KVVec::with_capacity(count, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)
                .or(Err(Error::NoMemory))?,
            writable,
            _charge: charge,
        };
        while this.pages.len() < count {
            let done = this.pages.len();
            this.pin((first + done) * PAGE_SIZE, count - done)?;
        }
        Ok(this)
    }

    /// Appends at least one of the `count` pages at `start`. `pages` must have room for them all.
    fn pin(&mut self, start: usize, count: usize) -> Result {
        let mut addresses = [ptr::null_mut(); BATCH];
        let count = count.min(BATCH) as c_int;
        // SAFETY: `addresses` has room for `count` pointers.
        let status =
            unsafe { softhca_pin_pages(start, count, self.writable, addresses.as_mut_ptr()) };
        let pinned = match status {
            1.. => status as usize,
            _ if status == ENOMEM.to_errno() => return Err(Error::NoMemory),
            _ => return Err(CANNOT_PIN),
        };
        for &address in addresses.iter().take(pinned) {
            // SAFETY: The page stays pinned until `self` is dropped. The model keeps no copy of a
            // region's pages, and reaches them only through the region, which owns `self`.
            let page = unsafe { DmaBuffer::pinned(address, self.writable) };
            // INVARIANT: The page has just been pinned. The push cannot fail, as there is room.
            let _ = self.pages.push_within_capacity(page);
        }
        Ok(())
    }
}

impl Deref for PinnedPages {
    type Target = [DmaBuffer];

    fn deref(&self) -> &[DmaBuffer] {
        &self.pages
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        for page in &self.pages {
            // SAFETY: By the type invariant, this value holds such a pin.
            unsafe { softhca_unpin_page(page.address() as *mut u8, self.writable) };
        }
    }
}

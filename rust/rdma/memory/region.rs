// SPDX-License-Identifier: GPL-2.0

//! Fast-registered memory that a peer can be given access to.

use super::{dma::Mapping, ProtectionDomain, RawMemory, Remote};
use crate::runtime::{check_may_lock, Cause, CauseResult, During, Handle, Result};
use core::{ops::Range, ptr};
use kernel::{
    bindings,
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::Relaxed,
};
use rdma_support::compat::{Io, SysMem};
use rdma_sys as sys;

/// A whole number of pages, and small enough that a contiguous allocation nearly always succeeds.
const BLOCK_SIZE: usize = (32usize << 10).next_multiple_of(PAGE_SIZE);
/// The address at which peers see every region. The DMA address is not used, because on a software
/// adapter it is a kernel pointer.
pub(crate) const IOVA: u64 = 1 << 32;

/// Memory that a peer can read or write while it is exposed.
///
/// A peer can change the bytes at any time, so they can be copied but not borrowed. Dropping a
/// region ends remote access soon, but not at once. To learn when access has ended, use
/// [`crate::qp::SendQueue::revoke`].
///
/// # Invariants
///
/// `raw.mr` covers the first `size` bytes of the blocks. Every block but the last has `BLOCK_SIZE`
/// bytes. No reference to a block's bytes is ever created.
#[doc(alias = "ib_mr")]
pub struct Region {
    raw: Handle<RawMemory>,
    size: usize,
    key: u32,
    exposed: bool,
}

/// A key that the peer has invalidated. Pass it to [`Region::acknowledge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invalidation(pub(crate) u32);

impl Region {
    /// Allocates a zeroed region of `size` bytes, which is not yet exposed. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if `size` is 0 or above [`crate::Limits::region_size`].
    /// - [`Cause::Mismatch`] if the adapter lacks fast registration, or maps only part of the
    ///   memory.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    #[doc(alias = "ib_alloc_mr", alias = "ib_map_mr_sg")]
    pub fn new(pd: &ProtectionDomain, size: usize) -> Result<Self> {
        Self::allocate(pd, size).during(phrase!("allocating a memory region"))
    }

    fn allocate(pd: &ProtectionDomain, size: usize) -> CauseResult<Self> {
        let limits = pd.device().limits();
        let (limit, page_size) = (limits.region_size, limits.region_page_size);
        if limit == 0 {
            return Err(mismatch!("the adapter has no fast registration"));
        }
        Cause::limit(phrase!("bytes"), size, 1..=limit)?;
        let lengths = (0..size)
            .step_by(BLOCK_SIZE)
            .map(|start| BLOCK_SIZE.min(size - start));
        // kmalloc aligns a power-of-two size to that size, so each block is page-aligned.
        let whole_pages = |len: usize| len.max(PAGE_SIZE).next_power_of_two();
        let raw = RawMemory::new(pd, lengths.clone().map(whole_pages))?;
        let count = raw.blocks.len();
        let mut list = KVVec::from_elem(bindings::scatterlist::default(), count, GFP_KERNEL)?;
        // SAFETY: The list has `count` entries.
        unsafe { bindings::sg_init_table(list.as_mut_ptr(), count as c_uint) };

        let gate = pd.device().enter()?;
        raw.with_mappings(|mappings| {
            for ((entry, mapping), len) in list.iter_mut().zip(mappings).zip(lengths) {
                // SAFETY: `entry` is valid, and the call only sets two of its fields.
                unsafe { sys::sg_set_dma(entry, mapping.address(), len as c_uint) };
            }
        });
        let pages = size.div_ceil(page_size) as u32;
        // SAFETY: The PD stays allocated while the gate is held.
        let mr = unsafe { sys::ib_alloc_mr(pd.as_raw(&gate), sys::IB_MR_TYPE_MEM_REG, pages) };
        let mr = from_err_ptr(mr)?;
        raw.mr.store(mr, Relaxed);
        let (list, count) = (list.as_mut_ptr(), count as c_int);
        // SAFETY: While the gate is held, the MR and the mappings in the list stay valid.
        let mapped =
            unsafe { sys::ib_map_mr_sg(mr, list, count, ptr::null_mut(), page_size as c_uint) };
        to_result(mapped)?;
        // SAFETY: The MR stays valid while the gate is held, and nothing else uses it yet.
        let key = unsafe {
            let starts_a_page = (*mr).iova % page_size as u64 == 0;
            if mapped != count || (*mr).length != size as u64 || !starts_a_page {
                return Err(mismatch!("the adapter mapped only part of the region"));
            }
            (*mr).iova = IOVA;
            (*mr).rkey
        };
        drop(gate);
        // INVARIANT: Checked above.
        Ok(Self {
            raw,
            size,
            key,
            exposed: false,
        })
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fills `bytes` from the region, starting at `offset`. It does not sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if the range extends beyond the region.
    /// - [`Cause::AtomicContext`] if interrupts are off.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result {
        self.each_piece(offset, bytes.len(), |mapping, at, memory, part| {
            // SAFETY: No reference to a block's bytes exists, by the type invariant.
            mapping.inspect(|mapping| unsafe { mapping.for_cpu(at, part.len()) });
            memory.copy_to_slice(&mut bytes[part]);
        })
    }

    /// Copies `bytes` into the region, starting at `offset`. It does not sleep.
    ///
    /// Where DMA is not coherent, a peer's concurrent write to the same cache line can be lost.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if the range extends beyond the region.
    /// - [`Cause::AtomicContext`] if interrupts are off.
    pub fn copy_from(&mut self, offset: usize, bytes: &[u8]) -> Result {
        self.each_piece(offset, bytes.len(), |mapping, at, memory, part| {
            // Without coherent DMA, the first and last cache lines are written back whole. Refresh
            // them first, so that the bytes next to the range are not stale.
            // SAFETY: No reference to a block's bytes exists, by the type invariant.
            unsafe {
                mapping.inspect(|mapping| mapping.for_cpu(at, 1));
                mapping.inspect(|mapping| mapping.for_cpu(at + part.len() - 1, 1));
            }
            memory.copy_from_slice(&bytes[part.clone()]);
            mapping.inspect(|mapping| mapping.for_device(at, part.len()));
        })
    }

    /// Calls `copy` for each block that overlaps the `len` bytes at `offset`. Its arguments are the
    /// block's mapping, the offset in the block, the overlapping memory, and the corresponding
    /// range of the caller's slice. The memory and the range have the same length.
    fn each_piece(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Option<&Mapping>, usize, SysMem<'_, [u8]>, Range<usize>),
    ) -> Result {
        check_may_lock().during(phrase!("copying"))?;
        let end = offset.saturating_add(len);
        Cause::limit(phrase!("bytes of the region"), end, 0..=self.size)
            .during(phrase!("copying"))?;
        let mut done = 0;
        while done < len {
            let (index, at) = ((offset + done) / BLOCK_SIZE, (offset + done) % BLOCK_SIZE);
            let part = done..len.min(done + BLOCK_SIZE - at);
            done = part.end;
            let start = self.raw.blocks[index].bytes().cast::<u8>().wrapping_add(at);
            // SAFETY: The range ends within `size` and within one block, so by the type invariant it
            // is allocated for as long as `self` is borrowed.
            let memory = unsafe { SysMem::new(ptr::slice_from_raw_parts_mut(start, part.len())) };
            (self.raw).with_mappings(|mappings| copy(mappings.get(index), at, memory, part));
        }
        Ok(())
    }

    /// Returns whether `invalidation` is for this region's current key. If it is, the region is no
    /// longer exposed and can be exposed again. Check the result: a peer can invalidate any key.
    pub fn acknowledge(&mut self, invalidation: Invalidation) -> bool {
        let is_ours = self.exposed && invalidation.0 == self.key;
        self.exposed &= !is_ours;
        is_ours
    }

    /// Marks the region as exposed under a new key. Keys repeat after 256 calls. Returns what the
    /// registration work request needs: the MR, a handle that keeps the MR alive, and the
    /// [`Remote`].
    ///
    /// # Safety
    ///
    /// A queue pair in `pd` exists, and is not released during the call.
    pub(crate) unsafe fn expose(
        &mut self,
        pd: &ProtectionDomain,
    ) -> CauseResult<(*mut sys::ib_mr, Handle<RawMemory>, Remote)> {
        self.raw.check_pd(pd)?;
        if core::mem::replace(&mut self.exposed, true) {
            return Err(mismatch!("the region is exposed; revoke it first"));
        }
        let (mr, tag) = (self.raw.mr.load(Relaxed), (self.key as u8).wrapping_add(1));
        // SAFETY: The MR is valid. We hold a handle to it, and revocation would release the
        // caller's queue pair before the MR.
        self.key = unsafe {
            sys::ib_update_fast_reg_key(mr, tag);
            (*mr).rkey
        };
        let remote = Remote {
            address: IOVA,
            key: self.key,
            len: self.size as u32,
        };
        Ok((mr, self.raw.clone(), remote))
    }

    /// As [`RawMemory::leak`].
    pub(crate) fn leak(&self) {
        self.raw.leak();
    }

    /// Marks the region as no longer exposed, and returns the key to invalidate.
    pub(crate) fn unexpose(&mut self, pd: &ProtectionDomain) -> CauseResult<u32> {
        self.raw.check_pd(pd)?;
        let was_exposed = core::mem::replace(&mut self.exposed, false);
        (was_exposed.then_some(self.key)).ok_or(mismatch!("the region is not exposed"))
    }
}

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
use rdma_sys as sys;

/// Whole pages, and no more than the kernel can nearly always find in one piece.
const BLOCK_SIZE: usize = (32usize << 10).next_multiple_of(PAGE_SIZE);
/// What peers are told in place of the DMA address, which on a software adapter is a kernel pointer.
const ADDRESS: u64 = 1 << 32;

/// Memory that a peer can read or write while it is exposed.
///
/// A peer can change it at any time, so it is only ever copied, never borrowed. Dropping it ends all
/// access soon; [`crate::qp::SendQueue::revoke`] tells when.
///
/// # Invariants
///
/// `raw.mr` covers the first `size` bytes of the blocks, each but the last of `BLOCK_SIZE`. No
/// reference to a block's bytes is ever made.
#[doc(alias = "ib_mr")]
pub struct Region {
    raw: Handle<RawMemory>,
    size: usize,
    key: u32,
    exposed: bool,
}

/// The peer has given up a key; see [`Region::acknowledge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invalidation(pub(crate) u32);

impl Region {
    /// Allocates `size` zeros, up to [`crate::Limits::region_size`]. It sleeps.
    #[doc(alias = "ib_alloc_mr", alias = "ib_map_mr_sg")]
    pub fn new(pd: &ProtectionDomain, size: usize) -> Result<Self> {
        Self::allocate(pd, size).during(phrase!("allocating a memory region"))
    }

    fn allocate(pd: &ProtectionDomain, size: usize) -> CauseResult<Self> {
        let limit = pd.device().limits().region_size;
        if limit == 0 {
            return Err(mismatch!("the adapter has no fast registration"));
        }
        Cause::limit(phrase!("bytes"), size, 1..=limit)?;
        let lengths = (0..size)
            .step_by(BLOCK_SIZE)
            .map(|start| BLOCK_SIZE.min(size - start));
        // kmalloc aligns a power of two to its size, so each block starts a page.
        let whole_pages = |len: usize| len.max(PAGE_SIZE).next_power_of_two();
        let raw = RawMemory::new(pd, lengths.clone().map(whole_pages))?;
        let count = raw.blocks.len();
        let mut list = KVVec::from_elem(bindings::scatterlist::default(), count, GFP_KERNEL)?;
        // SAFETY: The list has `count` entries.
        unsafe { bindings::sg_init_table(list.as_mut_ptr(), count as c_uint) };

        let gate = pd.device().enter()?;
        raw.with_mappings(|mappings| {
            for ((entry, mapping), len) in list.iter_mut().zip(mappings).zip(lengths) {
                // SAFETY: It only sets two fields of the entry.
                unsafe { sys::sg_set_dma(entry, mapping.address(), len as c_uint) };
            }
        });
        let pages = size.div_ceil(PAGE_SIZE) as u32;
        // SAFETY: The gate keeps the PD.
        let mr = unsafe { sys::ib_alloc_mr(pd.as_raw(&gate), sys::IB_MR_TYPE_MEM_REG, pages) };
        let mr = from_err_ptr(mr)?;
        raw.mr.store(mr, Relaxed);
        let (list, count) = (list.as_mut_ptr(), count as c_int);
        // SAFETY: The gate keeps the region and the mappings, which the list describes.
        let mapped =
            unsafe { sys::ib_map_mr_sg(mr, list, count, ptr::null_mut(), PAGE_SIZE as c_uint) };
        to_result(mapped)?;
        // SAFETY: The gate keeps the region, and nobody else has it yet.
        let key = unsafe {
            let starts_a_page = (*mr).iova % PAGE_SIZE as u64 == 0;
            if mapped != count || (*mr).length != size as u64 || !starts_a_page {
                return Err(mismatch!("the adapter mapped only part of it"));
            }
            (*mr).iova = ADDRESS;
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

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Copies from `offset` on into `bytes`. It does not sleep, but needs interrupts on.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result {
        self.each_piece(offset, bytes.len(), |mapping, at, memory, part| {
            // SAFETY: `memory` has room for `part`, and by the type invariant is never borrowed.
            unsafe {
                mapping.inspect(|mapping| mapping.for_cpu(at, part.len()));
                sys::copy_shared(bytes[part.clone()].as_mut_ptr(), memory, part.len());
            }
        })
    }

    /// Copies `bytes` to `offset`. It does not sleep. Where DMA is not coherent, a peer's write to
    /// the same cache line at the same time can be lost.
    pub fn copy_from(&mut self, offset: usize, bytes: &[u8]) -> Result {
        self.each_piece(offset, bytes.len(), |mapping, at, memory, part| {
            // SAFETY: `memory` has room for `part`, and by the type invariant is never borrowed.
            unsafe {
                // Without coherent DMA, stale neighbours in the cache would be written back too.
                mapping.inspect(|mapping| mapping.for_cpu(at, 1));
                mapping.inspect(|mapping| mapping.for_cpu(at + part.len() - 1, 1));
                sys::copy_shared(memory, bytes[part.clone()].as_ptr(), part.len());
            }
            mapping.inspect(|mapping| mapping.for_device(at, part.len()));
        })
    }

    /// Calls `copy` for each block that `len` bytes from `offset` touch: with its mapping, the offset
    /// in it, a pointer to there, and which of the `len` bytes lie there.
    fn each_piece(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(Option<&Mapping>, usize, *mut u8, Range<usize>),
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
            let memory = self.raw.blocks[index].bytes().cast::<u8>().wrapping_add(at);
            (self.raw).with_mappings(|mappings| copy(mappings.get(index), at, memory, part));
        }
        Ok(())
    }

    /// Whether `invalidation` names this region's key. If so, it can be exposed again. A peer can name
    /// any key, so do not take for granted that it was this one.
    pub fn acknowledge(&mut self, invalidation: Invalidation) -> bool {
        let is_ours = self.exposed && invalidation.0 == self.key;
        self.exposed &= !is_ours;
        is_ours
    }

    /// Chooses the next key, and gives what a registration needs: the C region, a handle that keeps
    /// it, and its name. Keys repeat after 256 times.
    ///
    /// # Safety
    ///
    /// A queue pair in `pd` has not been released, and is kept from that during the call.
    pub(crate) unsafe fn expose(
        &mut self,
        pd: &ProtectionDomain,
    ) -> CauseResult<(*mut sys::ib_mr, Handle<RawMemory>, Remote)> {
        self.raw.check_pd(pd)?;
        if core::mem::replace(&mut self.exposed, true) {
            return Err(mismatch!("the region is exposed; revoke it first"));
        }
        let (mr, tag) = (self.raw.mr.load(Relaxed), (self.key as u8).wrapping_add(1));
        // SAFETY: We have a handle, and revocation releases that queue pair first.
        self.key = unsafe {
            sys::ib_update_fast_reg_key(mr, tag);
            (*mr).rkey
        };
        let remote = Remote {
            address: ADDRESS,
            key: self.key,
            len: self.size as u32,
        };
        Ok((mr, self.raw.clone(), remote))
    }

    /// As [`RawMemory::leak`].
    pub(crate) fn leak(&self) {
        self.raw.leak();
    }

    /// Counts it as no longer exposed, and gives the key to invalidate.
    pub(crate) fn withdraw(&mut self, pd: &ProtectionDomain) -> CauseResult<u32> {
        self.raw.check_pd(pd)?;
        let was_exposed = core::mem::replace(&mut self.exposed, false);
        (was_exposed.then_some(self.key)).ok_or(mismatch!("the region is not exposed"))
    }
}

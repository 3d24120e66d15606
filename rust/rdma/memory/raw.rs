// SPDX-License-Identifier: GPL-2.0

//! What buffers and regions are made of: blocks, their mappings, and perhaps a C memory region.

use super::{
    dma::{Block, Mapping},
    ProtectionDomain,
};
use crate::runtime::{check_may_lock, check_may_sleep, Cause, CauseResult, Handle, Object, Scope};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma_support::{lock::SpinLockBh, new_spinlock_bh};
use rdma_sys::{self as sys, dma_data_direction as Direction};

/// What the release takes away.
struct Attached {
    mappings: KVec<Mapping>,
    pd: Option<ProtectionDomain>,
}

/// # Invariants
///
/// Each mapping is of the block with its index. `mr` is null, or valid until the release. The release
/// comes after that of every queue pair on which any of this is posted; one that could not be
/// destroyed has called [`Self::leak`].
#[pin_data(PinnedDrop)]
pub(crate) struct RawMemory {
    #[pin]
    attached: SpinLockBh<Attached>,
    pub(super) blocks: KVec<Block>,
    pub(super) mr: Atomic<*mut sys::ib_mr>,
    /// The adapter may use the blocks for ever.
    is_reachable: Atomic<bool>,
}

// SAFETY: Memory, mappings and verbs objects may be used from any thread.
unsafe impl Send for RawMemory {}
// SAFETY: Blocks give out only raw pointers, and the mappings are under the lock.
unsafe impl Sync for RawMemory {}

impl RawMemory {
    /// Allocates and maps a block of each size.
    pub(super) fn new(
        pd: &ProtectionDomain,
        sizes: impl Iterator<Item = usize>,
    ) -> CauseResult<Handle<Self>> {
        check_may_sleep()?;
        let mut blocks = KVec::new();
        for size in sizes {
            blocks.push(Block::new(size)?, GFP_KERNEL)?;
        }
        let attached = Attached {
            mappings: KVec::new(),
            pd: Some(pd.clone()),
        };
        // INVARIANT: No mapping and no region yet. A queue pair holds a handle to what is posted on
        // it, and revocation heeds `outlasts_queue_pairs`.
        let this = pin_init!(Self {
            attached <- new_spinlock_bh!(attached, "rdma::memory"),
            blocks,
            mr: Atomic::new(ptr::null_mut()),
            is_reachable: Atomic::new(false),
        });
        let this = Scope::adopt(pd.device().scope(), this)?;
        let gate = pd.device().enter()?;
        let mut mappings = KVec::new();
        for block in &this.blocks {
            // SAFETY: It is dropped here, under the gate, or by the release, which comes before the
            // device and the blocks go.
            let mapping =
                unsafe { Mapping::new(gate.device(), block, Direction::DMA_BIDIRECTIONAL) };
            mappings.push(mapping?, GFP_KERNEL)?;
        }
        this.attached.lock().mappings = mappings;
        drop(gate);
        Ok(this)
    }

    /// Calls `sync` with the mappings, of which there are none once the device has gone.
    #[inline]
    pub(super) fn with_mappings<R>(&self, sync: impl FnOnce(&[Mapping]) -> R) -> R {
        sync(&self.attached.lock().mappings)
    }

    /// Keeps the blocks, the mappings and the C region for ever, since the adapter may still use them.
    pub(crate) fn leak(&self) {
        self.is_reachable.store(true, Relaxed);
    }

    /// Fails unless it was made in `pd`, and the caller may use [`Self::with_mappings`].
    #[inline]
    pub(crate) fn check_pd(&self, pd: &ProtectionDomain) -> CauseResult {
        check_may_lock()?;
        match &self.attached.lock().pd {
            Some(own) if own == pd => Ok(()),
            Some(_) => Err(mismatch!("the memory belongs to another PD than the QP's")),
            None => Err(Cause::Revoked),
        }
    }
}

#[pinned_drop]
impl PinnedDrop for RawMemory {
    fn drop(self: Pin<&mut Self>) {
        if self.is_reachable.load(Relaxed) {
            core::mem::forget(core::mem::take(self.project().blocks));
        }
    }
}

impl Object for RawMemory {
    unsafe fn release(&self, _revoked: bool) {
        let mr = self.mr.load(Relaxed);
        if !mr.is_null() && !self.is_reachable.load(Relaxed) {
            // SAFETY: It is valid, and no queue pair has it posted. This ends all remote access.
            if let Err(errno) = to_result(unsafe { sys::ib_dereg_mr(mr) }) {
                pr_err!(
                    "the driver did not deregister a region ({:?}); leaking its memory and its PD, and keeping rust_rdma loaded\n",
                    errno
                );
                self.leak();
            }
        }
        let mut attached = self.attached.lock();
        if self.is_reachable.load(Relaxed) {
            attached.pd.iter().for_each(ProtectionDomain::leak);
            core::mem::forget(core::mem::take(&mut attached.mappings));
        } else if !mr.is_null() {
            for mapping in &attached.mappings {
                // SAFETY: A region's bytes are never borrowed. This keeps what peers have written.
                unsafe { mapping.for_cpu(0, usize::MAX) };
            }
        }
        let parts = (core::mem::take(&mut attached.mappings), attached.pd.take());
        drop(attached);
        drop(parts);
    }

    fn outlasts_queue_pairs(&self) -> bool {
        true
    }
}

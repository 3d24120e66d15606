// SPDX-License-Identifier: GPL-2.0

//! Received messages that outlive the handler's call, and the spare buffers that take their place.

use crate::{
    memory::dma::{Block, DmaBuffer, Mapping},
    runtime::CauseResult,
};
use core::{cell::UnsafeCell, mem, ops::Deref};
use kernel::{
    alloc::flags::GFP_NOWAIT,
    dma::DataDirection,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
};
use rdma_sys as sys;

/// # Invariants
///
/// `block` is not posted. Only its [`Spare`] changes it, and only while `holders` is 0.
struct Shared {
    block: UnsafeCell<Block>,
    /// How many [`Message`]s point into `block`.
    holders: Atomic<u64>,
}

// SAFETY: By the type invariant, only one thread uses the cell.
unsafe impl Sync for Shared {}

/// A received message, still in the buffer where the adapter put it; see [`super::Arrival::keep`].
///
/// It stays valid after its queue pair and its device are gone, and can be dropped in any context. Its
/// queue pair uses the buffer again when the last clone is dropped.
///
/// # Invariants
///
/// `bytes` lies in the block of `shared`, and `self` is one of its holders.
pub struct Message {
    bytes: *const [u8],
    shared: Arc<Shared>,
}

// SAFETY: It only gives shared access to bytes that nothing changes meanwhile.
unsafe impl Send for Message {}
// SAFETY: As above.
unsafe impl Sync for Message {}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariants, the block is allocated, not posted, and stays in `shared`.
        unsafe { &*self.bytes }
    }
}

impl Clone for Message {
    #[inline]
    fn clone(&self) -> Self {
        // INVARIANT: Even forgotten clones cannot wrap 64 bits.
        self.shared.holders.add(1, Relaxed);
        Self {
            bytes: self.bytes,
            shared: self.shared.clone(),
        }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the load in `Spare::is_free`, so that our reads come before the adapter's writes.
        self.shared.holders.fetch_sub(1, Release);
    }
}

/// A mapped buffer outside the ring. Fields drop in order: it is unmapped before it can be freed.
struct Spare {
    mapping: Mapping,
    shared: Arc<Shared>,
    /// How many bytes were synced for the CPU.
    len: usize,
}

impl Spare {
    #[inline]
    fn is_free(&self) -> bool {
        self.shared.holders.load(Acquire) == 0
    }
}

/// # Invariants
///
/// `device` is registered. Each spare maps all `size` bytes of its block, from that device.
pub(super) struct Spares {
    device: *mut sys::ib_device,
    spares: KVec<Spare>,
    limit: usize,
    size: usize,
    /// Messages are mostly dropped in order, so the search starts after the last spare that was taken.
    next: usize,
}

impl Spares {
    /// # Safety
    ///
    /// The result is dropped while `device` is registered.
    pub(super) unsafe fn new(
        device: *mut sys::ib_device,
        limit: usize,
        size: usize,
    ) -> CauseResult<Self> {
        // INVARIANT: By this function's requirement.
        Ok(Self {
            device,
            spares: KVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
            size,
            next: 0,
        })
    }

    /// Adds a spare, if the limit and the free memory allow it. Returns its index.
    #[cold]
    fn grow(&mut self) -> Option<usize> {
        let index = Some(self.spares.len()).filter(|&count| count < self.limit)?;
        let shared = Shared {
            block: UnsafeCell::new(Block::with_flags(self.size, GFP_NOWAIT).ok()?),
            holders: Atomic::new(0),
        };
        let shared = Arc::new(shared, GFP_NOWAIT).ok()?;
        // SAFETY: Nothing else has the cell yet. By the type invariant the device outlives the spare,
        // which drops the mapping first and is never posted.
        let mapping =
            unsafe { Mapping::new(self.device, &*shared.block.get(), DataDirection::FromDevice) };
        let spare = Spare {
            mapping: mapping.ok()?,
            shared,
            len: 0,
        };
        self.spares.push_within_capacity(spare).ok()?;
        Some(index)
    }

    /// Takes the message `bytes` out of `buffer`, of which `len` bytes are synced for the CPU, and puts
    /// a spare in its place.
    ///
    /// # Safety
    ///
    /// `buffer` is a receive buffer of the same device and size, and is not posted. `bytes` lies in it,
    /// and no mutable reference to them is used again.
    pub(super) unsafe fn exchange(
        &mut self,
        buffer: &mut DmaBuffer,
        len: &mut usize,
        bytes: *const [u8],
    ) -> Option<Message> {
        let mut order = Iterator::chain(self.next..self.spares.len(), 0..self.next);
        let free = order.find(|&index| self.spares[index].is_free());
        let index = free.or_else(|| self.grow())?;
        self.next = index + 1;
        let spare = &mut self.spares[index];
        // SAFETY: The spare has no holder, so the cell is ours. The two buffers are alike, by the type
        // invariant and this function's requirements, and neither is posted.
        unsafe { buffer.swap(&mut *spare.shared.block.get(), &mut spare.mapping) };
        mem::swap(len, &mut spare.len);
        // INVARIANT: `bytes` now lies in the spare's block.
        spare.shared.holders.store(1, Relaxed);
        Some(Message {
            bytes,
            shared: spare.shared.clone(),
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The ring of receive buffers.

use super::Notice;
use crate::{memory::dma::DmaBuffer, runtime::CauseResult};
use core::ptr;
use kernel::{error::to_result, prelude::*};
use rdma_sys::{self as sys, dma_data_direction as Direction};

const LARGEST_BATCH: usize = 32;

struct Slot {
    buffer: DmaBuffer,
    wr: sys::ib_recv_wr,
    sge: sys::ib_sge,
    /// The length of the message in it, which is also how much the CPU has looked at.
    len: usize,
    notice: Option<Notice>,
}

/// # Invariants
///
/// From index `first`, wrapping round: `spent` slots that await reposting, `waiting` slots that hold
/// an undelivered message, and then the rest, of which no other is posted. `qp` is valid whenever a
/// method is called.
pub(super) struct ReceiveRing {
    qp: *mut sys::ib_qp,
    slots: KVVec<Slot>,
    first: usize,
    spent: usize,
    waiting: usize,
    batch: usize,
}

impl ReceiveRing {
    /// Spare slots let `receives` stay posted while a batch collects.
    pub(super) fn slots_for(receives: usize, queue_depth: usize) -> usize {
        (receives + (receives / 4).clamp(1, LARGEST_BATCH) - 1).min(queue_depth)
    }

    /// Nothing is posted before [`Self::refill`].
    ///
    /// # Safety
    ///
    /// `qp` has room for `count` receives, at least `receives`, and `key` is its PD's local DMA key.
    /// `qp` and `cqe` are valid whenever a method is called. If anything was posted, the ring is
    /// dropped only after `qp` is destroyed, and in any case before its device goes.
    pub(super) unsafe fn new(
        qp: *mut sys::ib_qp,
        cqe: *mut sys::ib_cqe,
        key: u32,
        count: usize,
        receives: usize,
        size: usize,
    ) -> CauseResult<Self> {
        let mut slots = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            // SAFETY: By this function's requirements.
            let buffer = unsafe { DmaBuffer::new((*qp).device, size, Direction::DMA_FROM_DEVICE) }?;
            let mut wr = sys::ib_recv_wr {
                num_sge: 1,
                ..Default::default()
            };
            // SAFETY: The union is zeroed, which is valid for every member.
            *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = cqe;
            let sge = sys::ib_sge {
                addr: buffer.address(),
                length: size as u32,
                lkey: key,
            };
            slots.push(
                Slot {
                    buffer,
                    wr,
                    sge,
                    len: 0,
                    notice: None,
                },
                GFP_KERNEL,
            )?;
        }
        // INVARIANT: None is posted.
        Ok(Self {
            qp,
            slots,
            first: 0,
            spent: count,
            waiting: 0,
            batch: count - receives + 1,
        })
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        super::send::wrap(self.first + offset, self.slots.len())
    }

    /// Keeps the buffers for ever. Afterwards the ring is only to be dropped.
    pub(super) fn leak(&mut self) {
        core::mem::forget(core::mem::take(&mut self.slots));
    }

    /// The oldest posted receive has completed.
    #[inline]
    pub(super) fn complete(&mut self, len: usize, notice: Option<Notice>) {
        if self.spent + self.waiting < self.slots.len() {
            let index = self.index(self.spent + self.waiting);
            let slot = &mut self.slots[index];
            (slot.len, slot.notice) = (len, notice);
            // INVARIANT: A queue pair's receives complete in the order of posting.
            self.waiting += 1;
        }
    }

    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(Option<Notice>, &[u8])> {
        self.waiting = self.waiting.checked_sub(1)?;
        let index = self.index(self.spent);
        self.spent += 1;
        let slot = &mut self.slots[index];
        // SAFETY: It was waiting, so is not posted, and `refill` cannot run while it is borrowed.
        let buffer = unsafe { &*slot.buffer.for_cpu(slot.len) };
        Some((slot.notice, buffer.get(..slot.len).unwrap_or(buffer)))
    }

    /// Posts the spent slots as one chain, once there are enough. After a failure the ring is not to
    /// be used again.
    #[inline(always)]
    pub(super) fn refill(&mut self) -> CauseResult {
        if self.spent < self.batch {
            return Ok(());
        }
        self.post_spent()
    }

    fn post_spent(&mut self) -> CauseResult {
        let (slots, mut chain) = (self.slots.as_mut_ptr(), ptr::null_mut());
        for offset in (0..self.spent).rev() {
            // SAFETY: The index is in bounds, and this is the only reference to that slot.
            let slot = unsafe { &mut *slots.add(self.index(offset)) };
            slot.buffer.for_device(slot.len);
            (slot.wr.next, slot.wr.sg_list) = (chain, &raw mut slot.sge);
            chain = &raw mut slot.wr;
        }
        // INVARIANT: They now count as posted, at the end of the ring.
        self.first = self.index(self.spent);
        self.spent = 0;
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the ring keeps the buffers.
        Ok(to_result(unsafe {
            sys::ib_post_recv(self.qp, chain, &mut refused)
        })?)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The ring of receive buffers.

use super::{
    message::Spares,
    ring::{wrap, RingMemory},
    Config, Message, Notice,
};
use crate::{
    memory::{dma::DmaBuffer, ProtectionDomain},
    queue::Parts,
    runtime::CauseResult,
};
use core::{
    ops::{Deref, DerefMut},
    ptr,
};
use kernel::{dma::DataDirection, error::to_result, prelude::*};
use rdma_sys as sys;

/// The most receives that are reposted as one batch.
const LARGEST_BATCH: usize = 32;

pub(super) struct Slot {
    buffer: DmaBuffer,
    wr: sys::ib_recv_wr,
    sge: sys::ib_sge,
    /// The length of the message in `buffer`, which is also how many bytes were synced for the CPU.
    len: usize,
    notice: Option<Notice>,
}

/// # Invariants
///
/// - From index `first`, wrapping round, come `spent` slots that wait to be reposted, then `waiting`
///   slots that hold an undelivered message, and then the rest. Only the rest can be posted.
/// - `qp` is valid whenever the ring posts.
pub(super) struct ReceiveRing {
    qp: *mut sys::ib_qp,
    slots: KVVec<Slot>,
    first: usize,
    spent: usize,
    waiting: usize,
    /// Spent slots are reposted once there are this many.
    batch: usize,
    spares: Spares,
}

impl ReceiveRing {
    /// How many slots the ring needs, so that `receives` stay posted while a batch of spent slots
    /// builds up.
    pub(super) fn size_for(receives: usize, queue_depth: usize) -> usize {
        (receives + (receives / 4).clamp(1, LARGEST_BATCH) - 1).min(queue_depth)
    }

    /// Maps the buffers of `memory`, which has [`Self::size_for`] of `config.message_size` bytes.
    /// Nothing is posted before [`Self::refill`].
    ///
    /// # Safety
    ///
    /// `parts` describes a QP that was created in `pd` for `config`. The ring becomes part of that
    /// queue's consumer, or is dropped while the queue's gate is still held.
    pub(super) unsafe fn new(
        parts: &Parts,
        pd: &ProtectionDomain,
        config: &Config,
        memory: RingMemory<Slot>,
    ) -> CauseResult<Self> {
        let (qp, mut slots, count) = (parts.qp, memory.entries, memory.blocks.len());
        for block in memory.blocks {
            let direction = DataDirection::FromDevice;
            // SAFETY: By this function's requirements.
            let buffer = unsafe { DmaBuffer::new((*qp).device, block, direction) }?;
            let mut wr = sys::ib_recv_wr {
                num_sge: 1,
                ..Default::default()
            };
            // SAFETY: The union is zeroed, which is valid for every member.
            *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = parts.receive_cqe;
            let sge = sys::ib_sge {
                addr: buffer.address(),
                length: config.message_size as u32,
                lkey: pd.local_key(),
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
        // INVARIANT: Every slot is spent.
        Ok(Self {
            qp,
            slots,
            first: 0,
            spent: count,
            waiting: 0,
            batch: count - config.receives + 1,
            // SAFETY: By this function's requirements.
            spares: unsafe { Spares::new((*qp).device, config.spares, config.message_size) }?,
        })
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        wrap(self.first, offset, self.slots.len())
    }

    /// Keeps the buffers for ever. Afterwards the ring must only be dropped.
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

    /// [`Self::complete`] and [`Self::next_message`] in one step, if no message is waiting.
    #[inline(always)]
    pub(super) fn complete_and_take(&mut self, len: usize) -> Option<Arrival<'_>> {
        (self.spent < self.slots.len()).then_some(())?;
        let index = self.index(self.spent);
        let slot = self.slots.get_mut(index)?;
        // INVARIANT: That was the oldest posted slot, and none is waiting.
        (slot.len, self.spent) = (len, self.spent + 1);
        // SAFETY: Its receive has completed.
        Some(unsafe { Arrival::new(slot, &mut self.spares) })
    }

    #[inline]
    pub(super) fn has_message(&self) -> bool {
        self.waiting != 0
    }

    /// Takes the oldest undelivered message.
    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(Option<Notice>, Arrival<'_>)> {
        self.waiting = self.waiting.checked_sub(1)?;
        let index = self.index(self.spent);
        self.spent += 1;
        let slot = &mut self.slots[index];
        // SAFETY: The slot was waiting, so it is not posted.
        Some((slot.notice, unsafe { Arrival::new(slot, &mut self.spares) }))
    }

    /// Posts the spent slots as one chain, once they make a batch. After a failure the ring must not
    /// post again.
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
        // INVARIANT: The slots now count as posted, at the end of the ring.
        self.first = self.index(self.spent);
        self.spent = 0;
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the ring keeps the buffers.
        Ok(to_result(unsafe {
            sys::ib_post_recv(self.qp, chain, &mut refused)
        })?)
    }
}

/// A message in its receive buffer, for [`super::Handler::arrived`]. It can be changed in place.
///
/// # Invariants
///
/// `bytes` is the start of the buffer of `slot`, which is not posted. `spares` are those of its ring.
pub struct Arrival<'a> {
    bytes: *mut [u8],
    slot: &'a mut Slot,
    spares: &'a mut Spares,
}

impl<'a> Arrival<'a> {
    /// # Safety
    ///
    /// `slot` is not posted, and `spares` are those of its ring.
    #[inline(always)]
    unsafe fn new(slot: &'a mut Slot, spares: &'a mut Spares) -> Self {
        let buffer = slot.buffer.for_cpu(slot.len);
        // INVARIANT: By this function's requirements. The ring cannot post the slot during the borrow.
        Self {
            bytes: ptr::slice_from_raw_parts_mut(buffer.cast(), slot.len.min(buffer.len())),
            slot,
            spares,
        }
    }

    /// Takes the message out of the ring without copying it. A spare buffer is posted in its place, so
    /// the peer never waits for a kept message.
    ///
    /// # Errors
    ///
    /// It gives the arrival back if [`Config::spares`] messages are kept already, or if memory for a
    /// further spare is short. Copy the message then.
    #[inline]
    pub fn keep(self) -> Result<Message, Self> {
        let Slot {
            buffer, len, sge, ..
        } = &mut *self.slot;
        // SAFETY: By the type invariant. If this succeeds, `self` is used up.
        let Some(message) = (unsafe { self.spares.exchange(buffer, len, self.bytes) }) else {
            return Err(self);
        };
        sge.addr = buffer.address();
        Ok(message)
    }
}

impl Deref for Arrival<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant, `bytes` is in a buffer that we borrow and that is not posted.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Arrival<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `deref`, and the borrow is exclusive.
        unsafe { &mut *self.bytes }
    }
}

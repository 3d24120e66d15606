// SPDX-License-Identifier: GPL-2.0

//! The ring of send buffers, which chains, inlines and signals for its user.

use crate::{dma::DmaBuffer, error::During, error::Outcome, Cause, Result};
use core::{
    ops::{Deref, DerefMut},
    ptr,
};
use kernel::{error::to_result, prelude::*};
use rdma_sys::{self as sys, dma_data_direction as Direction};

/// `index` modulo `len`, for an index below twice `len`.
#[inline]
pub(super) fn wrap(index: usize, len: usize) -> usize {
    index.checked_sub(len).unwrap_or(index)
}

struct Entry {
    buffer: DmaBuffer,
    wr: sys::ib_send_wr,
    sge: sys::ib_sge,
    /// How much the adapter was given, and has to give back.
    lent: usize,
}

impl Entry {
    #[inline]
    fn is_signalled(&self) -> bool {
        self.wr.send_flags & sys::IB_SEND_SIGNALED as c_int != 0
    }
}

/// # Invariants
///
/// From index `first`, wrapping round: `posted` entries that the adapter may read, `staged` ones that
/// await [`Self::flush`], and then free ones. `qp` is valid whenever a method is called.
pub(super) struct SendRing {
    qp: *mut sys::ib_qp,
    entries: KVVec<Entry>,
    first: usize,
    posted: usize,
    staged: usize,
    /// How many sends have followed the last signalled one.
    unsignalled: usize,
    inline_size: usize,
}

impl SendRing {
    /// # Safety
    ///
    /// `qp` has room for `count` sends, inline up to `inline_size`, and `key` is its PD's local DMA
    /// key. `qp` and `cqe` are valid whenever a method is called. If anything was posted, the ring is
    /// dropped only after `qp` is destroyed, and in any case before its device goes.
    pub(super) unsafe fn new(
        qp: *mut sys::ib_qp,
        cqe: *mut sys::ib_cqe,
        key: u32,
        count: usize,
        size: usize,
        inline_size: usize,
    ) -> Outcome<Self> {
        let mut entries = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            // SAFETY: By this function's requirements.
            let buffer = unsafe { DmaBuffer::new((*qp).device, size, Direction::DMA_TO_DEVICE) }?;
            let mut wr = sys::ib_send_wr {
                opcode: sys::IB_WR_SEND,
                ..Default::default()
            };
            // SAFETY: The union is zeroed, which is valid for every member.
            *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = cqe;
            let sge = sys::ib_sge {
                lkey: key,
                ..Default::default()
            };
            entries.push(
                Entry {
                    buffer,
                    wr,
                    sge,
                    lent: size,
                },
                GFP_KERNEL,
            )?;
        }
        // INVARIANT: All are free.
        Ok(Self {
            qp,
            entries,
            first: 0,
            posted: 0,
            staged: 0,
            unsignalled: 0,
            inline_size,
        })
    }

    #[inline]
    pub(super) fn queue(&mut self) -> SendQueue<'_> {
        SendQueue(self)
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        wrap(self.first + offset, self.entries.len())
    }

    /// The oldest signalled send has completed, and so has every one before it.
    #[inline]
    pub(super) fn retire(&mut self) {
        while self.posted != 0 {
            let signalled = self.entries[self.first].is_signalled();
            // INVARIANT: Sends complete in the order of posting.
            self.first = self.index(1);
            self.posted -= 1;
            if signalled {
                break;
            }
        }
    }

    /// Posts the staged entries as one chain. Those that the driver refuses become free.
    #[inline]
    pub(super) fn flush(&mut self) -> Outcome {
        if self.staged == 0 {
            return Ok(());
        }
        let (entries, mut chain) = (self.entries.as_mut_ptr(), ptr::null_mut());
        let staged = self.posted..self.posted + core::mem::take(&mut self.staged);
        for offset in staged.clone().rev() {
            // SAFETY: The index is in bounds, and this is the only reference to that entry.
            let entry = unsafe { &mut *entries.add(self.index(offset)) };
            (entry.wr.next, entry.wr.sg_list) = (chain, &raw mut entry.sge);
            chain = &raw mut entry.wr;
        }
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the ring keeps the buffers.
        let status = to_result(unsafe { sys::ib_post_send(self.qp, chain, &mut refused) });
        let is_refused = |&offset: &usize| ptr::eq(&self.entries[self.index(offset)].wr, refused);
        // INVARIANT: The requests before the refused one are live.
        self.posted = match status {
            Ok(()) => staged.end,
            Err(_) => staged.clone().find(is_refused).unwrap_or(staged.end),
        };
        Ok(status?)
    }
}

/// The sending side of a queue pair that is ready to send.
///
/// If the driver refuses a post, the queue pair closes with that reason, since later messages would
/// be out of order.
pub struct SendQueue<'a>(&'a mut SendRing);

impl SendQueue<'_> {
    /// Lends the next free buffer, to be filled in place. It holds zeros or an earlier message.
    #[inline]
    pub fn reserve(&mut self) -> Option<Slot<'_>> {
        let ring = &mut *self.0;
        let used = ring.posted + ring.staged;
        if used == ring.entries.len() {
            return None;
        }
        let index = ring.index(used);
        let entry = &mut ring.entries[index];
        let bytes = entry.buffer.for_cpu(core::mem::take(&mut entry.lent));
        // INVARIANT: It follows the posted and the staged entries.
        Some(Slot { ring, index, bytes })
    }

    /// Copies `message` into the next free buffer and posts it.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result {
        let mut slot = self.reserve().ok_or(Cause::QueueFull).during("sending")?;
        Cause::limit("bytes", message.len(), 0..=slot.len()).during("sending")?;
        slot[..message.len()].copy_from_slice(message);
        slot.post(message.len())
    }

    /// How many buffers are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.0.entries.len() - self.0.posted - self.0.staged
    }
}

/// A send buffer on loan. Posting gives it up; dropping it gives it back unsent.
///
/// # Invariants
///
/// `index` is the ring's first free entry, and `bytes` is its whole buffer.
pub struct Slot<'a> {
    ring: &'a mut SendRing,
    index: usize,
    bytes: *mut [u8],
}

impl Slot<'_> {
    /// Sends the first `len` bytes. It fails only if the buffer is shorter than that.
    #[inline]
    pub fn post(self, len: usize) -> Result {
        self.stage(len, false)
    }

    /// The same, and [`super::Handler::sent`] will be called when the peer's adapter has the message.
    #[inline]
    pub fn post_signalled(self, len: usize) -> Result {
        self.stage(len, true)
    }

    #[inline]
    fn stage(self, len: usize, signal: bool) -> Result {
        Cause::limit("bytes", len, 0..=self.bytes.len()).during("sending")?;
        let ring = self.ring;
        // Signalling every half ring means that a full ring always has a completion coming.
        let signal = signal || 2 * (ring.unsignalled + 1) >= ring.entries.len();
        ring.unsignalled = if signal { 0 } else { ring.unsignalled + 1 };

        let entry = &mut ring.entries[self.index];
        let mut flags = if signal { sys::IB_SEND_SIGNALED } else { 0 };
        if (1..=ring.inline_size).contains(&len) {
            flags |= sys::IB_SEND_INLINE;
            entry.sge.addr = entry.buffer.cpu_address();
        } else {
            entry.buffer.for_device(len);
            entry.lent = len;
            entry.sge.addr = entry.buffer.address();
        }
        entry.sge.length = len as u32;
        // Some adapters read a length of 0 as 2 GiB.
        entry.wr.num_sge = c_int::from(len != 0);
        entry.wr.send_flags = flags as c_int;
        ring.staged += 1;
        Ok(())
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant it is a free buffer of the ring, which we borrow.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Slot<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `deref`, and the borrow is exclusive.
        unsafe { &mut *self.bytes }
    }
}

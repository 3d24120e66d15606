// SPDX-License-Identifier: GPL-2.0

//! The ring of send buffers, which chains, inlines and signals for its user.

use super::Config;
use crate::{
    memory::{dma::DmaBuffer, Buffer, ProtectionDomain, RawMemory, Region, Remote},
    runtime::{Access, Cause, CauseResult, During, Handle, Result},
};
use core::{
    mem::ManuallyDrop,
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

/// A work request of any kind.
///
/// # Invariants
///
/// Every member starts with an `ib_send_wr`, so `plain` is always valid.
#[repr(C)]
pub(super) union Request {
    plain: ManuallyDrop<sys::ib_send_wr>,
    transfer: ManuallyDrop<sys::ib_rdma_wr>,
    registration: ManuallyDrop<sys::ib_reg_wr>,
}

impl Request {
    pub(super) fn plain(wr: sys::ib_send_wr) -> Self {
        Self {
            plain: ManuallyDrop::new(wr),
        }
    }

    #[inline]
    pub(super) fn transfer(wr: sys::ib_rdma_wr) -> Self {
        Self {
            transfer: ManuallyDrop::new(wr),
        }
    }

    pub(super) fn registration(wr: sys::ib_reg_wr) -> Self {
        Self {
            registration: ManuallyDrop::new(wr),
        }
    }

    #[inline]
    fn wr(&mut self) -> &mut sys::ib_send_wr {
        // SAFETY: By the type invariant.
        unsafe { &mut self.plain }
    }
}

/// What a request other than a send keeps until it completes.
pub(super) enum Loan {
    Buffer(Buffer),
    /// It is being invalidated.
    Region(Region),
    /// It is being registered.
    Held(Handle<RawMemory>),
}

struct Entry {
    buffer: DmaBuffer,
    request: Request,
    /// Only a signalled request has one.
    loan: Option<Loan>,
    sge: sys::ib_sge,
    /// How much the adapter was given, and has to give back.
    lent: usize,
}

/// # Invariants
///
/// From index `first`, wrapping round: `posted` entries that the adapter may read, `staged` ones that
/// await [`Self::flush`], and then free ones. `qp` is valid whenever a method is called.
pub(super) struct SendRing {
    qp: *mut sys::ib_qp,
    cqe: *mut sys::ib_cqe,
    entries: KVVec<Entry>,
    first: usize,
    posted: usize,
    staged: usize,
    /// How many sends have followed the last signalled one.
    unsignalled: usize,
    inline_size: usize,
    pub(super) pd: ProtectionDomain,
    pub(super) segments: usize,
    pub(super) remote_access: Access,
    /// How many READs the connection lets us have under way.
    pub(super) reads: u8,
    /// [`SendQueue::disconnect`] was called.
    pub(super) is_ending: bool,
}

impl SendRing {
    /// # Safety
    ///
    /// `qp` was made in `pd` for `config`, and takes `inline_size` bytes inline. `qp` and `cqe` are
    /// valid whenever a method is called. If anything was posted, the ring is dropped only after `qp`
    /// is destroyed, and in any case before its device goes.
    pub(super) unsafe fn new(
        qp: *mut sys::ib_qp,
        cqe: *mut sys::ib_cqe,
        pd: &ProtectionDomain,
        config: &Config,
        inline_size: usize,
    ) -> CauseResult<Self> {
        // INVARIANT: No entry is in use.
        let mut ring = Self {
            qp,
            cqe,
            entries: KVVec::with_capacity(config.sends, GFP_KERNEL)?,
            first: 0,
            posted: 0,
            staged: 0,
            unsignalled: 0,
            inline_size,
            pd: pd.clone(),
            segments: config.segments,
            remote_access: config.remote_access,
            reads: 0,
            is_ending: false,
        };
        let size = config.message_size;
        for _ in 0..config.sends {
            let entry = Entry {
                // SAFETY: By this function's requirements.
                buffer: unsafe { DmaBuffer::new((*qp).device, size, Direction::DMA_TO_DEVICE) }?,
                request: Request::plain(ring.request(sys::IB_WR_SEND, 0)),
                loan: None,
                sge: sys::ib_sge {
                    lkey: pd.local_key(),
                    ..Default::default()
                },
                lent: size,
            };
            ring.entries.push(entry, GFP_KERNEL)?;
        }
        Ok(ring)
    }

    /// A signalled request without data. `extra` is its immediate data, or the key to invalidate.
    #[inline]
    pub(super) fn request(&self, opcode: sys::ib_wr_opcode, extra: u32) -> sys::ib_send_wr {
        let mut wr = sys::ib_send_wr {
            opcode,
            send_flags: sys::IB_SEND_SIGNALED as c_int,
            ..Default::default()
        };
        wr.ex.bindgen_union_field = extra;
        // SAFETY: The union is zeroed, which is valid for every member.
        *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = self.cqe;
        wr
    }

    /// # Safety
    ///
    /// An entry is free. `request` was built on [`Self::request`], and `loan` keeps all that it names.
    #[inline]
    pub(super) unsafe fn stage(&mut self, request: Request, loan: Loan) {
        let index = self.index(self.posted + self.staged);
        let entry = &mut self.entries[index];
        (entry.request, entry.loan) = (request, Some(loan));
        // INVARIANT: It was the first free one.
        self.staged += 1;
        self.unsignalled = 0;
    }

    #[inline]
    pub(super) fn queue(&mut self) -> SendQueue<'_> {
        SendQueue(self)
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        wrap(self.first + offset, self.entries.len())
    }

    /// The oldest signalled request has completed, and so has every one before it.
    #[inline]
    pub(super) fn retire(&mut self) -> Option<Loan> {
        while self.posted != 0 {
            let oldest = self.first;
            // INVARIANT: Sends complete in the order of posting.
            self.first = self.index(1);
            self.posted -= 1;
            let entry = &mut self.entries[oldest];
            if entry.request.wr().send_flags & sys::IB_SEND_SIGNALED as c_int != 0 {
                return entry.loan.take();
            }
        }
        None
    }

    pub(super) fn is_idle(&self) -> bool {
        self.posted == 0
    }

    /// Asks for the completion of the newest staged entry, if there is one.
    pub(super) fn signal_newest(&mut self) -> bool {
        if self.staged == 0 {
            return false;
        }
        let index = self.index(self.posted + self.staged - 1);
        self.entries[index].request.wr().send_flags |= sys::IB_SEND_SIGNALED as c_int;
        true
    }

    /// Keeps the buffers, and all memory that is posted, for ever. Afterwards the ring is only to be dropped.
    pub(super) fn leak(&mut self) {
        for loan in self.entries.iter().filter_map(|entry| entry.loan.as_ref()) {
            match loan {
                Loan::Buffer(buffer) => buffer.leak(),
                Loan::Region(region) => region.leak(),
                Loan::Held(memory) => memory.leak(),
            }
        }
        core::mem::forget(core::mem::take(&mut self.entries));
    }

    /// Posts the staged entries as one chain. After a failure, nothing more is to be staged.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> CauseResult {
        if self.staged == 0 {
            return Ok(());
        }
        self.post_staged()
    }

    #[inline]
    fn post_staged(&mut self) -> CauseResult {
        let (entries, mut chain) = (self.entries.as_mut_ptr(), ptr::null_mut());
        let staged = self.posted..self.posted + core::mem::take(&mut self.staged);
        for offset in staged.clone().rev() {
            // SAFETY: The index is in bounds, and this is the only reference to that entry.
            let entry = unsafe { &mut *entries.add(self.index(offset)) };
            if entry.loan.is_none() {
                entry.request.wr().sg_list = &raw mut entry.sge;
            }
            entry.request.wr().next = chain;
            chain = (&raw mut entry.request).cast();
        }
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the ring keeps the buffers.
        let status = to_result(unsafe { sys::ib_post_send(self.qp, chain, &mut refused) });
        let is_refused =
            |&offset: &usize| ptr::addr_eq(&self.entries[self.index(offset)].request, refused);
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
pub struct SendQueue<'a>(pub(super) &'a mut SendRing);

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
        let mut slot = self
            .reserve()
            .ok_or(Cause::QueueFull)
            .during(phrase!("sending"))?;
        Cause::limit(phrase!("bytes"), message.len(), 0..=slot.len()).during(phrase!("sending"))?;
        slot[..message.len()].copy_from_slice(message);
        slot.post(message.len())
    }

    /// Ends the connection when this call of the handler returns. No further message is delivered,
    /// [`super::Handler::closed`] follows, and under the CM the peer is told.
    ///
    /// If the same call has queued something, the end waits until the peer's adapter has that and all
    /// before it. Otherwise it is immediate, and abandons the sends in flight.
    #[doc(alias = "ib_send_cm_dreq")]
    pub fn disconnect(&mut self) {
        self.0.is_ending = true;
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
        self.stage(len, false, sys::IB_WR_SEND, 0)
    }

    /// The same, and [`super::Handler::sent`] will be called when the peer's adapter has the message.
    #[inline]
    pub fn post_signalled(self, len: usize) -> Result {
        self.stage(len, true, sys::IB_WR_SEND, 0)
    }

    /// As [`Self::post`], and the peer first gets [`super::Notice::Immediate`].
    #[doc(alias = "IB_WR_SEND_WITH_IMM")]
    pub fn post_with_immediate(self, len: usize, immediate: u32) -> Result {
        self.stage(len, false, sys::IB_WR_SEND_WITH_IMM, immediate.to_be())
    }

    /// As [`Self::post`], and gives up the key of `remote`. The peer first gets
    /// [`super::Notice::Invalidated`].
    #[doc(alias = "IB_WR_SEND_WITH_INV")]
    pub fn post_invalidating(self, len: usize, remote: Remote) -> Result {
        if self.ring.pd.device().limits().region_size == 0 {
            return Err(mismatch!("the adapter cannot invalidate keys").during(phrase!("sending")));
        }
        self.stage(len, false, sys::IB_WR_SEND_WITH_INV, remote.key)
    }

    #[inline(always)]
    fn stage(self, len: usize, signal: bool, opcode: sys::ib_wr_opcode, extra: u32) -> Result {
        Cause::limit(phrase!("bytes"), len, 0..=self.bytes.len()).during(phrase!("sending"))?;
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
        let wr = entry.request.wr();
        // Some adapters read a length of 0 as 2 GiB.
        wr.num_sge = c_int::from(len != 0);
        (wr.opcode, wr.ex.bindgen_union_field) = (opcode, extra);
        wr.send_flags = flags as c_int;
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

// SPDX-License-Identifier: GPL-2.0

//! The ring of send buffers. It chains requests, sends short messages inline, and signals only some.

use super::{
    gather::List,
    ring::{wrap, RingMemory},
    Config,
};
use crate::{
    memory::{dma::DmaBuffer, Buffer, ProtectionDomain, RawMemory, Region},
    queue::Parts,
    runtime::{Access, Cause, CauseResult, During, Handle, Result},
};
use core::{mem::ManuallyDrop, ops::Range, ptr};
use kernel::{dma::DataDirection, error::to_result, prelude::*};
use rdma_sys as sys;

mod slot;

pub use slot::Slot;

/// A work request of any kind.
///
/// # Invariants
///
/// Every member starts with an `ib_send_wr`, so `plain` is always valid.
#[repr(C)]
pub(super) union WorkRequest {
    plain: ManuallyDrop<sys::ib_send_wr>,
    transfer: ManuallyDrop<sys::ib_rdma_wr>,
    registration: ManuallyDrop<sys::ib_reg_wr>,
}

impl WorkRequest {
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

/// The memory that a request other than a SEND holds until it completes.
pub(super) enum PostedMemory {
    /// The local side of an RDMA READ or WRITE.
    Transfer(Buffer),
    Invalidation(Region),
    Registration(Handle<RawMemory>),
}

pub(super) struct Entry {
    buffer: DmaBuffer,
    request: WorkRequest,
    /// `None` for a SEND. Every other request is signalled.
    memory: Option<PostedMemory>,
    /// With `memory`, an unsignalled READ that goes before `request`. See [`SendRing::stage_read`].
    read: Option<WorkRequest>,
    sge: sys::ib_sge,
    /// How many bytes of `buffer` were synced for the device, and need a sync before the CPU uses them.
    device_len: usize,
    /// The chunks of a gathered SEND, which are held until it completes.
    list: List,
}

impl Entry {
    /// Gives the first `len` bytes of the buffer to the adapter.
    #[inline(always)]
    fn sync(&mut self, len: usize) {
        self.buffer.for_device(len);
        self.device_len = len;
    }
}

/// # Invariants
///
/// - From index `first`, wrapping round, come `posted` entries that the adapter may read, then `staged`
///   entries that wait for [`Self::post`], and then the free entries.
/// - `qp` and `cqe` are valid whenever the ring posts.
/// - With a `sink`, the QP has room for two requests per entry.
pub(super) struct SendRing {
    qp: *mut sys::ib_qp,
    cqe: *mut sys::ib_cqe,
    device: *mut sys::ib_device,
    entries: KVVec<Entry>,
    /// If the driver abandons READs, this takes the byte that is read again. The CPU never touches it.
    sink: Option<DmaBuffer>,
    first: usize,
    posted: usize,
    staged: usize,
    /// How many sends have followed the last signalled one.
    unsignalled: usize,
    /// Every send with this number, counted from the last signalled one, is signalled.
    signal_period: usize,
    inline_size: usize,
    pub(super) pd: ProtectionDomain,
    /// iWARP has no immediate data, and READs only into registered memory.
    pub(super) is_iwarp: bool,
    pub(super) segments: usize,
    pub(super) remote_access: Access,
    /// How many RDMA READs the connection allows us to have outstanding.
    pub(super) reads: u8,
    /// [`SendQueue::disconnect`] was called.
    pub(super) wants_disconnect: bool,
    /// [`SendQueue::call_again`] was called.
    pub(super) wants_call: bool,
}

impl SendRing {
    /// Maps the buffers of `memory`, which has `config.sends` of `config.message_size` bytes.
    ///
    /// # Safety
    ///
    /// `parts` describes a QP that was created in `pd` for `config`. The ring becomes part of that
    /// queue's consumer, or is dropped while the queue's gate is still held.
    pub(super) unsafe fn new(
        parts: &Parts,
        pd: &ProtectionDomain,
        config: &Config,
        memory: RingMemory<Entry>,
    ) -> CauseResult<Self> {
        // INVARIANT: No entry is in use.
        let mut ring = Self {
            qp: parts.qp,
            cqe: parts.send_cqe,
            // SAFETY: By this function's requirements.
            device: unsafe { (*parts.qp).device },
            entries: memory.entries,
            sink: None,
            first: 0,
            posted: 0,
            staged: 0,
            unsignalled: 0,
            // One request in every half of the ring is signalled, so a full ring always gets a completion.
            signal_period: match pd.device().driver().borrows_unsignalled {
                true => 1,
                false => config.sends.div_ceil(2),
            },
            is_iwarp: parts.is_iwarp,
            inline_size: parts.inline_size,
            pd: pd.clone(),
            segments: config.segments,
            remote_access: config.remote_access,
            reads: 0,
            wants_disconnect: false,
            wants_call: false,
        };
        if pd.device().driver().abandons_reads {
            // SAFETY: By this function's requirements.
            // INVARIANT: `Config::params` has made that room.
            ring.sink = Some(unsafe { DmaBuffer::sink(ring.device) }?);
        }
        for block in memory.blocks {
            let entry = Entry {
                // SAFETY: By this function's requirements.
                buffer: unsafe { DmaBuffer::new(ring.device, block, DataDirection::ToDevice) }?,
                request: WorkRequest::plain(ring.request(sys::IB_WR_SEND, 0)),
                memory: None,
                read: None,
                sge: sys::ib_sge {
                    lkey: pd.local_key(),
                    ..Default::default()
                },
                device_len: config.message_size,
                list: List::new(config.gather)?,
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

    /// Puts a request other than a SEND in the first free entry.
    ///
    /// # Safety
    ///
    /// An entry is free. `request` was built on [`Self::request`], and `memory` keeps all that the
    /// request refers to.
    #[inline]
    pub(super) unsafe fn stage(&mut self, request: WorkRequest, memory: PostedMemory) {
        let index = self.index(self.posted + self.staged);
        let entry = &mut self.entries[index];
        (entry.request, entry.memory, entry.read) = (request, Some(memory), None);
        // INVARIANT: That was the first free entry.
        self.staged += 1;
        self.unsignalled = 0;
    }

    /// As [`Self::stage`], for a READ that is not empty. If the driver abandons READs, it counts only when
    /// its first byte has been read again.
    ///
    /// # Safety
    ///
    /// As for [`Self::stage`].
    pub(super) unsafe fn stage_read(&mut self, mut read: sys::ib_rdma_wr, memory: PostedMemory) {
        let Some(addr) = self.sink.as_ref().map(DmaBuffer::address) else {
            // SAFETY: By this function's requirements.
            return unsafe { self.stage(WorkRequest::transfer(read), memory) };
        };
        let index = self.index(self.posted + self.staged);
        let sge = &mut self.entries[index].sge;
        (sge.addr, sge.length) = (addr, 1);
        let again = sys::ib_rdma_wr {
            wr: sys::ib_send_wr {
                num_sge: 1,
                ..self.request(sys::IB_WR_RDMA_READ, 0)
            },
            ..read
        };
        // SAFETY: By this function's requirements, and the ring keeps the sink.
        unsafe { self.stage(WorkRequest::transfer(again), memory) };
        read.wr.send_flags = 0;
        self.entries[index].read = Some(WorkRequest::transfer(read));
    }

    #[inline]
    pub(super) fn queue(&mut self) -> SendQueue<'_> {
        SendQueue(self)
    }

    #[inline]
    fn index(&self, offset: usize) -> usize {
        wrap(self.first, offset, self.entries.len())
    }

    /// Frees the entries up to the oldest signalled request, which has completed, and returns the
    /// memory of that request.
    #[inline]
    pub(super) fn complete(&mut self) -> Option<PostedMemory> {
        while self.posted != 0 {
            let run = self.entries.get_mut(self.first..)?;
            let (mut len, mut memory) = (run.len().min(self.posted), None);
            for (index, entry) in run[..len].iter_mut().enumerate() {
                if !entry.list.is_empty() {
                    entry.list.clear();
                }
                if entry.request.wr().send_flags & sys::IB_SEND_SIGNALED as c_int != 0 {
                    (len, memory) = (index + 1, Some(entry.memory.take()));
                    break;
                }
            }
            // INVARIANT: Sends complete in the order of posting.
            (self.first, self.posted) = (self.index(len), self.posted - len);
            if let Some(memory) = memory {
                return memory;
            }
        }
        None
    }

    pub(super) fn is_idle(&self) -> bool {
        self.posted == 0
    }

    /// Makes the newest staged request a signalled one. Returns `false` if none is staged.
    pub(super) fn signal_newest(&mut self) -> bool {
        if self.staged == 0 {
            return false;
        }
        let index = self.index(self.posted + self.staged - 1);
        self.entries[index].request.wr().send_flags |= sys::IB_SEND_SIGNALED as c_int;
        true
    }

    /// Keeps the buffers and all posted memory for ever. Afterwards the ring must only be dropped.
    pub(super) fn leak(&mut self) {
        for memory in self
            .entries
            .iter()
            .filter_map(|entry| entry.memory.as_ref())
        {
            match memory {
                PostedMemory::Transfer(buffer) => buffer.leak(),
                PostedMemory::Invalidation(region) => region.leak(),
                PostedMemory::Registration(raw) => raw.leak(),
            }
        }
        core::mem::forget((core::mem::take(&mut self.entries), self.sink.take()));
    }

    /// Posts the staged entries as one chain. After a failure, nothing more must be staged.
    #[inline(always)]
    pub(super) fn post(&mut self) -> CauseResult {
        if self.staged == 0 {
            return Ok(());
        }
        self.post_staged()
    }

    #[inline(always)]
    fn post_staged(&mut self) -> CauseResult {
        let (entries, mut chain) = (self.entries.as_mut_ptr(), ptr::null_mut());
        let staged = self.posted..self.posted.wrapping_add(core::mem::take(&mut self.staged));
        for offset in staged.clone().rev() {
            // SAFETY: The index is in bounds, and this is the only reference to that entry.
            let entry = unsafe { &mut *entries.add(self.index(offset)) };
            entry.request.wr().next = chain;
            chain = (&raw mut entry.request).cast();
            if let (Some(_), Some(read)) = (&entry.memory, &mut entry.read) {
                entry.request.wr().sg_list = &raw mut entry.sge;
                read.wr().next = chain;
                chain = ptr::from_mut(read).cast();
            }
        }
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the ring keeps the buffers.
        let status = to_result(unsafe { sys::ib_post_send(self.qp, chain, &mut refused) });
        // INVARIANT: The driver has posted the requests before the refused one.
        self.posted = match status {
            Ok(()) => staged.end,
            Err(_) => self.offset_of(refused, staged),
        };
        Ok(status?)
    }

    /// The offset in `staged` of the request `refused`. In doubt, all of them count as posted.
    #[cold]
    fn offset_of(&self, refused: *const sys::ib_send_wr, staged: Range<usize>) -> usize {
        let is_refused = |&offset: &usize| {
            let entry = &self.entries[self.index(offset)];
            (entry.memory.is_none() || entry.read.is_none())
                && ptr::addr_eq(&entry.request, refused)
        };
        staged.clone().find(is_refused).unwrap_or(staged.end)
    }
}

/// The sending side of a queue pair that is ready to send.
///
/// Requests are queued here, and posted when the callback returns. If the driver then refuses one,
/// the queue pair closes with that reason, because the peer would miss a message.
pub struct SendQueue<'a>(pub(super) &'a mut SendRing);

impl SendQueue<'_> {
    /// Reserves the next free buffer, to be filled in place. It holds zeros or an earlier message.
    /// Returns `None` if the queue is full.
    #[inline]
    pub fn reserve(&mut self) -> Option<Slot<'_>> {
        let ring = &mut *self.0;
        let used = ring.posted.wrapping_add(ring.staged);
        if used == ring.entries.len() {
            return None;
        }
        // SAFETY: Fewer entries are used than there are, so the index is in bounds.
        let entry = unsafe { ring.entries.as_mut_ptr().add(ring.index(used)) };
        // SAFETY: As above, and we borrow the ring.
        let bytes = unsafe {
            (*entry)
                .buffer
                .for_cpu(core::mem::take(&mut (*entry).device_len))
        };
        // INVARIANT: The entry follows the posted and the staged ones.
        Some(Slot { ring, entry, bytes })
    }

    /// Copies `message` into the next free buffer and posts it.
    ///
    /// # Errors
    ///
    /// - [`Cause::QueueFull`] if no buffer is free. [`super::Handler::sent`] is called when one is.
    /// - [`Cause::Limit`] if `message` is longer than [`Config::message_size`].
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
    /// [`super::Handler::closed`] follows, and the CM, if it is used, tells the peer.
    ///
    /// If the same call has queued a request, the connection ends only when the peer's adapter has
    /// acknowledged all requests. Otherwise it ends at once, and sends in flight may be lost. Soft-iWARP
    /// counts a request as acknowledged when TCP has taken it.
    #[doc(alias = "ib_send_cm_dreq")]
    pub fn disconnect(&mut self) {
        self.0.wants_disconnect = true;
    }

    /// Asks for a call of [`super::Handler::resumed`], once this call has returned, its requests are
    /// posted and the lock has been released. This splits long work, so that the adapter starts early and
    /// no other CPU spins for long. Softirqs may stay off throughout, so the work must come to an end.
    #[inline]
    pub fn call_again(&mut self) {
        self.0.wants_call = true;
    }

    /// How many buffers are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.0.entries.len() - self.0.posted - self.0.staged
    }
}

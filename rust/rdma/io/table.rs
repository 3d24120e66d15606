// SPDX-License-Identifier: GPL-2.0

//! The table of requests, and all else of a queue that touches the adapter.
//!
//! Nothing here knows the types of the handler. A request is an index, whose pages the handler's
//! [`super::runner::Runner`] keeps until the table reports that the request has ended.

use super::{
    config::Sizes,
    receive::{ReceiveBuffers, Receives},
    request::{Request, Use},
    send::SendQueue,
    Config, Segment,
};
use crate::{
    device::Driver,
    memory::{ProtectionDomain, Remote},
    queue::Parts,
    runtime::{Access, Cause, CauseResult, Fifo},
};
use kernel::{dma::DataDirection, page::PAGE_SIZE, prelude::*};
use rdma_sys as sys;

/// All the memory of a [`Table`], not yet mapped. Allocating it needs no device.
pub(super) struct TableMemory {
    requests: KVVec<Request>,
    idle: KVec<u16>,
    ended: Fifo<(u16, bool)>,
    send: SendQueue,
    receives: Receives,
    config: Config,
    send_segments: usize,
}

impl TableMemory {
    pub(super) fn new(config: &Config, sizes: &Sizes) -> CauseResult<KBox<Self>> {
        let mut requests = KVVec::with_capacity(config.requests, GFP_KERNEL)?;
        let mut idle = KVec::with_capacity(config.requests, GFP_KERNEL)?;
        for index in 0..config.requests {
            requests.push(Request::new(), GFP_KERNEL)?;
            idle.push(index as u16, GFP_KERNEL)?;
        }
        let this = Self {
            requests,
            idle,
            ended: Fifo::new(config.requests)?,
            send: SendQueue::new(config, sizes)?,
            receives: Receives::new(config)?,
            config: *config,
            send_segments: sizes.params.max_send_sge,
        };
        Ok(KBox::new(this, GFP_KERNEL)?)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transfer {
    Read,
    Write,
    UnsignalledWrite,
}

/// Where a table is in its queue's life.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Posting,
    /// The teardown has begun.
    Stopped,
    /// Nothing is mapped or registered any more.
    Released,
}

/// # Invariants
///
/// - `qp` is valid in [`Stage::Posting`]. `device` and `raw_pd` are valid until [`Stage::Released`].
/// - Each request is in `idle`, in use, in `ended`, or with the runner; or it has been leaked. It enters
///   `ended` only when the adapter can no longer reach its pages.
pub(super) struct Table {
    stage: Stage,
    qp: *mut sys::ib_qp,
    device: *mut sys::ib_device,
    raw_pd: *mut sys::ib_pd,
    /// Keeps `raw_pd`.
    pd: Option<ProtectionDomain>,
    port: u32,
    driver: &'static Driver,
    /// The size of an MR's pages, or 0 if the adapter has no fast registration.
    page_size: usize,
    memory: KBox<TableMemory>,
    /// A request was refused for lack of room.
    wants_room: bool,
    /// Room has been freed since.
    has_room: bool,
}

// SAFETY: Verbs objects and DMA mappings may be used from any thread.
unsafe impl Send for Table {}

// What must not move is on the heap.
impl Unpin for Table {}

impl Table {
    /// A table with nothing mapped. Call [`Self::prepare`] next.
    ///
    /// # Safety
    ///
    /// `parts` describes a QP that was created in `pd` for `memory`. It is valid until [`Self::stop`] has
    /// been called. [`Self::release`] or [`Self::leak`] is called before the device goes.
    pub(super) unsafe fn new(
        parts: &Parts,
        pd: &ProtectionDomain,
        memory: KBox<TableMemory>,
    ) -> Self {
        // SAFETY: The QP is valid.
        let (device, raw_pd, port) =
            unsafe { ((*parts.qp).device, (*parts.qp).pd, (*parts.qp).port) };
        // INVARIANT: By this function's requirements. Every request is idle.
        Self {
            stage: Stage::Posting,
            qp: parts.qp,
            device,
            raw_pd,
            pd: Some(pd.clone()),
            port,
            driver: pd.device().driver(),
            page_size: pd.device().limits().region_page_size,
            memory,
            wants_room: false,
            has_room: false,
        }
    }

    /// Maps the message buffers, and fills the pool of MRs.
    ///
    /// # Safety
    ///
    /// It is called once, with the arguments of [`Self::new`]. `buffers` outlive the table.
    pub(super) unsafe fn prepare(
        &mut self,
        parts: &Parts,
        lkey: u32,
        buffers: &ReceiveBuffers,
    ) -> CauseResult {
        let mr_pages = self.mr_pages();
        // SAFETY: The QP and its PD are valid. `release` unmaps and deregisters, after the QP is destroyed
        // or before anything is posted.
        unsafe {
            self.memory.send.map(parts, self.driver, lkey)?;
            self.memory.receives.map(buffers, parts, lkey)?;
            for request in self.memory.requests.iter_mut().filter(|_| mr_pages != 0) {
                request.allocate_mr(self.raw_pd, mr_pages)?;
            }
        }
        Ok(())
    }

    fn mr_pages(&self) -> u32 {
        let size = self.memory.config.exposure_pages * PAGE_SIZE;
        size.checked_div(self.page_size).unwrap_or(0) as u32
    }

    #[inline]
    fn check_posting(&self) -> CauseResult {
        (self.stage == Stage::Posting)
            .then_some(())
            .ok_or(Cause::Disconnected)
    }

    /// Notes a refusal for lack of room.
    #[inline]
    fn note<T>(&mut self, result: CauseResult<T>) -> CauseResult<T> {
        self.wants_room |= matches!(result, Err(Cause::QueueFull));
        result
    }

    /// Calls `start` with an idle request, which has described `segments`. If that fails, nothing must have
    /// been staged, and the request is idle again.
    #[inline]
    fn start<T>(
        &mut self,
        segments: impl ExactSizeIterator<Item = Segment>,
        most: usize,
        start: impl FnOnce(&mut Self, u16) -> CauseResult<T>,
    ) -> CauseResult<(u16, T)> {
        self.check_posting()?;
        let index = self
            .memory
            .idle
            .last()
            .copied()
            .filter(|_| self.memory.send.has_room(1));
        let index = self.note(index.ok_or(Cause::QueueFull))?;
        self.memory.requests[usize::from(index)].describe(segments, most)?;
        let started = start(self, index);
        match started {
            Ok(_) => _ = self.memory.idle.pop(),
            // SAFETY: The adapter was never told of the pages, and the QP is valid.
            Err(_) => unsafe {
                self.memory.requests[usize::from(index)].unmap(self.device, self.qp, self.port)
            },
        }
        Ok((index, self.note(started)?))
    }

    /// Stages a READ or a WRITE.
    ///
    /// # Safety
    ///
    /// `segments` are those of a [`super::Pages`] of the size of `remote`. If this succeeds, that value is
    /// kept as it is until [`Self::next_ended`] returns the index.
    #[inline]
    pub(super) unsafe fn transfer(
        &mut self,
        segments: impl ExactSizeIterator<Item = Segment>,
        remote: Remote,
        kind: Transfer,
    ) -> CauseResult<u16> {
        let most = self.memory.config.transfer_pages;
        let started = self.start(segments, most, |this, index| {
            let TableMemory { requests, send, .. } = &mut *this.memory;
            let request = &mut requests[usize::from(index)];
            let direction = if kind == Transfer::Read {
                DataDirection::FromDevice
            } else {
                DataDirection::ToDevice
            };
            // SAFETY: By this function's requirements, and the QP is valid and made for `most` pages.
            let len = unsafe { request.map_transfer(this.qp, this.port, remote, direction) }?;
            let has_room = match kind {
                Transfer::Read => send.has_room_to_read(len),
                _ => send.has_room(len),
            };
            if !has_room {
                return Err(Cause::QueueFull);
            }
            // SAFETY: It has just been mapped, and stays in use until its chain has completed.
            unsafe {
                let chain = request.transfer_chain(this.qp, this.port);
                match kind {
                    Transfer::Read => send.stage_read(chain, index),
                    Transfer::Write => send.stage(chain, Some(index)),
                    Transfer::UnsignalledWrite => send.stage_unsignalled(chain, index),
                }
            }
            Ok(())
        });
        Ok(started?.0)
    }

    #[inline]
    pub(super) fn send(&mut self, bytes: &[u8], invalidate: Option<u32>) -> CauseResult {
        self.check_posting()?;
        if invalidate.is_some() && self.page_size == 0 {
            return Err(mismatch!("the adapter cannot invalidate keys"));
        }
        // SAFETY: Nothing is gathered.
        let staged = unsafe { self.memory.send.stage_message(bytes, invalidate, None) };
        self.note(staged)
    }

    /// Stages a SEND of `bytes` and then `segments`.
    ///
    /// # Safety
    ///
    /// As for [`Self::transfer`], with pages of any size.
    pub(super) unsafe fn gather(
        &mut self,
        bytes: &[u8],
        segments: impl ExactSizeIterator<Item = Segment>,
    ) -> CauseResult<u16> {
        let most = self.memory.send_segments - usize::from(!bytes.is_empty());
        let started = self.start(segments, most, |this, index| {
            let TableMemory { requests, send, .. } = &mut *this.memory;
            send.check_message(bytes.len())?;
            // SAFETY: By this function's requirements. The request stays in use until its chain has
            // completed, and `most` leaves an SGE for the bytes.
            unsafe {
                let list =
                    requests[usize::from(index)].map(this.device, DataDirection::ToDevice)?;
                send.stage_message(bytes, None, Some((index, list)))
            }
        });
        Ok(started?.0)
    }

    /// Stages the registration of `segments`, which have `size` bytes.
    ///
    /// # Safety
    ///
    /// As for [`Self::transfer`], with pages of `size` bytes.
    pub(super) unsafe fn expose(
        &mut self,
        segments: impl ExactSizeIterator<Item = Segment>,
        size: usize,
        access: Access,
    ) -> CauseResult<(u16, Remote)> {
        let (most, mr_pages) = (self.memory.config.exposure_pages, self.mr_pages());
        self.start(segments, most, |this, index| {
            let TableMemory { requests, send, .. } = &mut *this.memory;
            let request = &mut requests[usize::from(index)];
            // SAFETY: By this function's requirements. `release` deregisters. The request stays in use
            // until its key is dead, which comes after the registration, and there is room.
            unsafe {
                request.allocate_mr(this.raw_pd, mr_pages)?;
                let (registration, remote) =
                    request.expose(this.device, this.page_size, size, access)?;
                send.stage(registration, None);
                Ok(remote)
            }
        })
    }

    /// Makes an exposed request end once its key is dead.
    ///
    /// # Safety
    ///
    /// `index` is from [`Self::expose`], and this has not yet succeeded for that exposure.
    pub(super) unsafe fn revoke(&mut self, index: u16) -> CauseResult {
        self.check_posting()?;
        let TableMemory { requests, send, .. } = &mut *self.memory;
        let request = &mut requests[usize::from(index)];
        match request.key() {
            // SAFETY: The peer has invalidated the key.
            None => unsafe { self.end(index) },
            Some(_) if !self.driver.has_local_invalidate => {
                send.stage_barrier(index);
                self.retire(0, 0)
            }
            Some(_) if !send.has_room(1) => self.note(Err(Cause::QueueFull)),
            Some(key) => {
                // SAFETY: There is room, and the request stays in use until the invalidation has completed.
                unsafe { send.stage(request.invalidation(key), Some(index)) };
                Ok(())
            }
        }
    }

    /// Notes that a message of the peer's has invalidated `key`.
    pub(super) fn invalidated(&mut self, key: u32) {
        // Without local invalidation MRs are replaced, and a new one can get an old one's key.
        if self.driver.invalidates_lazily || !self.driver.has_local_invalidate {
            return;
        }
        let mut requests = self.memory.requests.iter_mut();
        if let Some(request) = requests.find(|request| request.key() == Some(key)) {
            request.state = Use::Mapped;
        }
    }

    /// Ends a request successfully. If the driver refuses, it is leaked, and the queue must close.
    ///
    /// # Safety
    ///
    /// As for [`end_request`], in [`Stage::Posting`].
    unsafe fn end(&mut self, index: u16) -> CauseResult {
        let TableMemory {
            requests, ended, ..
        } = &mut *self.memory;
        let adapter = (self.device, self.qp, self.port);
        // SAFETY: By this function's requirements.
        let result =
            unsafe { end_request(&mut requests[usize::from(index)], self.driver, adapter) };
        if let Err(errno) = result {
            return Err(self.leaked_mr(errno));
        }
        let _ = ended.push((index, true));
        Ok(())
    }

    #[cold]
    fn leaked_mr(&mut self, errno: Error) -> Cause {
        pr_err!("the driver did not deregister an MR ({:?}); leaking its pages and its PD, and keeping rust_rdma loaded\n", errno);
        self.pd.iter().for_each(ProtectionDomain::leak);
        errno.into()
    }

    /// Accounts for so many completions of READs and of other work requests. After a failure the queue
    /// must close. The QP must still exist.
    #[inline]
    pub(super) fn retire(&mut self, reads: usize, sends: usize) -> CauseResult {
        self.check_posting()?;
        let TableMemory {
            requests,
            ended,
            send,
            ..
        } = &mut *self.memory;
        let (driver, adapter, mut failure) = (self.driver, (self.device, self.qp, self.port), None);
        let has_freed = send.retire(reads, sends, |index| {
            // SAFETY: The request's last chain has completed, and the QP is valid.
            match unsafe { end_request(&mut requests[usize::from(index)], driver, adapter) } {
                Ok(()) => _ = ended.push((index, true)),
                Err(errno) => failure = Some(errno),
            }
        });
        self.has_room |= has_freed && self.wants_room;
        failure.map_or(Ok(()), |errno| Err(self.leaked_mr(errno)))
    }

    /// Takes a request that has ended, with whether it succeeded. Its index can be used again at once.
    #[inline]
    pub(super) fn next_ended(&mut self) -> Option<(u16, bool)> {
        let (index, has_succeeded) = self.memory.ended.pop()?;
        // INVARIANT: It has room for every request.
        let _ = self.memory.idle.push_within_capacity(index);
        self.has_room |= self.wants_room;
        Some((index, has_succeeded))
    }

    /// Whether to tell the handler of room now.
    #[inline]
    pub(super) fn take_room(&mut self) -> bool {
        self.wants_room &= !self.has_room;
        core::mem::take(&mut self.has_room)
    }

    #[inline]
    pub(super) fn receives(&mut self) -> &mut Receives {
        &mut self.memory.receives
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        self.memory.send.has_staged()
    }

    /// Posts the spent receives first, because the sends may tell the peer to use them. After a failure the
    /// queue must close.
    #[inline]
    pub(super) fn post(&mut self, buffers: &ReceiveBuffers) -> CauseResult {
        self.check_posting()?;
        // SAFETY: The QP is valid, by the type invariant.
        unsafe {
            self.memory.receives.post(self.qp, buffers)?;
            self.memory.send.post(self.qp)
        }
    }

    /// Ends all use of the QP, but for [`Self::end_transfers`]. Returns whether there are any transfers.
    pub(super) fn stop(&mut self) -> bool {
        // INVARIANT: The QP may go from here on.
        self.stage = Stage::Stopped;
        (self.memory.requests.iter()).any(|request| request.state == Use::Transfer)
    }

    /// Unmaps every transfer. The requests end when the table is released.
    ///
    /// # Safety
    ///
    /// As for [`crate::queue::Consumer::end_transfers`], after [`Self::stop`].
    pub(super) unsafe fn end_transfers(&mut self) {
        for request in self
            .memory
            .requests
            .iter_mut()
            .filter(|it| it.state == Use::Transfer)
        {
            // SAFETY: By this function's requirements.
            unsafe { request.unmap(self.device, self.qp, self.port) };
            request.state = Use::Unmapped;
        }
    }

    /// Deregisters and unmaps everything, and fails the requests that are still in use.
    ///
    /// # Safety
    ///
    /// Nothing was ever posted, or the QP has been destroyed after [`Self::end_transfers`].
    pub(super) unsafe fn release(&mut self, buffers: &ReceiveBuffers) {
        if self.stage == Stage::Released {
            return;
        }
        for index in 0..self.memory.requests.len() {
            let request = &mut self.memory.requests[index];
            let is_in_use = request.state != Use::Idle;
            // SAFETY: No work request is left.
            if let Err(errno) = unsafe { request.deregister() } {
                request.leak();
                self.leaked_mr(errno);
            } else if is_in_use {
                // SAFETY: The QP is gone, the key is dead, and no transfer is left.
                unsafe { request.unmap(self.device, self.qp, self.port) };
                let _ = self.memory.ended.push((index as u16, false));
            }
        }
        self.memory.send.unmap();
        self.memory.receives.unmap(buffers);
        (self.stage, self.pd) = (Stage::Released, None);
    }

    /// Instead of [`Self::release`]: the requests that are in use never end.
    pub(super) fn leak(&mut self) {
        self.memory.requests.iter_mut().for_each(Request::leak);
        self.memory.send.leak();
        self.memory.receives.leak();
        (self.stage, self.pd) = (Stage::Released, None);
    }
}

/// Makes a request idle. If its MR must go for that and the driver refuses, it is leaked.
///
/// # Safety
///
/// The request's work requests have completed. If it was exposed, they include an invalidation, unless the
/// peer has done that or the driver has none. `adapter` is as for [`Request::unmap`].
#[inline]
unsafe fn end_request(
    request: &mut Request,
    driver: &Driver,
    (device, qp, port): (*mut sys::ib_device, *mut sys::ib_qp, u32),
) -> Result {
    if request.state == Use::Exposed && (driver.invalidates_lazily || !driver.has_local_invalidate)
    {
        // SAFETY: By this function's requirements.
        unsafe { request.deregister() }.inspect_err(|_| request.leak())?;
    }
    // SAFETY: The adapter has finished, and no key covers the pages.
    unsafe { request.unmap(device, qp, port) };
    Ok(())
}

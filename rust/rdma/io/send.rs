// SPDX-License-Identifier: GPL-2.0

//! The send queue: the chain of work requests to post, which of them are signalled, and the buffers of
//! outgoing messages.

use super::{config::Sizes, Config};
use crate::{
    device::Driver,
    memory::dma::{Block, DmaBuffer},
    queue::Parts,
    runtime::{Cause, CauseResult, Fifo},
};
use core::ptr;
use kernel::{dma::DataDirection, error::to_result, prelude::*, types::Opaque};
use rdma_sys as sys;

/// How many unsignalled requests may keep their pages.
const MOST_LINGERING: usize = 8;
const SIGNALLED: c_int = sys::IB_SEND_SIGNALED as c_int;

/// The work requests of one call, from their staging to their completion.
struct Chain {
    len: u16,
    /// How many completions it still expects. With 0, a later chain's completion covers it.
    completions: u16,
    /// The request that ends with it.
    request: Option<u16>,
    /// Whether it holds the oldest message buffer that no earlier chain does.
    has_message: bool,
}

struct Message {
    buffer: DmaBuffer,
    wr: Opaque<sys::ib_send_wr>,
    /// The buffer, and then any gathered segments.
    sges: KVec<sys::ib_sge>,
    /// How many bytes were synced for the device.
    device_len: usize,
}

/// Reads one byte of the READ before it again, into [`SendQueue::sink`].
struct Reread {
    wr: sys::ib_rdma_wr,
    sge: sys::ib_sge,
}

/// # Invariants
///
/// - `first` to `last` is a list of work requests that have not been posted, or both are null.
///   `last_plain` is the newest in it that is not part of a READ, or null.
/// - `chains` and `reads` account for every staged and posted work request, and `free` for the rest.
/// - The `messages_used` buffers before `next_message`, wrapping round, belong to `chains`.
pub(super) struct SendQueue {
    first: *mut sys::ib_send_wr,
    last: *mut sys::ib_send_wr,
    last_plain: *mut sys::ib_send_wr,
    /// Whether `last_plain` must be signalled when it is posted.
    must_signal: bool,
    /// Work requests in `chains` since the last signalled one.
    unsignalled: usize,
    /// With this many, one is signalled. So a queue that is too full for a request will get a completion.
    signal_period: usize,
    signals_all: bool,
    /// Requests among those that `unsignalled` counts, and how many make one signalled.
    lingering: usize,
    most_lingering: usize,
    free: usize,
    chains: Fifo<Chain>,
    /// READs have their own list, since on siw later requests complete before them.
    reads: Fifo<Chain>,
    /// One for each request with [`Sizes::confirms_reads`], and otherwise none.
    rereads: KVVec<Opaque<Reread>>,
    /// Takes the byte of every [`Reread`]. The CPU never touches it.
    sink: Option<DmaBuffer>,
    send_cqe: *mut sys::ib_cqe,
    read_cqe: *mut sys::ib_cqe,
    /// The memory of `messages`, until it is mapped.
    blocks: KVVec<Block>,
    messages: KVVec<Message>,
    next_message: usize,
    messages_used: usize,
    message_size: usize,
    inline_size: usize,
    lkey: u32,
}

impl SendQueue {
    pub(super) fn new(config: &Config, sizes: &Sizes) -> CauseResult<Self> {
        let free = sizes.params.max_send_wr;
        let mut blocks = KVVec::with_capacity(config.sends, GFP_KERNEL)?;
        for _ in 0..config.sends {
            blocks.push(Block::new(config.send_size)?, GFP_KERNEL)?;
        }
        let mut rereads = KVVec::new();
        for _ in (0..config.requests).filter(|_| sizes.confirms_reads) {
            rereads.push(Opaque::uninit(), GFP_KERNEL)?;
        }
        let spare = (free + 1).saturating_sub(sizes.longest_chain);
        // INVARIANT: Nothing is staged or posted.
        Ok(Self {
            first: ptr::null_mut(),
            last: ptr::null_mut(),
            last_plain: ptr::null_mut(),
            must_signal: false,
            unsignalled: 0,
            signal_period: config.sends.min(spare).div_ceil(2),
            signals_all: false,
            lingering: 0,
            // The rest of the table must come free by itself, which exposures do not.
            most_lingering: match config.exposure_pages {
                0 => config.requests.div_ceil(2).min(MOST_LINGERING),
                _ => 1,
            },
            free,
            // A request has at most one chain without a work request.
            chains: Fifo::new(free + config.requests)?,
            reads: Fifo::new(config.requests)?,
            rereads,
            sink: None,
            send_cqe: ptr::null_mut(),
            read_cqe: ptr::null_mut(),
            blocks,
            messages: KVVec::with_capacity(config.sends, GFP_KERNEL)?,
            next_message: 0,
            messages_used: 0,
            message_size: config.send_size,
            inline_size: 0,
            lkey: 0,
        })
    }

    /// # Safety
    ///
    /// `parts` describes a live QP of `driver`, and `lkey` is its PD's. Before the device goes, and when
    /// no send is posted, `self` is dropped or [`Self::unmap`] is called.
    pub(super) unsafe fn map(&mut self, parts: &Parts, driver: &Driver, lkey: u32) -> CauseResult {
        (self.send_cqe, self.read_cqe) = (parts.send_cqe, parts.read_cqe);
        (self.inline_size, self.lkey) = (parts.inline_size, lkey);
        // Without a local invalidation, a revocation must know that the registration has been executed.
        self.signals_all = driver.borrows_unsignalled || !driver.has_local_invalidate;
        if !self.rereads.is_empty() {
            // SAFETY: By this function's requirements.
            self.sink = Some(unsafe { DmaBuffer::sink((*parts.qp).device) }?);
        }
        for block in core::mem::take(&mut self.blocks) {
            let message = Message {
                // SAFETY: By this function's requirements.
                buffer: unsafe {
                    DmaBuffer::new((*parts.qp).device, block, DataDirection::ToDevice)
                }?,
                wr: Opaque::zeroed(),
                sges: KVec::with_capacity(1, GFP_KERNEL)?,
                device_len: self.message_size,
            };
            self.messages.push(message, GFP_KERNEL)?;
        }
        Ok(())
    }

    /// Whether `len` more work requests fit.
    #[inline]
    pub(super) fn has_room(&self, len: usize) -> bool {
        len <= self.free
    }

    /// As [`Self::has_room`], for the work requests of a READ.
    #[inline]
    pub(super) fn has_room_to_read(&self, len: usize) -> bool {
        self.has_room(len + usize::from(self.sink.is_some()))
    }

    /// Checks that a message of `len` bytes can be staged.
    #[inline]
    pub(super) fn check_message(&self, len: usize) -> CauseResult {
        Cause::limit(phrase!("bytes"), len, 0..=self.message_size)?;
        let fits = self.has_room(1) && self.messages_used < self.messages.len();
        fits.then_some(()).ok_or(Cause::QueueFull)
    }

    /// Stages a SEND of `bytes`, followed by the mapped segments of a request if there is one.
    ///
    /// # Safety
    ///
    /// The segments stay mapped until their request ends, and there are fewer than the QP's SGEs.
    #[inline]
    pub(super) unsafe fn stage_message(
        &mut self,
        bytes: &[u8],
        invalidate: Option<u32>,
        gathered: Option<(u16, &[sys::scatterlist])>,
    ) -> CauseResult {
        self.check_message(bytes.len())?;
        let (request, segments) = gathered.unzip();
        let (segments, len, lkey) = (segments.unwrap_or_default(), bytes.len(), self.lkey);
        let message = &mut self.messages[self.next_message];
        message.sges.clear();
        message.sges.reserve(1 + segments.len(), GFP_KERNEL)?;

        let buffer = message
            .buffer
            .for_cpu(core::mem::take(&mut message.device_len));
        // SAFETY: By the type invariant, the buffer is not posted.
        let buffer = unsafe { &mut *buffer };
        buffer[..len].copy_from_slice(bytes);
        let is_inline = segments.is_empty() && (1..=self.inline_size).contains(&len);
        let addr = if is_inline {
            message.buffer.cpu_address()
        } else {
            message.buffer.for_device(len);
            message.device_len = len;
            message.buffer.address()
        };
        // Some adapters read a length of 0 as 2 GiB.
        if len != 0 {
            let length = len as u32;
            let _ = (message.sges).push_within_capacity(sys::ib_sge { addr, length, lkey });
        }
        for segment in segments {
            let mut sge = sys::ib_sge {
                lkey,
                ..Default::default()
            };
            // SAFETY: Both are valid, and the call only copies two fields.
            unsafe { sys::sg_get_dma(segment, &mut sge) };
            let _ = message.sges.push_within_capacity(sge);
        }
        let mut wr = sys::ib_send_wr {
            opcode: invalidate.map_or(sys::IB_WR_SEND, |_| sys::IB_WR_SEND_WITH_INV),
            send_flags: if is_inline {
                sys::IB_SEND_INLINE as c_int
            } else {
                0
            },
            sg_list: message.sges.as_mut_ptr(),
            num_sge: message.sges.len() as c_int,
            ..Default::default()
        };
        wr.ex.bindgen_union_field = invalidate.unwrap_or(0);
        let place = message.wr.get();

        // INVARIANT: The buffer goes to the chain that is staged below.
        self.messages_used += 1;
        self.next_message += 1;
        if self.next_message == self.messages.len() {
            self.next_message = 0;
        }
        // SAFETY: The buffer's previous work request has completed. There is room, and the buffer stays
        // until this one has.
        unsafe {
            place.write(wr);
            self.stage_plain(place, request, true);
            self.must_signal |= request.is_some();
        }
        Ok(())
    }

    /// Appends the list at `first` to the staged one, unsignalled unless `signals_all`. Returns its length.
    ///
    /// # Safety
    ///
    /// As for [`Self::stage`].
    #[inline]
    unsafe fn append(
        &mut self,
        first: *mut sys::ib_send_wr,
        cqe: *mut sys::ib_cqe,
        signals_all: bool,
    ) -> u16 {
        let (mut next, mut len) = (first, 0);
        // SAFETY: Both lists are valid and ours. Nothing reads the unions before they are set.
        unsafe {
            match self.last.as_mut() {
                Some(last) => last.next = first,
                None => self.first = first,
            }
            while let Some(wr) = next.as_mut() {
                *wr.__bindgen_anon_1.wr_cqe.as_mut() = cqe;
                wr.send_flags =
                    wr.send_flags & !SIGNALLED | if signals_all { SIGNALLED } else { 0 };
                (self.last, next, len) = (next, wr.next, len + 1);
            }
        }
        self.free -= usize::from(len);
        len
    }

    /// Stages the list at `first`, which has no READ. When it has completed, `request` ends.
    ///
    /// # Safety
    ///
    /// The list is valid, not empty, and stays in place until it is posted. There is room for it. All that
    /// it refers to stays until it has completed or the QP is destroyed.
    #[inline]
    pub(super) unsafe fn stage(&mut self, first: *mut sys::ib_send_wr, request: Option<u16>) {
        // SAFETY: By this function's requirements.
        unsafe { self.stage_plain(first, request, false) };
        self.must_signal |= request.is_some();
    }

    /// As [`Self::stage`], but `request` may end only with a later one.
    ///
    /// # Safety
    ///
    /// As for [`Self::stage`].
    #[inline]
    pub(super) unsafe fn stage_unsignalled(&mut self, first: *mut sys::ib_send_wr, request: u16) {
        // SAFETY: By this function's requirements.
        unsafe { self.stage_plain(first, Some(request), false) };
        self.lingering += usize::from(!self.signals_all);
        self.must_signal |= self.lingering >= self.most_lingering;
    }

    /// # Safety
    ///
    /// As for [`Self::stage`].
    #[inline]
    unsafe fn stage_plain(
        &mut self,
        first: *mut sys::ib_send_wr,
        request: Option<u16>,
        has_message: bool,
    ) {
        // SAFETY: By this function's requirements.
        let len = unsafe { self.append(first, self.send_cqe, self.signals_all) };
        let mut completions = len;
        if !self.signals_all {
            completions = 0;
            self.last_plain = self.last;
            self.unsignalled += usize::from(len);
            self.must_signal |= self.unsignalled >= self.signal_period;
        }
        // There is room for as many chains as work requests.
        let _ = self.chains.push(Chain {
            len,
            completions,
            request,
            has_message,
        });
    }

    /// As [`Self::stage`], for the work requests of a READ.
    ///
    /// # Safety
    ///
    /// As for [`Self::stage`], by [`Self::has_room_to_read`]. No other READ of `request` is staged.
    #[inline]
    pub(super) unsafe fn stage_read(&mut self, first: *mut sys::ib_send_wr, request: u16) {
        // SAFETY: By this function's requirements. `last` is the end of the list, which `rdma_rw` makes an
        // `ib_rdma_wr` that is not empty. The `Reread` is this request's own, and the sink outlasts it.
        let len = unsafe {
            let mut len = self.append(first, self.read_cqe, false);
            if let Some(addr) = self.sink.as_ref().map(DmaBuffer::address) {
                let reread = self.rereads[usize::from(request)].get();
                let mut wr = self.last.cast::<sys::ib_rdma_wr>().read();
                let sge = sys::ib_sge {
                    addr,
                    length: 1,
                    lkey: self.lkey,
                };
                (wr.wr.sg_list, wr.wr.num_sge) = (&raw mut (*reread).sge, 1);
                reread.write(Reread { wr, sge });
                len += self.append(&raw mut (*reread).wr.wr, self.read_cqe, false);
            }
            (*self.last).send_flags |= SIGNALLED;
            len
        };
        // There is room for every request.
        let _ = self.reads.push(Chain {
            len,
            completions: 1,
            request: Some(request),
            has_message: false,
        });
    }

    /// Makes `request` end when all that is staged or posted now has completed, READs apart. It needs a
    /// driver without local invalidation, for which every work request is signalled.
    pub(super) fn stage_barrier(&mut self, request: u16) {
        let _ = self.chains.push(Chain {
            len: 0,
            completions: 0,
            request: Some(request),
            has_message: false,
        });
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        !self.first.is_null()
    }

    /// Posts the staged work requests. After a failure, the queue must close.
    ///
    /// # Safety
    ///
    /// `qp` is the live QP of [`Self::map`].
    #[inline]
    pub(super) unsafe fn post(&mut self, qp: *mut sys::ib_qp) -> CauseResult {
        if !self.has_staged() {
            return Ok(());
        }
        let must_signal = core::mem::take(&mut self.must_signal) && !self.signals_all;
        if let (true, Some(newest)) = (must_signal, self.chains.newest()) {
            // SAFETY: Without `signals_all`, it was set together with `last_plain`, which has not been posted.
            unsafe { (*self.last_plain).send_flags |= SIGNALLED };
            (newest.completions, self.unsignalled, self.lingering) = (1, 0, 0);
        }
        // INVARIANT: The list is posted below.
        let first = core::mem::replace(&mut self.first, ptr::null_mut());
        (self.last, self.last_plain) = (ptr::null_mut(), ptr::null_mut());
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid and has room, and the driver copies the list. By the requirements of
        // `stage`, its memory stays.
        Ok(to_result(unsafe {
            sys::ib_post_send(qp, first, &mut refused)
        })?)
    }

    /// Accounts for so many completions of READs and of other work requests. Calls `end` for each request
    /// that ends with them, and returns whether any room was freed.
    #[inline]
    pub(super) fn retire(&mut self, reads: usize, sends: usize, mut end: impl FnMut(u16)) -> bool {
        let before = self.free;
        for (chains, mut completions) in [(&mut self.reads, reads), (&mut self.chains, sends)] {
            while let Some(oldest) = chains.oldest().filter(|it| completions != 0 || it.len == 0) {
                let own = completions.min(oldest.completions.into());
                completions -= own;
                oldest.completions -= own as u16;
                if oldest.completions != 0 {
                    break;
                }
                // INVARIANT: The chains of one list complete in order.
                self.free += usize::from(oldest.len);
                self.messages_used -= usize::from(oldest.has_message);
                oldest.request.map(&mut end);
                chains.pop();
            }
        }
        self.free != before
    }

    /// Frees the message buffers. Nothing must be staged or posted afterwards.
    pub(super) fn unmap(&mut self) {
        self.messages.clear();
        self.sink = None;
    }

    /// As [`Self::unmap`], but keeps the buffers for ever.
    pub(super) fn leak(&mut self) {
        core::mem::forget((core::mem::take(&mut self.messages), self.sink.take()));
    }
}

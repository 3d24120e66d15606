// SPDX-License-Identifier: GPL-2.0

//! The C queue pair and completion queue: their creation, changes and completions.

use super::{
    engine::Engine, events::Events, receive::ReceiveRing, send::SendRing, Attributes, Config,
    Handler, Notice, Polling,
};
use crate::{
    device::Port,
    memory::{Invalidation, ProtectionDomain},
    runtime::{
        check_may_sleep, Cause, CauseResult, CompletionStatus, During, Gate, Handle, Phrase, Qpn,
        Result,
    },
};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, CondVar, CondVarTimeoutResult,
    },
    time::msecs_to_jiffies,
    types::Opaque,
};
use rdma_support::{lock::SpinLockBh, new_shared};
use rdma_sys as sys;

/// Sends up to this size are copied into the work request, which saves the adapter a DMA read.
const WANTED_INLINE_SIZE: u32 = 128;

/// What the adapter granted a queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resources {
    /// The queue pair's number.
    pub qpn: Qpn,
    /// The size of its completion queue.
    pub completions: u32,
    /// The interrupt vector that serves it.
    pub completion_vector: u32,
    /// Sends up to this size are inline.
    pub inline_size: usize,
}

pub(super) struct Contents<H> {
    pub(super) engine: Option<Engine<H>>,
    pub(super) pd: Option<ProtectionDomain>,
    /// What the C queue pair reported before it was destroyed ahead of the release.
    pub(super) last_attributes: Option<KBox<Attributes>>,
}

// The handler is never pinned.
impl<H> Unpin for Contents<H> {}

/// # Invariants
///
/// `qp` and `cq` are null or valid until the release. While there is an engine, `cq` is valid, and so
/// is `qp` unless the engine has closed. The engine's rings are the only posters.
#[pin_data]
pub(super) struct RawQp<H> {
    #[pin]
    pub(super) contents: SpinLockBh<Contents<H>>,
    #[pin]
    settled: CondVar,
    pub(super) qp: Atomic<*mut sys::ib_qp>,
    pub(super) cq: Atomic<*mut sys::ib_cq>,
    pub(super) events: Arc<Events>,
    pub(super) is_soft_roce: bool,
    /// Completions come in the order of posting, so each queue needs only one of these.
    #[pin]
    send_cqe: Opaque<sys::ib_cqe>,
    #[pin]
    receive_cqe: Opaque<sys::ib_cqe>,
}

// SAFETY: Verbs objects may be used from any thread, and `H` is `Send`.
unsafe impl<H: Send> Send for RawQp<H> {}
// SAFETY: The handler and the rings are only reached under the lock, and the `ib_cqe`s never change.
unsafe impl<H: Send> Sync for RawQp<H> {}

impl<H: Handler> RawQp<H> {
    pub(super) fn new(pd: ProtectionDomain, events: Arc<Events>) -> impl PinInit<Self> {
        let is_soft_roce = pd.device().is_soft_roce();
        let contents = Contents {
            engine: None,
            pd: Some(pd),
            last_attributes: None,
        };
        // INVARIANT: Null, and no engine.
        pin_init!(Self {
            contents <- new_shared!(SpinLockBh(contents), "rdma::QueuePair"),
            settled <- new_shared!(CondVar(), "rdma::QueuePair::settled"),
            qp: Atomic::new(ptr::null_mut()),
            cq: Atomic::new(ptr::null_mut()),
            events,
            is_soft_roce,
            send_cqe: Opaque::new(sys::ib_cqe { done: Some(Self::completed::<true>) }),
            receive_cqe: Opaque::new(sys::ib_cqe { done: Some(Self::completed::<false>) }),
        })
    }

    /// Makes the C objects and the rings, moves to INIT and posts the receives. Called once.
    pub(super) fn create(
        this: &Handle<Self>,
        gate: &Gate<'_>,
        port: &Port,
        config: &Config,
        handler: &mut Option<H>,
    ) -> Result<Resources> {
        const STEP: Phrase = phrase!("creating the QP");
        let pd = this
            .contents
            .lock()
            .pd
            .clone()
            .ok_or(Cause::Revoked)
            .during(STEP)?;
        let context = ptr::from_ref::<Self>(this).cast_mut().cast::<c_void>();
        let receives = ReceiveRing::slots_for(config.receives, port.device().limits().queue_depth);

        // A failure flushes every request of both queues, signalled or not.
        let entries = c_int::try_from(config.sends + receives).unwrap_or(c_int::MAX);
        let polling = match config.polling {
            Polling::SoftIrq => sys::IB_POLL_SOFTIRQ,
            Polling::Workqueue => sys::IB_POLL_WORKQUEUE,
        };
        let owner = pd.owner().as_char_ptr();
        // SAFETY: The gate keeps the device. `context` is pinned, and its release stops the poller.
        let cq = unsafe { sys::__ib_alloc_cq_any(gate.device(), context, entries, polling, owner) };
        let cq = from_err_ptr(cq).during(phrase!("allocating the CQ"))?;
        this.cq.store(cq, Relaxed);

        let create = |max_inline_data| {
            let mut attr = sys::ib_qp_init_attr {
                event_handler: Some(Events::handle),
                qp_context: ptr::from_ref::<Events>(&this.events).cast_mut().cast(),
                send_cq: cq,
                recv_cq: cq,
                cap: sys::ib_qp_cap {
                    max_send_wr: config.sends as u32,
                    max_recv_wr: receives as u32,
                    max_send_sge: config.segments as u32,
                    max_recv_sge: 1,
                    max_inline_data,
                    ..Default::default()
                },
                sq_sig_type: sys::IB_SIGNAL_REQ_WR,
                qp_type: sys::IB_QPT_RC,
                ..Default::default()
            };
            // SAFETY: The PD, the queue and the `Events` all outlast the queue pair.
            let qp = from_err_ptr(unsafe {
                sys::ib_create_qp_kernel(pd.as_raw(gate), &mut attr, owner)
            });
            qp.map(|qp| (qp, attr.cap.max_inline_data as usize))
        };
        // No attribute tells how much inline data an adapter takes.
        let (qp, inline_size) = match create(WANTED_INLINE_SIZE) {
            Err(EINVAL | ENOMEM) => create(0),
            created => created,
        }
        .during(STEP)?;
        this.qp.store(qp, Relaxed);

        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_INIT,
            port_num: port.number(),
            qp_access_flags: config.remote_access.flags(),
            ..Default::default()
        };
        let mask = sys::IB_QP_PORT | sys::IB_QP_PKEY_INDEX | sys::IB_QP_ACCESS_FLAGS;
        Self::modify(this, gate, attr, mask).during(phrase!("moving the QP to INIT"))?;

        // SAFETY: The rings go into the engine, which the release drops after the queue pair and
        // before the device. If we fail first, nothing has been posted and the gate is still held.
        let (send, receive) = unsafe {
            let (size, key) = (config.message_size, pd.local_key());
            (
                SendRing::new(qp, this.send_cqe.get(), &pd, config, inline_size),
                ReceiveRing::new(
                    qp,
                    this.receive_cqe.get(),
                    key,
                    receives,
                    config.receives,
                    size,
                ),
            )
        };
        let send = send.during(phrase!("allocating the send buffers"))?;
        let receive = receive.during(phrase!("allocating the receive buffers"))?;
        // INVARIANT: Both C objects exist.
        let mut contents = this.contents.lock();
        contents.engine = handler
            .take()
            .map(|handler| Engine::new(handler, send, receive));
        let posted = contents
            .engine
            .as_mut()
            .map_or(Ok(()), Engine::post_receives);
        drop(contents);
        posted?;

        // SAFETY: Both were made above, and the gate keeps them.
        let (qpn, completions, completion_vector) =
            unsafe { ((*qp).qp_num, (*cq).cqe as u32, (*cq).comp_vector) };
        Ok(Resources {
            qpn: Qpn::masked(qpn),
            completions,
            completion_vector,
            inline_size,
        })
    }

    /// Moves to `attr.qp_state`, with the attributes in `mask`. `gate` is that of this queue pair.
    pub(super) fn modify(
        this: &Handle<Self>,
        _gate: &Gate<'_>,
        attr: sys::ib_qp_attr,
        mask: sys::ib_qp_attr_mask,
    ) -> CauseResult {
        // SAFETY: The handle and the gate keep the queue pair.
        unsafe { this.modify_unchecked(attr, mask) }
    }

    /// # Safety
    ///
    /// The caller holds the gate, or is the release. The queue pair is not released by another during
    /// the call.
    pub(super) unsafe fn modify_unchecked(
        &self,
        mut attr: sys::ib_qp_attr,
        mask: sys::ib_qp_attr_mask,
    ) -> CauseResult {
        let mask = (mask | sys::IB_QP_STATE) as c_int;
        let qp = self.qp.load(Relaxed);
        if qp.is_null() {
            return Err(mismatch!("the QP is out of service"));
        }
        // SAFETY: The queue pair is valid, and the gate serialises these calls.
        Ok(to_result(unsafe {
            sys::ib_modify_qp(qp, &mut attr, mask)
        })?)
    }

    /// `gate` is that of this queue pair.
    pub(super) fn query(this: &Handle<Self>, _gate: &Gate<'_>) -> CauseResult<Attributes> {
        // SAFETY: The handle and the gate keep the queue pair.
        unsafe { this.query_unchecked() }
    }

    /// # Safety
    ///
    /// As for [`Self::modify_unchecked`].
    pub(super) unsafe fn query_unchecked(&self) -> CauseResult<Attributes> {
        // Every bit up to this one.
        let mask = (2 * sys::IB_QP_DEST_QPN - 1) as c_int;
        let (mut attr, mut init) = Default::default();
        let qp = self.qp.load(Relaxed);
        if qp.is_null() {
            let last = self.contents.lock().last_attributes.as_deref().copied();
            return last.ok_or(Cause::Revoked);
        }
        // SAFETY: The queue pair is valid.
        let (status, qpn) = unsafe {
            (
                sys::ib_query_qp(qp, &mut attr, mask, &mut init),
                (*qp).qp_num,
            )
        };
        to_result(status)?;
        Ok(Attributes::from_raw(Qpn::masked(qpn), &attr))
    }

    #[inline]
    pub(super) fn engine<R>(&self, run: impl FnOnce(&mut Engine<H>) -> R) -> CauseResult<R> {
        // A handler that took its own lock, or another queue pair's, could spin for ever. And the lock
        // needs interrupts on.
        // SAFETY: It only reads this CPU's state.
        if !unsafe { sys::may_enter_handler() } {
            return Err(Cause::AtomicContext);
        }
        self.lock_engine(run)
    }

    /// For a caller that has interrupts on, and is in no handler.
    #[inline]
    fn lock_engine<R>(&self, run: impl FnOnce(&mut Engine<H>) -> R) -> CauseResult<R> {
        let mut contents = self.contents.lock();
        let engine = contents.engine.as_mut().ok_or(Cause::Revoked)?;
        let was_settled = engine.is_settled();
        // SAFETY: The lock keeps us on this CPU until the mark is cleared below.
        unsafe { sys::handler_set_running(true) };
        let result = run(engine);
        // SAFETY: As above.
        unsafe { sys::handler_set_running(false) };
        if !was_settled {
            self.settled.notify_all();
        }
        Ok(result)
    }

    pub(super) fn wait_until_settled(&self, limit_ms: u32) -> CauseResult {
        check_may_sleep()?;
        let mut contents = self.contents.lock();
        let mut left = msecs_to_jiffies(limit_ms);
        while !contents.engine.as_ref().ok_or(Cause::Revoked)?.is_settled() {
            left = match self.settled.wait_interruptible_timeout(&mut contents, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(Cause::NoAnswer),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR.into()),
            };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Only the poller of a `RawQp<H>`'s completion queue calls this, or [`Self::flush`] in its place.
    /// Both have interrupts on, and are in no handler.
    unsafe extern "C" fn completed<const SEND: bool>(cq: *mut sys::ib_cq, wc: *mut sys::ib_wc) {
        // SAFETY: The context is that `RawQp`, whose release waits for the poller. `wc` is valid.
        let (this, wc) = unsafe { (&*(*cq).cq_context.cast::<Self>(), &*wc) };
        // Without an engine, the release is under way and nobody is listening.
        let _ = this.lock_engine(|engine| match wc.status {
            sys::IB_WC_SUCCESS if SEND => engine.sent(),
            sys::IB_WC_SUCCESS => {
                let notice = notice_of(wc);
                let len = match notice {
                    // Its length is that of the write, and the receive buffer is untouched.
                    Some(Notice::Written { .. }) => 0,
                    _ => wc.byte_len as usize,
                };
                engine.received(len, notice)
            }
            status => {
                let cause = match (status, this.events.fatal()) {
                    (sys::IB_WC_WR_FLUSH_ERR, Some(event)) => Cause::Event(event),
                    _ => Cause::Completion(CompletionStatus(status)),
                };
                let step = if SEND {
                    phrase!("sending")
                } else {
                    phrase!("receiving")
                };
                engine.close(cause.during(step));
            }
        });
    }
}

/// What a successful receive brings besides a message.
#[inline]
fn notice_of(wc: &sys::ib_wc) -> Option<Notice> {
    let (flags, extra) = (wc.wc_flags as sys::ib_wc_flags, wc.ex.bindgen_union_field);
    if flags & (sys::IB_WC_WITH_IMM | sys::IB_WC_WITH_INVALIDATE) == 0 {
        return None;
    }
    Some(if flags & sys::IB_WC_WITH_INVALIDATE != 0 {
        Notice::Invalidated(Invalidation(extra))
    } else if wc.opcode == sys::IB_WC_RECV_RDMA_WITH_IMM {
        Notice::Written {
            immediate: u32::from_be(extra),
            len: wc.byte_len as usize,
        }
    } else {
        Notice::Immediate(u32::from_be(extra))
    })
}

// SPDX-License-Identifier: GPL-2.0

//! The `ib_qp` and `ib_cq`, the lock around their consumer, and the completion callback.

use super::{
    drain::Drain, events::AsyncEvents, Attributes, Consumer, Params, Parts, Polling, Resources,
    State,
};
use crate::{
    device::{Driver, LinkLayer, Port},
    memory::ProtectionDomain,
    path::Path,
    runtime::{
        check_may_sleep, Cause, CauseResult, CompletionStatus, During, Gate, Handle, Qpn, Result,
        Scope,
    },
};
use core::{mem::MaybeUninit, ptr};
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

/// The kinds of `ib_cqe`.
const SEND: u8 = 0;
const READ: u8 = 1;
const RECEIVE: u8 = 2;

/// What a queue has from its creation to its release.
pub(super) struct Active<C> {
    pub(super) consumer: C,
    /// From RTR on: the path in use, with the alternate that is loaded.
    pub(super) path: Option<Path>,
    /// What the driver has been asked for.
    pub(super) requested: KBox<Attributes>,
    /// The last state before the error state.
    pub(super) reached: State,
    /// Counts the callers that have found the consumer with more to do.
    turn: u32,
}

/// What the queue's spin lock protects.
pub(super) struct Locked<C> {
    pub(super) active: Option<Active<C>>,
    /// Keeps the PD until the release.
    pub(super) pd: Option<ProtectionDomain>,
    /// The QP's last attributes, if it was destroyed before the release.
    pub(super) last_attributes: Option<KBox<Attributes>>,
    /// `rdma_cm` may be looking the QP up by its number, so a stop must wait.
    pub(super) is_held: bool,
}

// The consumer is never pinned.
impl<C> Unpin for Locked<C> {}

/// The object that the scope owns.
///
/// # Invariants
///
/// - Until the release, `qp` and `cq` are each null or valid. They change only under the gate.
/// - While there is a consumer, `cq` is valid, and so is `qp` unless the consumer has closed.
/// - Only the consumer and [`Self::post_empty_write`] post on `qp`.
#[pin_data]
pub(super) struct RawQueue<C> {
    #[pin]
    pub(super) locked: SpinLockBh<Locked<C>>,
    /// Notified when the consumer may have stopped connecting.
    #[pin]
    state_changed: CondVar,
    pub(super) qp: Atomic<*mut sys::ib_qp>,
    pub(super) cq: Atomic<*mut sys::ib_cq>,
    pub(super) events: Arc<AsyncEvents>,
    pub(super) port: Port,
    pub(super) params: Params,
    pub(super) driver: &'static Driver,
    #[pin]
    pub(super) drain: Drain,
    /// Requests complete in the order of posting, so one `ib_cqe` serves a whole work queue. The
    /// exception is a READ on siw, which later requests overtake.
    #[pin]
    send_cqe: Opaque<sys::ib_cqe>,
    #[pin]
    read_cqe: Opaque<sys::ib_cqe>,
    #[pin]
    receive_cqe: Opaque<sys::ib_cqe>,
}

// SAFETY: Verbs objects may be used from any thread, and `C` is `Send`.
unsafe impl<C: Send> Send for RawQueue<C> {}
// SAFETY: The consumer is only reached under the lock, the `ib_cqe`s never change, and the
// drain's completions have their own locks.
unsafe impl<C: Send> Sync for RawQueue<C> {}

impl<C: Consumer> RawQueue<C> {
    /// Adds a queue without C objects to the scope of `pd`. [`Self::create`] comes next.
    // Not inlined, so that the caller's stack frame holds no further copy of the consumer.
    #[inline(never)]
    pub(super) fn new(
        pd: &ProtectionDomain,
        port: &Port,
        params: Params,
        code: usize,
    ) -> CauseResult<Handle<Self>> {
        Scope::adopt_with(pd.device().scope(), code, |notifier| {
            let events = AsyncEvents::new(notifier)?;
            // Built in place, since it has room for the whole consumer.
            let locked = init!(Locked {
                active: None,
                pd: Some(pd.clone()),
                last_attributes: None,
                is_held: false,
            });
            // INVARIANT: Both pointers are null, and there is no consumer.
            Ok(pin_init!(Self {
                locked <- new_shared!(SpinLockBh(locked), "rdma::QueuePair"),
                state_changed <- new_shared!(CondVar(), "rdma::QueuePair::state_changed"),
                qp: Atomic::new(ptr::null_mut()),
                cq: Atomic::new(ptr::null_mut()),
                events,
                port: port.clone(),
                params,
                driver: pd.device().driver(),
                drain <- Drain::new(),
                send_cqe: Opaque::new(sys::ib_cqe { done: Some(Self::completed::<SEND>) }),
                read_cqe: Opaque::new(sys::ib_cqe { done: Some(Self::completed::<READ>) }),
                receive_cqe: Opaque::new(sys::ib_cqe { done: Some(Self::completed::<RECEIVE>) }),
            }))
        })
    }

    /// Creates the CQ and the QP, moves the QP to INIT and installs the consumer. After a failure, the
    /// release destroys what was created.
    ///
    /// # Safety
    ///
    /// As for [`Self::modify`]. It is called once, with the PD that [`Self::new`] was given.
    // Not inlined, for the same reason as `new`.
    #[inline(never)]
    pub(super) unsafe fn create(
        &self,
        gate: &Gate<'_>,
        pd: &ProtectionDomain,
        build: impl FnOnce(Parts) -> Result<C>,
    ) -> Result<Resources> {
        let (port, params, owner) = (&self.port, &self.params, pd.owner().as_char_ptr());
        let context = ptr::from_ref(self).cast_mut().cast::<c_void>();
        // One more entry is for the drain's marker, if the adapter has room.
        let depth = port.device().limits().queue_depth;
        let with_marker =
            |requests: usize| (requests + usize::from(self.is_drained())).min(depth) as u32;
        let (max_send_wr, max_recv_wr) = (
            with_marker(params.max_send_wr) + self.driver.nudges() as u32,
            with_marker(params.max_recv_wr),
        );
        let max_rdma_ctxs = match params.transfers {
            (0, _) | (_, 0) => 0,
            // SAFETY: The gate keeps the device, and the port is its own.
            (count, pages) => unsafe {
                count as u32 * sys::rdma_rw_mr_factor(gate.device(), port.number(), pages as u32)
            },
        };
        let cap = |max_inline_data| sys::ib_qp_cap {
            // The core adds at least one for each context, up to the adapter's limit.
            max_send_wr: max_send_wr.saturating_sub(max_rdma_ctxs),
            max_rdma_ctxs,
            max_recv_wr,
            max_send_sge: params.max_send_sge as u32,
            max_recv_sge: 1,
            max_inline_data,
        };
        // In the error state, every request of both work queues completes, signalled or not.
        let entries = max_send_wr + max_recv_wr;
        let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
        let polling = match params.polling {
            // irq_poll_softirq() takes no lock. On PREEMPT_RT a second task can run it on the same CPU,
            // poll the same CQ, and corrupt its list.
            Polling::SoftIrq if !cfg!(CONFIG_PREEMPT_RT) => sys::IB_POLL_SOFTIRQ,
            Polling::SoftIrq | Polling::Workqueue => sys::IB_POLL_WORKQUEUE,
        };
        // SAFETY: The gate keeps the device, and `owner` outlives the CQ. The scope has pinned `self`,
        // whose release stops the poller.
        let cq = unsafe {
            match params.vector.map(|vector| vector as c_int) {
                Some(vector) => {
                    sys::__ib_alloc_cq(gate.device(), context, entries, vector, polling, owner)
                }
                None => sys::__ib_alloc_cq_any(gate.device(), context, entries, polling, owner),
            }
        };
        let cq = from_err_ptr(cq).during(phrase!("allocating the CQ"))?;
        self.cq.store(cq, Relaxed);

        let create_qp = |max_inline_data| {
            let mut attr = sys::ib_qp_init_attr {
                event_handler: Some(AsyncEvents::handle),
                qp_context: ptr::from_ref::<AsyncEvents>(&self.events).cast_mut().cast(),
                send_cq: cq,
                recv_cq: cq,
                cap: cap(max_inline_data),
                sq_sig_type: sys::IB_SIGNAL_REQ_WR,
                qp_type: sys::IB_QPT_RC,
                port_num: port.number(),
                ..Default::default()
            };
            // SAFETY: The PD, the CQ, the `AsyncEvents` and `owner` all outlive the QP.
            let qp = unsafe { sys::ib_create_qp_kernel(pd.as_raw(gate), &mut attr, owner) };
            from_err_ptr(qp).map(|qp| (qp, attr.cap.max_inline_data as usize))
        };
        // The limit for inline data can depend on the firmware and the queue's depth, and no device
        // attribute gives it. So try, and then do without.
        let (qp, granted_inline) = match create_qp(self.driver.inline_size) {
            Err(EINVAL | ENOMEM) if self.driver.inline_size != 0 => create_qp(0),
            created => created,
        }
        .during(phrase!("creating the QP"))?;
        self.qp.store(qp, Relaxed);
        // A driver can grant inline data unasked, which does not make its code for that correct.
        let inline_size = if self.driver.inline_size == 0 {
            0
        } else {
            granted_inline
        };
        // SAFETY: Both were created above, and the gate keeps them.
        let (qpn, completions, completion_vector) = unsafe {
            (
                Qpn::masked((*qp).qp_num),
                (*cq).cqe as u32,
                (*cq).comp_vector,
            )
        };

        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_INIT,
            port_num: port.number(),
            qp_access_flags: params.remote_access.flags(),
            cap: cap(inline_size as u32),
            ..Default::default()
        };
        let mask = sys::IB_QP_PORT | sys::IB_QP_PKEY_INDEX | sys::IB_QP_ACCESS_FLAGS;
        let requested = KBox::new(Attributes::from_raw(qpn, &attr), GFP_KERNEL)
            .during(phrase!("creating the QP"))?;
        // SAFETY: By this function's requirements.
        unsafe { self.modify(gate, attr, mask) }.during(phrase!("moving the QP to INIT"))?;

        let consumer = build(Parts {
            qp,
            send_cqe: self.send_cqe.get(),
            read_cqe: self.read_cqe.get(),
            receive_cqe: self.receive_cqe.get(),
            inline_size,
            is_iwarp: port.link_layer() == LinkLayer::Iwarp,
            notifier: self.events.notifier.clone(),
        })?;
        // INVARIANT: Both C objects exist.
        self.locked.lock().active = Some(Active {
            consumer,
            path: None,
            requested,
            reached: State::Init,
            turn: 0,
        });
        Ok(Resources {
            qpn,
            completions,
            completion_vector,
            inline_size,
        })
    }

    /// Moves the QP to `attr.qp_state`, and sets the attributes in `mask`.
    ///
    /// # Safety
    ///
    /// `gate` is that of the queue's scope. The queue is not released before the call returns: the
    /// caller holds a handle, or is the scope's worker and has found the queue owned.
    pub(super) unsafe fn modify(
        &self,
        _gate: &Gate<'_>,
        mut attr: sys::ib_qp_attr,
        mask: sys::ib_qp_attr_mask,
    ) -> CauseResult {
        let mask = mask | sys::IB_QP_STATE;
        let qp = self.qp.load(Relaxed);
        if qp.is_null() {
            return Err(mismatch!("the QP is out of service"));
        }
        // SAFETY: `qp` is valid by the type invariant, and the gate serialises these calls.
        to_result(unsafe { sys::ib_modify_qp(qp, &mut attr, mask as c_int) })?;
        if let Some(active) = &mut self.locked.lock().active {
            active.requested.record(&attr, mask);
            if active.requested.state != State::Error {
                active.reached = active.requested.state;
            }
        }
        Ok(())
    }

    /// Queries the adapter, or returns the saved attributes of a QP that was destroyed early.
    ///
    /// # Safety
    ///
    /// As for [`Self::modify`].
    pub(super) unsafe fn query(&self, _gate: &Gate<'_>) -> CauseResult<Attributes> {
        let qp = self.qp.load(Relaxed);
        if qp.is_null() {
            let last = self.locked.lock().last_attributes.as_deref().copied();
            return last.ok_or(Cause::Revoked);
        }
        let mask = sys::IB_QP_ATTR_STANDARD_BITS as c_int;
        let (mut attr, mut init) = Default::default();
        // SAFETY: `qp` is valid, by the type invariant.
        let (status, qpn) = unsafe {
            (
                sys::ib_query_qp(qp, &mut attr, mask, &mut init),
                (*qp).qp_num,
            )
        };
        to_result(status)?;
        Ok(Attributes::from_raw(Qpn::masked(qpn), &attr))
    }

    /// Posts an RDMA WRITE of no bytes, which completes only if it fails.
    ///
    /// # Safety
    ///
    /// As for [`Self::modify`]. It is called at most [`Driver::nudges`] times.
    pub(super) unsafe fn post_empty_write(&self, _gate: &Gate<'_>) -> CauseResult {
        let qp = self.qp.load(Relaxed);
        if qp.is_null() {
            return Err(Cause::Disconnected);
        }
        let (mut write, mut nothing) = (sys::ib_rdma_wr::default(), sys::ib_sge::default());
        write.wr.opcode = sys::IB_WR_RDMA_WRITE;
        (write.wr.sg_list, write.wr.num_sge) = (&raw mut nothing, 1);
        // A peer must not check the key of an empty WRITE, but 0 is special to some adapters.
        write.rkey = 1;
        let mut bad = ptr::null();
        // SAFETY: The union is zeroed, which is valid for every member. `qp` is valid by the type
        // invariant, and has room. The request refers to no memory, and the driver copies it.
        let status = unsafe {
            *write.wr.__bindgen_anon_1.wr_cqe.as_mut() = self.send_cqe.get();
            sys::ib_post_send(qp, (&raw const write).cast(), &mut bad)
        };
        Ok(to_result(status)?)
    }

    /// Calls `run` under the lock, if the caller's context allows that.
    #[inline]
    pub(super) fn with_active<R>(&self, run: impl FnOnce(&mut Active<C>) -> R) -> CauseResult<R> {
        // A handler that took its own queue's lock, or another queue's, could deadlock. Also, a
        // `SpinLockBh` needs interrupts on.
        // SAFETY: The call only reads this CPU's state.
        if !unsafe { sys::may_enter_handler() } {
            return Err(Cause::AtomicContext);
        }
        self.lock_and_run(run)
    }

    /// As [`Self::with_active`], for a caller that has interrupts on and is not inside a handler.
    #[inline]
    fn lock_and_run<R>(&self, run: impl FnOnce(&mut Active<C>) -> R) -> CauseResult<R> {
        let mut locked = self.locked.lock();
        let active = locked.active.as_mut().ok_or(Cause::Revoked)?;
        let was_connecting = active.consumer.is_connecting();
        let result = Self::as_handler(|| run(active));
        if was_connecting {
            self.state_changed.notify_all();
        }
        if active.consumer.has_more() {
            active.turn = active.turn.wrapping_add(1);
            let turn = active.turn;
            drop(locked);
            self.resume(turn);
        }
        Ok(result)
    }

    /// Marks this task as inside a handler during `run`. The caller holds the lock.
    #[inline(always)]
    fn as_handler<R>(run: impl FnOnce() -> R) -> R {
        let mut mark = MaybeUninit::uninit();
        // SAFETY: The lock keeps us on this CPU, and `mark` stays in place, until the call below.
        unsafe { sys::handler_enter(mark.as_mut_ptr()) };
        let result = run();
        // SAFETY: `mark` was entered above, on this CPU.
        unsafe { sys::handler_exit(mark.as_mut_ptr()) };
        result
    }

    /// Lets the consumer finish its work, with one hold of the lock for each part. A later caller takes
    /// over, or completions on another CPU could keep a task here for ever.
    #[inline(never)]
    fn resume(&self, turn: u32) {
        loop {
            let mut locked = self.locked.lock();
            let is_ours = |it: &&mut Active<C>| it.turn == turn && it.consumer.has_more();
            let Some(active) = locked.active.as_mut().filter(is_ours) else {
                return;
            };
            Self::as_handler(|| active.consumer.resume());
            if !active.consumer.has_more() {
                return;
            }
        }
    }

    pub(super) fn wait_while_connecting(&self, limit_ms: u32) -> CauseResult {
        check_may_sleep()?;
        let mut locked = self.locked.lock();
        let mut left = msecs_to_jiffies(limit_ms);
        loop {
            let active = locked.active.as_ref().ok_or(Cause::Revoked)?;
            if !active.consumer.is_connecting() {
                return Ok(());
            }
            left = match (self.state_changed).wait_interruptible_timeout(&mut locked, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(Cause::NoAnswer),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR.into()),
            };
        }
    }

    /// The `done` callback for [`SEND`], [`READ`] or [`RECEIVE`].
    ///
    /// # Safety
    ///
    /// `cq` belongs to a `RawQueue<C>`. The caller is its poller, or [`Self::flush`] while the poller
    /// is paused. Both have interrupts on, and are not inside a handler.
    unsafe extern "C" fn completed<const KIND: u8>(cq: *mut sys::ib_cq, wc: *mut sys::ib_wc) {
        // SAFETY: The CQ's context is that `RawQueue`, whose release waits for the poller. The poller
        // passes a valid `wc`.
        let (this, wc) = unsafe { (&*(*cq).cq_context.cast::<Self>(), &*wc) };
        // This fails only during the release, when the completion no longer matters.
        let _ = this.lock_and_run(|Active { consumer, .. }| match wc.status {
            sys::IB_WC_SUCCESS if KIND == SEND => consumer.send_completed(),
            sys::IB_WC_SUCCESS if KIND == READ => consumer.read_completed(),
            sys::IB_WC_SUCCESS => consumer.receive_completed(wc),
            status => {
                // A flush is all that Soft-RoCE reports when the network stack refuses a packet.
                if status == sys::IB_WC_WR_FLUSH_ERR && this.driver.egress_errors_are_fatal {
                    this.port.device().cm_backoff().start();
                }
                let is_iwarp = this.port.link_layer() == LinkLayer::Iwarp;
                let cause = match (status, this.events.fatal()) {
                    (sys::IB_WC_WR_FLUSH_ERR, Some(event)) => Cause::Event(event),
                    // The end of the TCP connection flushes the QP before `rdma_cm` reports it.
                    (sys::IB_WC_WR_FLUSH_ERR, None) if is_iwarp => Cause::Disconnected,
                    _ => Cause::Completion(CompletionStatus(status)),
                };
                let step = match KIND {
                    SEND => phrase!("sending"),
                    READ => phrase!("reading the peer's memory"),
                    _ => phrase!("receiving"),
                };
                consumer.close(cause.during(step));
            }
        });
    }
}

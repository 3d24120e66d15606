// SPDX-License-Identifier: GPL-2.0

//! Taking a queue pair out of service, and destroying it.
//!
//! On Soft-RoCE the library avoids the error state. That driver frees the packets of a QP in the error
//! state while it holds the QP's lock. If the packets come from a page pool, freeing them runs softirqs,
//! and the next packet for the QP then spins on the lock for ever. Destroying a QP is safe, because it
//! first stops packets from reaching the QP.

use super::{events::AsyncEvents, raw::RawQueue, Consumer, Queue, State};
use crate::runtime::{Cause, CauseResult, Error, Event, Gate, Object};
use core::ptr;
use kernel::{error::to_result, prelude::*, sync::atomic::Relaxed};
use rdma_sys as sys;

impl<C: Consumer> Queue<C> {
    /// Delivers the completions that have arrived, and then closes the consumer. The consumer is closed
    /// either with `reason`, or later by a flushed completion.
    pub(crate) fn flush(&self, reason: Error) -> CauseResult {
        let gate = self.enter()?;
        // SAFETY: This is the queue's gate, and we hold a handle. It has been created, by the type
        // invariant.
        unsafe { self.raw.flush(&gate, reason) }
    }
}

fn error_state() -> sys::ib_qp_attr {
    sys::ib_qp_attr {
        qp_state: sys::IB_QPS_ERR,
        ..Default::default()
    }
}

impl<C: Consumer> RawQueue<C> {
    /// # Safety
    ///
    /// As for [`Self::modify`], and [`Self::create`] has succeeded.
    pub(super) unsafe fn flush(&self, gate: &Gate<'_>, reason: Error) -> CauseResult {
        // A consumer that is torn down may have no receive posted, whose flush would close it.
        if !self.driver.error_state_deadlocks && !C::STOP_DESTROYS {
            // SAFETY: By this function's requirements.
            return unsafe { self.modify(gate, error_state(), 0) };
        }
        let cq = self.cq.load(Relaxed);
        if cq.is_null() {
            return Ok(());
        }
        // SAFETY: `cq` is valid by the type invariant, and the gate keeps these calls from overlapping.
        // With the poller paused, completions stay in order.
        unsafe {
            sys::cq_pause(cq);
            sys::ib_process_cq_direct(cq, (*cq).cqe);
            let closed = self.with_active(|active| active.consumer.close(reason));
            sys::cq_resume(cq);
            closed
        }
    }

    /// Stops the QP from answering the peer, which ends the peer's access to exposed regions.
    ///
    /// # Safety
    ///
    /// As for [`Self::modify`]. The caller is the scope's worker, and [`Consumer::take_stop_request`] has
    /// just returned `true`.
    unsafe fn stop(&self, gate: &Gate<'_>) -> CauseResult {
        if C::STOP_DESTROYS {
            // SAFETY: By this function's requirements.
            unsafe { self.tear_down() };
            return Ok(());
        }
        if !self.driver.error_state_deadlocks {
            // SAFETY: By this function's requirements.
            return unsafe { self.modify(gate, error_state(), 0) };
        }
        // SAFETY: By this function's requirements.
        let mut last = unsafe { self.query(gate) }?;
        last.state = State::Error;
        let last = KBox::new(last, GFP_KERNEL)?;
        // SAFETY: The consumer has closed, so it posts nothing, and the gate keeps other calls out. It
        // asks to stop only once, so the QP still exists.
        to_result(unsafe { sys::ib_destroy_qp(self.qp.load(Relaxed)) })?;
        // INVARIANT: The consumer has closed.
        self.qp.store(ptr::null_mut(), Relaxed);
        self.locked.lock().last_attributes = Some(last);
        Ok(())
    }

    /// Whether the QP is drained before it is destroyed.
    pub(super) fn is_drained(&self) -> bool {
        !self.driver.error_state_deadlocks
    }

    /// Drains the QP, which got as far as `reached`, if the adapter lets it. Returns whether it did.
    ///
    /// # Safety
    ///
    /// [`Self::create`] has succeeded and [`Self::is_drained`] holds, so the QP exists. Nothing else can
    /// use it or the CQ, and [`Self::destroy`] comes next.
    unsafe fn empty_cq(&self, reached: State) -> bool {
        let device = self.port.device();
        let can_flush = reached != State::Init || self.driver.flushes_in_init;
        if !can_flush || device.has_stalled().load(Relaxed) {
            return false;
        }
        let (qp, has_sent) = (self.qp.load(Relaxed), reached == State::ReadyToSend);
        // SAFETY: By this function's requirements. `destroy` ends the poller.
        let drained = unsafe { self.drain.run(qp, has_sent) };
        // Other errors are not worth a line: drivers refuse posts while their adapter is being reset.
        if drained == Err(ETIMEDOUT) {
            pr_warn!(
                "{}: the adapter does not flush its QPs; destroying them as they are\n",
                device
            );
            device.has_stalled().store(true, Relaxed);
        }
        drained.is_ok()
    }

    /// Destroys the QP and the CQ. Even if the driver refuses, no callback reaches `self` afterwards.
    /// `prepare` gets the QP when its poller has stopped, and can refuse as the driver can.
    ///
    /// # Safety
    ///
    /// Nothing else can use the QP or the CQ.
    unsafe fn destroy(&self, prepare: impl FnOnce(*mut sys::ib_qp) -> Result) -> Result {
        let (qp, cq) = (
            self.qp.xchg(ptr::null_mut(), Relaxed),
            self.cq.xchg(ptr::null_mut(), Relaxed),
        );
        if cq.is_null() {
            return Ok(());
        }
        // A drain can fail or end early, and `ib_free_cq` lets a late event start the poller again.
        // SAFETY: `cq` was valid by the type invariant, and its poller is not paused.
        unsafe { sys::cq_stop(cq) };
        if !qp.is_null() {
            // SAFETY: `qp` was valid, by the type invariant.
            let destroy = |()| to_result(unsafe { sys::ib_destroy_qp(qp) });
            if let Err(errno) = prepare(qp).and_then(destroy) {
                // This ends the peer's access, if the driver can still change the state.
                // SAFETY: `qp` is still valid, and nothing else uses it.
                unsafe { sys::ib_modify_qp(qp, &mut error_state(), sys::IB_QP_STATE as c_int) };
                AsyncEvents::leak(&self.events);
                return Err(errno);
            }
        }
        // SAFETY: `cq` is valid, its QP is gone, and its poller has stopped.
        unsafe { sys::ib_free_cq(cq) };
        Ok(())
    }

    /// Destroys the C objects, and then drops the consumer. A second call does nothing.
    ///
    /// It never waits for a peer: the adapter flushes a QP by itself. The consumer owns all posted memory,
    /// which is safe to free once the QP is destroyed, even if the drain has failed.
    ///
    /// # Safety
    ///
    /// The caller is the scope's worker. It holds the gate, or the queue is abandoned.
    unsafe fn tear_down(&self) {
        // INVARIANT: The consumer is taken out before the C objects are destroyed. It is dropped after.
        let (mut active, pd) = {
            let mut locked = self.locked.lock();
            (locked.active.take(), locked.pd.take())
        };
        let has_transfers = active.as_mut().is_some_and(|it| it.consumer.stop_posting());
        // Without a consumer, nothing was posted.
        let reached = active.as_ref().map(|active| active.reached);
        // SAFETY: The consumer has stopped, and no caller can modify the QP. `destroy` follows.
        let is_empty = self.is_drained() && reached.is_some_and(|it| unsafe { self.empty_cq(it) });
        let end_transfers = |qp| match &mut active {
            // SAFETY: `qp` is valid and ours. It has been drained, or `halt` has succeeded.
            Some(active) if has_transfers => unsafe {
                if !is_empty {
                    halt(qp)?;
                }
                active.consumer.end_transfers();
                Ok(())
            },
            _ => Ok(()),
        };
        // SAFETY: As for the drain.
        if let (Err(errno), Some(pd)) = (unsafe { self.destroy(end_transfers) }, &pd) {
            pr_err!(
                "{}: the driver did not destroy a QP ({:?}); leaking it with its CQ, PD and buffers, \
                 and keeping rust_rdma loaded\n",
                pd.device(),
                errno
            );
            pd.leak();
            if let Some(active) = &mut active {
                active.consumer.leak();
            }
        }
    }
}

/// Makes a QP that was not drained drop its work, if `rdma_rw` has mappings or MRs to take away from it.
///
/// # Safety
///
/// `qp` is valid, and nothing else uses it.
unsafe fn halt(qp: *mut sys::ib_qp) -> Result {
    let mut reset = sys::ib_qp_attr {
        qp_state: sys::IB_QPS_RESET,
        ..Default::default()
    };
    // SAFETY: By this function's requirement.
    unsafe {
        if (*qp).mrs_used == 0 && (*(*qp).device).dma_device.is_null() {
            return Ok(());
        }
        to_result(sys::ib_modify_qp(qp, &mut reset, sys::IB_QP_STATE as c_int))
    }
}

impl<C: Consumer> Object for RawQueue<C> {
    /// Runs after a `PATH_MIG` event, and when the consumer asks to stop the QP.
    fn serve(&self) {
        let Ok(gate) = self.events.notifier.scope().enter() else {
            return;
        };
        let is_held = self.locked.lock().is_held;
        if !is_held && self.with_active(|active| active.consumer.take_stop_request()) == Ok(true) {
            // If this fails, the peer's access ends with the release.
            // SAFETY: This is the queue's gate, and only this worker releases the queue.
            let _ = unsafe { self.stop(&gate) };
        }
        if self.port_with_alternate().is_some() {
            // A QP that cannot be queried will fail by itself.
            // SAFETY: As above.
            let _ = unsafe { self.report_migration(&gate) };
        }
    }

    /// Migrates at once when the port goes down, instead of after the retries.
    fn port_event(&self, port: u32, event: Event) {
        let is_affected = || event == Event::PORT_ERR && self.port_with_alternate() == Some(port);
        if let Some(Ok(gate)) = is_affected().then(|| self.events.notifier.scope().enter()) {
            // Checked again under the gate, since another caller may have migrated meanwhile.
            if is_affected() {
                // This fails if the QP is not armed.
                // SAFETY: This is the queue's gate, and only this worker releases the queue.
                let _ = unsafe { self.force_migration(&gate) };
            }
        }
    }

    unsafe fn release(&self, revoked: bool) {
        if revoked {
            let reason = Cause::Revoked.during(phrase!("using the QP"));
            let _ = self.with_active(|active| active.consumer.close(reason));
        }
        // SAFETY: The scope's worker releases, and only what is abandoned.
        unsafe { self.tear_down() };
    }
}

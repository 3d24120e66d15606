// SPDX-License-Identifier: GPL-2.0

//! Taking a queue pair out of service, and destroying it.
//!
//! Soft-RoCE frees the packets of a queue pair in the error state under that queue pair's lock. If
//! they come from a page pool this runs softirqs, and the next packet spins on the lock for ever.
//! Destroying shuts packets out first, so on that driver the library never asks for the error state.

use super::{events::Events, raw::RawQp, Handler, State};
use crate::runtime::{Cause, CauseResult, Error, Event, Gate, Handle, Object};
use core::ptr;
use kernel::{error::to_result, prelude::*, sync::atomic::Relaxed};
use rdma_sys as sys;

impl<H: Handler> RawQp<H> {
    /// Delivers the messages that have arrived, and then closes for `reason`. `gate` is that of this
    /// queue pair, which is draining.
    pub(super) fn flush(this: &Handle<Self>, _gate: &Gate<'_>, reason: Error) -> CauseResult {
        if !this.is_soft_roce {
            // SAFETY: The handle and the gate keep the queue pair.
            return unsafe { this.enter_error_state() };
        }
        let cq = this.cq.load(Relaxed);
        // SAFETY: The handle and the gate keep the completion queue, and the gate keeps these calls
        // from overlapping. With its poller paused, completions stay in order.
        unsafe {
            sys::cq_pause(cq);
            sys::ib_process_cq_direct(cq, (*cq).cqe);
            let closed = this.engine(|engine| engine.close(reason));
            sys::cq_resume(cq);
            closed
        }
    }

    /// # Safety
    ///
    /// As for [`Self::modify_unchecked`].
    unsafe fn enter_error_state(&self) -> CauseResult {
        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_ERR,
            ..Default::default()
        };
        // SAFETY: By this function's requirements.
        unsafe { self.modify_unchecked(attr, 0) }
    }

    /// Ends the peer's access to a queue pair whose engine has closed.
    ///
    /// # Safety
    ///
    /// As for [`Self::modify_unchecked`].
    unsafe fn stop(&self) -> CauseResult {
        if !self.is_soft_roce {
            // SAFETY: By this function's requirements.
            return unsafe { self.enter_error_state() };
        }
        // SAFETY: By this function's requirements.
        let mut last = unsafe { self.query_unchecked() }?;
        last.state = State::Error;
        let last = KBox::new(last, GFP_KERNEL)?;
        // SAFETY: A closed engine posts nothing, and the gate keeps other calls out. An engine closes
        // once, so the queue pair is still there.
        to_result(unsafe { sys::ib_destroy_qp(self.qp.load(Relaxed)) })?;
        // INVARIANT: The engine has closed.
        self.qp.store(ptr::null_mut(), Relaxed);
        self.contents.lock().last_attributes = Some(last);
        Ok(())
    }

    /// Destroys the C objects. If the driver refuses, it sees to it that no callback reaches `self`.
    ///
    /// # Safety
    ///
    /// Called once, when nobody else can use the C objects.
    unsafe fn destroy(&self) -> Result {
        let (qp, cq) = (self.qp.load(Relaxed), self.cq.load(Relaxed));
        if !qp.is_null() {
            // SAFETY: It is valid, by the type invariant.
            if let Err(errno) = to_result(unsafe { sys::ib_destroy_qp(qp) }) {
                // SAFETY: Both are still valid, and ours alone. The poller is never resumed.
                unsafe {
                    sys::cq_pause(cq);
                    // This ends the peer's access, if the driver can still do that much.
                    let _ = self.enter_error_state();
                }
                Events::leak(&self.events);
                return Err(errno);
            }
        }
        if !cq.is_null() {
            // SAFETY: It is valid, and its queue pair is gone. This waits for the poller.
            unsafe { sys::ib_free_cq(cq) };
        }
        Ok(())
    }
}

impl<H: Handler> Object for RawQp<H> {
    fn serve(&self) {
        let scope = &self.events.scope;
        if self.engine(|engine| core::mem::take(&mut engine.must_stop)) == Ok(true) {
            // SAFETY: It has an engine, so has been created, and only this worker releases it.
            // If this fails, access ends with the release.
            let _ = scope.enter().and_then(|_gate| unsafe { self.stop() });
        }
        if self.port_with_alternate().is_some() {
            // SAFETY: It has a path, so has been created, and only this worker releases it.
            // A queue pair that cannot be queried will fail by itself.
            let _ = (scope.enter()).and_then(|gate| unsafe { self.notice_migration(&gate) });
        }
    }

    /// Migrates at once when the port goes down, instead of after the retries.
    fn port_event(&self, port: u32, event: Event) {
        let is_due = || event == Event::PORT_ERR && self.port_with_alternate() == Some(port);
        // Asked again under the gate, since another caller may have migrated meanwhile.
        if let Some(Ok(gate)) = is_due().then(|| self.events.scope.enter()) {
            if is_due() {
                // SAFETY: As in `serve`. This fails if it is not armed.
                let _ = unsafe { self.force_migration(&gate) };
            }
        }
    }

    /// Nothing is drained: the rings own all that is posted, and the adapter lets go of it when the
    /// queue pair is destroyed. So this never waits for a peer.
    unsafe fn release(&self, revoked: bool) {
        if revoked {
            let reason = Cause::Revoked.during(phrase!("using the QP"));
            let _ = self.engine(|engine| engine.close(reason));
        }
        // INVARIANT: The engine goes before the C objects.
        let (mut engine, pd) = {
            let mut contents = self.contents.lock();
            (contents.engine.take(), contents.pd.take())
        };
        // SAFETY: It is abandoned and has no engine, so nobody can post or modify any more.
        if let (Err(errno), Some(pd)) = (unsafe { self.destroy() }, &pd) {
            pr_err!(
                "{}: the driver did not destroy a QP ({:?}); leaking it with its CQ, PD and buffers, \
                 and keeping rust_rdma loaded\n",
                pd.device(),
                errno
            );
            pd.leak();
            engine.iter_mut().for_each(super::Engine::leak);
        }
    }
}

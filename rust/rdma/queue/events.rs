// SPDX-License-Identifier: GPL-2.0

//! A queue pair's asynchronous events.
//!
//! Nothing here is generic, so all of its code is in `rust_rdma.ko`. After a failed destroy, the driver
//! may report events even when the QP's own module has unloaded.

use crate::runtime::{stay_loaded, CauseResult, Event, Notifier};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use rdma_sys as sys;

const NO_EVENT: u32 = u32::MAX;

/// The `qp_context` of a queue pair.
pub(super) struct AsyncEvents {
    /// The code of the first fatal event. It is reported with the flushed completion that follows.
    fatal: Atomic<u32>,
    /// Makes the scope's worker serve the queue.
    pub(super) notifier: Notifier,
}

impl AsyncEvents {
    pub(super) fn new(notifier: Notifier) -> CauseResult<Arc<Self>> {
        let fatal = Atomic::new(NO_EVENT);
        Ok(Arc::new(Self { fatal, notifier }, GFP_KERNEL)?)
    }

    /// The event that put the QP in the error state, if there was one.
    pub(super) fn fatal(&self) -> Option<Event> {
        let code = self.fatal.load(Relaxed);
        (code != NO_EVENT).then_some(Event(code))
    }

    /// Keeps `this`, and the code of [`Self::handle`], for ever.
    pub(super) fn leak(this: &Arc<Self>) {
        core::mem::forget(this.clone());
        stay_loaded();
    }

    /// The QP's `event_handler`. It may run in a hard interrupt.
    ///
    /// # Safety
    ///
    /// `event` is valid, and `context` points to an `AsyncEvents` that outlives the call.
    #[inline(never)]
    pub(super) unsafe extern "C" fn handle(event: *mut sys::ib_event, context: *mut c_void) {
        // SAFETY: By this function's requirements.
        let (this, event) = unsafe { (&*context.cast::<Self>(), Event((*event).event)) };
        if matches!(
            event,
            Event::QP_FATAL | Event::QP_REQ_ERR | Event::QP_ACCESS_ERR
        ) {
            let _ = this.fatal.cmpxchg(NO_EVENT, event.code(), Relaxed);
        } else if event == Event::PATH_MIG {
            this.notifier.notify();
        }
    }
}

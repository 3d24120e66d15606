// SPDX-License-Identifier: GPL-2.0

//! A queue pair's asynchronous events.
//!
//! Nothing here is generic: after a failed destroy, the driver may call it for ever.

use crate::runtime::{check_may_sleep, stay_loaded, CauseResult, Event, Scope};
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
pub(super) struct Events {
    /// Set from any context, and reported with the flush that follows.
    fatal: Atomic<u32>,
    pub(super) scope: Arc<Scope>,
}

impl Events {
    pub(super) fn new(scope: Arc<Scope>) -> CauseResult<Arc<Self>> {
        check_may_sleep()?;
        let fatal = Atomic::new(NO_EVENT);
        Ok(Arc::new(Self { fatal, scope }, GFP_KERNEL)?)
    }

    /// The first event that stopped the queue pair.
    pub(super) fn fatal(&self) -> Option<Event> {
        let code = self.fatal.load(Relaxed);
        (code != NO_EVENT).then_some(Event(code))
    }

    /// Keeps `this`, and the code of [`Self::handle`], for ever.
    pub(super) fn leak(this: &Arc<Self>) {
        core::mem::forget(this.clone());
        stay_loaded();
    }

    /// # Safety
    ///
    /// Only the driver calls this, with an `Events` that outlives the call. It may be in a hard interrupt.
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
            this.scope.request_service();
        }
    }
}

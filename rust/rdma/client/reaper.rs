// SPDX-License-Identifier: GPL-2.0

//! Unregisters clients that were dropped, and cleans up after a module that unloads.

use super::{registration::Registration, BoundDevice, CLIENTS};
use crate::{cma, runtime::CallbackWorker};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{atomic::Release, Arc},
    time::Delta,
    types::Opaque,
};
use rdma_support::worker::Job;
use rdma_sys as sys;

struct Unregister;

impl Job for Unregister {
    fn run(&mut self) -> Option<Delta> {
        while let Some(client) = CLIENTS.find(Registration::must_unregister) {
            // SAFETY: `must_unregister` holds. Only this job unregisters, and the client leaves the
            // list below.
            unsafe { client.unregister() };
            CLIENTS.list.lock().retain(|it| !Arc::ptr_eq(it, &client));
        }
        None
    }
}

/// As [`BoundDevice::clean_up_after`], for the work items that belong to no device.
fn clean_up_work_items(in_module: impl Fn(usize) -> bool + Copy) -> bool {
    // Clones two fields and not the registration. Otherwise its handler could be dropped here, after
    // the handler's own module has unloaded.
    let list = CLIENTS.list.lock();
    let found = list.iter().find(|it| it.scope.forget_code(in_module));
    let Some((scope, abandoned)) = found.map(|it| (it.scope.clone(), it.abandoned.clone())) else {
        return false;
    };
    drop(list);
    if scope.flush_module(in_module) {
        pr_err!("a module is unloading, but still has a work item on another module's client; unregistering that client\n");
        abandoned.store(true, Release);
        CLIENTS.reaper.wake_and_wait();
    }
    true
}

/// The worker that unregisters clients, and the notifier that tells it of modules that unload.
///
/// # Invariants
///
/// `notifier` is registered.
pub(crate) struct Reaper {
    notifier: Pin<KBox<Opaque<sys::notifier_block>>>,
    _worker: CallbackWorker,
}

// SAFETY: The notifier chain does its own locking.
unsafe impl Send for Reaper {}
// SAFETY: As above.
unsafe impl Sync for Reaper {}

impl Reaper {
    pub(crate) fn new(mut worker: CallbackWorker) -> Result<Self> {
        worker.0.start(Unregister)?;
        let notifier = sys::notifier_block {
            notifier_call: Some(Self::module_changed),
            ..Default::default()
        };
        let notifier = KBox::pin(Opaque::new(notifier), GFP_KERNEL)?;
        // SAFETY: It is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::register_module_notifier(notifier.get()) })?;
        // INVARIANT: Registered above.
        Ok(Self {
            notifier,
            _worker: worker,
        })
    }

    /// `MODULE_STATE_GOING` comes after a module's exit or failed initialisation, and before its code
    /// is freed: the last moment at which its handlers can be dropped.
    ///
    /// # Safety
    ///
    /// Only the module notifier chain calls this.
    unsafe extern "C" fn module_changed(
        _: *mut sys::notifier_block,
        state: c_ulong,
        module: *mut c_void,
    ) -> c_int {
        if state == sys::module_state_MODULE_STATE_GOING as c_ulong {
            // SAFETY: The notifier chain gives a module, which is valid during the call.
            let in_module = |code| unsafe { sys::within_module(code, module.cast()) };
            for client in CLIENTS.list.lock().iter() {
                if client.module == module.addr() || in_module(client.code) {
                    client.abandoned.store(true, Release);
                }
            }
            CLIENTS.reaper.wake_and_wait();
            // Repeats, since the module's callbacks and destructors can make more objects in any scope.
            while clean_up_work_items(in_module) || BoundDevice::clean_up_after(in_module) {}
            // If the module is `rdma_cm`, the janitor may still be returning from a call into it.
            cma::Janitor::flush();
        }
        sys::NOTIFY_DONE as c_int
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::unregister_module_notifier(self.notifier.get()) };
    }
}

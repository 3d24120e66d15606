// SPDX-License-Identifier: GPL-2.0

//! The state of `rust_rdma.ko` itself.

use crate::{client::Clients, cm, path::SaClient, Device};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Mutex,
    },
};
use rdma_support::{
    lock::{in_atomic_context, may_lock_bh},
    worker::{Waker, Worker},
};

#[pin_data]
pub(crate) struct Library {
    #[pin]
    pub(crate) clients: Clients,
    #[pin]
    pub(crate) ids: cm::IdTable,
    #[pin]
    pub(crate) sa: SaClient,
    /// Every client's view of every device.
    #[pin]
    pub(crate) devices: Mutex<KVec<Device>>,
    /// Every [`CallbackWorker`].
    #[pin]
    workers: Mutex<KVec<Waker>>,
}

static LIBRARY: Atomic<*const Library> = Atomic::new(core::ptr::null());

pub(crate) fn library() -> &'static Library {
    // SAFETY: Set before this module's initialisation ends, which is before another module can call
    // it, and valid until all those have unloaded and their objects have been destroyed.
    unsafe { &*LIBRARY.load(Acquire) }
}

/// Keeps this module and the support module loaded for ever, since a leaked object points into them.
pub(crate) fn stay_loaded() {
    // SAFETY: Objects are released only while a module that uses this one is loaded or still unloading,
    // so this one is not going.
    unsafe { rdma_sys::__module_get(kernel::module::this_module::<Module>().as_ptr()) };
}

/// Refuses a caller that must not sleep.
pub(crate) fn check_may_sleep() -> crate::error::Outcome {
    if in_atomic_context() {
        return Err(crate::Cause::AtomicContext);
    }
    Ok(())
}

/// Refuses a caller that must not take a `SpinLockBh`.
#[inline]
pub(crate) fn check_may_lock() -> crate::error::Outcome {
    may_lock_bh()
        .then_some(())
        .ok_or(crate::Cause::AtomicContext)
}

/// Whether the caller may wait for teardown: it can sleep, and teardown is not waiting for it.
pub(crate) fn may_wait() -> bool {
    !in_atomic_context() && !library().workers.lock().iter().any(Waker::is_current)
}

/// A worker that runs users' callbacks or destructors. Fields drop in order: it stays listed until
/// its last run is over.
pub(crate) struct CallbackWorker(pub(crate) Worker, #[expect(dead_code)] Listed);

/// An entry of [`Library::workers`].
struct Listed(Waker);

impl CallbackWorker {
    pub(crate) fn new(worker: Worker) -> Result<Self> {
        library().workers.lock().push(worker.waker(), GFP_KERNEL)?;
        let listed = Listed(worker.waker());
        Ok(Self(worker, listed))
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        library().workers.lock().retain(|waker| *waker != self.0);
    }
}

/// Fields drop in order: what uses the library goes before it.
pub(crate) struct Module {
    _reaper: crate::client::Reaper,
    _library: Pin<KBox<Library>>,
}

impl kernel::Module for Module {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let worker = rdma_support::new_worker!("rdma::clients")?;
        let reaper = worker.waker();
        let library = KBox::pin_init(
            pin_init!(Library {
                clients <- Clients::new(reaper),
                ids <- cm::IdTable::new(),
                sa <- SaClient::new(),
                devices <- new_mutex!(KVec::new()),
                workers <- new_mutex!(KVec::new()),
            }),
            GFP_KERNEL,
        )?;
        LIBRARY.store(&*library, Release);
        Ok(Self {
            _reaper: crate::client::Reaper::new(CallbackWorker::new(worker)?)?,
            _library: library,
        })
    }
}

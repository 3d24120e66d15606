// SPDX-License-Identifier: GPL-2.0

//! What the caller's context allows: sleeping, taking a spin lock, or waiting for teardown.

use super::{Cause, CauseResult, Singleton};
use kernel::{prelude::*, sync::Mutex};
use rdma_support::{
    lock::{in_atomic_context, may_lock_bh},
    worker::{Waker, Worker},
};

/// Every [`CallbackWorker`].
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static WORKERS: Singleton<Mutex<KVec<Waker>>> = unsafe { Singleton::new() };

/// Refuses a caller that must not sleep.
pub(crate) fn check_may_sleep() -> CauseResult {
    if in_atomic_context() {
        return Err(Cause::AtomicContext);
    }
    Ok(())
}

/// Refuses a caller that must not take a `SpinLockBh`.
#[inline]
pub(crate) fn check_may_lock() -> CauseResult {
    may_lock_bh().then_some(()).ok_or(Cause::AtomicContext)
}

/// Whether the caller may wait for teardown: it can sleep, and teardown is not waiting for it.
pub(crate) fn may_wait() -> bool {
    !in_atomic_context() && !WORKERS.lock().iter().any(Waker::is_current)
}

/// A worker that runs users' callbacks or destructors. Fields drop in order: it stays listed until
/// its last run is over.
pub(crate) struct CallbackWorker(pub(crate) Worker, #[expect(dead_code)] Listed);

/// An entry of [`WORKERS`].
struct Listed(Waker);

impl CallbackWorker {
    pub(crate) fn new(worker: Worker) -> Result<Self> {
        WORKERS.lock().push(worker.waker(), GFP_KERNEL)?;
        let listed = Listed(worker.waker());
        Ok(Self(worker, listed))
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        WORKERS.lock().retain(|waker| *waker != self.0);
    }
}

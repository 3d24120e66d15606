// SPDX-License-Identifier: GPL-2.0

//! What the caller's context allows: sleeping, taking a spin lock, or waiting for teardown.

use super::{Cause, CauseResult, Singleton};
use kernel::{prelude::*, rbtree::RBTree, sync::Mutex};
use rdma_support::{
    lock::{in_atomic_context, may_lock_bh},
    worker::{Waker, WorkId, Worker},
};

/// Every [`CallbackWorker`].
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static WORKERS: Singleton<Mutex<RBTree<WorkId, ()>>> = unsafe { Singleton::new() };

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

/// Whether the caller may wait for teardown. It must be able to sleep, and must not be a callback, for
/// which the teardown could be waiting.
pub(crate) fn may_wait() -> bool {
    !in_atomic_context() && WorkId::current().is_none_or(|id| WORKERS.lock().get(&id).is_none())
}

/// A worker that runs users' callbacks or destructors. Fields drop in order: it stays listed until
/// its last run is over.
pub(crate) struct CallbackWorker(pub(crate) Worker, #[expect(dead_code)] Listed);

/// An entry of [`WORKERS`]. The waker keeps the ID from being reused.
struct Listed(Waker);

impl CallbackWorker {
    pub(crate) fn new(worker: Worker) -> Result<Self> {
        let listed = Listed(worker.waker());
        let id = listed.0.id();
        WORKERS.lock().try_create_and_insert(id, (), GFP_KERNEL)?;
        Ok(Self(worker, listed))
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        WORKERS.lock().remove(&self.0.id());
    }
}

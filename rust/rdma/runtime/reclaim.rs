// SPDX-License-Identifier: GPL-2.0

//! Running code that memory reclaim may be waiting for, as it does for a storage ULP's writes.

use super::{CallbackWorker, CauseResult, Singleton};
use core::ptr::NonNull;
use kernel::{prelude::*, static_lock_class};
use rdma_support::worker::Worker;
use rdma_sys as sys;

// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static RECLAIM_QUEUE: Singleton<ReclaimQueue> = unsafe { Singleton::new() };

/// A `WQ_MEM_RECLAIM` workqueue.
///
/// # Invariants
///
/// `self` owns the workqueue.
pub(crate) struct ReclaimQueue(NonNull<sys::workqueue_struct>);

// SAFETY: A workqueue may be used from any thread.
unsafe impl Send for ReclaimQueue {}
// SAFETY: As above.
unsafe impl Sync for ReclaimQueue {}

impl ReclaimQueue {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: The name is a C string.
        let queue = unsafe { sys::alloc_reclaim_workqueue(c"rust_rdma_io".as_char_ptr()) };
        // INVARIANT: Allocated above.
        NonNull::new(queue).map(Self).ok_or(ENOMEM)
    }

    /// A worker for an object of a scope.
    pub(super) fn new_worker(&'static self) -> CauseResult<CallbackWorker> {
        // SAFETY: Every scope is revoked, which drops its workers, before `Module` drops the queue.
        let worker =
            unsafe { Worker::on_queue(self.0.as_ptr(), c"rdma::io", static_lock_class!()) };
        Ok(CallbackWorker::new(worker?)?)
    }
}

impl Drop for ReclaimQueue {
    fn drop(&mut self) {
        // SAFETY: We own the workqueue, by the type invariant.
        unsafe { sys::destroy_workqueue(self.0.as_ptr()) };
    }
}

/// Calls `run`, in which no allocation starts or waits for I/O.
#[inline]
pub(crate) fn without_io(run: impl FnOnce()) {
    // SAFETY: The call only sets a flag of the current task.
    let flags = unsafe { sys::memalloc_noio_save() };
    run();
    // SAFETY: As above.
    unsafe { sys::memalloc_noio_restore(flags) };
}

// SPDX-License-Identifier: GPL-2.0

//! Work items and timers that are cancelled when their device or client goes away.
//!
//! Use a [`Work`] to make a call that may sleep on behalf of a queue pair's handler, to reconnect,
//! or as a timeout. Do not use the `kernel` crate's work items for this: they cannot be cancelled,
//! so a work item that is pending when its module unloads calls into freed code.
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)
//!
//! # Examples
//!
//! Check a path once a second, until it stops working:
//!
//! ```
//! use kernel::{prelude::*, time::Delta};
//! use rdma::{
//!     work::{Handler, Scheduler, Work},
//!     Path,
//! };
//!
//! struct Monitor(Path);
//!
//! impl Handler for Monitor {
//!     fn run(&mut self, scheduler: &Scheduler) {
//!         match self.0.check() {
//!             Ok(()) => scheduler.schedule_after(Delta::from_secs(1)),
//!             Err(error) => pr_warn!("{}\n", error),
//!         }
//!     }
//! }
//!
//! /// The checks stop when the result is dropped, or when the device is removed.
//! fn monitor(path: &Path) -> rdma::Result<Work> {
//!     let work = Work::new(path.port().device(), Monitor(path.clone()))?;
//!     work.schedule();
//!     Ok(work)
//! }
//! ```

use super::{
    code_of, may_wait, CallbackWorker, CauseResult, During, Handle, Notifier, Object, Result,
    Scope, RECLAIM_QUEUE,
};
use core::ops::Deref;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_support::{
    new_worker,
    worker::{Job, Waker},
};

/// What a [`Work`] runs.
pub trait Handler: Send + 'static {
    /// Does the work. It may sleep, and runs never overlap. Use `scheduler` to run again.
    ///
    /// Device removal and module unloading wait for this call to return. As in other callbacks,
    /// `close()` does not wait here.
    fn run(&mut self, scheduler: &Scheduler);
}

/// Schedules a [`Work`]. Its methods work in any context, and do nothing once the work item has
/// been destroyed.
#[derive(Clone)]
pub struct Scheduler(Waker);

impl Scheduler {
    /// Queues a run, even if a run is in progress. Several pending requests lead to one run.
    #[doc(alias = "queue_work")]
    pub fn schedule(&self) {
        self.0.wake();
    }

    /// Sets the timer to queue a run after `delay`, replacing any earlier setting. A delay longer
    /// than about 24 days is cut to that.
    #[doc(alias = "mod_delayed_work", alias = "mod_timer")]
    pub fn schedule_after(&self, delay: Delta) {
        self.0.wake_after(delay);
    }

    /// Stops the timer. A run that is already queued still happens.
    #[doc(alias = "timer_delete")]
    pub fn cancel_timer(&self) {
        self.0.cancel_timer();
    }
}

/// A work item with a timer. It dereferences to its [`Scheduler`].
///
/// It is destroyed when it is dropped. Even if it is leaked, it is destroyed with its device or
/// client. The library then cancels pending runs, waits for a run in progress, and drops the
/// [`Handler`].
#[doc(alias = "delayed_work", alias = "work_struct", alias = "timer_list")]
pub struct Work {
    item: Handle<Item>,
    scheduler: Scheduler,
}

impl Work {
    pub(crate) fn in_scope<H: Handler>(scope: &Arc<Scope>, handler: H) -> Result<Self> {
        Self::with_scheduler(scope, |_| Ok(handler)).during(phrase!("creating a work item"))
    }

    /// For a handler that `make` builds around the scheduler, which does nothing until this has returned.
    pub(crate) fn with_scheduler<H: Handler>(
        scope: &Arc<Scope>,
        make: impl FnOnce(&Scheduler) -> CauseResult<H>,
    ) -> CauseResult<Self> {
        Self::build(scope, new_worker, make)
    }

    /// As [`Self::with_scheduler`], for a work item that makes progress when memory is short.
    pub(crate) fn for_reclaim<H: Handler>(
        scope: &Arc<Scope>,
        make: impl FnOnce(&Scheduler) -> CauseResult<H>,
    ) -> CauseResult<Self> {
        Self::build(scope, || RECLAIM_QUEUE.new_worker(), make)
    }

    fn build<H: Handler>(
        scope: &Arc<Scope>,
        new_worker: impl FnOnce() -> CauseResult<CallbackWorker>,
        make: impl FnOnce(&Scheduler) -> CauseResult<H>,
    ) -> CauseResult<Self> {
        let item = Scope::adopt_with(scope, code_of::<H>(), |notifier| {
            let mut worker = new_worker()?;
            let state = RunState::new()?;
            let scheduler = Scheduler(worker.0.waker());
            worker.0.assign(Run {
                handler: make(&scheduler)?,
                state: state.clone(),
                scheduler,
                notifier,
            })?;
            Ok(Item::new(worker, state))
        })?;
        let scheduler = Scheduler(item.waker.clone());
        Ok(Self { item, scheduler })
    }

    /// A scheduler to keep elsewhere, such as in a queue pair's handler. It does not keep the work
    /// item alive.
    pub fn scheduler(&self) -> Scheduler {
        self.scheduler.clone()
    }

    /// Drops the work item, and waits until its last run has finished and its handler has been
    /// dropped. In a callback or in atomic context it does not wait.
    #[doc(alias = "cancel_delayed_work_sync")]
    pub fn close(self) {
        let (scope, waker) = (self.item.scope().clone(), self.scheduler.0.clone());
        drop(self);
        if may_wait() {
            // The first flush stops the work item. If a run was in progress, the second flush
            // releases the item after that run.
            scope.flush();
            waker.wake_and_wait();
            scope.flush();
        }
    }
}

impl Deref for Work {
    type Target = Scheduler;

    fn deref(&self) -> &Scheduler {
        &self.scheduler
    }
}

/// Not generic, so that the lock class and its name are compiled into `rust_rdma.ko`.
fn new_worker() -> CauseResult<CallbackWorker> {
    Ok(CallbackWorker::new(new_worker!("rdma::Work")?)?)
}

/// Lets the scope's worker stop a work item without waiting for a run in progress. Waiting could
/// deadlock, because the run may itself be waiting for the scope's worker.
#[derive(Default)]
struct RunState {
    is_running: bool,
    is_stopped: bool,
}

impl RunState {
    fn new() -> CauseResult<Arc<Mutex<Self>>> {
        Ok(Arc::pin_init(
            new_mutex!(Self::default(), "rdma::Work::state"),
            GFP_KERNEL,
        )?)
    }
}

/// The job that calls the user's handler.
struct Run<H> {
    handler: H,
    state: Arc<Mutex<RunState>>,
    scheduler: Scheduler,
    notifier: Notifier,
}

impl<H: Handler> Job for Run<H> {
    fn run(&mut self) -> Option<Delta> {
        // Revocation closes the queue pairs first, and their handlers may schedule a reconnect.
        if self.notifier.scope().is_revoked() {
            return None;
        }
        let mut state = self.state.lock();
        if !state.is_stopped {
            state.is_running = true;
            drop(state);
            self.handler.run(&self.scheduler);
            state = self.state.lock();
            state.is_running = false;
            if state.is_stopped {
                self.notifier.request_release();
            }
        }
        None
    }
}

/// The part of a [`Work`] that its scope owns.
#[pin_data]
struct Item {
    #[pin]
    worker: Mutex<Option<CallbackWorker>>,
    waker: Waker,
    state: Arc<Mutex<RunState>>,
}

impl Item {
    /// Not generic, for the same reason as [`new_worker()`].
    fn new(worker: CallbackWorker, state: Arc<Mutex<RunState>>) -> impl PinInit<Self> {
        let waker = worker.0.waker();
        let worker = new_mutex!(Some(worker), "rdma::Work::worker");
        pin_init!(Self { worker <- worker, waker, state })
    }
}

impl Object for Item {
    unsafe fn release(&self, _revoked: bool) {
        let worker = self.worker.lock().take();
        drop(worker);
    }

    fn try_stop(&self) -> bool {
        let mut state = self.state.lock();
        state.is_stopped = true;
        !state.is_running
    }

    fn wait_until_stopped(&self) {
        self.try_stop();
        self.waker.wake_and_wait();
    }

    fn outlasts_queue_pairs(&self) -> bool {
        true
    }
}

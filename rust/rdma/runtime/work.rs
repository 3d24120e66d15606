// SPDX-License-Identifier: GPL-2.0

//! Work items and timers that end with their device or client.
//!
//! Use these to sleep on behalf of a queue pair's handler, to reconnect, or for a timeout. The
//! `kernel` crate's work items cannot be cancelled, so one that is pending when its module unloads
//! calls into freed code.

use super::{
    check_may_sleep, code_of, may_wait, CallbackWorker, CauseResult, During, Handle, Object,
    Result, Scope,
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
    /// Does the work. It may sleep, and runs never overlap. `scheduler` is that of this work item.
    ///
    /// Removing the device and unloading the module wait for it to return. As in other callbacks,
    /// `close()` only drops here.
    fn run(&mut self, scheduler: &Scheduler);
}

/// Makes a [`Work`] run. Its calls work in any context, and do nothing once the work item has ended.
#[derive(Clone)]
pub struct Scheduler(Waker);

impl Scheduler {
    /// Makes it run soon, also if it is running now. Requests that are pending count as one.
    #[doc(alias = "queue_work")]
    pub fn schedule(&self) {
        self.0.wake();
    }

    /// Sets its timer, in place of any earlier setting: it runs after `delay`, of at most 24 days.
    #[doc(alias = "mod_delayed_work", alias = "mod_timer")]
    pub fn schedule_after(&self, delay: Delta) {
        self.0.wake_after(delay);
    }

    /// Stops its timer. A run that is already due still happens.
    #[doc(alias = "timer_delete")]
    pub fn cancel_timer(&self) {
        self.0.cancel_timer();
    }
}

/// A work item with a timer. It ends when it is dropped or its owner goes, even if it was leaked:
/// the library cancels what is pending, waits for a run in progress, and drops the [`Handler`].
#[doc(alias = "delayed_work", alias = "work_struct", alias = "timer_list")]
pub struct Work {
    item: Handle<Item>,
    scheduler: Scheduler,
}

impl Work {
    pub(crate) fn in_scope<H: Handler>(scope: &Arc<Scope>, handler: H) -> Result<Self> {
        let make = || {
            let mut worker = new_worker()?;
            let state = RunState::new()?;
            worker.0.assign(Run {
                handler,
                state: state.clone(),
                scheduler: Scheduler(worker.0.waker()),
                scope: scope.clone(),
            })?;
            Self::adopt(scope, worker, state, code_of::<H>())
        };
        make().during(phrase!("making a work item"))
    }

    fn adopt(
        scope: &Arc<Scope>,
        worker: CallbackWorker,
        state: Arc<Mutex<RunState>>,
        code: usize,
    ) -> CauseResult<Self> {
        let (scheduler, waker) = (Scheduler(worker.0.waker()), worker.0.waker());
        let item = pin_init!(Item { worker <- new_mutex!(Some(worker), "rdma::Work::worker"), waker, state });
        Ok(Self {
            item: Scope::adopt_calling(scope, item, code)?,
            scheduler,
        })
    }

    /// A value for a queue pair's handler to keep. It does not keep the work item from ending.
    pub fn scheduler(&self) -> Scheduler {
        self.scheduler.clone()
    }

    /// Drops it, and waits until its last run is over and its handler has been dropped.
    #[doc(alias = "cancel_delayed_work_sync")]
    pub fn close(self) {
        let (scope, waker) = (self.item.scope().clone(), self.scheduler.0.clone());
        drop(self);
        if may_wait() {
            // The worker stops it, and releases it once a run in progress is over.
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

/// Not generic, so that the lock class and its name are this module's.
fn new_worker() -> CauseResult<CallbackWorker> {
    check_may_sleep()?;
    Ok(CallbackWorker::new(new_worker!("rdma::Work")?)?)
}

/// Lets the scope's worker stop a work item without waiting for a run, which may be waiting for it.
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

struct Run<H> {
    handler: H,
    state: Arc<Mutex<RunState>>,
    scheduler: Scheduler,
    scope: Arc<Scope>,
}

impl<H: Handler> Job for Run<H> {
    fn run(&mut self) -> Option<Delta> {
        // Revocation closes the queue pairs first, and their handlers may ask for a retry.
        if self.scope.is_revoked() {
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
                self.scope.wake();
            }
        }
        None
    }
}

#[pin_data]
struct Item {
    #[pin]
    worker: Mutex<Option<CallbackWorker>>,
    waker: Waker,
    state: Arc<Mutex<RunState>>,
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

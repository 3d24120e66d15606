// SPDX-License-Identifier: GPL-2.0

//! Destroys the IDs that could not send their DREQ or REJ when they were released.
//!
//! On Soft-RoCE, a CM message that the network stack refuses stops QP1 for good, and the node can never
//! connect again. `rdma_cm` has no way to destroy an ID silently. So such an ID waits here until its link
//! and route are back, its device is removed, or `rust_rdma.ko` unloads. If its source address was
//! removed, the GID entry never comes back, and only the last two end the wait.

use super::id::Id;
use crate::runtime::Singleton;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_support::{
    new_worker,
    worker::{Job, Waker, Worker},
};

const PERIOD: Delta = Delta::from_secs(1);

// SAFETY: `Janitor::new` initialises it for `Module`, which outlives every user of the library.
static WAITING: Singleton<Waiting> = unsafe { Singleton::new() };

#[pin_data]
struct Waiting {
    #[pin]
    ids: Mutex<KVec<Arc<Id>>>,
    waker: Waker,
}

impl Waiting {
    /// Destroys the IDs that may send, or all. Returns whether any are left.
    fn sweep(&self, all: bool) -> bool {
        // `keep` is called under an ID's lock, so that lock must not be taken under the list's.
        let mut index = 0;
        loop {
            let Some(id) = self.ids.lock().get(index).cloned() else {
                return index != 0;
            };
            if id.try_destroy(all) {
                self.ids.lock().retain(|it| !Arc::ptr_eq(it, &id));
            } else {
                index += 1;
            }
        }
    }
}

struct Sweep;

impl Job for Sweep {
    fn run(&mut self) -> Option<Delta> {
        WAITING.sweep(false).then_some(PERIOD)
    }
}

/// Fields drop in order: the worker uses the list.
pub(crate) struct Janitor {
    _worker: Worker,
    waiting: Pin<KBox<Waiting>>,
}

impl Janitor {
    pub(crate) fn new() -> Result<Self> {
        let mut worker = new_worker!("rdma::cma::Janitor")?;
        let (ids, waker) = (
            new_mutex!(KVec::new(), "rdma::cma::Janitor::ids"),
            worker.waker(),
        );
        let waiting = WAITING.init(pin_init!(Waiting { ids <- ids, waker }))?;
        worker.assign(Sweep)?;
        Ok(Self {
            _worker: worker,
            waiting,
        })
    }

    pub(super) fn keep(id: &Arc<Id>) -> Result {
        WAITING.ids.lock().push(id.clone(), GFP_KERNEL)?;
        Self::wake();
        Ok(())
    }

    pub(super) fn wake() {
        WAITING.waker.wake();
    }

    /// Waits until a sweep that is in progress has ended.
    pub(crate) fn flush() {
        WAITING.waker.wake_and_wait();
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Two sweeps at once could each skip an ID that the other has moved.
        while !self.waiting.ids.lock().is_empty() {
            self.waiting.sweep(true);
        }
    }
}

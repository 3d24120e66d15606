// SPDX-License-Identifier: GPL-2.0

//! Creates work items that are pending, running or leaked when their device or client is removed.

#![forbid(unsafe_code)]

use core::mem::forget;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Completion, Mutex},
    time::{delay::fsleep, Delta},
};
use rdma::{
    work::{self, Scheduler, Work},
    Client, ClientHandler, Device, ProtectionDomain,
};

module! {
    type: WorkModule,
    name: "rdma_work",
    description: "Leaks work items of the rdma crate",
    license: "GPL",
}

struct Job {
    name: &'static str,
    /// How long each run sleeps before it schedules the next. With `None`, the job runs once.
    sleep: Option<Delta>,
    device: Option<Device>,
    runs: u32,
}

impl Job {
    fn new(name: &'static str, sleep_ms: Option<i64>, device: Option<&Device>) -> Self {
        Self {
            name,
            sleep: sleep_ms.map(Delta::from_millis),
            device: device.cloned(),
            runs: 0,
        }
    }
}

impl work::Handler for Job {
    fn run(&mut self, scheduler: &Scheduler) {
        self.runs += 1;
        if self.runs == 1 {
            pr_info!("{} runs\n", self.name);
        }
        if let Some(sleep) = self.sleep {
            fsleep(sleep);
            // These calls must not wait for the teardown, which may be waiting for this run.
            if let Some(Ok(work)) = self.device.as_ref().map(|device| Work::new(device, Idle)) {
                work.close();
            }
            drop(self.device.as_ref().map(ProtectionDomain::new));
            scheduler.schedule();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        pr_info!("{} ended after {} runs\n", self.name, self.runs);
    }
}

/// Blocks until the client's `removed` callback, which runs on the scope's worker.
struct Waiter(Arc<Completion>);

impl work::Handler for Waiter {
    fn run(&mut self, _scheduler: &Scheduler) {
        pr_info!("the waiter waits\n");
        self.0.wait_for_completion();
    }
}

struct Signal(Arc<Completion>);

impl work::Handler for Signal {
    fn run(&mut self, _scheduler: &Scheduler) {
        self.0.complete_all();
    }
}

/// Work items of the client, which must still run while the client is being unregistered.
struct RemovalWork {
    dropped: Work,
    signal: Work,
    done: Arc<Completion>,
}

impl RemovalWork {
    fn new(client: &Client) -> Result<Self> {
        let done = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        Ok(Self {
            dropped: Work::for_client(client, Idle)?,
            signal: Work::for_client(client, Signal(done.clone()))?,
            done,
        })
    }

    fn run(self) {
        // The drop wakes the client's worker, which must not destroy `signal` yet.
        drop(self.dropped);
        self.signal.schedule_after(Delta::from_millis(100));
        self.done.wait_for_completion();
        pr_info!("the client's work ran during removal\n");
    }
}

struct Idle;

impl work::Handler for Idle {
    fn run(&mut self, _scheduler: &Scheduler) {}
}

struct Devices {
    waiter: Arc<Mutex<Option<Work>>>,
    /// Completed on removal, which releases the [`Waiter`].
    removed: Arc<Completion>,
    removal_work: Arc<Mutex<Option<RemovalWork>>>,
}

impl Devices {
    fn start(&self, device: &Device) -> rdma::Result {
        let waiter = Work::new(device, Waiter(self.removed.clone()))?;
        waiter.schedule();
        *self.waiter.lock() = Some(waiter);

        let new = |name, sleep_ms| Work::new(device, Job::new(name, sleep_ms, Some(device)));
        let (pending, busy) = (new("pending", None)?, new("busy", Some(50))?);
        let (cancelled, timer) = (new("cancelled", None)?, new("timer", None)?);
        pending.schedule_after(Delta::from_secs(3600));
        busy.schedule();
        cancelled.schedule_after(Delta::from_secs(3600));
        cancelled.schedule_after(Delta::from_millis(500));
        cancelled.cancel_timer();
        timer.schedule_after(Delta::from_secs(3600));
        timer.schedule_after(Delta::from_millis(600));

        let closed = new("closed", None)?;
        let late = closed.scheduler();
        drop(closed);
        late.schedule_after(Delta::from_secs(3600));
        forget((pending, busy, cancelled, timer));
        Ok(())
    }
}

impl ClientHandler for Devices {
    fn added(&self, device: Device) {
        if let Err(error) = self.start(&device) {
            pr_err!("{}\n", error);
        }
    }

    fn removed(&self, _device: &Device) {
        self.removed.complete_all();
        let removal_work = self.removal_work.lock().take();
        if let Some(removal_work) = removal_work {
            removal_work.run();
        }
    }
}

struct WorkModule {
    waiter: Arc<Mutex<Option<Work>>>,
    removal_work: Arc<Mutex<Option<RemovalWork>>>,
    client: Client,
}

impl Drop for WorkModule {
    /// Dropping the running [`Waiter`] must not block the scope's worker.
    fn drop(&mut self) {
        drop(self.waiter.lock().take());
        // This waits for the client's worker, which gives the device's worker time to find the
        // dropped waiter.
        let _ = Work::for_client(&self.client, Idle).map(Work::close);
        let removal_work = RemovalWork::new(&self.client).ok();
        *self.removal_work.lock() = removal_work;
    }
}

impl kernel::Module for WorkModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let waiter = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let removal_work = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let devices = Devices {
            waiter: waiter.clone(),
            removed: Arc::pin_init(Completion::new(), GFP_KERNEL)?,
            removal_work: removal_work.clone(),
        };
        let client = Client::register(module, c"rdma_work", devices)?;
        let work = Work::for_client(&client, Job::new("of the client", Some(50), None))?;
        work.schedule();
        forget(work);
        Ok(Self {
            waiter,
            removal_work,
            client,
        })
    }
}

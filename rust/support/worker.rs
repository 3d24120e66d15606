// SPDX-License-Identifier: GPL-2.0

//! A job that runs in process context whenever it is woken or its timer expires.
//!
//! The `kernel` crate's work items cannot be cancelled or waited for, so a module that uses them
//! cannot unload safely.
//!
//! "Any context" here means wherever a `spinlock_t` may be taken, which is less on `PREEMPT_RT`.
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)

use crate::compat::{new_spinlock_irq, SpinLockIrq};
use core::cell::UnsafeCell;
use kernel::{
    container_of,
    prelude::*,
    sync::{Arc, LockClassKey},
    time::Delta,
    types::Opaque,
};
use rdma_sys as sys;

/// Creates a [`Worker`] with a lock class of its own.
#[macro_export]
macro_rules! new_worker {
    ($name:literal) => {
        $crate::worker::Worker::new(::kernel::c_str!($name), ::kernel::static_lock_class!())
    };
}

/// What a [`Worker`] runs. Runs never overlap, so a job needs no lock for its own state.
pub trait Job: Send + 'static {
    /// Does the pending work, and returns the delay after which to run again, if any. It may sleep,
    /// and may be called when there is nothing to do.
    fn run(&mut self) -> Option<Delta>;
}

/// The state that a [`Worker`] shares with its [`Waker`]s.
///
/// # Invariants
///
/// `work` and `timer` are initialised. While `work` is enabled, only its work function accesses
/// `job`. While it is disabled, only the [`Worker`] does.
#[pin_data]
struct Shared {
    #[pin]
    work: Opaque<sys::work_struct>,
    #[pin]
    timer: Opaque<sys::timer_list>,
    job: UnsafeCell<Option<KBox<dyn Job>>>,
    /// Serialises `queue_work_on`, which sets the pending bit before it inserts the work item.
    /// Without this lock a second waker could return between the two steps, and its `flush_work`
    /// would find nothing to wait for.
    #[pin]
    queueing: SpinLockIrq<()>,
    /// Valid while `work` is enabled.
    queue: *mut sys::workqueue_struct,
}

// SAFETY: Work items and timers may be used from any thread, and `Job` is `Send`.
unsafe impl Send for Shared {}
// SAFETY: As above; `job` has one user at a time, by the type invariant.
unsafe impl Sync for Shared {}

impl Shared {
    fn wake(&self) {
        let any_cpu = sys::wq_misc_consts_WORK_CPU_UNBOUND as c_int;
        let _queueing = self.queueing.lock();
        // SAFETY: `work` is initialised. It is disabled before it or `queue` is freed, and queueing a
        // disabled work item does nothing.
        unsafe { sys::queue_work_on(any_cpu, self.queue, self.work.get()) };
    }

    fn wake_after(&self, delay: Delta) {
        let ms = (delay.as_micros_ceil().max(0) as u64).div_ceil(1000);
        let ms = ms.min(i32::MAX as u64) as u32;
        // SAFETY: `timer` is initialised. It is shut down before it is freed, and arming it after
        // that does nothing.
        unsafe { sys::timer_arm(self.timer.get(), ms) };
    }

    /// # Safety
    ///
    /// Only the workqueue calls this, for the `work` of a `Shared`.
    unsafe extern "C" fn run(work: *mut sys::work_struct) {
        // SAFETY: `work` is that field, and the `Worker` holds its reference until this returns.
        let this = unsafe { &*container_of!(Opaque::cast_from(work), Self, work) };
        // SAFETY: `job` is ours by the type invariant, and a work item never runs twice at once.
        let job = unsafe { &mut *this.job.get() };
        if let Some(delay) = job.as_mut().and_then(|job| job.run()) {
            this.wake_after(delay);
        }
    }

    /// # Safety
    ///
    /// Only the timer core calls this, for the `timer` of a `Shared`.
    unsafe extern "C" fn expired(timer: *mut sys::timer_list) {
        // SAFETY: `timer` is that field, and the `Worker` holds its reference until this returns.
        unsafe { &*container_of!(Opaque::cast_from(timer), Self, timer) }.wake();
    }
}

/// Owns a [`Job`] and the work item that runs it.
///
/// Dropping it waits for a run in progress, cancels later runs and drops the job. So the drop may
/// sleep, and the job must not drop its own worker.
///
/// # Invariants
///
/// The work item is enabled if and only if `started` is set.
pub struct Worker {
    shared: Arc<Shared>,
    started: bool,
}

impl Worker {
    /// Creates a worker without a job. Use [`new_worker!`], which supplies the lock class.
    pub fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> Result<Self> {
        // SAFETY: The system's workqueues are set at boot, and last for ever.
        unsafe { Self::on_queue(sys::system_dfl_wq, name, key) }
    }

    /// As [`Self::new`], for a job that runs on `queue`.
    ///
    /// # Safety
    ///
    /// `queue` outlives the worker.
    pub unsafe fn on_queue(
        queue: *mut sys::workqueue_struct,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> Result<Self> {
        // INVARIANT: Both are initialised here, and the work item starts disabled.
        let shared = pin_init!(Shared {
            // SAFETY: `slot` is writable, and the name and key are static.
            work <- Opaque::ffi_init(|slot| unsafe {
                let name = name.as_char_ptr();
                sys::init_work_with_key(slot, Some(Shared::run), false, name, key.as_ptr());
                sys::disable_work(slot);
            }),
            // SAFETY: `slot` is writable.
            timer <- Opaque::ffi_init(|slot| unsafe {
                sys::timer_setup(slot, Some(Shared::expired))
            }),
            job: UnsafeCell::new(None),
            queueing <- new_spinlock_irq!(()),
            queue,
        });
        Ok(Self {
            shared: Arc::pin_init(shared, GFP_KERNEL)?,
            started: false,
        })
    }

    /// Like [`Self::assign`], but also runs the job now. That run stands in for earlier wake-ups.
    pub fn start(&mut self, job: impl Job) -> Result {
        self.assign(job)?;
        self.shared.wake();
        Ok(())
    }

    /// Sets the job, which first runs at the next wake-up. Fails with `EBUSY` if a job is already
    /// set.
    pub fn assign(&mut self, job: impl Job) -> Result {
        if self.started {
            return Err(EBUSY);
        }
        let job: KBox<dyn Job> = KBox::new(job, GFP_KERNEL)?;
        // SAFETY: The work item is disabled, so `job` is ours.
        unsafe { *self.shared.job.get() = Some(job) };
        // INVARIANT: Enabled below.
        self.started = true;
        // SAFETY: `work` is initialised and disabled once.
        unsafe { sys::enable_work(self.shared.work.get()) };
        Ok(())
    }

    /// A handle that wakes this worker.
    pub fn waker(&self) -> Waker {
        Waker(self.shared.clone())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: Both are initialised. With the work item disabled and idle, `job` is ours.
        let job = unsafe {
            sys::disable_work_sync(self.shared.work.get());
            sys::timer_shutdown_sync(self.shared.timer.get());
            (*self.shared.job.get()).take()
        };
        drop(job);
    }
}

/// Wakes a [`Worker`]. It may outlive the worker, and then does nothing.
#[derive(Clone)]
pub struct Waker(Arc<Shared>);

impl Waker {
    /// Queues a run of the job. It works in any context.
    pub fn wake(&self) {
        self.0.wake();
    }

    /// Runs the job after `delay`, replacing any earlier delay. It works in any context.
    pub fn wake_after(&self, delay: Delta) {
        self.0.wake_after(delay);
    }

    /// Cancels a delayed run whose timer has not yet expired. It works in any context.
    pub fn cancel_timer(&self) {
        // SAFETY: `timer` is initialised, and our reference keeps it allocated.
        unsafe { sys::timer_delete(self.0.timer.get()) };
    }

    /// Identifies the worker, for as long as this `Waker` lives.
    pub fn id(&self) -> WorkId {
        WorkId(self.0.work.get().addr())
    }

    /// Queues a run of the job and waits until it has finished. The job itself must not call this.
    pub fn wake_and_wait(&self) {
        self.0.wake();
        // SAFETY: `work` is initialised, and our reference keeps it allocated.
        unsafe { sys::flush_work(self.0.work.get()) };
    }
}

/// The identity of a work item, such as a [`Worker`]'s.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkId(usize);

impl WorkId {
    /// The work item that the caller runs in, if any.
    pub fn current() -> Option<Self> {
        // SAFETY: The function has no requirements.
        let work = unsafe { sys::current_work() };
        (!work.is_null()).then(|| Self(work.addr()))
    }
}

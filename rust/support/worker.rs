// SPDX-License-Identifier: GPL-2.0

//! A job that runs in process context whenever it is woken or its timer expires, until stopped.
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)

use core::cell::UnsafeCell;
use kernel::{
    container_of,
    prelude::*,
    sync::{new_spinlock_irq, Arc, LockClassKey, SpinLockIrq},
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
    /// Does what is due, and says after how long to run again. It may sleep, and may also be called
    /// when nothing is due.
    fn run(&mut self) -> Option<Delta>;
}

/// # Invariants
///
/// `work` and `timer` are initialised. While `work` is enabled only its function uses `job`, and
/// while it is disabled only the [`Worker`] does.
#[pin_data]
struct Shared {
    #[pin]
    work: Opaque<sys::work_struct>,
    #[pin]
    timer: Opaque<sys::timer_list>,
    job: UnsafeCell<Option<KBox<dyn Job>>>,
    /// Queueing marks the work as pending before it inserts it. Without this, a second waker could
    /// return in between, and its flush would find nothing to wait for.
    #[pin]
    queueing: SpinLockIrq<()>,
}

// SAFETY: Work items and timers may be used from any thread, and `Job` is `Send`.
unsafe impl Send for Shared {}
// SAFETY: As above; `job` has one user at a time, by the type invariant.
unsafe impl Sync for Shared {}

impl Shared {
    fn wake(&self) {
        let any_cpu = sys::wq_misc_consts_WORK_CPU_UNBOUND as c_int;
        let _queueing = self.queueing.lock();
        // SAFETY: `work` is initialised. It is disabled before it can be freed, and then this does
        // nothing.
        unsafe { sys::queue_work_on(any_cpu, sys::system_dfl_wq, self.work.get()) };
    }

    fn wake_after(&self, delay: Delta) {
        let ms = delay.as_millis_ceil().clamp(0, i32::MAX.into()) as u32;
        // SAFETY: `timer` is initialised. It is shut down before it can be freed, and then this does
        // nothing.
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

/// Owns a [`Job`]. Dropping it waits for a run in progress, cancels all others and drops the job,
/// so it sleeps, and must not happen in that job.
///
/// # Invariants
///
/// The work item is enabled if and only if `started`.
pub struct Worker {
    shared: Arc<Shared>,
    started: bool,
}

impl Worker {
    /// Use [`new_worker!`].
    pub fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> Result<Self> {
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
        });
        Ok(Self {
            shared: Arc::pin_init(shared, GFP_KERNEL)?,
            started: false,
        })
    }

    /// Gives the worker its job, once, and runs it. Earlier wake-ups are part of this first run.
    pub fn start(&mut self, job: impl Job) -> Result {
        self.assign(job)?;
        self.shared.wake();
        Ok(())
    }

    /// Gives the worker its job, once, to run at later wake-ups.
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
    /// Makes the job run soon. It works in any context.
    pub fn wake(&self) {
        self.0.wake();
    }

    /// Makes the job run after `delay`, in place of any earlier delay. It works in any context.
    pub fn wake_after(&self, delay: Delta) {
        self.0.wake_after(delay);
    }

    /// Forgets a delay that has not yet passed. It works in any context.
    pub fn cancel_timer(&self) {
        // SAFETY: `timer` is initialised, and our reference keeps it allocated.
        unsafe { sys::timer_delete(self.0.timer.get()) };
    }

    /// Whether the caller is that job.
    pub fn is_current(&self) -> bool {
        // SAFETY: The function has no requirements.
        self.0.work.get() == unsafe { sys::current_work() }
    }

    /// Makes the job run, and waits until that run is over. It must not be called from that job.
    pub fn wake_and_wait(&self) {
        self.0.wake();
        // SAFETY: `work` is initialised, and our reference keeps it allocated.
        unsafe { sys::flush_work(self.0.work.get()) };
    }
}

impl PartialEq for Waker {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! How a task is ending, and which signals the current one has.
//!
//! C header: [`include/linux/sched/signal.h`](srctree/include/linux/sched/signal.h)

use kernel::{task::Task, time::Delta};
use rdma_sys as sys;

/// What a task is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// It belongs to a running process.
    Running,
    /// It is a kernel thread.
    Kernel,
    /// Its process is exiting, with status 0 or not.
    Exiting {
        /// The status is 0.
        is_success: bool,
    },
    /// A signal has killed its process.
    Killed,
}

/// The phase of `task`, which may have ended long ago.
pub fn phase(task: &Task) -> Phase {
    // SAFETY: The task is valid. It may change its other flags meanwhile, so the read is volatile.
    let flags = unsafe { (&raw const (*task.as_ptr()).flags).read_volatile() };
    if flags & sys::PF_KTHREAD != 0 {
        return Phase::Kernel;
    }
    // `PF_SIGNALED` would not do: it is also set when another thread of the process calls `exit`.
    // SAFETY: The function only reads the task and its `signal`, which is freed with the task.
    match unsafe { sys::process_exit_code(task.as_ptr()) } {
        -1 => Phase::Running,
        code if code & 0x7f != 0 => Phase::Killed,
        code => Phase::Exiting {
            is_success: code == 0,
        },
    }
}

/// Whether a signal is pending whose default action ends the process.
///
/// The others stop or continue it, or only inform it. A wait that cannot be restarted goes on after
/// those, and after the freezer's request, which looks like a signal too.
pub fn is_interrupted() -> bool {
    // SAFETY: The function only reads the current task, under its lock, and checks that it still has one.
    unsafe { sys::terminating_signal_pending() }
}

/// Sleeps for `time`, even with a signal pending. A fatal signal ends the sleep, and the system may be
/// suspended during it.
pub fn nap(time: Delta) {
    // SAFETY: The function only makes the current task sleep.
    unsafe { sys::msleep_killable_freezable(time.as_millis() as u32) };
}

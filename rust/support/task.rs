// SPDX-License-Identifier: GPL-2.0

//! How the current task is ending, and which signals it has.
//!
//! C header: [`include/linux/sched/signal.h`](srctree/include/linux/sched/signal.h)

use kernel::{prelude::*, time::Delta};
use rdma_sys as sys;

/// What the current task is doing.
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

/// The phase of the current task.
pub fn phase() -> Phase {
    let task = current!().as_ptr();
    // SAFETY: The current task is valid, and only the task itself writes its flags.
    let flags = unsafe { (*task).flags };
    if flags & sys::PF_KTHREAD != 0 {
        return Phase::Kernel;
    }
    if flags & sys::PF_EXITING == 0 {
        return Phase::Running;
    }
    // `PF_SIGNALED` would not do: it is also set when another thread of the process calls `exit`.
    // SAFETY: The function only reads the current task and its `signal`, which lives as long as the task.
    match unsafe { sys::process_exit_code() } {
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

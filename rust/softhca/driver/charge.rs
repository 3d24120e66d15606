// SPDX-License-Identifier: GPL-2.0

//! Charging a program for the memory that it makes the adapter hold.

use super::shim::{softhca_charge, softhca_uncharge};
use core::ptr::NonNull;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use softhca_model::error::{Error, Result};

/// The pages of all programs, on all adapters.
static TOTAL: Atomic<usize> = Atomic::new(0);

/// A charge that is refused never shows in the total, where it would make other charges fail.
fn add_to_total(pages: usize) -> bool {
    // SAFETY: The function has no preconditions.
    let most = unsafe { rdma_sys::total_ram() } / PAGE_SIZE / 2;
    let mut total = TOTAL.load(Relaxed);
    while let Some(new) = total.checked_add(pages).filter(|&new| new <= most) {
        match TOTAL.cmpxchg(total, new, Relaxed) {
            Ok(_) => return true,
            Err(changed) => total = changed,
        }
    }
    false
}

/// Pages that count towards a process's `RLIMIT_MEMLOCK`, as a real adapter's queues and regions do.
///
/// # Invariants
///
/// `softhca_charge(pages)` has returned `mm`, and `pages` is part of [`TOTAL`].
pub(super) struct Charge {
    mm: NonNull<c_void>,
    pages: usize,
}

// SAFETY: Any thread may undo a charge.
unsafe impl Send for Charge {}

impl Charge {
    /// Charges the calling process. That limit is per process, and root has none, so the charges of
    /// all programs together are also limited, to half of the machine's memory.
    pub(super) fn new(pages: usize) -> Result<Self> {
        // SAFETY: The function has no preconditions.
        let mm = NonNull::new(unsafe { softhca_charge(pages) });
        let mm = mm.ok_or(Error::Exhausted("RLIMIT_MEMLOCK (ulimit -l)"))?;
        if !add_to_total(pages) {
            // SAFETY: This undoes the charge above.
            unsafe { softhca_uncharge(mm.as_ptr(), pages) };
            return Err(Error::Exhausted(
                "half of the machine's memory, for all programs",
            ));
        }
        // INVARIANT: Both have just been done.
        Ok(Self { mm, pages })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, this undoes a charge.
        unsafe { softhca_uncharge(self.mm.as_ptr(), self.pages) };
        TOTAL.fetch_sub(self.pages, Relaxed);
    }
}

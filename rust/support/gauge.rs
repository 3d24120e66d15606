// SPDX-License-Identifier: GPL-2.0

//! A number that one CPU writes for each message, and that others read now and then.

use core::cell::UnsafeCell;

/// `WRITE_ONCE` and `READ_ONCE` of a word. It orders nothing, like a relaxed
/// [`Atomic`](kernel::sync::atomic::Atomic), each of whose accesses is a call into C.
#[repr(transparent)]
pub struct Gauge(UnsafeCell<u64>);

kernel::static_assert!(size_of::<u64>() == size_of::<usize>());

// SAFETY: Every access is volatile and of one aligned word, which the kernel's memory model makes atomic.
unsafe impl Sync for Gauge {}

impl Gauge {
    /// A gauge that shows `value`.
    pub const fn new(value: u64) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// The latest value, or a recent one.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: The cell is valid, and all concurrent accesses are atomic.
        unsafe { self.0.get().read_volatile() }
    }

    /// Replaces the value.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: As in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

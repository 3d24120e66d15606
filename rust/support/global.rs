// SPDX-License-Identifier: GPL-2.0

//! A `static` that a module fills while it is loaded, without `unsafe` and without a leak.

use core::{cell::UnsafeCell, pin::Pin};
use kernel::sync::{global_lock, Arc};

global_lock! {
    // SAFETY: Initialised when this module loads.
    pub(crate) unsafe(uninit) static GLOBALS: Mutex<()> = ();
}

/// A place for an [`Arc`]. Its methods sleep.
///
/// # Invariants
///
/// The cell is only used under `GLOBALS`.
pub struct Global<T>(UnsafeCell<Option<Arc<T>>>);

// SAFETY: The cell is locked, by the type invariant, and an `Arc` of such a `T` is `Send`.
unsafe impl<T: Send + Sync> Sync for Global<T> {}

impl<T> Global<T> {
    /// An empty place.
    pub const fn empty() -> Self {
        Self(UnsafeCell::new(None))
    }

    fn replace(&self, value: Option<Arc<T>>) -> Option<Arc<T>> {
        let _locked = GLOBALS.lock();
        // SAFETY: We hold the lock.
        unsafe { self.0.get().replace(value) }
    }

    /// Holds `value` until the result is dropped.
    pub fn publish(&'static self, value: Arc<T>) -> Publication<T> {
        self.replace(Some(value));
        Publication(self)
    }

    /// What it holds.
    pub fn get(&self) -> Option<Arc<T>> {
        let _locked = GLOBALS.lock();
        // SAFETY: We hold the lock.
        unsafe { &*self.0.get() }.clone()
    }
}

/// Empties a [`Global`] when dropped.
pub struct Publication<T: 'static>(&'static Global<T>);

impl<T> Drop for Publication<T> {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}

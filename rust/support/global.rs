// SPDX-License-Identifier: GPL-2.0

//! A `static` that holds a value while a module is loaded.
//!
//! The `kernel` crate's `global_lock!` needs `unsafe` to initialise, and its `SetOnce` cannot be
//! emptied, so the value would leak when the module unloads.

use core::{cell::UnsafeCell, pin::Pin};
use kernel::sync::{global_lock, Arc};

global_lock! {
    // SAFETY: Initialised when this module loads.
    pub(crate) unsafe(uninit) static GLOBALS: Mutex<()> = ();
}

/// An optional [`Arc`] for use in a `static`. Its methods may sleep.
///
/// # Invariants
///
/// The cell is only accessed with the `GLOBALS` mutex held.
pub struct Global<T>(UnsafeCell<Option<Arc<T>>>);

// SAFETY: A mutex guards the cell, by the type invariant, and `Arc<T>` is `Send` for such a `T`.
unsafe impl<T: Send + Sync> Sync for Global<T> {}

impl<T> Global<T> {
    /// Creates a `Global` that holds nothing.
    pub const fn empty() -> Self {
        Self(UnsafeCell::new(None))
    }

    fn replace(&self, value: Option<Arc<T>>) -> Option<Arc<T>> {
        let _locked = GLOBALS.lock();
        // SAFETY: We hold the lock.
        unsafe { self.0.get().replace(value) }
    }

    /// Stores `value` until the returned [`Publication`] is dropped.
    pub fn publish(&'static self, value: Arc<T>) -> Publication<T> {
        self.replace(Some(value));
        Publication(self)
    }

    /// The stored value, if there is one.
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

// SPDX-License-Identifier: GPL-2.0

//! Statics that last from the initialisation of `rust_rdma.ko` to its exit.

use core::{marker::PhantomData, ops::Deref};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Release},
};

/// A `static` whose value is built when the module loads, and dropped when it unloads.
///
/// # Invariants
///
/// Whenever it is dereferenced, it points to the value that [`Self::init`] returned.
pub(crate) struct Singleton<T>(Atomic<*const T>, PhantomData<T>);

impl<T> Singleton<T> {
    /// # Safety
    ///
    /// The module's initialisation calls [`Self::init`] before the first use, and keeps the result
    /// until after the last use.
    pub(crate) const unsafe fn new() -> Self {
        // INVARIANT: By this function's requirement.
        Self(Atomic::new(core::ptr::null()), PhantomData)
    }

    /// Builds the value, which the result owns.
    pub(crate) fn init(&self, value: impl PinInit<T>) -> Result<Pin<KBox<T>>> {
        let value = KBox::pin_init(value, GFP_KERNEL)?;
        self.0.store(&*value, Release);
        Ok(value)
    }
}

impl<T> Deref for Singleton<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: The pointer is valid, by the type invariant.
        unsafe { &*self.0.load(Acquire) }
    }
}

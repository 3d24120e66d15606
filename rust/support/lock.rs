// SPDX-License-Identifier: GPL-2.0

//! A spin lock for data that tasks share with softirqs.

use kernel::{
    prelude::*,
    sync::lock::{Backend, Guard, Lock},
};
use rdma_sys as sys;

/// Creates a [`SpinLockBh`] initialiser with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_bh {
    ($inner:expr $(, $name:literal)? $(,)?) => {
        $crate::lock::SpinLockBh::new(
            $inner, ::kernel::optional_name!($($name)?), ::kernel::static_lock_class!())
    };
}

/// Creates an initialiser for a lock or condition variable in generic code.
///
/// Generic code is compiled into each module that calls it. With the `kernel` crate's macros, each
/// module would have its own copy of the lock's name, and lockdep warns about that.
#[macro_export]
macro_rules! new_shared {
    ($type:ident($($inner:expr)?), $name:literal) => {{
        static NAME: &::kernel::str::CStr = ::kernel::c_str!($name);
        $type::new($($inner,)? NAME, ::kernel::static_lock_class!())
    }};
}

/// A spin lock that disables softirqs while it is held. It must not be used in a hard interrupt.
pub type SpinLockBh<T> = Lock<T, BottomHalfBackend>;

/// The guard of a [`SpinLockBh`].
pub type SpinLockBhGuard<'a, T> = Guard<'a, T, BottomHalfBackend>;

/// `spin_lock_bh` as a [`Backend`].
pub struct BottomHalfBackend;

// SAFETY: A `spinlock_t` gives mutual exclusion.
unsafe impl Backend for BottomHalfBackend {
    type State = sys::spinlock_t;
    type GuardState = ();

    unsafe fn init(ptr: *mut Self::State, name: *const c_char, key: *mut sys::lock_class_key) {
        // SAFETY: The caller passes a writable lock, and a name and key that outlive it.
        unsafe { sys::__spin_lock_init(ptr, name, key) }
    }

    #[inline]
    unsafe fn lock(ptr: *mut Self::State) {
        // SAFETY: The caller passes an initialised lock.
        unsafe { sys::spin_lock_bh(ptr) }
    }

    #[inline]
    unsafe fn try_lock(ptr: *mut Self::State) -> Option<()> {
        // SAFETY: The caller passes an initialised lock.
        unsafe { sys::spin_trylock_bh(ptr) }.then_some(())
    }

    #[inline]
    unsafe fn unlock(ptr: *mut Self::State, _state: &()) {
        // SAFETY: The caller holds the lock.
        unsafe { sys::spin_unlock_bh(ptr) }
    }

    #[inline]
    unsafe fn assert_is_held(ptr: *mut Self::State) {
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: The caller passes an initialised lock.
            unsafe { sys::spin_assert_is_held(ptr) }
        }
    }
}

/// Whether the caller must not sleep. A plain spin lock is detected only on a preemptible kernel.
#[inline]
pub fn in_atomic_context() -> bool {
    // SAFETY: The function only reads this CPU's state.
    unsafe { sys::in_atomic_context() }
}

/// Whether the caller may take a [`SpinLockBh`]: interrupts are on, and this is not a hard
/// interrupt.
#[inline]
pub fn may_lock_bh() -> bool {
    // SAFETY: The function only reads this CPU's state.
    unsafe { sys::may_lock_bh() }
}

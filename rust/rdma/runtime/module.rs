// SPDX-License-Identifier: GPL-2.0

//! The reference count of `rust_rdma.ko`.

use kernel::{
    sync::atomic::{Atomic, Relaxed},
    ThisModule,
};
use rdma_sys as sys;

static THIS_MODULE: Atomic<*mut kernel::bindings::module> = Atomic::new(core::ptr::null_mut());

/// Records which module [`stay_loaded`] holds.
pub(crate) fn set_this_module(module: &'static ThisModule) {
    THIS_MODULE.store(module.as_ptr(), Relaxed);
}

/// Keeps this module and the support module loaded for ever, since a leaked object points into them.
pub(crate) fn stay_loaded() {
    // SAFETY: Objects are released only while a module that uses this one is loaded or still unloading,
    // so this one is not going.
    unsafe { sys::__module_get(THIS_MODULE.load(Relaxed)) };
}

// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for kernel facilities that Tandem needs and the `kernel` crate lacks.
//!
//! [`block`] and [`pages`] are for any module, and keep the library's safety guarantee. Each of the
//! other wrappers will be removed when the `kernel` crate gains an equivalent, so modules outside
//! this project should not depend on them.
//!
//! As with the `kernel` crate's own registrations, a module must drop every worker, sysfs directory
//! and character device before it unloads.

use kernel::prelude::*;

pub mod block;
pub mod chardev;
pub mod compat;
pub mod gauge;
pub mod global;
pub mod key;
pub mod lock;
pub mod memcg;
pub mod netns;
pub mod pages;
pub mod param;
pub mod random;
pub mod ratelimit;
pub mod socket;
pub mod sysfs;
pub mod task;
pub mod text;
pub mod trace;
pub mod usercopy;
pub mod worker;

module! {
    type: Support,
    name: "rust_rdma_support",
    description: "Bindings and kernel wrappers for the Rust RDMA modules",
    license: "GPL",
}

struct Support;

impl kernel::Module for Support {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        // SAFETY: Each lock is initialised only here, and no other module can use this crate before
        // `init` returns.
        unsafe {
            chardev::NODES.init();
            global::GLOBALS.init();
        }
        // SAFETY: It is called once, and `drop` undoes it.
        kernel::error::to_result(unsafe { rdma_sys::disks_init() })?;
        Ok(Self)
    }
}

impl Drop for Support {
    fn drop(&mut self) {
        // SAFETY: `init` has succeeded.
        unsafe { rdma_sys::disks_exit() };
    }
}

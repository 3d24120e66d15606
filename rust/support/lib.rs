// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers for what Tandem needs and the `kernel` crate lacks. Each can go when the kernel
//! gains its own, so modules outside this project should not depend on them.
//!
//! As with the `kernel` crate's own registrations, a module must drop these values before it unloads.

use kernel::prelude::*;

pub mod chardev;
pub mod global;
pub mod lock;
pub mod netns;
pub mod param;
pub mod random;
pub mod ratelimit;
pub mod sysfs;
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
        // SAFETY: This is the only call, and no other module can use this one yet.
        unsafe {
            chardev::NODES.init();
            global::GLOBALS.init();
        }
        Ok(Self)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Safe kernel RDMA: `ib_core`, `ib_cm` and `ib_sa` for reliable-connected queue pairs.
//!
//! A module registers a [`Client`] and is given each [`Device`]. It resolves a [`Path`] from a
//! [`Port`], makes a [`qp::QueuePair`] with a [`qp::Handler`] for its messages, and connects it
//! with [`cm::Connection::connect`] or [`cm::Request::accept`]. `samples/rdma_echo.rs` does all that.
//!
//! # Lifetimes
//!
//! Every handle belongs to its [`Device`]. When the device is removed, or the client's module
//! unloads, the library destroys what the handles stand for, also leaked ones, and from then on they
//! fail with [`Cause::Revoked`] (`ENODEV`). A device or any handle may be lent to another module.
//! If that unloads while something that it made or connected is left, the lender's client loses the
//! device. The kernel's own work items know nothing of unloading, so use [`work::Work`].
//!
//! Dropping a handle never sleeps and is allowed anywhere, also in its own callback: it queues the
//! teardown, and callbacks can continue until that has run. `close()` drops and then waits, so do not
//! call it under a lock that your callbacks take. Inside a callback it only drops.
//!
//! # Contexts
//!
//! The callbacks of [`ClientHandler`] and [`cm::ListenHandler`] may sleep, and run one at a time for
//! each device. Those of [`qp::Handler`] and [`cm::Handler`] hold their queue pair's spin lock, so they
//! get `&mut self` and must not sleep. As in the `kernel` crate, nothing checks that: a handler that
//! sleeps is outside the library's safety guarantee.
//!
//! A call into the library that would sleep fails with [`Cause::AtomicContext`] in such a handler, in
//! an interrupt, with interrupts off and, on a preemptible kernel, under any spin lock. With interrupts
//! off, so does a call that reaches a queue pair or a region.
//!
//! C headers: [`include/rdma/`](srctree/include/rdma/)

use kernel::prelude::*;

/// Implements `Display`, and the kernel's trait of that name, which `pr_info!` wants.
macro_rules! display {
    ($(<$($generic:ident),*>)? for $type:ty, |$value:ident, $f:ident| $body:expr) => {
        impl$(<$($generic),*>)? core::fmt::Display for $type {
            fn fmt(&self, $f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                let $value = self;
                $body
            }
        }

        impl$(<$($generic),*>)? kernel::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Text for an [`Error`]. Generic and inline code is compiled into the module that calls it, and so
/// would a plain literal be. An error can outlive that module; a `static` stays here.
macro_rules! phrase {
    ($text:literal) => {{
        static TEXT: &str = $text;
        $crate::error::Phrase(&TEXT)
    }};
}

/// A [`Cause::Mismatch`] whose text is a `phrase!`.
macro_rules! mismatch {
    ($text:literal) => {
        $crate::Cause::Mismatch(phrase!($text).0)
    };
}

mod client;
pub mod cm;
mod codes;
mod device;
mod dma;
mod error;
mod gid;
mod library;
pub mod memory;
mod netdev;
mod path;
mod pd;
mod port;
pub mod qp;
mod scope;
mod units;
pub mod work;

pub use client::{Client, ClientHandler};
pub use codes::{CompletionStatus, Event, RejectReason};
pub use device::{Device, Limits};
pub use error::{Cause, Error, Result};
pub use gid::GidEntry;
pub use netdev::Netdev;
pub use path::{Path, PathOptions, PathQuery};
pub use pd::ProtectionDomain;
pub use port::{LinkLayer, Port, PortStatus};
pub use rdma_address::{split_zone, Address, Gid, Guid, Lid, PKey, ParseError, Subnet};
pub use rdma_support::{param::TextParam, text::Text, text_params};
pub use units::{Access, AckTimeout, Mtu, Psn, Qpn, RetryCount, RnrTimer, ServiceLevel};

module! {
    type: library::Module,
    name: "rust_rdma",
    description: "Safe Rust abstractions for ib_core, ib_cm and ib_sa",
    license: "GPL",
}

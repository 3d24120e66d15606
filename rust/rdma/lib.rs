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

use kernel::{
    new_mutex,
    prelude::*,
    str::CString,
    sync::{Arc, Mutex},
};
use rdma_support::worker::Waker;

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
        $crate::runtime::Phrase(&TEXT)
    }};
}

/// A [`Cause::Mismatch`] whose text is a `phrase!`.
macro_rules! mismatch {
    ($text:literal) => {
        $crate::runtime::Cause::Mismatch(phrase!($text).0)
    };
}

mod client;
pub mod cm;
mod device;
pub mod memory;
mod path;
pub mod qp;
mod runtime;

pub use client::{Client, ClientHandler};
pub use device::{Device, GidEntry, Limits, LinkLayer, Netdev, Port, PortStatus};
pub use memory::pd::ProtectionDomain;
pub use path::{Path, PathOptions, PathQuery};
pub use rdma_address::{split_zone, Address, Gid, Guid, Lid, PKey, ParseError, Subnet};
pub use rdma_support::{param::TextParam, text::Text, text_params};
pub use runtime::{
    work, Access, AckTimeout, Cause, CompletionStatus, Error, Event, Mtu, Psn, Qpn, RejectReason,
    Result, RetryCount, RnrTimer, ServiceLevel,
};

/// Owns the library's statics. Fields drop in order: the reaper uses the others.
struct Module {
    _reaper: client::Reaper,
    _clients: Pin<KBox<client::Clients>>,
    _ids: Pin<KBox<cm::IdTable>>,
    _owner_names: Pin<KBox<Mutex<KVec<CString>>>>,
    _sa: Pin<KBox<path::SaClient>>,
    _devices: Pin<KBox<Mutex<KVec<Arc<client::BoundDevice>>>>>,
    _workers: Pin<KBox<Mutex<KVec<Waker>>>>,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> kernel::error::Result<Self> {
        runtime::set_this_module(module);
        let workers = runtime::WORKERS.init(new_mutex!(KVec::new(), "rdma::WORKERS"))?;
        let devices = client::DEVICES.init(new_mutex!(KVec::new(), "rdma::DEVICES"))?;
        let sa = path::SA_CLIENT.init(path::SaClient::new())?;
        let owner_names = memory::OWNER_NAMES.init(new_mutex!(KVec::new(), "rdma::OWNER_NAMES"))?;
        let ids = cm::ID_TABLE.init(cm::IdTable::new())?;
        let worker = rdma_support::new_worker!("rdma::clients")?;
        let clients = client::CLIENTS.init(client::Clients::new(worker.waker()))?;
        Ok(Self {
            _reaper: client::Reaper::new(runtime::CallbackWorker::new(worker)?)?,
            _clients: clients,
            _ids: ids,
            _owner_names: owner_names,
            _sa: sa,
            _devices: devices,
            _workers: workers,
        })
    }
}

module! {
    type: Module,
    name: "rust_rdma",
    description: "Safe Rust abstractions for ib_core, ib_cm and ib_sa",
    license: "GPL",
}

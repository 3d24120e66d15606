// SPDX-License-Identifier: GPL-2.0

//! Safe kernel RDMA: `ib_core`, `ib_cm`, `rdma_cm` and `ib_sa`, for reliable connected (RC) queue pairs.
//!
//! A module that connects to a peer takes these steps:
//!
//! - It registers a [`Client`], and is given each [`Device`].
//! - It resolves a [`Path`] from one of the device's [`Port`]s to the peer.
//! - It creates a [`qp::QueuePair`] (QP) in a [`ProtectionDomain`] (PD), with a [`qp::Handler`]
//!   that receives the messages.
//! - It connects the QP with [`cm::Connection::connect`]. The peer listens with a [`cm::Listener`],
//!   and answers with [`cm::Request::accept`].
//!
//! [`memory`] adds RDMA READ and WRITE, and [`work`] has work items and timers.
//!
//! A storage protocol takes two other parts: an [`io::Queue`] transfers pages of the caller's own, and
//! [`cma`] connects by IP address through `rdma_cm`, on iWARP too. [`block`] gives such pages to a disk.
//!
//! # Examples
//!
//! A client that sends one message to the server of `samples/rdma_echo.rs`, and logs the reply:
//!
//! ```
//! use kernel::{new_mutex, prelude::*, sync::Mutex};
//! use rdma::{
//!     cm::{self, Connection, ServiceId},
//!     qp::{self, QueuePair, SendQueue},
//!     Address, Client, ClientHandler, Device, Path, PathOptions, Port, ProtectionDomain,
//! };
//!
//! struct Hello;
//!
//! impl qp::Handler for Hello {
//!     fn ready(&mut self, send: &mut SendQueue<'_>) {
//!         if let Err(error) = send.send(b"hello") {
//!             pr_err!("{}\n", error);
//!         }
//!     }
//!
//!     fn received(&mut self, _send: &mut SendQueue<'_>, message: &[u8]) {
//!         pr_info!("the server sent {} bytes\n", message.len());
//!     }
//! }
//!
//! impl cm::Handler for Hello {}
//!
//! fn connect(port: &Port, server: Address) -> rdma::Result<Connection<Hello>> {
//!     let path = Path::resolve(port, server, PathOptions::default())?;
//!     let pd = ProtectionDomain::new(port.device())?;
//!     // Room for 4 sends and 4 receives, of up to 64 bytes each.
//!     let qp = QueuePair::new(&pd, port, qp::Config::new(4, 4, 64), Hello)?;
//!     Connection::connect(qp, &path, ServiceId::from_port(7), &[])
//! }
//!
//! struct Devices {
//!     server: Address,
//!     connection: Pin<KBox<Mutex<Option<Connection<Hello>>>>>,
//! }
//!
//! impl ClientHandler for Devices {
//!     fn added(&self, device: Device) {
//!         let Some(port) = device.ports().find(|port| port.leads_to(self.server) == Ok(true)) else {
//!             return;
//!         };
//!         match connect(&port, self.server) {
//!             // Dropping the connection would close it.
//!             Ok(connection) => *self.connection.lock() = Some(connection),
//!             Err(error) => pr_err!("{}: {}\n", port, error),
//!         }
//!     }
//! }
//!
//! /// Call this from the module's `init`, and keep the result until the module unloads.
//! fn start(module: &'static ThisModule, server: Address) -> Result<Client> {
//!     let connection = KBox::pin_init(new_mutex!(None), GFP_KERNEL)?;
//!     Ok(Client::register(module, c"hello", Devices { server, connection })?)
//! }
//! ```
//!
//! # Lifetimes
//!
//! The library owns every kernel object, and values such as a QP or a PD are handles to them. When
//! a device is removed, or the client's module unloads, the library destroys the device's objects,
//! even those whose handles were leaked. This is called *revocation*. From then on the handles fail
//! with [`Cause::Revoked`] (`ENODEV`).
//!
//! A module may share a device or any handle with another module. If that other module unloads
//! while an object that it created or connected still exists, the device is revoked for the client
//! that shared it. The `kernel` crate's work items are not cancelled when a module unloads, so use
//! [`work::Work`] instead.
//!
//! Dropping a handle never sleeps and is allowed anywhere, even in the object's own callback. It
//! only queues the teardown, so callbacks can still arrive until the teardown has run. `close()`
//! drops the handle and then waits for the teardown, so do not call it under a lock that your
//! callbacks take. Inside a callback, `close()` does not wait.
//!
//! # Contexts
//!
//! The callbacks of [`ClientHandler`] and [`cm::ListenHandler`] may sleep, and run one at a time
//! for each device. The callbacks of [`qp::Handler`] and [`cm::Handler`] run under their QP's spin
//! lock, so they get `&mut self` and must not sleep. As in the `kernel` crate, nothing enforces
//! this rule: a handler that sleeps is outside the library's safety guarantee. The callbacks of
//! [`io::Handler`] and [`cma::ListenHandler`] may sleep, and run one at a time for each queue or listener.
//!
//! The library does check its own calls. A call that may sleep fails with [`Cause::AtomicContext`]
//! in a QP's handler, in an interrupt, with interrupts off and, on a preemptible kernel, under any
//! spin lock. A call that takes the lock of a QP or a region fails in the same way if interrupts
//! are off.
//!
//! On `PREEMPT_RT`, a call or a drop that works "in any context" follows the rules of a `spinlock_t`:
//! it is not allowed in a hard interrupt, under a raw spin lock or with preemption off.
//!
//! # Errors
//!
//! An [`Error`] holds the step that failed and a [`Cause`]. It prints as one line that says what to
//! try, and `?` converts it to the kernel's error type. Each fallible function lists its causes.
//!
//! C headers: [`include/rdma/`](srctree/include/rdma/)

use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    str::CString,
    sync::{Arc, Mutex},
};
use rdma_support::worker::WorkId;

#[macro_use]
mod runtime;

mod client;
pub mod cm;
pub mod cma;
mod device;
pub mod io;
pub mod memory;
mod path;
pub mod qp;
mod queue;

pub use client::{Client, ClientHandler};
pub use device::{Device, GidEntry, Limits, LinkLayer, Netdev, Port, PortStatus};
pub use memory::pd::ProtectionDomain;
pub use path::{Path, PathOptions, PathQuery};
pub use rdma_address::{split_zone, Address, Gid, Guid, Lid, PKey, ParseError, Subnet};
pub use rdma_support::{block, compat::errno, param::TextParam, text::Text, text_params};
pub use runtime::{
    work, Access, AckTimeout, Cause, CompletionStatus, Error, Event, Mtu, Psn, Qpn, RejectReason,
    Result, RetryCount, RnrTimer, ServiceLevel,
};

/// Owns the library's statics. Fields drop in order: the reaper uses the others.
struct Module {
    _reaper: client::Reaper,
    _clients: Pin<KBox<client::Clients>>,
    _parked: cma::Janitor,
    _reclaim: Pin<KBox<runtime::ReclaimQueue>>,
    _ids: Pin<KBox<cm::IdTable>>,
    _owner_names: Pin<KBox<Mutex<KVec<CString>>>>,
    _sa: Pin<KBox<path::SaClient>>,
    _devices: Pin<KBox<Mutex<KVec<Arc<client::BoundDevice>>>>>,
    _workers: Pin<KBox<Mutex<RBTree<WorkId, ()>>>>,
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> kernel::error::Result<Self> {
        runtime::set_this_module(module);
        let workers = runtime::WORKERS.init(new_mutex!(RBTree::new(), "rdma::WORKERS"))?;
        let devices = client::DEVICES.init(new_mutex!(KVec::new(), "rdma::DEVICES"))?;
        let sa = path::SA_CLIENT.init(path::SaClient::new())?;
        let owner_names = memory::OWNER_NAMES.init(new_mutex!(KVec::new(), "rdma::OWNER_NAMES"))?;
        let ids = cm::ID_TABLE.init(cm::IdTable::new())?;
        let reclaim = runtime::RECLAIM_QUEUE.init(runtime::ReclaimQueue::new()?)?;
        let parked = cma::Janitor::new()?;
        let worker = rdma_support::new_worker!("rdma::clients")?;
        let clients = client::CLIENTS.init(client::Clients::new(worker.waker()))?;
        Ok(Self {
            _reaper: client::Reaper::new(runtime::CallbackWorker::new(worker)?)?,
            _clients: clients,
            _parked: parked,
            _reclaim: reclaim,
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
    description: "Safe Rust abstractions for ib_core, ib_cm, rdma_cm and ib_sa",
    license: "GPL",
}

// SPDX-License-Identifier: GPL-2.0

//! `rdma_cm`: connections by IP address and port, on InfiniBand, RoCE and iWARP.
//!
//! One end resolves a [`Route`] and calls [`Route::connect`]. The other has a [`Listener`], and answers
//! each [`Request`]. `rdma_cm` chooses the device, so both start from the [`crate::Client`], and learn
//! the [`crate::Port`] on which to create their queue. That is an [`io::Queue`] or a [`qp::QueuePair`].
//!
//! On InfiniBand the addresses are those of IPoIB. Only the initial network namespace is served. For
//! LIDs, GUIDs and path migration, use [`crate::cm`].
//!
//! # Examples
//!
//! ```
//! use core::net::SocketAddr;
//! use kernel::prelude::*;
//! use rdma::cma::{Connection, ConnectionId, ListenHandler, Listener, Request, Route};
//! use rdma::qp::{self, QueuePair, SendQueue};
//! use rdma::{Client, Port, ProtectionDomain};
//!
//! struct Printer;
//!
//! impl qp::Handler for Printer {
//!     fn received(&mut self, _send: &mut SendQueue<'_>, message: &[u8]) {
//!         pr_info!("received {} bytes\n", message.len());
//!     }
//! }
//!
//! type Queue = QueuePair<Printer, qp::Init>;
//!
//! fn new_qp(port: &Port) -> rdma::Result<Queue> {
//!     QueuePair::new(&ProtectionDomain::new(port.device())?, port, qp::Config::new(4, 4, 256), Printer)
//! }
//!
//! fn connect(client: &Client, server: SocketAddr) -> rdma::Result<Connection<Queue>> {
//!     let route = Route::resolve(client, None, server)?;
//!     let qp = new_qp(route.port())?;
//!     let connection = route.connect(qp, &[], &mut [])?;
//!     if let Some(qp) = connection.queue_pair()? {
//!         qp.send_with(|_, send| send.send(b"hello"))??;
//!     }
//!     Ok(connection)
//! }
//!
//! /// Serves one peer at a time.
//! struct Server(Option<Connection<Queue>>);
//!
//! impl ListenHandler for Server {
//!     fn request(&mut self, request: Request) {
//!         if self.0.is_none() {
//!             let accepted = new_qp(request.port()).and_then(|qp| request.accept(qp, &[]));
//!             self.0 = accepted.inspect_err(|error| pr_warn!("{}\n", error)).ok();
//!         }
//!     }
//!
//!     fn ended(&mut self, id: ConnectionId, _reason: rdma::Error) {
//!         self.0.take_if(|connection| connection.id() == id);
//!     }
//! }
//!
//! fn listen(client: &Client, address: SocketAddr) -> rdma::Result<Listener> {
//!     Listener::new(client, address, Server(None))
//! }
//! ```
//!
//! C header: [`include/rdma/rdma_cm.h`](srctree/include/rdma/rdma_cm.h)

use crate::{io, qp, queue::Managed};
use rdma_sys as sys;

mod caller;
mod connection;
mod id;
mod janitor;
mod listener;
mod nudge;
mod request;
mod route;
mod watch;

pub(crate) use caller::Caller;
pub use connection::{Connection, ConnectionId};
pub(crate) use janitor::Janitor;
pub use listener::{ListenHandler, Listener};
pub use request::Request;
pub use route::Route;

/// Bytes of private data in a request. `rdma_cm`'s own header takes the rest of a REQ.
pub const REQUEST_PRIVATE_DATA: usize = 56;
/// Bytes of private data in an acceptance.
pub const ACCEPT_PRIVATE_DATA: usize = sys::IB_CM_REP_PRIVATE_DATA_SIZE as usize;
/// Bytes of private data in a rejection.
pub const REJECT_PRIVATE_DATA: usize = sys::IB_CM_REJ_PRIVATE_DATA_SIZE as usize;

/// A queue that has not been connected yet.
#[expect(private_bounds)] // That seals it.
pub trait Connectable: Managed {}

impl<H: io::Handler> Connectable for io::Queue<H> {}
impl<H: qp::Handler> Connectable for qp::QueuePair<H, qp::Init> {}

// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand connection manager, on InfiniBand and RoCE.
//!
//! One end calls [`Connection::connect`]; the other has a [`Listener`] and answers each [`Request`].
//! The library exchanges REQ, REP and RTU, moves the queue pairs through their states, and then calls
//! [`qp::Handler::ready`] on each end. When a connection ends, or the handshake fails,
//! [`qp::Handler::closed`] gives the reason.
//!
//! Private data is padded with zeros: the CM does not transmit its length.
//!
//! # Examples
//!
//! A client that connects and sends one message, and a server that accepts one connection at a time.
//!
//! ```rust
//! use kernel::prelude::*;
//! use rdma::cm::{self, Connection, ListenHandler, Listener, Request, ServiceId};
//! use rdma::qp::{self, QueuePair, SendQueue};
//! use rdma::{Device, Path, Port, ProtectionDomain, Qpn};
//!
//! const SERVICE: ServiceId = ServiceId::from_port(7000);
//!
//! struct Printer;
//!
//! impl qp::Handler for Printer {
//!     fn received(&mut self, _send: &mut SendQueue<'_>, message: &[u8]) {
//!         pr_info!("received {} bytes\n", message.len());
//!     }
//! }
//!
//! impl cm::Handler for Printer {}
//!
//! fn new_qp(port: &Port) -> rdma::Result<QueuePair<Printer, qp::Init>> {
//!     let pd = ProtectionDomain::new(port.device())?;
//!     QueuePair::new(&pd, port, qp::Config::new(4, 4, 256), Printer)
//! }
//!
//! /// The connection lasts until the caller drops it.
//! fn connect(path: &Path) -> rdma::Result<Connection<Printer>> {
//!     let connection = Connection::connect(new_qp(path.port())?, path, SERVICE, &[])?;
//!     connection.wait()?.send_with(|_, send| send.send(b"hello"))??;
//!     Ok(connection)
//! }
//!
//! struct Server(Option<Connection<Printer>>);
//!
//! impl ListenHandler for Server {
//!     fn request(&mut self, request: Request) {
//!         // Dropping a request rejects it.
//!         if self.0.is_none() {
//!             let accepted = new_qp(request.path().port()).and_then(|qp| request.accept(qp, &[]));
//!             self.0 = accepted.inspect_err(|error| pr_warn!("{}\n", error)).ok();
//!         }
//!     }
//!
//!     fn ended(&mut self, _number: Qpn, _reason: rdma::Error) {
//!         self.0 = None;
//!     }
//! }
//!
//! fn listen(device: &Device) -> rdma::Result<Listener> {
//!     Listener::new(device, SERVICE, Server(None))
//! }
//! ```
//!
//! C header: [`include/rdma/ib_cm.h`](srctree/include/rdma/ib_cm.h)

use crate::qp;
use rdma_sys as sys;

mod connection;
mod events;
mod id;
mod ip;
mod listener;
mod request;

pub use crate::runtime::ServiceId;
pub use connection::Connection;
pub(crate) use id::{IdTable, ID_TABLE};
pub use ip::IpHeader;
pub use listener::{ListenHandler, Listener};
pub use request::Request;

/// Bytes of private data in a REQ.
pub const REQ_PRIVATE_DATA: usize = sys::IB_CM_REQ_PRIVATE_DATA_SIZE as usize;
/// Bytes of private data in a REP.
pub const REP_PRIVATE_DATA: usize = sys::IB_CM_REP_PRIVATE_DATA_SIZE as usize;
/// Bytes of private data in a REJ.
pub const REJ_PRIVATE_DATA: usize = sys::IB_CM_REJ_PRIVATE_DATA_SIZE as usize;

/// Handles the peer's answer to our REQ. Like those of [`qp::Handler`], the calls must not sleep.
pub trait Handler: qp::Handler {
    /// The listener has accepted our request with a REP.
    ///
    /// # Errors
    ///
    /// Return any error to reject the REP. [`qp::Handler::closed`] then gets
    /// [`Cause::Refused`](crate::Cause::Refused).
    fn replied(&mut self, _private_data: &[u8; REP_PRIVATE_DATA]) -> kernel::error::Result {
        Ok(())
    }

    /// The peer's program has rejected the connection with a REJ. [`qp::Handler::closed`] follows.
    fn rejected(&mut self, _private_data: &[u8; REJ_PRIVATE_DATA]) {}
}

// SPDX-License-Identifier: GPL-2.0

//! The InfiniBand connection manager, on InfiniBand and RoCE.
//!
//! One end calls [`Connection::connect`]; the other has a [`Listener`] and answers each [`Request`].
//! The library exchanges REQ, REP and RTU, moves the queue pairs through their states, and then calls
//! [`qp::Handler::ready`] on each end. However a connection ends, or fails to begin,
//! [`qp::Handler::closed`] gives the reason.
//!
//! Private data is padded with zeros: the CM does not transmit its length.
//!
//! C header: [`include/rdma/ib_cm.h`](srctree/include/rdma/ib_cm.h)

use crate::qp;
use rdma_sys as sys;

mod connection;
mod id;
mod ip;
mod link;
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

/// Sees the peer's part of the handshake. Like those of [`qp::Handler`], the calls must not sleep.
pub trait Handler: qp::Handler {
    /// The listener accepted our request. An error refuses the connection after all.
    fn replied(&mut self, _private_data: &[u8; REP_PRIVATE_DATA]) -> kernel::error::Result {
        Ok(())
    }

    /// The peer's program refused. [`qp::Handler::closed`] follows.
    fn rejected(&mut self, _private_data: &[u8; REJ_PRIVATE_DATA]) {}
}

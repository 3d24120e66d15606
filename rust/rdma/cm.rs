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

pub use connection::Connection;
pub(crate) use id::IdTable;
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

/// What a listener listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceId(u64);

impl ServiceId {
    /// Takes any ID but those that start with the byte 0x02, which the CM assigns itself.
    pub const fn new(id: u64) -> Option<Self> {
        match id >> 56 {
            0x02 => None,
            _ => Some(Self(id)),
        }
    }

    /// The ID that `rdma_cm` uses for a port number, so that the two cannot collide unnoticed.
    pub const fn from_port(port: u16) -> Self {
        Self(0x0106_0000 + port as u64)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

display!(for ServiceId, |service, f| write!(f, "{:#x}", service.0));

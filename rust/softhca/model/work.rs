// SPDX-License-Identifier: GPL-2.0

//! Work requests.

use crate::bus::Bus;
use crate::completion::{Source, Success, WcOpcode};
use crate::memory::Registration;
use crate::path::Address;
use crate::sge::{Payload, SgeList};
use softhca_wire::{Atomic, AtomicOp, SendExtension};

/// The peer's memory that an RDMA READ or WRITE accesses.
#[derive(Clone, Copy)]
pub struct RemoteAddress {
    /// The address of the first byte.
    pub address: u64,
    /// The R_Key.
    pub key: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The contents of the address handle.
    pub address: Address,
    /// The remote QP number.
    pub qp: u32,
    /// The remote Q_Key. If its top bit is set, the sending QP's Q_Key is used instead.
    pub qkey: u32,
    /// Only QP1 uses this. Other QPs have a fixed P_Key.
    pub pkey_index: u16,
}

/// The opcode of a send work request, with its arguments.
#[derive(Clone, Copy)]
pub enum SendOp {
    /// A SEND on a connection.
    Send(SendExtension),
    /// An RDMA WRITE, with optional immediate data.
    Write(RemoteAddress, Option<u32>),
    /// An RDMA READ.
    Read(RemoteAddress),
    /// An atomic. The word's earlier value goes to the payload, in the CPU's byte order.
    Atomic(Atomic),
    /// A fast registration.
    Register(Registration),
    /// A local invalidation of this key.
    Invalidate(u32),
    /// A SEND on a datagram QP, with optional immediate data.
    Datagram(Destination, Option<u32>),
}

impl SendOp {
    /// Whether the responder answers with data, and not just with an acknowledgement.
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(_))
    }
}

/// A work request for the send queue.
pub struct SendRequest<B: Bus> {
    /// The consumer's ID, which the completion repeats.
    pub id: u64,
    /// What to do.
    pub op: SendOp,
    /// The data to send, or the destination of a READ or an atomic.
    pub payload: Payload<B>,
    /// Generate a completion even on success.
    pub signaled: bool,
    /// Ask for a solicited event at the receiver.
    pub solicited: bool,
    /// Do not start until all earlier READs and atomics have completed.
    pub fenced: bool,
}

/// A work request for a receive queue or an SRQ.
pub struct ReceiveRequest<B: Bus> {
    /// The consumer's ID, which the completion repeats.
    pub id: u64,
    /// Where the message goes.
    pub buffers: SgeList<B>,
}

impl<B: Bus> SendRequest<B> {
    /// What this request's completion reports on success.
    pub(crate) fn success(&self) -> Success {
        Success {
            opcode: match self.op {
                SendOp::Send(_) | SendOp::Datagram(..) => WcOpcode::Send,
                SendOp::Write(..) => WcOpcode::Write,
                SendOp::Read(_) => WcOpcode::Read,
                SendOp::Atomic(atomic) => match atomic.op {
                    AtomicOp::CompareSwap { .. } => WcOpcode::CompareSwap,
                    AtomicOp::FetchAdd(_) => WcOpcode::FetchAdd,
                },
                SendOp::Register(_) => WcOpcode::Register,
                SendOp::Invalidate(_) => WcOpcode::Invalidate,
            },
            len: self.payload.bytes(),
            extension: SendExtension::None,
            source: Source::default(),
            solicited: false,
        }
    }
}

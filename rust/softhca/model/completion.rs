// SPDX-License-Identifier: GPL-2.0

//! Work completions.

use crate::error::Denied;
use softhca_wire::{Lid, SendExtension};

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcError {
    /// The message is too long for the receive buffer, the MTU or the adapter, or an atomic's buffer
    /// is not 8 bytes long.
    LocalLength,
    /// The QP cannot execute such a request.
    LocalOperation,
    /// An SGE has a wrong key, PD, range or access right.
    LocalProtection,
    /// The QP entered an error state before the request completed.
    Flushed,
    /// A fast registration or a local invalidation failed.
    MemoryManagement,
    /// A response does not fit the READ or the atomic.
    BadResponse,
    /// The responder found the opcode, the length or a key to invalidate wrong.
    RemoteInvalidRequest,
    /// The responder denied access to its memory.
    RemoteAccess,
    /// The responder's receive request was faulty.
    RemoteOperation,
    /// No acknowledgement came within the retry count.
    RetriesExceeded,
    /// The responder posted no receive within the RNR retry count.
    RnrRetriesExceeded,
}

impl From<Denied> for WcError {
    fn from(_: Denied) -> Self {
        Self::LocalProtection
    }
}

/// The kind of work request that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WcOpcode {
    /// A SEND, on a connection or as a datagram.
    Send,
    /// An RDMA WRITE.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare and swap.
    CompareSwap,
    /// An atomic fetch and add.
    FetchAdd,
    /// A fast registration.
    Register,
    /// A local invalidation.
    Invalidate,
    /// A receive that a SEND consumed.
    Receive,
    /// A receive that an RDMA WRITE with immediate data consumed.
    ReceiveWrite,
}

/// Who sent a received message, and how it arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    /// The sender's QP number.
    pub qp: u32,
    /// The SLID.
    pub lid: Lid,
    /// The packet's service level.
    pub service_level: u8,
    /// The low bits of the DLID, which select one of the port's LIDs.
    pub path_bits: u8,
    /// The index of the local P_Key that matched.
    pub pkey_index: u16,
    /// The number of the receiving port.
    pub port: u8,
    /// The receive buffer starts with a valid GRH.
    pub global: bool,
}

/// The fields of a completion that are valid only on success.
#[derive(Clone, Copy, Debug)]
pub struct Success {
    /// What completed.
    pub opcode: WcOpcode,
    /// The length of the message in bytes.
    pub len: usize,
    /// For a receive: the immediate data, or the key that was invalidated.
    pub extension: SendExtension,
    /// For a receive: the sender.
    pub source: Source,
    /// For a receive: the sender asked for a solicited event.
    pub solicited: bool,
}

/// The queue slots that polling a completion frees.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slots {
    /// The request's own slot, and the slots of the unsignalled requests before it.
    Send(usize),
    Receive,
    /// An SRQ's slot is free as soon as a QP takes its request.
    None,
}

/// A completion queue entry.
#[derive(Debug)]
pub struct Completion {
    /// The ID of the work request.
    pub id: u64,
    /// How the work request ended.
    pub result: Result<Success, WcError>,
    /// The ID of the QP.
    pub qp: u32,
    pub(crate) frees: Slots,
}

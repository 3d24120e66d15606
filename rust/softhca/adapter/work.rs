// SPDX-License-Identifier: GPL-2.0

//! Work requests, and the completions that answer them.

use super::limits::{MAX_INLINE, MAX_SGES};
use super::memory::Registration;
use super::path::Address;
use crate::edge::DmaBuffer;
use kernel::prelude::*;
use rdma_sys as c;
use softhca_wire::{Lid, Notice};

/// A scatter or gather entry. Under a fast-registered key only the buffer's bounds count.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sge {
    pub(crate) buffer: DmaBuffer,
    pub(crate) key: u32,
}

#[derive(Default)]
pub(crate) struct SgeList {
    entries: [Sge; MAX_SGES],
    count: usize,
}

impl SgeList {
    pub(crate) fn push(&mut self, sge: Sge) -> Result {
        *self.entries.get_mut(self.count).ok_or(EINVAL)? = sge;
        self.count += 1;
        Ok(())
    }

    pub(crate) fn entries(&self) -> &[Sge] {
        &self.entries[..self.count]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries().iter().map(|sge| sge.buffer.len()).sum()
    }
}

pub(crate) enum Payload {
    Listed(SgeList),
    /// Copied when it was posted: the bytes, and how many of them count.
    Inline([u8; MAX_INLINE], usize),
}

impl Payload {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Listed(list) => list.bytes(),
            Self::Inline(_, len) => *len,
        }
    }
}

/// Memory at the peer.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(crate) address: Address,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    /// Only QP1 takes this from the request.
    pub(crate) pkey_index: u16,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send(Notice),
    Write(Remote, Option<u32>),
    Read(Remote),
    Register(Registration),
    Invalidate(u32),
    Datagram(Destination, Option<u32>),
}

pub(crate) struct SendRequest {
    pub(crate) id: u64,
    pub(crate) action: Action,
    pub(crate) payload: Payload,
    pub(crate) signaled: bool,
    pub(crate) solicited: bool,
    pub(crate) fenced: bool,
}

pub(crate) struct ReceiveRequest {
    pub(crate) id: u64,
    pub(crate) buffers: SgeList,
}

/// Why a work request failed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Failure {
    LocalLength = c::IB_WC_LOC_LEN_ERR,
    LocalOperation = c::IB_WC_LOC_QP_OP_ERR,
    LocalProtection = c::IB_WC_LOC_PROT_ERR,
    Flushed = c::IB_WC_WR_FLUSH_ERR,
    MemoryManagement = c::IB_WC_MW_BIND_ERR,
    BadResponse = c::IB_WC_BAD_RESP_ERR,
    RemoteInvalidRequest = c::IB_WC_REM_INV_REQ_ERR,
    RemoteAccess = c::IB_WC_REM_ACCESS_ERR,
    RemoteOperation = c::IB_WC_REM_OP_ERR,
    RetriesExceeded = c::IB_WC_RETRY_EXC_ERR,
    RnrRetriesExceeded = c::IB_WC_RNR_RETRY_EXC_ERR,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Opcode {
    Send = c::IB_WC_SEND,
    Write = c::IB_WC_RDMA_WRITE,
    Read = c::IB_WC_RDMA_READ,
    Register = c::IB_WC_REG_MR,
    Invalidate = c::IB_WC_LOCAL_INV,
    Receive = c::IB_WC_RECV,
    ReceiveWrite = c::IB_WC_RECV_RDMA_WITH_IMM,
}

/// Who sent a message, and how it arrived.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    pub(crate) qp: u32,
    pub(crate) lid: Lid,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) pkey_index: u16,
    pub(crate) port: u8,
    pub(crate) global: bool,
}

/// What a successful completion reports.
#[derive(Clone, Copy)]
pub(crate) struct Success {
    pub(crate) opcode: Opcode,
    pub(crate) len: usize,
    pub(crate) notice: Notice,
    pub(crate) origin: Origin,
    pub(crate) solicited: bool,
}

impl SendRequest {
    pub(crate) fn success(&self) -> Success {
        Success {
            opcode: match self.action {
                Action::Send(_) | Action::Datagram(..) => Opcode::Send,
                Action::Write(..) => Opcode::Write,
                Action::Read(_) => Opcode::Read,
                Action::Register(_) => Opcode::Register,
                Action::Invalidate(_) => Opcode::Invalidate,
            },
            len: self.payload.bytes(),
            notice: Notice::None,
            origin: Origin::default(),
            solicited: false,
        }
    }
}

/// The queue slots that polling a completion frees.
#[derive(Clone, Copy)]
pub(crate) enum Slots {
    /// The request's own, and those of the unsignalled ones before it.
    Send(usize),
    Receive,
}

pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) qp: u32,
    pub(crate) frees: Slots,
    pub(crate) outcome: Result<Success, Failure>,
}

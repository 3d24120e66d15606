// SPDX-License-Identifier: GPL-2.0

//! Opcodes, each with the extension headers that it implies.

use crate::bytes::{Reader, Writer};
use crate::packet::Malformed;

/// A packet's position in its message, with the fields that only a first or last packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<Start = (), End = ()> {
    /// Present on a first or only packet.
    pub start: Option<Start>,
    /// Present on a last or only packet.
    pub end: Option<End>,
}

/// The extension header in the last packet of a SEND.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendExtension {
    /// No extension header.
    None,
    /// Immediate data.
    Immediate(u32),
    /// An R_Key that the receiver must invalidate (IETH).
    Invalidate(u32),
}

/// The RDMA extended transport header (RETH): memory at the responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRange {
    /// The address of the first byte.
    pub address: u64,
    /// The R_Key.
    pub key: u32,
    /// The length of the whole message.
    pub len: u32,
}

/// What an atomic request does to a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Replaces the word if it has a certain value.
    CompareSwap {
        /// The value that the word must have.
        compare: u64,
        /// The new value.
        swap: u64,
    },
    /// Adds this to the word, and wraps around.
    FetchAdd(u64),
}

/// The atomic extended transport header (AtomicETH), with the opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// The address of the word, which must be a multiple of [`Atomic::LEN`].
    pub address: u64,
    /// The R_Key.
    pub key: u32,
    /// The operation and its operands.
    pub op: AtomicOp,
}

/// Why a responder refuses a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// A packet is missing. The requester retransmits; every other code is fatal.
    Sequence = 0,
    /// The opcode or the length is wrong.
    InvalidRequest = 1,
    /// The key, the bounds or the rights are wrong.
    RemoteAccess = 2,
    /// The responder's own receive request is faulty.
    RemoteOperation = 3,
}

/// The syndrome in an ACK extended transport header (AETH).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Acknowledges all requests up to and including this PSN. End-to-end credits are not used.
    Ack,
    /// An RNR NAK: no receive is posted. The five bits encode how long to wait.
    ReceiverNotReady(u8),
    /// Acknowledges all requests before this PSN, and refuses the request with this PSN.
    Nak(Nak),
}

/// The datagram extended transport header (DETH), and any immediate data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// The Q_Key, which must equal that of the receiving QP.
    pub qkey: u32,
    /// The sender's QP number, of 24 bits.
    pub source_qp: u32,
    /// Immediate data.
    pub immediate: Option<u32>,
}

/// What a packet does. All but [`Operation::Datagram`] belong to a reliable connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A SEND.
    Send(Part<(), SendExtension>),
    /// An RDMA WRITE, which may end with immediate data.
    Write(Part<RemoteRange, Option<u32>>),
    /// An RDMA READ request.
    Read(RemoteRange),
    /// Data for an RDMA READ, and the message sequence number (MSN). A middle packet has no MSN: 0.
    ReadResponse(Part, u32),
    /// An acknowledgement, and the message sequence number.
    Acknowledge(Syndrome, u32),
    /// An atomic request.
    Atomic(Atomic),
    /// The value that an atomic request found, and the message sequence number.
    AtomicAcknowledge(u64, u32),
    /// A request with a reserved opcode. Its extension headers count as payload.
    Unsupported(u8),
    /// An unreliable datagram.
    Datagram(Datagram),
}

mod opcode {
    pub(super) const SEND_FIRST: u8 = 0x00;
    pub(super) const SEND_MIDDLE: u8 = 0x01;
    pub(super) const SEND_LAST: u8 = 0x02;
    pub(super) const SEND_LAST_IMMEDIATE: u8 = 0x03;
    pub(super) const SEND_ONLY: u8 = 0x04;
    pub(super) const SEND_ONLY_IMMEDIATE: u8 = 0x05;
    pub(super) const WRITE_FIRST: u8 = 0x06;
    pub(super) const WRITE_MIDDLE: u8 = 0x07;
    pub(super) const WRITE_LAST: u8 = 0x08;
    pub(super) const WRITE_LAST_IMMEDIATE: u8 = 0x09;
    pub(super) const WRITE_ONLY: u8 = 0x0a;
    pub(super) const WRITE_ONLY_IMMEDIATE: u8 = 0x0b;
    pub(super) const READ: u8 = 0x0c;
    pub(super) const RESPONSE_FIRST: u8 = 0x0d;
    pub(super) const RESPONSE_MIDDLE: u8 = 0x0e;
    pub(super) const RESPONSE_LAST: u8 = 0x0f;
    pub(super) const RESPONSE_ONLY: u8 = 0x10;
    pub(super) const ACKNOWLEDGE: u8 = 0x11;
    pub(super) const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
    pub(super) const COMPARE_SWAP: u8 = 0x13;
    pub(super) const FETCH_ADD: u8 = 0x14;
    pub(super) const SEND_LAST_INVALIDATE: u8 = 0x16;
    pub(super) const SEND_ONLY_INVALIDATE: u8 = 0x17;
    pub(super) const LAST_RELIABLE: u8 = 0x1f;
    pub(super) const DATAGRAM: u8 = 0x64;
    pub(super) const DATAGRAM_IMMEDIATE: u8 = 0x65;
}
use opcode::*;

impl RemoteRange {
    fn read(from: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            address: from.u64()?,
            key: from.u32()?,
            len: from.u32()?,
        })
    }

    fn write(&self, to: &mut Writer<'_>) {
        to.put(self.address.to_be_bytes());
        to.put(self.key.to_be_bytes());
        to.put(self.len.to_be_bytes());
    }
}

impl Atomic {
    /// The length of the word in bytes.
    pub const LEN: usize = 8;

    fn read(opcode: u8, from: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (address, key, operand, compare) = (from.u64()?, from.u32()?, from.u64()?, from.u64()?);
        let op = match opcode {
            FETCH_ADD => AtomicOp::FetchAdd(operand),
            _ => AtomicOp::CompareSwap {
                compare,
                swap: operand,
            },
        };
        Ok(Self { address, key, op })
    }

    fn write(&self, to: &mut Writer<'_>) {
        let (operand, compare) = match self.op {
            AtomicOp::CompareSwap { compare, swap } => (swap, compare),
            AtomicOp::FetchAdd(addend) => (addend, 0),
        };
        to.put(self.address.to_be_bytes());
        to.put(self.key.to_be_bytes());
        to.put(operand.to_be_bytes());
        to.put(compare.to_be_bytes());
    }
}

/// Reads the AETH of a response that carries data, which cannot be a NAK. Returns the MSN.
fn read_positive_acknowledgement(from: &mut Reader<'_>) -> Result<u32, Malformed> {
    let (syndrome, message) = from.u8_u24()?;
    match Syndrome::from_byte(syndrome)? {
        Syndrome::Ack => Ok(message),
        _ => Err(Malformed::Syndrome),
    }
}

impl Syndrome {
    fn from_byte(byte: u8) -> Result<Self, Malformed> {
        Ok(match ((byte >> 5) & 3, byte & 0x1f) {
            (0, _) => Self::Ack,
            (1, timer) => Self::ReceiverNotReady(timer),
            (3, 0) => Self::Nak(Nak::Sequence),
            (3, 1) => Self::Nak(Nak::InvalidRequest),
            (3, 2) => Self::Nak(Nak::RemoteAccess),
            (3, 3) => Self::Nak(Nak::RemoteOperation),
            _ => return Err(Malformed::Syndrome),
        })
    }

    fn to_byte(self) -> u8 {
        match self {
            Self::Ack => 0x1f,
            Self::ReceiverNotReady(timer) => 0x20 | (timer & 0x1f),
            Self::Nak(nak) => 0x60 | nak as u8,
        }
    }
}

impl Operation {
    pub(crate) fn read(opcode: u8, from: &mut Reader<'_>) -> Result<Self, Malformed> {
        let send = |first: bool, end| {
            let start = first.then_some(());
            Self::Send(Part { start, end })
        };
        let write = |start, end| Self::Write(Part { start, end });
        Ok(match opcode {
            SEND_FIRST | SEND_MIDDLE => send(opcode == SEND_FIRST, None),
            SEND_LAST | SEND_ONLY => send(opcode == SEND_ONLY, Some(SendExtension::None)),
            SEND_LAST_IMMEDIATE | SEND_ONLY_IMMEDIATE => send(
                opcode == SEND_ONLY_IMMEDIATE,
                Some(SendExtension::Immediate(from.u32()?)),
            ),
            SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE => send(
                opcode == SEND_ONLY_INVALIDATE,
                Some(SendExtension::Invalidate(from.u32()?)),
            ),
            WRITE_FIRST => write(Some(RemoteRange::read(from)?), None),
            WRITE_MIDDLE => write(None, None),
            WRITE_LAST => write(None, Some(None)),
            WRITE_LAST_IMMEDIATE => write(None, Some(Some(from.u32()?))),
            WRITE_ONLY => write(Some(RemoteRange::read(from)?), Some(None)),
            WRITE_ONLY_IMMEDIATE => write(Some(RemoteRange::read(from)?), Some(Some(from.u32()?))),
            READ => Self::Read(RemoteRange::read(from)?),
            RESPONSE_FIRST..=RESPONSE_ONLY => {
                let part = Part {
                    start: matches!(opcode, RESPONSE_FIRST | RESPONSE_ONLY).then_some(()),
                    end: matches!(opcode, RESPONSE_LAST | RESPONSE_ONLY).then_some(()),
                };
                let message = match opcode {
                    RESPONSE_MIDDLE => 0,
                    _ => read_positive_acknowledgement(from)?,
                };
                Self::ReadResponse(part, message)
            }
            COMPARE_SWAP | FETCH_ADD => Self::Atomic(Atomic::read(opcode, from)?),
            ATOMIC_ACKNOWLEDGE => {
                let message = read_positive_acknowledgement(from)?;
                Self::AtomicAcknowledge(from.u64()?, message)
            }
            ACKNOWLEDGE => {
                let (syndrome, message) = from.u8_u24()?;
                Self::Acknowledge(Syndrome::from_byte(syndrome)?, message)
            }
            DATAGRAM | DATAGRAM_IMMEDIATE => Self::Datagram(Datagram {
                qkey: from.u32()?,
                source_qp: from.u8_u24()?.1,
                immediate: match opcode {
                    DATAGRAM => None,
                    _ => Some(from.u32()?),
                },
            }),
            _ if opcode <= LAST_RELIABLE => Self::Unsupported(opcode),
            _ => return Err(Malformed::Opcode),
        })
    }

    pub(crate) fn opcode(&self) -> u8 {
        match *self {
            Self::Send(Part { start, end }) => match (start, end) {
                (Some(()), None) => SEND_FIRST,
                (None, None) => SEND_MIDDLE,
                (None, Some(SendExtension::None)) => SEND_LAST,
                (None, Some(SendExtension::Immediate(_))) => SEND_LAST_IMMEDIATE,
                (None, Some(SendExtension::Invalidate(_))) => SEND_LAST_INVALIDATE,
                (Some(()), Some(SendExtension::None)) => SEND_ONLY,
                (Some(()), Some(SendExtension::Immediate(_))) => SEND_ONLY_IMMEDIATE,
                (Some(()), Some(SendExtension::Invalidate(_))) => SEND_ONLY_INVALIDATE,
            },
            Self::Write(Part { start, end }) => match (start, end) {
                (Some(_), None) => WRITE_FIRST,
                (None, None) => WRITE_MIDDLE,
                (None, Some(None)) => WRITE_LAST,
                (None, Some(Some(_))) => WRITE_LAST_IMMEDIATE,
                (Some(_), Some(None)) => WRITE_ONLY,
                (Some(_), Some(Some(_))) => WRITE_ONLY_IMMEDIATE,
            },
            Self::Read(_) => READ,
            Self::ReadResponse(Part { start, end }, _) => match (start, end) {
                (Some(()), None) => RESPONSE_FIRST,
                (None, None) => RESPONSE_MIDDLE,
                (None, Some(())) => RESPONSE_LAST,
                (Some(()), Some(())) => RESPONSE_ONLY,
            },
            Self::Acknowledge(..) => ACKNOWLEDGE,
            Self::Atomic(atomic) => match atomic.op {
                AtomicOp::CompareSwap { .. } => COMPARE_SWAP,
                AtomicOp::FetchAdd(_) => FETCH_ADD,
            },
            Self::AtomicAcknowledge(..) => ATOMIC_ACKNOWLEDGE,
            Self::Unsupported(opcode) => opcode,
            Self::Datagram(datagram) => datagram.immediate.map_or(DATAGRAM, |_| DATAGRAM_IMMEDIATE),
        }
    }

    /// Writes the extension headers.
    pub(crate) fn write(&self, to: &mut Writer<'_>) {
        match *self {
            Self::Send(Part { end, .. }) => {
                if let Some(SendExtension::Immediate(word) | SendExtension::Invalidate(word)) = end
                {
                    to.put(word.to_be_bytes());
                }
            }
            Self::Write(Part { start, end }) => {
                if let Some(range) = start {
                    range.write(to);
                }
                if let Some(Some(immediate)) = end {
                    to.put(immediate.to_be_bytes());
                }
            }
            Self::Read(range) => range.write(to),
            Self::ReadResponse(Part { start, end }, message) => {
                if start.or(end).is_some() {
                    to.u8_u24(Syndrome::Ack.to_byte(), message);
                }
            }
            Self::Acknowledge(syndrome, message) => to.u8_u24(syndrome.to_byte(), message),
            Self::Atomic(atomic) => atomic.write(to),
            Self::AtomicAcknowledge(original, message) => {
                to.u8_u24(Syndrome::Ack.to_byte(), message);
                to.put(original.to_be_bytes());
            }
            Self::Unsupported(_) => {}
            Self::Datagram(datagram) => {
                to.put(datagram.qkey.to_be_bytes());
                to.u8_u24(0, datagram.source_qp);
                if let Some(immediate) = datagram.immediate {
                    to.put(immediate.to_be_bytes());
                }
            }
        }
    }
}

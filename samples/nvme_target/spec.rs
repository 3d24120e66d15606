// SPDX-License-Identifier: GPL-2.0

//! The formats and numbers of NVMe 1.3 and of NVMe over Fabrics 1.1. All fields are little-endian.

use core::ops::Range;
use rdma::{io::Received, memory::Remote};

pub(crate) const PORT: u16 = 4420;
pub(crate) const VERSION: u32 = 0x1_03_00;
pub(crate) const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub(crate) const LONGEST_NQN: usize = 223;
pub(crate) const COMMAND_SIZE: usize = 64;
pub(crate) const RESPONSE_SIZE: usize = 16;
pub(crate) const CONNECT_DATA_SIZE: usize = 1024;
/// The one namespace's ID.
pub(crate) const NAMESPACE: u32 = 1;
pub(crate) const ALL_NAMESPACES: u32 = u32::MAX;

pub(crate) mod opcode {
    pub(crate) const FLUSH: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x01;
    pub(crate) const READ: u8 = 0x02;

    pub(crate) const GET_LOG_PAGE: u8 = 0x02;
    pub(crate) const IDENTIFY: u8 = 0x06;
    pub(crate) const ABORT: u8 = 0x08;
    pub(crate) const SET_FEATURES: u8 = 0x09;
    pub(crate) const GET_FEATURES: u8 = 0x0a;
    pub(crate) const ASYNC_EVENT: u8 = 0x0c;
    pub(crate) const KEEP_ALIVE: u8 = 0x18;

    /// On every queue. The command's type says which of the three below it is.
    pub(crate) const FABRICS: u8 = 0x7f;
    pub(crate) const PROPERTY_SET: u8 = 0x00;
    pub(crate) const CONNECT: u8 = 0x01;
    pub(crate) const PROPERTY_GET: u8 = 0x04;
}

/// Why a command failed: the status field, and the first dword of the response.
#[derive(Clone, Copy)]
pub(crate) struct Status(pub(crate) u16, pub(crate) u32);

impl Status {
    /// With "do not retry".
    const fn lasting(code: u16) -> Self {
        Self(0x4000 | code, 0)
    }

    pub(crate) const INVALID_OPCODE: Self = Self::lasting(0x001);
    pub(crate) const INVALID_FIELD: Self = Self::lasting(0x002);
    pub(crate) const INTERNAL_ERROR: Self = Self(0x006, 0);
    pub(crate) const QUEUE_DELETED: Self = Self(0x008, 0);
    pub(crate) const INVALID_NAMESPACE: Self = Self::lasting(0x00b);
    pub(crate) const SEQUENCE_ERROR: Self = Self::lasting(0x00c);
    pub(crate) const SGL_LENGTH_INVALID: Self = Self::lasting(0x00f);
    pub(crate) const SGL_TYPE_INVALID: Self = Self::lasting(0x011);
    pub(crate) const SGL_OFFSET_INVALID: Self = Self::lasting(0x016);
    pub(crate) const WRITE_PROTECTED: Self = Self::lasting(0x020);
    pub(crate) const LBA_OUT_OF_RANGE: Self = Self::lasting(0x080);
    pub(crate) const CAPACITY_EXCEEDED: Self = Self::lasting(0x081);
    pub(crate) const ASYNC_EVENT_LIMIT: Self = Self::lasting(0x105);
    pub(crate) const INVALID_LOG_PAGE: Self = Self::lasting(0x109);
    pub(crate) const NOT_SAVEABLE: Self = Self::lasting(0x10d);
    pub(crate) const NOT_CHANGEABLE: Self = Self::lasting(0x10e);
    pub(crate) const INCOMPATIBLE_FORMAT: Self = Self::lasting(0x180);
    pub(crate) const CONTROLLER_BUSY: Self = Self(0x181, 0);
    pub(crate) const WRITE_FAULT: Self = Self::lasting(0x280);
    pub(crate) const READ_ERROR: Self = Self::lasting(0x281);

    /// The field at this offset of a Connect command is wrong.
    pub(crate) const fn bad_connect_field(offset: usize) -> Self {
        Self(Self::lasting(0x182).0, offset as u32)
    }

    /// The field at this offset of a Connect command's data is wrong.
    pub(crate) const fn bad_connect_data(offset: usize) -> Self {
        Self::bad_connect_field(1 << 16 | offset)
    }
}

/// The little-endian number in `len` bytes at `at`. Bytes beyond the end count as zeros.
#[inline]
pub(crate) fn field(bytes: &[u8], at: usize, len: usize) -> u64 {
    let mut word = [0; 8];
    if let Some(bytes) = bytes.get(at..at + len) {
        word[..len].copy_from_slice(bytes);
    }
    u64::from_le_bytes(word)
}

/// Where a command's data is.
pub(crate) enum Data {
    /// These bytes of its capsule.
    InCapsule(Range<usize>),
    /// In the host's memory.
    Keyed(Remote),
}

/// A command capsule. It holds one of its queue's receives until it is answered.
pub(crate) struct Command(pub(crate) Received);

impl Command {
    const IN_CAPSULE: u8 = 0x01;
    const KEYED: u8 = 0x40;
    const KEYED_INVALIDATE: u8 = 0x4f;

    #[inline]
    pub(crate) fn field(&self, at: usize, len: usize) -> u64 {
        field(&self.0, at, len)
    }

    pub(crate) fn dword(&self, number: usize) -> u32 {
        self.field(4 * number, 4) as u32
    }

    pub(crate) fn opcode(&self) -> u8 {
        self.field(0, 1) as u8
    }

    /// The type of a Fabrics command.
    pub(crate) fn fabrics_type(&self) -> Option<u8> {
        (self.opcode() == opcode::FABRICS).then(|| self.field(4, 1) as u8)
    }

    pub(crate) fn namespace(&self) -> u32 {
        self.dword(1)
    }

    /// Fails if it is fused, or describes its data with PRPs, as only PCIe can.
    pub(crate) fn check_flags(&self) -> Result<(), Status> {
        match self.field(1, 1) & 0xc3 {
            0x40 | 0x80 => Ok(()),
            // Fabrics commands have this byte reserved.
            0 if self.fabrics_type().is_some() => Ok(()),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn sgl_type(&self) -> u8 {
        self.field(39, 1) as u8
    }

    fn keyed(&self) -> Remote {
        Remote::new(
            self.field(24, 8),
            self.field(35, 4) as u32,
            self.field(32, 3) as u32,
        )
    }

    /// Where its data is, which must have `len` bytes.
    pub(crate) fn data(&self, len: usize) -> Result<Data, Status> {
        match self.sgl_type() {
            Self::KEYED | Self::KEYED_INVALIDATE if self.keyed().size() == len => {
                Ok(Data::Keyed(self.keyed()))
            }
            Self::IN_CAPSULE if self.field(32, 4) == len as u64 => {
                let (offset, room) = (self.field(24, 8), self.0.len().saturating_sub(COMMAND_SIZE));
                match room.checked_sub(len) {
                    None => Err(Status::SGL_LENGTH_INVALID),
                    Some(most) if offset > most as u64 => Err(Status::SGL_OFFSET_INVALID),
                    Some(_) => {
                        let start = COMMAND_SIZE + offset as usize;
                        Ok(Data::InCapsule(start..start + len))
                    }
                }
            }
            Self::KEYED | Self::KEYED_INVALIDATE | Self::IN_CAPSULE => {
                Err(Status::SGL_LENGTH_INVALID)
            }
            _ => Err(Status::SGL_TYPE_INVALID),
        }
    }

    /// Where its `len` bytes for the host go.
    pub(crate) fn destination(&self, len: usize) -> Result<Remote, Status> {
        match self.sgl_type() {
            Self::IN_CAPSULE => Err(Status::SGL_TYPE_INVALID),
            _ => self.data(len).map(|_| self.keyed()),
        }
    }

    /// The key that the host wants the response to invalidate.
    pub(crate) fn key_to_invalidate(&self) -> Option<u32> {
        (self.sgl_type() == Self::KEYED_INVALIDATE).then(|| self.keyed().key())
    }

    /// The response capsule. `head` is how far the queue has been consumed.
    pub(crate) fn response(
        &self,
        queue: u16,
        head: u16,
        outcome: Result<u64, Status>,
    ) -> [u8; RESPONSE_SIZE] {
        let (result, status) =
            outcome.map_or_else(|Status(code, info)| (info.into(), code), |it| (it, 0));
        let words = [head, queue, self.field(2, 2) as u16, status << 1];
        let tail = words
            .iter()
            .rev()
            .fold(0, |all, &word| all << 16 | u128::from(word));
        (tail << 64 | u128::from(result)).to_le_bytes()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Whole packets: their lengths, padding and checksum.

use crate::bytes::{Reader, Writer};
use crate::header::{BaseTransport, GlobalRoute, LocalRoute};
use crate::operation::Operation;

/// The extension headers of an RDMA WRITE with immediate data.
const LONGEST_EXTENSIONS: usize = 20;
/// An atomic request has a longer header, but no payload unless it is malformed.
const ATOMIC_EXTENSION: usize = 28;
const INVARIANT_CRC_LEN: usize = 4;
const VARIANT_CRC_LEN: usize = 2;
const LONGEST_ROUTING: usize = LocalRoute::LEN + GlobalRoute::LEN + BaseTransport::LEN;

/// The largest MTU.
pub const MAX_PAYLOAD: usize = 4096;
/// The most that headers and checksums add to a full payload.
pub const MAX_OVERHEAD: usize =
    LONGEST_ROUTING + LONGEST_EXTENSIONS + INVARIANT_CRC_LEN + VARIANT_CRC_LEN;
/// Room for any headers with any payload.
pub const MAX_PACKET: usize = MAX_PAYLOAD + MAX_OVERHEAD + ATOMIC_EXTENSION - LONGEST_EXTENSIONS;

/// Continues an Ethernet CRC-32 over more bytes without inverting it, as Linux's `crc32_le` does.
pub type Crc32 = fn(u32, &[u8]) -> u32;

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// The packet is truncated or too long, or its length fields disagree.
    Length,
    /// A version or next-header field has a value that InfiniBand transport does not use.
    Version,
    /// The invariant CRC is wrong.
    Checksum,
    /// The opcode belongs to neither a reliable connection nor an unreliable datagram.
    Opcode,
    /// An acknowledgement has a reserved code.
    Syndrome,
}

/// All the headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The LRH.
    pub local: LocalRoute,
    /// The GRH.
    pub global: Option<GlobalRoute>,
    /// The BTH.
    pub transport: BaseTransport,
    /// The opcode and the extension headers.
    pub operation: Operation,
}

/// A well-formed packet.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// Its headers.
    pub header: Header,
    /// The bytes of the GRH as received. Empty if there is no GRH.
    pub global_bytes: &'a [u8],
    /// At most [`MAX_PAYLOAD`] bytes, without padding.
    pub payload: &'a [u8],
    /// Its length up to the variant CRC.
    pub len: usize,
}

impl<'a> Packet<'a> {
    /// Validates and parses the packet at the start of `frame`. Ethernet padding may follow it.
    pub fn decode(frame: &'a [u8], crc32: Crc32) -> Result<Self, Malformed> {
        let (local, is_global, len) = LocalRoute::read(&mut Reader(frame))?;
        if frame.len() < len + VARIANT_CRC_LEN {
            return Err(Malformed::Length);
        }
        let (covered, checksum) = frame[..len]
            .split_last_chunk::<INVARIANT_CRC_LEN>()
            .ok_or(Malformed::Length)?;

        let mut rest = Reader(covered);
        rest.take::<{ LocalRoute::LEN }>()?;
        let (mut global, mut global_bytes) = (None, &[][..]);
        if is_global {
            let (route, following) = GlobalRoute::read(&mut rest)?;
            if following != rest.0.len() + INVARIANT_CRC_LEN {
                return Err(Malformed::Length);
            }
            global = Some(route);
            global_bytes = &covered[LocalRoute::LEN..][..GlobalRoute::LEN];
        }
        let (transport, opcode, pad) = BaseTransport::read(&mut rest)?;
        if invariant_crc(covered, is_global, crc32) != *checksum {
            return Err(Malformed::Checksum);
        }
        let operation = Operation::read(opcode, &mut rest)?;
        let payload_len = rest.0.len().checked_sub(pad);
        let payload_len = payload_len.filter(|&len| len <= MAX_PAYLOAD);
        Ok(Self {
            header: Header {
                local,
                global,
                transport,
                operation,
            },
            global_bytes,
            payload: &rest.0[..payload_len.ok_or(Malformed::Length)?],
            len,
        })
    }
}

/// The invariant CRC of `covered`, which must include the BTH. Fields that a switch or a router may
/// change count as all ones.
fn invariant_crc(covered: &[u8], global: bool, crc32: Crc32) -> [u8; INVARIANT_CRC_LEN] {
    let transport = LocalRoute::LEN + if global { GlobalRoute::LEN } else { 0 };
    let (routing, rest) = covered.split_at(transport + BaseTransport::LEN);
    let masked = &mut [0; LONGEST_ROUTING][..routing.len()];
    masked.copy_from_slice(routing);
    if global {
        let (local, global) = masked.split_at_mut(LocalRoute::LEN);
        local.fill(0xff);
        global[0] |= 0x0f; // Traffic class and flow label.
        global[1..4].fill(0xff);
        global[7] = 0xff; // Hop limit.
    } else {
        masked[0] |= 0xf0; // Virtual lane.
    }
    masked[transport + 4] = 0xff; // Congestion marks.
    (!crc32(crc32(!0, masked), rest)).to_le_bytes()
}

/// A buffer in which packets are built, one at a time.
pub struct PacketBuffer<'a> {
    bytes: &'a mut [u8; MAX_PACKET],
    /// The length of the packet up to the invariant CRC.
    covered: usize,
    global: bool,
}

impl<'a> PacketBuffer<'a> {
    /// Builds packets in `bytes`.
    pub fn new(bytes: &'a mut [u8; MAX_PACKET]) -> Self {
        Self {
            bytes,
            covered: LocalRoute::LEN + BaseTransport::LEN,
            global: false,
        }
    }

    /// Writes the headers, and returns the payload for the caller to fill in. The payload's length
    /// is limited to [`MAX_PAYLOAD`].
    pub fn start(&mut self, header: &Header, payload_len: usize) -> &mut [u8] {
        let payload_len = payload_len.min(MAX_PAYLOAD);
        let pad = payload_len.wrapping_neg() % 4;
        self.global = header.global.is_some();

        // The route headers hold the length, so they are written last.
        let transport = LocalRoute::LEN + if self.global { GlobalRoute::LEN } else { 0 };
        let mut to = Writer {
            buffer: self.bytes,
            len: transport,
        };
        let opcode = header.operation.opcode();
        header.transport.write(&mut to, opcode, pad);
        header.operation.write(&mut to);
        let payload = to.len..to.len + payload_len;
        self.covered = payload.end + pad;

        let len = self.covered + INVARIANT_CRC_LEN;
        to.len = 0;
        header.local.write(&mut to, self.global, len);
        if let Some(global) = &header.global {
            global.write(&mut to, len - transport);
        }
        self.bytes[payload.end..self.covered].fill(0);
        &mut self.bytes[payload]
    }

    /// The packet's length up to the variant CRC.
    pub fn packet_len(&self) -> usize {
        self.covered + INVARIANT_CRC_LEN
    }

    /// Adds the checksums and returns the packet. The variant CRC is left at zero.
    pub fn finish(&mut self, crc32: Crc32) -> &[u8] {
        let checksum = invariant_crc(&self.bytes[..self.covered], self.global, crc32);
        let mut to = Writer {
            buffer: self.bytes,
            len: self.covered,
        };
        to.put(checksum);
        to.put([0; VARIANT_CRC_LEN]);
        let len = to.len;
        &self.bytes[..len]
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The headers that route a packet, and the addresses in them.

use crate::bytes::{Reader, Writer};
use crate::{packet::Malformed, psn::Psn};

/// A local identifier: a port's address within its subnet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lid(pub u16);

impl Lid {
    /// Addresses the port at the other end of the link, whatever its LID. Only directed-route MADs
    /// use it.
    pub const PERMISSIVE: Self = Self(0xffff);

    /// Whether this can be a port's own address.
    pub const fn is_unicast(self) -> bool {
        matches!(self.0, 1..0xc000)
    }

    /// Whether this addresses a multicast group.
    pub const fn is_multicast(self) -> bool {
        matches!(self.0, 0xc000..=0xfffe)
    }
}

/// A global identifier: a subnet prefix and a port GUID, or a multicast group.
pub type Gid = [u8; 16];

/// A partition key. Its top bit marks a full member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PKey(pub u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// Whether two keys match: they are of the same partition, and at least one is a full member.
    pub const fn matches(self, other: Self) -> bool {
        let partition = self.0 & 0x7fff;
        partition != 0 && partition == other.0 & 0x7fff && (self.0 | other.0) & 0x8000 != 0
    }
}

/// The local route header (LRH).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRoute {
    /// The VL, of four bits.
    pub virtual_lane: u8,
    /// The SL, of four bits.
    pub service_level: u8,
    /// The DLID.
    pub destination: Lid,
    /// The SLID.
    pub source: Lid,
}

impl LocalRoute {
    /// The virtual lane of subnet management, which nothing else may use.
    pub const MANAGEMENT_LANE: u8 = 15;

    pub(crate) const LEN: usize = 8;
    const NEXT_IS_TRANSPORT: u8 = 2;
    const NEXT_IS_GLOBAL: u8 = 3;

    /// Also returns whether a GRH follows, and the packet's length up to the variant CRC.
    pub(crate) fn read(from: &mut Reader<'_>) -> Result<(Self, bool, usize), Malformed> {
        let [lane_version, level_next] = from.take()?;
        let destination = Lid(from.u16()?);
        let words = from.u16()? & 0x7ff;
        let route = Self {
            virtual_lane: lane_version >> 4,
            service_level: level_next >> 4,
            destination,
            source: Lid(from.u16()?),
        };
        let global = match (lane_version & 0xf, level_next & 3) {
            (0, Self::NEXT_IS_TRANSPORT) => false,
            (0, Self::NEXT_IS_GLOBAL) => true,
            _ => return Err(Malformed::Version),
        };
        Ok((route, global, usize::from(words) * 4))
    }

    pub(crate) fn write(&self, to: &mut Writer<'_>, global: bool, len: usize) {
        let next = match global {
            true => Self::NEXT_IS_GLOBAL,
            false => Self::NEXT_IS_TRANSPORT,
        };
        to.put([self.virtual_lane << 4, (self.service_level << 4) | next]);
        to.put(self.destination.0.to_be_bytes());
        to.put(((len / 4) as u16).to_be_bytes());
        to.put(self.source.0.to_be_bytes());
    }
}

/// The global route header (GRH).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    /// As in IPv6.
    pub traffic_class: u8,
    /// As in IPv6: 20 bits.
    pub flow_label: u32,
    /// As in IPv6.
    pub hop_limit: u8,
    /// The SGID.
    pub source: Gid,
    /// The DGID.
    pub destination: Gid,
}

impl GlobalRoute {
    /// The length of a GRH. Every datagram receive buffer reserves this many bytes at its start.
    pub const LEN: usize = 40;

    const VERSION: u32 = 6;
    const NEXT_IS_TRANSPORT: u8 = 0x1b;

    /// Also returns the length of what follows, up to the variant CRC.
    pub(crate) fn read(from: &mut Reader<'_>) -> Result<(Self, usize), Malformed> {
        let flow = from.u32()?;
        let len = from.u16()?;
        let [next, hop_limit] = from.take()?;
        if flow >> 28 != Self::VERSION || next != Self::NEXT_IS_TRANSPORT {
            return Err(Malformed::Version);
        }
        let route = Self {
            traffic_class: (flow >> 20) as u8,
            flow_label: flow & 0xf_ffff,
            hop_limit,
            source: from.take()?,
            destination: from.take()?,
        };
        Ok((route, len.into()))
    }

    pub(crate) fn write(&self, to: &mut Writer<'_>, len: usize) {
        let class = u32::from(self.traffic_class);
        to.put(
            ((Self::VERSION << 28) | (class << 20) | (self.flow_label & 0xf_ffff)).to_be_bytes(),
        );
        to.put((len as u16).to_be_bytes());
        to.put([Self::NEXT_IS_TRANSPORT, self.hop_limit]);
        to.put(self.source);
        to.put(self.destination);
    }
}

/// The base transport header (BTH), without the opcode and the pad count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BaseTransport {
    /// Asks for a solicited completion event.
    pub solicited: bool,
    /// The MigReq bit: the sender has no alternate path ready.
    pub migrated: bool,
    /// The sender's partition key.
    pub pkey: PKey,
    /// The destination QP number, of 24 bits.
    pub destination_qp: u32,
    /// Asks for an acknowledgement.
    pub ack_request: bool,
    /// The packet's PSN. A response carries the PSN of the request that it answers.
    pub psn: Psn,
}

impl BaseTransport {
    /// The destination QP of every multicast packet.
    pub const MULTICAST_QP: u32 = 0xff_ffff;

    pub(crate) const LEN: usize = 12;

    /// Also returns the opcode and the pad count.
    pub(crate) fn read(from: &mut Reader<'_>) -> Result<(Self, u8, usize), Malformed> {
        let [opcode, flags] = from.take()?;
        if flags & 0xf != 0 {
            return Err(Malformed::Version);
        }
        let pkey = PKey(from.u16()?);
        let (_, destination_qp) = from.u8_u24()?;
        let (ack, psn) = from.u8_u24()?;
        let header = Self {
            solicited: flags & 0x80 != 0,
            migrated: flags & 0x40 != 0,
            pkey,
            destination_qp,
            ack_request: ack & 0x80 != 0,
            psn: Psn::new(psn),
        };
        Ok((header, opcode, usize::from((flags >> 4) & 3)))
    }

    pub(crate) fn write(&self, to: &mut Writer<'_>, opcode: u8, pad: usize) {
        let flags = (u8::from(self.solicited) << 7) | (u8::from(self.migrated) << 6);
        to.put([opcode, flags | ((pad as u8) << 4)]);
        to.put(self.pkey.0.to_be_bytes());
        to.u8_u24(0, self.destination_qp);
        to.u8_u24(u8::from(self.ack_request) << 7, self.psn.get());
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The agents that answer management datagrams (MADs) about the adapter itself.
//!
//! `ib_mad` routes MADs and sends the replies. It first offers each received MAD to these agents.

pub(crate) mod firmware;
mod performance;
mod subnet;

use crate::port::{PortId, Ports};

/// The length of a MAD in bytes.
pub const MAD_LEN: usize = 256;
/// A management datagram.
pub type Mad = [u8; MAD_LEN];

/// The adapter has no vendor, and no company has this OUI. Soft-RoCE uses it too.
pub const VENDOR_ID: u32 = 0xff_ffff;
/// PortInfo's encoding of a link width of 4X.
pub const LINK_WIDTH: u8 = 2;
/// PortInfo's encoding of 2.5 Gb/s per lane.
pub const LINK_SPEED: u8 = 1;

const CLASS_SUBNET_LID_ROUTED: u8 = 0x01;
const CLASS_SUBNET_DIRECTED: u8 = 0x81;
const CLASS_PERFORMANCE: u8 = 0x04;

const METHOD_GET: u8 = 0x01;
const METHOD_SET: u8 = 0x02;
const METHOD_TRAP_REPRESS: u8 = 0x07;
const METHOD_GET_RESPONSE: u8 = 0x81;

/// A subnet manager answers for this attribute, not the agent.
const ATTRIBUTE_SM_INFO: u16 = 0x0020;
/// The direction bit in the status of a directed-route MAD: set in a reply.
const DIRECTION_RETURNING: u16 = 0x8000;
/// The offset of the attribute data, in both subnet and performance MADs.
const DATA_OFFSET: usize = 64;

/// The adapter's identity in the subnet.
pub struct Node {
    /// The node GUID.
    pub guid: u64,
    /// The system image GUID, which the devices of one card share. The card's port *n* has this
    /// GUID plus *n*.
    pub system_guid: u64,
    /// The NodeDescription: text, padded with zeros.
    pub description: [u8; 64],
}

/// What the agents did with a MAD.
pub enum MadResult {
    /// The MAD has been overwritten with the reply, for the caller to send.
    Reply,
    /// The MAD was handled, and needs no reply.
    Consumed,
    /// The MAD is for one of `ib_mad`'s clients.
    Unhandled,
}

/// A MAD status other than success.
#[derive(Clone, Copy)]
enum MadError {
    Version = 0x04,
    Attribute = 0x0c,
    Value = 0x1c,
}

/// A Get or a Set.
struct MadRequest {
    port: PortId,
    set: bool,
    attribute: u16,
    modifier: u32,
    data: Attribute,
}

/// An attribute's bytes. Offsets never come from a MAD, so indexing cannot panic.
#[derive(Clone, Copy)]
struct Attribute([u8; 192]);

impl Attribute {
    const ZERO: Self = Self([0; 192]);

    fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        core::array::from_fn(|index| self.0[offset + index])
    }

    fn u16(&self, offset: usize) -> u16 {
        u16::from_be_bytes(self.get(offset))
    }

    fn put<const N: usize>(&mut self, offset: usize, bytes: [u8; N]) {
        self.0[offset..][..N].copy_from_slice(&bytes);
    }
}

impl Node {
    /// Handles a MAD that arrived at `port`.
    pub(crate) fn process_mad(&self, ports: &mut Ports, port: PortId, mad: &mut Mad) -> MadResult {
        let [base_version, class, class_version, method, ..] = *mad;
        let request = MadRequest {
            port,
            set: method == METHOD_SET,
            attribute: u16::from_be_bytes([mad[16], mad[17]]),
            modifier: u32::from_be_bytes([mad[20], mad[21], mad[22], mad[23]]),
            data: Attribute(core::array::from_fn(|index| mad[DATA_OFFSET + index])),
        };
        let subnet = matches!(class, CLASS_SUBNET_LID_ROUTED | CLASS_SUBNET_DIRECTED);
        let for_agent = match subnet {
            true => request.attribute != ATTRIBUTE_SM_INFO,
            false => class == CLASS_PERFORMANCE,
        };
        match method {
            METHOD_GET | METHOD_SET if for_agent => {}
            METHOD_TRAP_REPRESS if subnet => return MadResult::Consumed,
            _ => return MadResult::Unhandled,
        }

        let mut reply = Attribute::ZERO;
        let result = match (base_version, class_version) {
            (1, 1) if subnet => self.manage_subnet(ports, &request, &mut reply),
            (1, 1) => performance::manage(ports, &request, &mut reply),
            _ => Err(MadError::Version),
        };
        let mut status = result.map_or_else(|error| error as u16, |()| 0);
        if class == CLASS_SUBNET_DIRECTED {
            status |= DIRECTION_RETURNING;
        }
        mad[3] = METHOD_GET_RESPONSE;
        mad[4..6].copy_from_slice(&status.to_be_bytes());
        // In a subnet MAD the directed routes follow the attribute, and must not be overwritten.
        let len = if subnet { 64 } else { reply.0.len() };
        mad[DATA_OFFSET..][..len].copy_from_slice(&reply.0[..len]);
        MadResult::Reply
    }
}

impl MadRequest {
    /// The port with this number. Zero selects the port at which the request arrived.
    fn select_port(&self, ports: &Ports, number: u32) -> Result<PortId, MadError> {
        match number {
            0 => Ok(self.port),
            _ => ports.id(number).ok_or(MadError::Value),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The agents that answer management datagrams (MADs) about the adapter itself.
//!
//! `ib_mad` routes MADs and sends the replies. It shows the agents every one that arrives.

mod performance;
mod subnet;

use super::port::PortId;
use super::Adapter;

pub(crate) const MAD_LEN: usize = 256;
pub(crate) type Mad = [u8; MAD_LEN];

/// The lanes of 4X, at 2.5 Gb/s each.
pub(crate) const LINK_WIDTH: u8 = 2;
pub(crate) const LINK_SPEED: u8 = 1;

const CLASS_SUBNET_LID_ROUTED: u8 = 0x01;
const CLASS_SUBNET_DIRECTED: u8 = 0x81;
const CLASS_PERFORMANCE: u8 = 0x04;

const METHOD_GET: u8 = 0x01;
const METHOD_SET: u8 = 0x02;
const METHOD_TRAP_REPRESS: u8 = 0x07;
const METHOD_GET_RESPONSE: u8 = 0x81;

/// The subnet manager's own attribute, which it answers itself.
const ATTRIBUTE_SM_INFO: u16 = 0x0020;
/// In a directed-route status: this is the way back.
const RETURNING: u16 = 0x8000;
/// Where the attribute starts, in both classes.
const DATA_OFFSET: usize = 64;

/// How the adapter introduces itself.
pub(crate) struct Node {
    pub(crate) guid: u64,
    pub(crate) description: [u8; 64],
}

pub(crate) enum Verdict {
    Reply,
    Consumed,
    /// It is for one of `ib_mad`'s clients.
    Pass,
}

/// A MAD status other than success.
#[derive(Clone, Copy)]
enum Refusal {
    Version = 0x04,
    Attribute = 0x0c,
    Value = 0x1c,
}

struct Request {
    port: PortId,
    set: bool,
    attribute: u16,
    modifier: u32,
    data: Attribute,
}

/// An attribute's bytes. Offsets are constants, and never come from a MAD.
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

impl Adapter {
    /// Looks at a MAD that arrived at `port`. On [`Verdict::Reply`] it has become the reply.
    pub(crate) fn process_mad(&mut self, port: PortId, mad: &mut Mad) -> Verdict {
        let [base_version, class, class_version, method, ..] = *mad;
        let request = Request {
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
            METHOD_TRAP_REPRESS if subnet => return Verdict::Consumed,
            _ => return Verdict::Pass,
        }

        let mut reply = Attribute::ZERO;
        let outcome = match (base_version, class_version) {
            (1, 1) if subnet => self.manage_subnet(&request, &mut reply),
            (1, 1) => self.manage_performance(&request, &mut reply),
            _ => Err(Refusal::Version),
        };
        let mut status = outcome.map_or_else(|refusal| refusal as u16, |()| 0);
        if class == CLASS_SUBNET_DIRECTED {
            status |= RETURNING;
        }
        mad[3] = METHOD_GET_RESPONSE;
        mad[4..6].copy_from_slice(&status.to_be_bytes());
        // The routes follow a subnet attribute, and must stay.
        let len = if subnet { 64 } else { reply.0.len() };
        mad[DATA_OFFSET..][..len].copy_from_slice(&reply.0[..len]);
        Verdict::Reply
    }

    /// The port that a request names, where 0 is the one that it arrived at.
    fn named_port(&self, request: &Request, number: u32) -> Result<PortId, Refusal> {
        match number {
            0 => Ok(request.port),
            _ => self.shared.ports.id(number).ok_or(Refusal::Value),
        }
    }
}

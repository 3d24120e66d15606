// SPDX-License-Identifier: GPL-2.0

//! How addresses travel: in the labels of a connection's two streams, and in its channel's hello.

use crate::{stream::Label, wire::hello::Name};
use core::net::{Ipv6Addr, SocketAddrV6};

const REQUEST: u8 = 1;
const ANSWER: u8 = 2;

/// A socket's type. Each has its own ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// `SOCK_STREAM`.
    Stream = 0,
    /// `SOCK_SEQPACKET`.
    SeqPacket = 1,
}

/// What a client asks for. The server's address is that of the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The type of both sockets.
    pub kind: Kind,
    /// The client's name. An IPv4 address is mapped.
    pub client: SocketAddrV6,
    /// The server's port.
    pub port: u16,
}

/// The name in the hello of a channel to the servers at `address`: its 32 hexadecimal digits.
pub fn name_of(address: Ipv6Addr) -> Name {
    let digit = |index: usize| (address.to_bits() >> (124 - 4 * index)) as usize & 15;
    Name(core::array::from_fn(|index| {
        b"0123456789abcdef"[digit(index)]
    }))
}

/// The reverse of [`name_of`].
pub fn address_of(name: &Name) -> Option<Ipv6Addr> {
    let address = Ipv6Addr::from_bits(u128::from_str_radix(name.as_str(), 16).ok()?);
    (name_of(address) == *name).then_some(address)
}

pub(super) enum Purpose {
    Request(Request),
    /// It accepts the request that has this slot and number.
    Answer(usize, u64),
    Unknown,
}

impl From<Request> for Label {
    fn from(Request { kind, client, port }: Request) -> Self {
        let ports = (u64::from(client.port()) << 16) | (u64::from(port) << 32);
        let address = u128::from_le_bytes(client.ip().octets());
        let first = u64::from(REQUEST) | ((kind as u64) << 8) | ports;
        [first, address as u64, (address >> 64) as u64]
    }
}

pub(super) fn answer(slot: usize, number: u64) -> Label {
    [ANSWER.into(), slot as u64, number]
}

impl From<Label> for Purpose {
    fn from([first, second, third]: Label) -> Self {
        let kind = [Kind::Stream, Kind::SeqPacket].get(usize::from((first >> 8) as u8));
        match (first as u8, kind) {
            (REQUEST, Some(&kind)) => {
                let address = u128::from(second) | (u128::from(third) << 64);
                let address = Ipv6Addr::from(address.to_le_bytes());
                Self::Request(Request {
                    kind,
                    client: SocketAddrV6::new(address, (first >> 16) as u16, 0, 0),
                    port: (first >> 32) as u16,
                })
            }
            (ANSWER, _) => Self::Answer(second.try_into().unwrap_or(usize::MAX), third),
            _ => Self::Unknown,
        }
    }
}

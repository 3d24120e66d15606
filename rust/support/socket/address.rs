// SPDX-License-Identifier: GPL-2.0

//! `struct sockaddr_in` and `struct sockaddr_in6` as bytes.

use crate::compat::errno::EAFNOSUPPORT;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use kernel::prelude::*;
use rdma_sys as sys;

/// The size of the larger of the two.
pub const LONGEST: usize = 28;

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or(EINVAL)
}

fn family(bytes: &[u8]) -> Result<u32> {
    Ok(u16::from_ne_bytes(field(bytes, 0)?).into())
}

/// Whether the family is `AF_UNSPEC`, with which `connect` disconnects.
pub fn is_unspecified(bytes: &[u8]) -> Result<bool> {
    Ok(family(bytes)? == sys::AF_UNSPEC)
}

/// Parses the address for a socket of one family. Fails with `EINVAL` if it is too short, and with
/// `EAFNOSUPPORT` if it has another family.
pub fn parse(bytes: &[u8], is_ipv6: bool) -> Result<SocketAddr> {
    // The first version of `sockaddr_in6` had no scope, and is still valid.
    let (expected, least) = match is_ipv6 {
        true => (sys::AF_INET6, 24),
        false => (sys::AF_INET, 16),
    };
    if bytes.len() < least {
        return Err(EINVAL);
    }
    if family(bytes)? != expected {
        return Err(EAFNOSUPPORT);
    }
    let port = u16::from_be_bytes(field(bytes, 2)?);
    Ok(if is_ipv6 {
        let scope = field(bytes, 24).map_or(0, u32::from_ne_bytes);
        SocketAddrV6::new(Ipv6Addr::from(field::<16>(bytes, 8)?), port, 0, scope).into()
    } else {
        SocketAddrV4::new(Ipv4Addr::from(field::<4>(bytes, 4)?), port).into()
    })
}

/// The bytes of `address`, and how many of them it uses.
pub fn encode(address: SocketAddr) -> ([u8; LONGEST], usize) {
    let mut bytes = [0; LONGEST];
    let (family, len) = match address {
        SocketAddr::V4(address) => {
            bytes[4..8].copy_from_slice(&address.ip().octets());
            (sys::AF_INET, 16)
        }
        SocketAddr::V6(address) => {
            bytes[8..24].copy_from_slice(&address.ip().octets());
            bytes[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
            (sys::AF_INET6, LONGEST)
        }
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    (bytes, len)
}

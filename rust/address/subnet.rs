// SPDX-License-Identifier: GPL-2.0

//! Ranges of addresses.

use crate::{Gid, ParseError};
use core::{net::IpAddr, str::FromStr};

/// The IP addresses or GIDs that share a prefix, such as `192.0.2.0/24` or `fe80::/64`.
///
/// # Invariants
///
/// `host_bits` is at most the width of the address, and the lowest `host_bits` bits of `first` are
/// 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    first: Gid,
    host_bits: u32,
}

fn width(gid: Gid) -> u32 {
    match gid.ip() {
        IpAddr::V4(_) => 32,
        IpAddr::V6(_) => 128,
    }
}

impl Subnet {
    /// The subnet's lowest address.
    pub fn first(self) -> Gid {
        self.first
    }

    /// The number after the slash.
    pub fn prefix_len(self) -> u32 {
        width(self.first) - self.host_bits
    }

    /// Whether `gid` is in the subnet. An IPv6 subnet never contains an IPv4 address.
    pub fn contains(self, gid: Gid) -> bool {
        width(gid) == width(self.first) && self.masked(gid) == self.first
    }

    fn masked(self, gid: Gid) -> Gid {
        let mask = u128::MAX.checked_shl(self.host_bits).unwrap_or(0);
        Gid((u128::from_be_bytes(gid.0) & mask).to_be_bytes())
    }
}

impl FromStr for Subnet {
    type Err = ParseError;

    /// Refuses `192.0.2.1/24` as ambiguous: `ip address` prints that for one host, but it could
    /// also mean the whole subnet.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (address, len) = text.trim().split_once('/').ok_or(ParseError::Subnet)?;
        let ip: IpAddr = address.parse().map_err(|_| ParseError::Subnet)?;
        let len: u32 = len.parse().map_err(|_| ParseError::Subnet)?;
        let written_width: u32 = if ip.is_ipv4() { 32 } else { 128 };
        let subnet = Self {
            first: ip.into(),
            host_bits: written_width.checked_sub(len).ok_or(ParseError::Subnet)?,
        };
        // INVARIANT: Checked here. An IPv4-mapped address has bits set just above its lowest 32, so
        // the check also fails if `host_bits` exceeds its width.
        (subnet.masked(subnet.first) == subnet.first)
            .then_some(subnet)
            .ok_or(ParseError::HostBits)
    }
}

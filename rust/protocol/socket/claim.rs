// SPDX-License-Identifier: GPL-2.0

//! Which sockets may share a port, and which of them gets a request. The rules are TCP's.

use core::net::{Ipv4Addr, Ipv6Addr};

const ANY_IPV4: Ipv6Addr = Ipv4Addr::UNSPECIFIED.to_ipv6_mapped();

/// What a bound socket has asked for, besides its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// An IPv4 address is mapped, and so is IPv4's wildcard.
    pub address: Ipv6Addr,
    /// `IPV6_V6ONLY`.
    pub is_ipv6_only: bool,
    /// The index of the interface that it is confined to, or 0.
    pub interface: u32,
    /// `SO_REUSEADDR`.
    pub reuses_address: bool,
    /// With `SO_REUSEPORT`: the user whose other sockets may listen too.
    pub shares_with: Option<u32>,
    /// Whether it takes requests.
    pub is_listening: bool,
}

impl Claim {
    /// Whether its address is a wildcard.
    pub fn is_wildcard(&self) -> bool {
        self.address.is_unspecified() || self.address == ANY_IPV4
    }

    /// The same, but sharing its port with no other socket of its address.
    pub fn exclusive(self) -> Self {
        Self {
            reuses_address: false,
            shares_with: None,
            ..self
        }
    }

    fn covers(&self, address: Ipv6Addr) -> bool {
        let is_ipv4 = address.to_ipv4_mapped().is_some();
        match self.address {
            Ipv6Addr::UNSPECIFIED => !(is_ipv4 && self.is_ipv6_only),
            ANY_IPV4 => is_ipv4,
            own => own == address,
        }
    }

    /// Whether the socket must not bind or listen while `other` has the same port.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let interfaces = [self.interface, other.interface];
        let overlaps = (self.covers(other.address) || other.covers(self.address))
            && (interfaces.contains(&0) || self.interface == other.interface);
        let may_reuse = self.reuses_address && other.reuses_address && !other.is_listening;
        let may_share = self.shares_with.is_some() && self.shares_with == other.shares_with;
        overlaps && !may_reuse && !may_share
    }

    /// If the socket takes a request for `address` on `interface`: how closely it matches. The highest
    /// rank wins.
    pub fn rank(&self, address: Ipv6Addr, interface: u32) -> Option<u8> {
        let takes = self.is_listening
            && self.covers(address)
            && (self.interface == 0 || self.interface == interface);
        let rank = 4 * u8::from(!self.is_wildcard())
            + 2 * u8::from(self.interface != 0)
            + u8::from(self.address == ANY_IPV4);
        takes.then_some(rank)
    }
}

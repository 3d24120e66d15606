// SPDX-License-Identifier: GPL-2.0

//! InfiniBand addresses and partition keys, with their parsing and formatting.
//!
//! ```
//! use rdma_address::{Address, Lid};
//!
//! assert_eq!("0x26".parse(), Ok(Address::Lid(Lid::new(38).unwrap())));
//! assert_eq!("::FFFF:192.0.2.2\n".parse::<Address>().unwrap().to_string(), "192.0.2.2");
//! ```

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

mod parse;
mod subnet;

pub use parse::{split_zone, ParseError};
pub use subnet::Subnet;

/// A unicast local identifier: a port's address inside one subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lid(u16);

impl Lid {
    /// Returns `None` for 0, which no port has, and for the multicast LIDs, 0xc000 and above.
    pub const fn new(value: u16) -> Option<Self> {
        match value {
            1..0xc000 => Some(Self(value)),
            _ => None,
        }
    }

    /// The number.
    pub const fn get(self) -> u16 {
        self.0
    }
}

/// The globally unique identifier of a node or a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guid(pub u64);

/// A port's global address: subnet prefix and GUID on InfiniBand, an IP address on RoCE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID of the port with this GUID in the subnet with this prefix.
    pub const fn new(subnet_prefix: u64, guid: Guid) -> Self {
        Self((((subnet_prefix as u128) << 64) | guid.0 as u128).to_be_bytes())
    }

    /// The upper 64 bits.
    pub const fn subnet_prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The lower 64 bits.
    pub const fn guid(self) -> Guid {
        Guid(u128::from_be_bytes(self.0) as u64)
    }

    /// The GID as an IP address: IPv4 for an IPv4-mapped GID, and otherwise IPv6.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

/// A partition key: 15 bits of partition, and a top bit for full membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PKey(u16);

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// Returns `None` for 0x0000 and 0x8000, which mark an empty entry of a P_Key table.
    pub const fn new(value: u16) -> Option<Self> {
        match value & 0x7fff {
            0 => None,
            _ => Some(Self(value)),
        }
    }

    /// The number.
    pub const fn get(self) -> u16 {
        self.0
    }

    /// Whether the top bit is set. Two limited members cannot talk to each other.
    pub const fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0
    }

    /// Whether both keys name the same partition, ignoring the membership bit.
    pub const fn is_same_partition(self, other: Self) -> bool {
        (self.0 ^ other.0) & 0x7fff == 0
    }
}

/// The address of a peer's port, in any of its forms. Parse one from text with [`str::parse`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// A LID in the local port's subnet.
    Lid(Lid),
    /// A port GUID in the local port's subnet.
    Guid(Guid),
    /// A GID or an IP address. Both are written alike, so the local port decides which is meant.
    Gid(Gid),
}

/// Implements `Display`, and the kernel's own trait of that name.
macro_rules! display {
    ($type:ty, |$value:ident, $f:ident| $body:expr) => {
        impl fmt::Display for $type {
            fn fmt(&self, $f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let $value = *self;
                $body
            }
        }

        #[cfg(CONFIG_RUST)]
        impl kernel::fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

display!(Lid, |lid, f| write!(f, "{:#x}", lid.0));
display!(Guid, |guid, f| write!(f, "{:#018x}", guid.0));
display!(Gid, |gid, f| {
    // Eight groups of two digits would parse as a GUID, so pad the first group.
    let groups = Ipv6Addr::from(gid.0).segments();
    if groups.iter().all(|group| (0x10..=0xff).contains(group)) {
        f.write_str("00")?;
    }
    write!(f, "{}", gid.ip())
});
display!(PKey, |pkey, f| write!(f, "{:#06x}", pkey.0));
display!(Subnet, |subnet, f| write!(
    f,
    "{}/{}",
    subnet.first(),
    subnet.prefix_len()
));
display!(ParseError, |error, f| f.write_str(error.text()));
display!(Address, |address, f| match address {
    Address::Lid(lid) => write!(f, "LID {lid}"),
    Address::Guid(guid) => write!(f, "GUID {guid}"),
    Address::Gid(gid) => write!(f, "{gid}"),
});

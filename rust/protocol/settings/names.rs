// SPDX-License-Identifier: GPL-2.0

//! The syntax of ports, peers, subnets and keys. Each type displays in a form that parses back.

use super::Expected;
use core::{fmt, ops::Deref, str::FromStr};
use rdma_address::{split_zone, Address, Subnet};

/// The name of an RDMA device or a netdev: 1 to `N` printable ASCII characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterfaceName<const N: usize> {
    bytes: [u8; N],
    len: u8,
}

impl<const N: usize> InterfaceName<N> {
    fn new(name: &str) -> Option<Self> {
        let is_allowed = |c: char| c.is_ascii_graphic() && !"/:,".contains(c);
        Self::of(name, is_allowed)
    }

    fn of(name: &str, is_allowed: impl Fn(char) -> bool) -> Option<Self> {
        let (mut bytes, len) = ([0; N], name.len().try_into().ok()?);
        let start = bytes.get_mut(..name.len())?;
        start.copy_from_slice(name.as_bytes());
        (len != 0 && name.chars().all(is_allowed)).then_some(Self { bytes, len })
    }
}

impl<const N: usize> Deref for InterfaceName<N> {
    type Target = str;

    fn deref(&self) -> &str {
        core::str::from_utf8(&self.bytes[..self.len.into()]).unwrap_or_default()
    }
}

impl<const N: usize> fmt::Display for InterfaceName<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// The value of `key`: the description of a key in the kernel's keyrings, such as `tandem:cluster`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyName(InterfaceName<127>);

impl FromStr for KeyName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let name = InterfaceName::of(text, |c| !c.is_control() && !c.is_whitespace());
        name.map(Self).ok_or(Expected::Key)
    }
}

impl fmt::Display for KeyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The value of `device` or `alt_device`: `mlx5_0`, `mlx5_0/1` or `eth0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceName {
    /// An RDMA device or a netdev. The syntax does not say which.
    pub name: InterfaceName<63>,
    /// The port number, which is never 0.
    pub port: Option<u32>,
}

impl FromStr for DeviceName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        // `ip link` shows a VLAN as "eth0.100@eth0:", so the parent and a final colon are ignored.
        let (name, port) = match text.rsplit_once(['/', ':']) {
            Some((name, "")) => (name, None),
            Some((name, port)) => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (name, Some(port.ok_or(Expected::Device)?))
            }
            None => (text, None),
        };
        let name = name.split_once('@').map_or(name, |(name, _parent)| name);
        let name = InterfaceName::new(name).ok_or(Expected::Device)?;
        Ok(Self { name, port })
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)?;
        self.port.map_or(Ok(()), |port| write!(f, "/{port}"))
    }
}

/// The value of `peer` or `alt_peer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerName {
    /// The peer's address.
    pub address: Address,
    /// The name or index of the netdev that leads to the peer: `eth0` in `fe80::2%eth0`.
    pub zone: Option<InterfaceName<15>>,
}

impl FromStr for PeerName {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        let (address, zone) = split_zone(text);
        let zone = zone.map(|zone| InterfaceName::new(zone).ok_or(Expected::Zone));
        Ok(Self {
            zone: zone.transpose()?,
            address: address.parse()?,
        })
    }
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `Address` itself would put "LID" or "GUID" in front.
        match self.address {
            Address::Lid(lid) => lid.fmt(f),
            Address::Guid(guid) => guid.fmt(f),
            Address::Gid(gid) => gid.fmt(f),
        }?;
        self.zone.map_or(Ok(()), |zone| write!(f, "%{zone}"))
    }
}

/// An entry of `allow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowed {
    /// A single port.
    Peer(PeerName),
    /// Every GID or IP address with a prefix.
    Subnet(Subnet),
}

impl FromStr for Allowed {
    type Err = Expected;

    fn from_str(text: &str) -> Result<Self, Expected> {
        if text.contains('/') {
            Ok(Self::Subnet(text.parse()?))
        } else {
            text.parse().map(Self::Peer)
        }
    }
}

impl fmt::Display for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(peer) => peer.fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

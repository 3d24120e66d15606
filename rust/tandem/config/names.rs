// SPDX-License-Identifier: GPL-2.0

//! How the settings name ports, networks and peers.

// A complaint must not need memory.
#![allow(clippy::result_large_err)]

use core::{fmt, str::FromStr};
use rdma::{Address, Netdev, Path, Port, Subnet, Text};

/// Whether a device or netdev could be called `name`.
fn is_name(name: &str, longest: usize) -> bool {
    let allowed = |c: char| c.is_ascii_graphic() && !"/:,".contains(c);
    (1..=longest).contains(&name.len()) && name.chars().all(allowed)
}

/// The `device` setting.
#[derive(Clone, Copy)]
pub(crate) struct Selector {
    name: Text<63>,
    port: Option<u32>,
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a device (mlx5_0), a port (mlx5_0/1) or a netdev (eth0)";
        let (name, port) = match text.rsplit_once(['/', ':']) {
            // `ip link` shows a VLAN as "eth0.100@eth0:".
            Some((name, "")) => (name, None),
            Some((name, port)) => (
                name,
                Some(port.parse().ok().filter(|&n| n != 0).ok_or(EXPECTED)?),
            ),
            None => (text, None),
        };
        let name = name.split_once('@').map_or(name, |(name, _parent)| name);
        is_name(name, 63)
            .then(|| Self {
                name: Text::new(name),
                port,
            })
            .ok_or(EXPECTED)
    }
}

impl Selector {
    pub(crate) fn matches(&self, port: &Port) -> bool {
        self.port.is_none_or(|number| number == port.number())
            && (*port.device().name() == *self.name || port.has_netdev(&self.name) == Ok(true))
    }

    /// The netdev that it confines `port` to, unless it names the whole device.
    pub(crate) fn netdev(&self, port: &Port) -> Option<Netdev> {
        Netdev::find(&self.name).filter(|_| *port.device().name() != *self.name)
    }

    /// Whether `path` starts at such a port, and is on that netdev's network.
    pub(crate) fn admits(&self, path: &Path) -> bool {
        self.matches(path.port())
            && (self.netdev(path.port())).is_none_or(|netdev| netdev.carries(path))
    }

    /// Whether some netdev has this name.
    pub(crate) fn is_netdev(&self) -> bool {
        Netdev::find(&self.name).is_some()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, "/{port}"))
    }
}

/// A peer's address, and the netdev behind which it is if that is given, as in `fe80::2%eth0`.
#[derive(Clone, Copy)]
pub(crate) struct PeerName {
    pub(crate) address: Address,
    pub(crate) zone: Option<Text<15>>,
}

impl FromStr for PeerName {
    type Err = Text<200>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (address, zone) = rdma::split_zone(text);
        if zone.is_some_and(|zone| !is_name(zone, 15)) {
            return Err(Text::new("expected a netdev's name or index after '%'"));
        }
        Ok(Self {
            address: address.parse().map_err(Text::new)?,
            zone: zone.map(Text::new),
        })
    }
}

/// As it would be typed.
impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Address::Lid(lid) => lid.fmt(f),
            Address::Guid(guid) => guid.fmt(f),
            Address::Gid(gid) => gid.fmt(f),
        }?;
        self.zone.map_or(Ok(()), |zone| write!(f, "%{zone}"))
    }
}

/// An entry of `allow`.
#[derive(Clone, Copy)]
pub(crate) enum Allowed {
    Supervisor(PeerName),
    Subnet(Subnet),
}

impl Allowed {
    pub(crate) fn admits(&self, path: &Path) -> bool {
        let is_behind = |zone: Text<15>| Netdev::find(&zone).is_some_and(|it| it.carries(path));
        match self {
            Self::Supervisor(peer) => path.ends_at(peer.address) && peer.zone.is_none_or(is_behind),
            Self::Subnet(subnet) => subnet.contains(path.dgid()),
        }
    }
}

impl FromStr for Allowed {
    type Err = Text<200>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('/') {
            text.parse().map(Self::Subnet).map_err(Text::new)
        } else {
            text.parse().map(Self::Supervisor)
        }
    }
}

impl fmt::Display for Allowed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Supervisor(peer) => peer.fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The simulated fabric: two nodes' adapters, ports and cables, and the faults that strike them.

use crate::common::{Dice, Seed};
use rdma_address::{Address, Gid, Guid, Lid};
use std::{net::IpAddr, ops::Range};
use tandem_protocol::policy::ports::Node;

/// Simulated time, in milliseconds.
pub type Ms = u64;

const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

pub fn between(dice: &mut Seed, range: Range<Ms>) -> Ms {
    range.start + dice.roll((range.end - range.start) as usize) as Ms
}

/// One port of either node.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub adapter: usize,
    /// The switch or cable that it is plugged into.
    pub network: usize,
    pub gid: Gid,
    /// `None` on RoCE.
    pub lid: Option<Lid>,
    pub mtu: u32,
}

impl Port {
    pub fn infiniband(adapter: usize, network: usize, prefix: u64, guid: u64, lid: u16) -> Self {
        Self {
            adapter,
            network,
            gid: Gid::new(prefix, Guid(guid)),
            lid: Lid::new(lid),
            mtu: 4096,
        }
    }

    pub fn roce(adapter: usize, network: usize, host: u8) -> Self {
        Self {
            adapter,
            network,
            gid: IpAddr::from([10, 0, network as u8, host]).into(),
            lid: None,
            mtu: 4096,
        }
    }

    pub fn has(&self, address: Address) -> bool {
        match address {
            Address::Lid(lid) => self.lid == Some(lid),
            Address::Guid(guid) => self.lid.is_some() && self.gid.guid() == guid,
            Address::Gid(gid) => self.gid == gid,
        }
    }

    /// One of the ways to name this port.
    pub fn any_address(&self, dice: &mut Seed) -> Address {
        match (self.lid, dice.roll(3)) {
            (Some(lid), 0) => Address::Lid(lid),
            (Some(_), 1) => Address::Guid(self.gid.guid()),
            _ => Address::Gid(self.gid),
        }
    }
}

/// The indices of a primary's port and a secondary's port on the same network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub local: usize,
    pub remote: usize,
}

/// Something that is wrong for a time. A number is the index of a port or an adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    LocalLinkDown(usize),
    RemoteLinkDown(usize),
    NoSubnetManager(usize),
    /// One of the primary's adapters. It comes back as a new device.
    AdapterRemoved(usize),
    /// Handshakes through this port of the primary succeed, but its data does not arrive.
    LargePacketsLost(usize),
    PathQueriesFail,
    RequestsLost,
    /// The secondary's CM asks for more time, and the answer never comes.
    HandshakesStall,
    /// The secondary is unloaded, and comes back without its channel.
    SecondaryDown,
    SecondaryOutOfMemory,
    SecondaryInOtherPartition,
    /// The secondary closes each connection as soon as it is established.
    SecondaryHangsUp,
    /// Other primaries ask the secondary for more checks than it can serve.
    Flood,
    /// The user writes 0 to the primary's `run`.
    UserReset,
}

impl Fault {
    pub fn random(dice: &mut Seed, ports: usize) -> Self {
        let port = dice.roll(ports);
        let all = [
            Self::LocalLinkDown(port),
            Self::RemoteLinkDown(port),
            Self::NoSubnetManager(port),
            Self::AdapterRemoved(port / 2),
            Self::LargePacketsLost(port),
            Self::PathQueriesFail,
            Self::RequestsLost,
            Self::HandshakesStall,
            Self::SecondaryDown,
            Self::SecondaryOutOfMemory,
            Self::SecondaryInOtherPartition,
            Self::SecondaryHangsUp,
            Self::Flood,
            Self::UserReset,
        ];
        all[dice.roll(all.len())]
    }

    /// Whether the primary's node gets an event when this fault starts or ends.
    fn raises_event(self) -> bool {
        matches!(
            self,
            Self::LocalLinkDown(_) | Self::NoSubnetManager(_) | Self::AdapterRemoved(_)
        )
    }
}

/// Why a port is not active.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    LinkDown,
    NoSubnetManager,
}

#[derive(Clone, Debug)]
pub struct Fabric {
    /// The primary's ports.
    pub local: Vec<Port>,
    /// The secondary's ports. Each is on the same network as the local port with its index.
    pub remote: Vec<Port>,
    pub faults: Vec<(Fault, Range<Ms>)>,
    pub now: Ms,
    /// How many events the primary's node has had.
    pub events: u64,
    active: Vec<Fault>,
}

impl Fabric {
    pub fn new(local: Vec<Port>, remote: Vec<Port>) -> Self {
        Self {
            local,
            remote,
            faults: Vec::new(),
            now: 0,
            events: 0,
            active: Vec::new(),
        }
    }

    /// Two InfiniBand ports on each node, joined by two cables.
    pub fn two_cables() -> Self {
        let ports = |node: u16| {
            let port = |index| {
                let guid = (u64::from(node) << 16) | index as u64;
                Port::infiniband(0, index, DEFAULT_PREFIX, guid, node)
            };
            vec![port(0), port(1)]
        };
        Self::new(ports(1), ports(2))
    }

    /// One to four ports on each node. InfiniBand ports may share a switch.
    pub fn random(dice: &mut Seed) -> Self {
        let (mut local, mut remote) = (Vec::<Port>::new(), Vec::new());
        for index in 0..1 + dice.roll(4) {
            let (adapter, their_adapter) = (index / 2, dice.roll(2));
            let (ours, mut theirs) = if dice.roll(4) == 0 {
                let their_adapter = their_adapter + 2;
                (
                    Port::roce(adapter, index, 1),
                    Port::roce(their_adapter, index, 2),
                )
            } else {
                let neighbour = local.last().filter(|it| it.lid.is_some());
                let (network, prefix) = match (neighbour, dice.roll(3)) {
                    (Some(it), 0) => (it.network, it.gid.subnet_prefix()),
                    (_, 1) => (index, (0xfec0 << 48) + index as u64),
                    _ => (index, DEFAULT_PREFIX),
                };
                // Each subnet numbers its LIDs from 1, so they repeat.
                let (guid, lid) = (index as u64, 1 + 2 * (index - network) as u16);
                (
                    Port::infiniband(adapter, network, prefix, 0x100 + guid, lid),
                    Port::infiniband(their_adapter, network, prefix, 0x200 + guid, lid + 1),
                )
            };
            theirs.mtu = [1024, 2048, 4096, 4096][dice.roll(4)];
            local.push(ours);
            remote.push(theirs);
        }
        Self::new(local, remote)
    }

    pub fn advance_to(&mut self, now: Ms) {
        self.now = now;
        self.active.clear();
        for (fault, span) in &self.faults {
            if span.contains(&now) {
                self.active.push(*fault);
            }
            if fault.raises_event() && [span.start, span.end].contains(&now) {
                self.events += 1;
            }
        }
    }

    /// When the next fault starts or ends.
    pub fn next_change(&self) -> Option<Ms> {
        let times = self.faults.iter().flat_map(|(_, it)| [it.start, it.end]);
        times.filter(|&time| time > self.now).min()
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.active.contains(&fault)
    }

    /// The time for which `fault` will last, if it starts at this moment.
    pub fn starting(&self, fault: Fault) -> Option<Range<Ms>> {
        let is_it = |(it, span): &&(Fault, Range<Ms>)| *it == fault && span.start == self.now;
        self.faults.iter().find(is_it).map(|(_, span)| span.clone())
    }

    /// How often the adapter of a local port has been removed, or `None` while it is absent.
    pub fn generation(&self, port: usize) -> Option<usize> {
        let removal = Fault::AdapterRemoved(self.local[port].adapter);
        let past = |(fault, span): &&(Fault, Range<Ms>)| *fault == removal && span.end <= self.now;
        (!self.has(removal)).then(|| self.faults.iter().filter(past).count())
    }

    /// Whether small packets cross `path`.
    pub fn is_up(&self, path: Path) -> bool {
        !self.has(Fault::AdapterRemoved(self.local[path.local].adapter))
            && self.obstacle(&path.local).is_none()
            && !self.has(Fault::RemoteLinkDown(path.remote))
    }

    /// Whether the primary's data crosses `path`.
    pub fn carries_data(&self, path: Path) -> bool {
        self.is_up(path) && !self.has(Fault::LargePacketsLost(path.local))
    }

    /// What a path query from the port `local` finds.
    pub fn resolve(&self, local: usize, peer: Address) -> Option<Path> {
        let is_peer = |it: &Port| it.network == self.local[local].network && it.has(peer);
        let remote = self.remote.iter().position(is_peer)?;
        Some(Path { local, remote })
            .filter(|&path| self.is_up(path) && !self.has(Fault::PathQueriesFail))
    }
}

impl Node for Fabric {
    type Port = usize;
    type Cause = Obstacle;
    type Netdev = usize;

    const NO_SUBNET_MANAGER: Obstacle = Obstacle::NoSubnetManager;

    fn is_infiniband(&self, &port: &usize) -> bool {
        self.local[port].lid.is_some()
    }

    fn obstacle(&self, &port: &usize) -> Option<Obstacle> {
        if self.has(Fault::LocalLinkDown(port)) {
            return Some(Obstacle::LinkDown);
        }
        (self.is_infiniband(&port) && self.has(Fault::NoSubnetManager(port)))
            .then_some(Obstacle::NoSubnetManager)
    }

    fn leads_to(&self, port: &usize, peer: Address) -> bool {
        match (peer, self.is_infiniband(port)) {
            (Address::Gid(gid), true) => {
                gid.subnet_prefix() == self.local[*port].gid.subnet_prefix()
            }
            (Address::Gid(_), false) => self.netdev_towards(peer) == Some(*port),
            (_, is_infiniband) => is_infiniband,
        }
    }

    /// Each RoCE port has a netdev with its index, and a route to its own /24.
    fn netdev_towards(&self, peer: Address) -> Option<usize> {
        let Address::Gid(gid) = peer else {
            return None;
        };
        let is_route = |it: &Port| it.lid.is_none() && it.gid.0[..15] == gid.0[..15];
        self.local.iter().position(is_route)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The channels of this node's servers. There is one for each primary that has asked for one.

use super::{Channels, Entry, Node, Origin};
use crate::{
    endpoint::Internal,
    fabric::{clock, fault::Code},
    socket::{
        channel::{Connections, Destination, Plan, SocketChannel},
        lane::Place,
        probe::Probe,
        NAME,
    },
};
use core::net::Ipv6Addr;
use kernel::{prelude::*, sync::Arc};
use rdma::{cm::Request, Gid, Netdev, Path, Text};
use rdma_support::socket::ip;
use tandem_protocol::{
    policy::admission::{make_room, Unproven, MAX_UNPROVEN},
    socket::{address_of, Error as Failure},
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
        Side,
    },
};

/// Where a channel from another node leads, if `address` belongs to this end of its `path`. So a peer
/// cannot reach what listens on a loopback address, or on another network of this node.
fn reached_over(path: &Path, address: Ipv6Addr) -> Option<Destination> {
    let source = path.source();
    let scope = match source.netdev {
        Some(netdev) => {
            (source.gid.0 == address.octets()).then_some(Netdev::find(&netdev)?.index())?
        }
        // An IPoIB interface has another index when its adapter comes back, so it is not kept.
        None => {
            let netdev = Netdev::find(&Text::<16>::new(ip::interface_of(address, 0)?))?;
            (netdev.pkey().is_some() && netdev.carries(path)).then_some(0)?
        }
    };
    Some(Destination { address, scope })
}

/// Where a channel leads whose `address` is on `netdev`.
fn on_netdev(address: Ipv6Addr, netdev: Netdev) -> Destination {
    let scope = netdev.pkey().map_or(netdev.index(), |_| 0);
    Destination { address, scope }
}

impl Channels {
    /// The open channel from another node in which this end has `incarnation`.
    fn secondary(&self, incarnation: u64) -> Option<&SocketChannel> {
        let open = self.of(Side::Secondary).filter(|it| it.is_open());
        let mut channels = open.map(|it| &*it.channel).filter(|it| !it.is_local);
        channels.find(|it| it.state.lock().pairing.incarnation() == incarnation)
    }

    fn primary(&self, incarnation: u64) -> Option<&SocketChannel> {
        let mut channels = self.of(Side::Primary).map(|it| &*it.channel);
        channels.find(|it| it.state.lock().pairing.incarnation() == incarnation)
    }

    /// Finds a place for a new channel from `from`. Until its primary has proved that it holds the key,
    /// it counts against a small limit.
    fn make_room(&self, from: Gid) -> Result<(), Refusal> {
        let (all, limit) = (|| self.of(Side::Secondary), self.limit);
        let paired = all().filter(|it| it.is_paired()).count();
        if paired >= limit || all().count() >= limit + 2 * MAX_UNPROVEN {
            return Err(Refusal::new(Reason::Full, limit as u32));
        }
        let entries = self.entries.iter().enumerate();
        let unproven = entries.filter_map(|(slot, it)| match it.origin {
            Origin::Incoming(_, peer) if it.is_open() && !it.is_paired() => {
                let age = clock::duration(it.created.elapsed());
                Some(Unproven { slot, age, peer })
            }
            _ => None,
        });
        if let Some(slot) = make_room(unproven, from, false)? {
            self.entries[slot].channel.close(Failure::Reset);
        }
        Ok(())
    }
}

impl Node {
    /// Whether a channel of this node is a primary with `incarnation`.
    pub(in crate::socket) fn has_primary(&self, incarnation: u64) -> bool {
        self.channels.lock().primary(incarnation).is_some()
    }

    /// Whether a channel from another node has a secondary with `incarnation`.
    pub(in crate::socket) fn has_secondary(&self, incarnation: u64) -> bool {
        self.channels.lock().secondary(incarnation).is_some()
    }

    /// Passes `request` to its channel's endpoint, which it makes if the channel is new. Returns a
    /// request that wants to resume a channel that is gone.
    #[inline(never)]
    pub(in crate::socket) fn hand_over(&self, request: Request, hello: &Hello) -> Option<Request> {
        let mut channels = self.channels.lock();
        let is_its_own = |it: &KBox<Entry>| {
            matches!(it.origin, Origin::Incoming(theirs, _) if theirs == hello.incarnation)
                && it.is_open()
        };
        let index = match channels.entries.iter().position(is_its_own) {
            Some(index) => Ok(index),
            None if hello.resumes != 0 => return Some(request),
            None => self.add_incoming(&mut channels, request.path(), hello),
        };
        match index {
            Ok(index) => channels.entries[index].endpoint.hand_over(request),
            Err(refusal) => {
                let from = request.path().dgid();
                self.warn(
                    Code::Rejected,
                    format_args!("refused a REQ from {from}: {refusal}"),
                );
                // If the REJ cannot be sent, the primary has gone or will try again.
                let _ = request.reject(&refusal.encode());
            }
        }
        None
    }

    #[inline(never)]
    fn add_incoming(
        &self,
        channels: &mut Channels,
        path: &Path,
        hello: &Hello,
    ) -> Result<usize, Refusal> {
        let address = address_of(&hello.identity.name).ok_or(Reason::Malformed)?;
        // Only the incarnation of a primary that leads to this node is a secret from other nodes.
        let own = channels.primary(hello.incarnation).filter(|it| it.is_local);
        let own = own.map(|it| it.destination);
        // Whoever could resume a channel on this path may also have another to the same address.
        let vouched = || Some(channels.secondary(hello.count)?.destination);
        let destination = own
            .or_else(|| reached_over(path, address))
            .or_else(|| vouched().filter(|it| it.address == address))
            .or_else(|| Some(on_netdev(address, self.paths.joins(path, address)?)));
        let plan = Plan {
            side: Side::Secondary,
            peer: Text::new(path.dgid()),
            destination: destination.ok_or(Reason::ForeignAddress)?,
            is_local: own.is_some(),
        };
        channels.make_room(path.dgid())?;
        let origin = (
            Origin::Incoming(hello.incarnation, path.dgid()),
            Place::default(),
        );
        let connections = Connections::new().ok_or(Reason::Resources)?;
        let added = self.add(channels, &plan, connections, &self.settings, origin);
        Ok(added.or(Err(Reason::Resources))?)
    }

    /// Starts to ask the primary at the far end of `path` whether it still has `channel`.
    #[inline(never)]
    pub(in crate::socket) fn probe(
        &self,
        channel: &Arc<SocketChannel>,
        path: &Path,
    ) -> Result<Internal> {
        let (gid, netdev) = (path.dgid(), path.source().netdev);
        let is_link_local = Ipv6Addr::from(gid.0).is_unicast_link_local();
        let peer = match netdev.filter(|_| is_link_local) {
            Some(netdev) => Text::<64>::new(format_args!("{gid}%{netdev}")),
            None => Text::new(gid),
        };
        let mut settings = self.primary(Some(&peer))?;
        settings.set(NAME, "connect_timeout_ms", b"0")?;
        self.paths.lead_back(&mut settings, path)?;
        settings.path.pkey = netdev.is_none().then(|| path.pkey());
        let probe = Probe {
            channel: channel.clone(),
            peer_timeout: settings.peer_timeout(),
        };
        self.start(channel.number, &settings, KBox::new(probe, GFP_KERNEL)?)
    }
}

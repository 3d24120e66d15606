// SPDX-License-Identifier: GPL-2.0

//! Which port and network interface lead to a peer.

use super::{ip, Path};
use crate::{
    device::{GidEntry, LinkLayer, Netdev, Port},
    runtime::{check_may_sleep, Result},
};
use rdma_address::Address;

/// How to look for a peer from some port.
#[derive(Clone, Copy)]
pub(super) enum Route {
    /// Ask the subnet administrator.
    Subnet,
    /// Ask the IP stack first, through this network interface.
    Interface(i32),
}

/// The way to `peer`, if it leads through `port`, whose addresses are `gids`.
pub(super) fn route(port: &Port, gids: &[GidEntry], peer: Address) -> Option<Route> {
    match (port.link_layer(), peer) {
        (LinkLayer::InfiniBand, Address::Lid(_) | Address::Guid(_)) => Some(Route::Subnet),
        (LinkLayer::InfiniBand, Address::Gid(peer)) => {
            if gids
                .iter()
                .any(|own| own.gid.subnet_prefix() == peer.subnet_prefix())
            {
                return Some(Route::Subnet);
            }
            let interface = ip::interface_towards(peer)?;
            let guid = interface.ipoib?.own.guid();
            let is_ours = gids.iter().any(|own| own.gid.guid() == guid);
            is_ours.then_some(Route::Interface(interface.ifindex))
        }
        (LinkLayer::RoceV2, Address::Gid(peer)) => {
            // Every interface has a route to link-local addresses.
            let own = if ip::is_link_local(peer) {
                gids.iter().find(|own| ip::is_link_local(own.gid))?
            } else {
                let ifindex = ip::interface_towards(peer)?.ifindex;
                gids.iter().find(|own| own.ifindex == ifindex)?
            };
            Some(Route::Interface(own.ifindex))
        }
        (LinkLayer::RoceV2, _) => None,
    }
}

impl Port {
    /// Whether `peer` is to be looked for from this port: a LID or GUID on InfiniBand, a GID with the
    /// port's subnet prefix, or an IP address that is routed through the port.
    pub fn leads_to(&self, peer: Address) -> Result<bool> {
        self.query(phrase!("looking up the route"), |gate| {
            Ok(route(self, &self.gids_in(gate)?, peer).is_some())
        })
    }
}

impl Netdev {
    /// The interface through which the routing table sends packets for `peer`. It sleeps briefly, and
    /// finds none where it must not.
    pub fn towards(peer: Address) -> Option<Self> {
        let (Address::Gid(peer), Ok(())) = (peer, check_may_sleep()) else {
            return None;
        };
        Self::by_index(ip::interface_towards(peer)?.ifindex)
    }

    /// Whether `path` is on its network: the same VLAN, or the same port and partition.
    pub fn carries(&self, path: &Path) -> bool {
        self.has_gid(&path.source())
            && (self.pkey()).is_none_or(|pkey| pkey.is_same_partition(path.pkey()))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Which port and network interface lead to a peer.

use super::{ip, Path};
use crate::{
    device::{GidEntry, LinkLayer, Netdev, Port},
    runtime::{check_may_sleep, Result},
};
use rdma_address::Address;

/// Where resolution starts.
#[derive(Clone, Copy)]
pub(super) enum Resolver {
    /// Query the subnet administrator.
    Sa,
    /// Look up the neighbour on the network interface with this index.
    Ip(i32),
}

/// How to resolve `peer` from `port`, whose addresses are `gids`. `None` if the port does not lead
/// there.
pub(super) fn resolver_for(port: &Port, gids: &[GidEntry], peer: Address) -> Option<Resolver> {
    match (port.link_layer(), peer) {
        (LinkLayer::InfiniBand, Address::Lid(_) | Address::Guid(_)) => Some(Resolver::Sa),
        (LinkLayer::InfiniBand, Address::Gid(peer)) => {
            if gids
                .iter()
                .any(|own| own.gid.subnet_prefix() == peer.subnet_prefix())
            {
                return Some(Resolver::Sa);
            }
            let interface = ip::interface_towards(peer)?;
            let guid = interface.ipoib?.own.guid();
            let is_ours = gids.iter().any(|own| own.gid.guid() == guid);
            is_ours.then_some(Resolver::Ip(interface.ifindex))
        }
        (LinkLayer::RoceV2, Address::Gid(peer)) => {
            // Every interface has a route to link-local addresses.
            let own = if ip::is_link_local(peer) {
                gids.iter().find(|own| ip::is_link_local(own.gid))?
            } else {
                let ifindex = ip::interface_towards(peer)?.ifindex;
                gids.iter().find(|own| own.ifindex == ifindex)?
            };
            Some(Resolver::Ip(own.ifindex))
        }
        (LinkLayer::RoceV2 | LinkLayer::Iwarp, _) => None,
    }
}

impl Port {
    /// Whether this port is the one to try for `peer`. It does not check that the peer exists. It
    /// may sleep.
    ///
    /// An InfiniBand port leads to every LID and GUID, and to the GIDs that have its subnet prefix.
    /// Any port leads to the IP addresses that are routed through it.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    ///
    /// [`Cause::Revoked`]: crate::Cause::Revoked
    /// [`Cause::AtomicContext`]: crate::Cause::AtomicContext
    /// [`Cause::Errno`]: crate::Cause::Errno
    pub fn leads_to(&self, peer: Address) -> Result<bool> {
        self.query(phrase!("looking up the route"), |gate| {
            Ok(resolver_for(self, &self.gids_in(gate)?, peer).is_some())
        })
    }
}

impl Netdev {
    /// The interface through which the routing table sends packets for `peer`. It may sleep
    /// briefly, and returns `None` if the caller must not sleep.
    pub fn towards(peer: Address) -> Option<Self> {
        let (Address::Gid(peer), Ok(())) = (peer, check_may_sleep()) else {
            return None;
        };
        Self::by_index(ip::interface_towards(peer)?.ifindex)
    }

    /// Whether `path` uses this interface's VLAN or, for IPoIB, its port and partition.
    pub fn carries(&self, path: &Path) -> bool {
        self.has_gid(&path.source())
            && (self.pkey()).is_none_or(|pkey| pkey.is_same_partition(path.pkey()))
    }
}

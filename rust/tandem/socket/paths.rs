// SPDX-License-Identifier: GPL-2.0

//! How the settings give the sockets a second path to a peer.
//!
//! With `device` and `alt_device`, a server's node tells its address on the other of the two, and a
//! client's node uses what it is told. `peer` and `alt_peer` name both addresses of one node instead.

use super::{
    channel::{is_loopback, is_unicast},
    NAME,
};
use crate::{
    config::{Route, Selector, Settings},
    fabric::Fabric,
};
use core::{fmt::Display, net::Ipv6Addr};
use kernel::{prelude::*, sync::Arc};
use rdma::{Address, Gid, LinkLayer, Netdev, Path, Port, Text};
use rdma_support::socket::ip;
use tandem_protocol::settings::PeerName;

/// Changes the setting `key`. `None` unsets it.
#[inline(never)]
fn set(settings: &mut Settings, key: &str, value: Option<impl Display>) -> Result {
    let text = value.map_or(Text::<80>::EMPTY, Text::new);
    settings.set(NAME, key, text.as_bytes())
}

/// Whether a peer's claim to have `address` can be true. It does not sleep.
pub(super) fn is_foreign(address: Ipv6Addr) -> bool {
    is_unicast(address) && !is_loopback(address) && ip::interface_of(address, 0).is_none()
}

fn ip_of(peer: PeerName) -> Option<Ipv6Addr> {
    match peer.address {
        Address::Gid(gid) => Some(gid.0.into()),
        _ => None,
    }
}

pub(super) struct Paths {
    fabric: Arc<Fabric>,
    /// `device` and `alt_device`.
    devices: [Option<Selector>; 2],
    /// `peer` and `alt_peer`.
    peers: Option<[PeerName; 2]>,
}

impl Paths {
    /// `settings` are the module's.
    #[inline(never)]
    pub(super) fn new(settings: &Settings, fabric: Arc<Fabric>) -> Result<Arc<Self>> {
        let peers = settings.peer.zip(settings.alt_peer);
        let paths = Self {
            fabric,
            devices: [settings.device, settings.alt_device],
            peers: peers.map(Into::into),
        };
        Ok(Arc::new(paths, GFP_KERNEL)?)
    }

    /// Whether this node tells its other address, and uses a peer's.
    pub(super) fn has_two_devices(&self) -> bool {
        self.devices.iter().all(Option::is_some)
    }

    fn ports(&self, device: Selector) -> KVec<Port> {
        self.fabric.ports(Some(device)).unwrap_or_default()
    }

    /// The index of the one of two devices that has this node's `address`.
    fn device_with(&self, address: Ipv6Addr) -> Option<usize> {
        let interface = ip::interface_of(address, 0).filter(|_| self.has_two_devices())?;
        let netdev = Text::<16>::new(interface);
        self.devices.iter().flatten().position(|device| {
            self.ports(*device).iter().any(|port| {
                port.has_netdev(&netdev) == Ok(true)
                    && device.netdev(port).is_none_or(|it| it.index() == interface)
            })
        })
    }

    fn device_besides(&self, address: Ipv6Addr) -> Option<Selector> {
        self.devices[1 - self.device_with(address)?]
    }

    /// This node's address on the device that does not have `address`. On InfiniBand it is the port's
    /// GID, so that port needs no IPoIB.
    #[inline(never)]
    pub(super) fn other_address(&self, address: Ipv6Addr) -> Option<Ipv6Addr> {
        let device = self.device_besides(address)?;
        self.ports(device).iter().find_map(|port| {
            let (gids, netdev) = (port.gids().ok()?, device.netdev(port));
            let on_netdev = gids
                .iter()
                .filter(|it| netdev.is_none_or(|own| own.has_gid(it)));
            let mut addresses = on_netdev.map(|it| Ipv6Addr::from(it.gid.0));
            if port.link_layer() == LinkLayer::InfiniBand {
                return addresses.next();
            }
            let is_ipv4 = |it: &Ipv6Addr| it.to_ipv4_mapped().is_some();
            addresses
                .filter(|it| !it.is_unicast_link_local())
                .min_by_key(|it| is_ipv4(it) != is_ipv4(&address))
        })
    }

    /// If this node has `address` on one device, and `path` starts at the other: the interface with
    /// that address.
    #[inline(never)]
    pub(super) fn joins(&self, path: &Path, address: Ipv6Addr) -> Option<Netdev> {
        self.device_besides(address).filter(|it| it.admits(path))?;
        Netdev::find(&Text::<16>::new(ip::interface_of(address, 0)?))
    }

    /// The index of `address` among `peer` and `alt_peer`, and the other of the two.
    fn named(&self, address: Ipv6Addr) -> Option<(usize, PeerName)> {
        let peers = self.peers?;
        let index = peers.iter().position(|&it| ip_of(it) == Some(address))?;
        Some((index, peers[1 - index]))
    }

    /// The address from which to reach the node that has `address`, by way of its other address.
    pub(super) fn source_besides(&self, address: Ipv6Addr) -> Option<Ipv6Addr> {
        let is_ipv4 = |it: Ipv6Addr| it.to_ipv4_mapped().is_some();
        let source = ip::source_towards(ip_of(self.named(address)?.1)?, 0);
        source.filter(|&it| is_ipv4(it) == is_ipv4(address))
    }

    /// Completes the `settings` of a primary that leads from `source` to `address`. Its main path is the
    /// path of that address, whichever of the two settings names it.
    #[inline(never)]
    pub(super) fn lead_to(
        &self,
        settings: &mut Settings,
        source: Ipv6Addr,
        address: Ipv6Addr,
    ) -> Result {
        let main = match self.named(address) {
            Some((index, other)) => set(settings, "alt_peer", Some(other)).map(|()| index)?,
            None if self.has_two_devices() => self.device_with(source).unwrap_or(0),
            None => return Ok(()),
        };
        set(settings, "device", self.devices[main])?;
        set(settings, "alt_device", self.devices[1 - main])
    }

    /// Completes the `settings` of a primary that leads back along `path`.
    #[inline(never)]
    pub(super) fn lead_back(&self, settings: &mut Settings, path: &Path) -> Result {
        match self.devices[1].filter(|it| it.admits(path)) {
            Some(device) => set(settings, "device", Some(device)),
            None => Ok(()),
        }
    }
}

/// Leaves a primary only the path `route`.
#[inline(never)]
pub(super) fn keep_only(settings: &mut Settings, route: Route) -> Result {
    let (peer, device, other) = match route {
        Route::Main => (settings.peer, settings.device, settings.alt_device),
        Route::Alternate => (settings.alt_peer, settings.alt_device, settings.device),
    };
    set(settings, "peer", Some(peer.ok_or(EINVAL)?))?;
    set(settings, "device", device)?;
    // This keeps it off the other path's port.
    set(settings, "alt_device", other)?;
    settings.set(NAME, "alt_peer", b"")?;
    settings.path.is_ip = route == Route::Main;
    Ok(())
}

/// Gives a primary the address that its peer has told.
pub(super) fn set_alternate(settings: &mut Settings, address: Ipv6Addr) -> Result {
    set(settings, "alt_peer", Some(Gid(address.octets())))?;
    // Each change of a setting forgets this.
    settings.path.is_ip = true;
    Ok(())
}

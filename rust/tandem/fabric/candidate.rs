// SPDX-License-Identifier: GPL-2.0

//! The ways in which a primary might reach its peer.

use crate::{
    config::{Route, Settings},
    fabric::{
        fault::{Code, Fault},
        ports::{self, ThisNode},
        Fabric,
    },
};
use kernel::prelude::*;
use rdma::{Address, Gid, Netdev, PathOptions, Port};
use tandem_protocol::policy::{self, ports::Node};

/// One of the peer's addresses, and a local port from which to try it.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) route: Route,
    pub(crate) port: Port,
    pub(crate) peer: Address,
    /// The netdev that `device` or the address's zone names. The path must use it.
    netdev: Option<Netdev>,
}

fn is_link_local(gid: Gid) -> bool {
    gid.subnet_prefix() == 0xfe80 << 48
}

impl policy::Candidate for Candidate {
    type Port = Port;

    fn route(&self) -> Route {
        self.route
    }

    fn port(&self) -> &Port {
        &self.port
    }

    fn move_to(&mut self, route: Route, port: Port) {
        (self.route, self.port) = (route, port);
    }
}

impl Candidate {
    /// The options with which to resolve this candidate's path.
    pub(crate) fn options(&self, settings: &Settings) -> PathOptions {
        let mut options = settings.path;
        options.netdev = self.netdev;
        // The sockets' `alt_peer` can be an InfiniBand GID.
        options.is_ip &= self.route == Route::Main;
        options
    }

    /// If the peer was not reached and the cause is on this node, returns the cause instead of `fault`.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        if !matches!(fault.code, Code::NoAnswer | Code::NoPath | Code::NoAddress) {
            return fault;
        }
        if let Err(fault) = ports::check_cm(&self.port) {
            return fault;
        }
        let Some(routed) = self.other_netdev() else {
            return fault;
        };
        let (peer, port) = (self.peer, &self.port);
        match self.netdev {
            Some(netdev) => Code::NoPath.because(format_args!(
                "{peer} is not reached through {netdev}; its route leaves through {routed}"
            )),
            None => Code::NoPath.because(format_args!(
                "{peer} is not reached from {port}; its route leaves through {routed}, which is not on that RDMA port"
            )),
        }
    }

    /// The netdev of the IP route to the peer, if this candidate uses a different netdev.
    fn other_netdev(&self) -> Option<Netdev> {
        let Address::Gid(gid) = self.peer else {
            return None;
        };
        let routed = Netdev::towards(self.peer).filter(|_| !is_link_local(gid))?;
        // An InfiniBand GID looks like an IPv6 address, which a default route would match.
        let is_ip =
            !ThisNode.is_infiniband(&self.port) || gid.ip().is_ipv4() || routed.pkey().is_some();
        let differs = match self.netdev {
            Some(netdev) => netdev != routed,
            None => self.port.leads_to(self.peer) == Ok(false),
        };
        (is_ip && differs).then_some(routed)
    }
}

/// The candidates of `route`. `narrow` may remove ports first. Fails if there is no candidate.
pub(crate) fn of_route(
    fabric: &Fabric,
    settings: &Settings,
    route: Route,
    narrow: impl FnOnce(&mut KVec<Port>) -> Result<(), Fault>,
) -> Result<KVec<Candidate>, Fault> {
    let (peer, own, other) = match route {
        Route::Main => (settings.peer, settings.device, settings.alt_device),
        Route::Alternate => (settings.alt_peer, settings.alt_device, settings.device),
    };
    let (peer, mut ports) = (peer.ok_or(EINVAL)?, fabric.ports(own)?);
    let named = |port: &Port| own.and_then(|own| own.netdev(port));
    let zone = peer.zone.and_then(|zone| Netdev::find(&zone));
    if let Some(name) = peer.zone {
        ports.retain(|port| {
            port.has_netdev(&name) == Ok(true) && named(port).is_none_or(|it| Some(it) == zone)
        });
        if ports.is_empty() {
            let why = if own.is_some() {
                "or device= names another"
            } else {
                "with an IP address"
            };
            return Err(Code::NoDevice.because(format_args!(
                "{peer}: no RDMA port has a netdev {name} {why}"
            )));
        }
    }
    // Leaves the other route's ports to that route, unless this route has no others.
    let is_free = |port: &Port| other.is_none_or(|other| !other.matches(port));
    if ports.iter().any(is_free) {
        ports.retain(|port| is_free(port));
    }
    narrow(&mut ports)?;
    ports::keep_leading_to(&mut ports, peer.address, own.is_some() || zone.is_some())?;
    if let Some(fault) = ports::keep_passing(&mut ports, ports::check_cm) {
        if ports.is_empty() {
            return Err(fault);
        }
    }
    let mut candidates = KVec::new();
    for port in ports {
        let (netdev, peer) = (zone.or_else(|| named(&port)), peer.address);
        candidates.push(
            Candidate {
                route,
                port,
                peer,
                netdev,
            },
            GFP_KERNEL,
        )?;
    }
    Ok(candidates)
}

/// All of a primary's candidates, starting with the main route's. Fails if there is none.
#[inline(never)]
pub(crate) fn all(fabric: &Fabric, settings: &Settings) -> Result<KVec<Candidate>, Fault> {
    let mut candidates = KVec::new();
    // A loopback endpoint has no `peer`, and connects to its own address.
    if settings.peer.is_none() {
        let own = ports::choose_own_address(fabric.ports(settings.device)?, settings.device)?;
        ports::check_cm(&own.port)?;
        let candidate = Candidate {
            route: Route::Main,
            port: own.port,
            peer: Address::Gid(own.entry.gid),
            netdev: own.netdev,
        };
        candidates.push(candidate, GFP_KERNEL)?;
        return Ok(candidates);
    }
    let mut obstacle = None;
    for route in [Some(Route::Main), settings.other(Route::Main)]
        .into_iter()
        .flatten()
    {
        match of_route(fabric, settings, route, |_| Ok(())) {
            Ok(found) => candidates.extend_from_slice(&found, GFP_KERNEL)?,
            Err(fault) => obstacle = obstacle.or(Some(fault)),
        }
    }
    obstacle
        .filter(|_| candidates.is_empty())
        .map_or(Ok(candidates), Err)
}

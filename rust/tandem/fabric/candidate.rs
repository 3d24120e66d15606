// SPDX-License-Identifier: GPL-2.0

//! The ways in which a primary might reach its peer, and the order in which it tries them.

use crate::{
    config::{Route, Settings},
    fabric::{
        self,
        fault::{Code, Fault},
        Fabric, List,
    },
};
use kernel::prelude::*;
use rdma::{Address, Gid, LinkLayer, Netdev, PathOptions, Port};

/// One of the peer's addresses, and a port from which to ask for it.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) route: Route,
    pub(crate) port: Port,
    pub(crate) peer: Address,
    /// What `device` or the address's zone confines it to.
    netdev: Option<Netdev>,
}

fn is_infiniband(port: &Port) -> bool {
    port.link_layer() == LinkLayer::InfiniBand
}

fn is_link_local(gid: Gid) -> bool {
    gid.subnet_prefix() == 0xfe80 << 48
}

impl Candidate {
    pub(crate) fn options(&self, settings: &Settings) -> PathOptions {
        let mut options = settings.path;
        options.netdev = self.netdev;
        options
    }

    /// Names the cause of a silence, if that is on this node.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        if !matches!(fault.code, Code::NoAnswer | Code::NoPath | Code::NoAddress) {
            return fault;
        }
        if let Err(fault) = fabric::check_cm(&self.port) {
            return fault;
        }
        let Some(taken) = self.detour() else {
            return fault;
        };
        let (peer, port) = (self.peer, &self.port);
        match self.netdev {
            Some(netdev) => Code::NoPath.because(format_args!(
                "{peer} is not reached through {netdev}; its route leaves through {taken}"
            )),
            None => Code::NoPath.because(format_args!(
                "{peer} is not reached from {port}; its route leaves through {taken}, which is not on that RDMA port"
            )),
        }
    }

    /// The netdev that the routing table takes to the peer, if this goes another way.
    fn detour(&self) -> Option<Netdev> {
        let Address::Gid(gid) = self.peer else {
            return None;
        };
        let taken = Netdev::towards(self.peer).filter(|_| !is_link_local(gid))?;
        // An InfiniBand GID looks like an IPv6 address, which a default route would match.
        let is_ip = !is_infiniband(&self.port) || gid.ip().is_ipv4() || taken.pkey().is_some();
        let differs = match self.netdev {
            Some(netdev) => netdev != taken,
            None => self.port.leads_to(self.peer) == Ok(false),
        };
        (is_ip && differs).then_some(taken)
    }
}

/// Keeps the ports behind which `peer` may be. `is_chosen` means that the user named them.
fn keep_leading(ports: &mut KVec<Port>, peer: Address, is_chosen: bool) -> Result<(), Fault> {
    let mut leading = KVec::new();
    for port in ports.iter().filter(|port| port.leads_to(peer) == Ok(true)) {
        leading.push(port.clone(), GFP_KERNEL)?;
    }
    // A link-local IPv6 address and a GID with the default prefix look alike.
    if leading.iter().any(is_infiniband) {
        leading.retain(|port| is_infiniband(port));
    }
    if leading.is_empty() {
        return check_unrouted(ports, peer, is_chosen);
    }
    *ports = leading;
    fabric::keep_active(ports)?;
    // GIDs and GUIDs are unique, so each subnet can be asked in turn. LIDs and link-local addresses repeat.
    if ports.len() > 1 && (matches!(peer, Address::Lid(_)) || !ports.iter().all(is_infiniband)) {
        let ports = List(ports);
        return Err(Code::AmbiguousDevice.because(format_args!(
            "{peer} could be behind any of {ports}; choose one with device="
        )));
    }
    Ok(())
}

/// No route to `peer` goes through `ports`. Leaves one to try all the same, or says what is wrong.
fn check_unrouted(ports: &mut KVec<Port>, peer: Address, is_chosen: bool) -> Result<(), Fault> {
    let Address::Gid(gid) = peer else {
        let ports = List(ports);
        return Err(Code::NoDevice.because(format_args!(
            "{peer} needs an InfiniBand port, but these are RoCE: {ports}"
        )));
    };
    fabric::keep_active(ports)?;
    let is_ip = gid.ip().is_ipv4() || !ports.iter().any(is_infiniband);
    let list = List(ports);
    match Netdev::towards(peer).filter(|_| is_ip && !is_chosen) {
        Some(taken) => Err(Code::NoPath.because(format_args!(
            "the route to {peer} leaves through {taken}, which has no active RDMA port; \
             give the peer's address on the network of {list}"
        ))),
        None if ports.len() > 1 => Err(Code::NoPath.because(format_args!(
            "no route to {peer} goes through one of {list}; check 'ip route'"
        ))),
        // Resolution will say what is wrong.
        None => Ok(()),
    }
}

/// The candidates of one `route`, among the ports that `narrow` leaves: at least one.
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
    let is_free = |port: &Port| other.is_none_or(|other| !other.matches(port));
    if ports.iter().any(is_free) {
        ports.retain(|port| is_free(port));
    }
    narrow(&mut ports)?;
    keep_leading(&mut ports, peer.address, own.is_some() || zone.is_some())?;
    if let Some(fault) = fabric::keep_passing(&mut ports, fabric::check_cm) {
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

/// All of a primary's candidates, those of the main route first: at least one.
#[inline(never)]
pub(crate) fn all(fabric: &Fabric, settings: &Settings) -> Result<KVec<Candidate>, Fault> {
    let mut candidates = KVec::new();
    if settings.peer.is_none() {
        let own = fabric::choose_own_address(fabric.ports(settings.device)?, settings.device)?;
        fabric::check_cm(&own.port)?;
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

/// How far an attempt got. The failure that got furthest says most about the peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    NoPath,
    NoAnswer,
    Answered,
    /// The peer will not change its mind by itself.
    RefusedForGood,
}

impl From<Code> for Reach {
    fn from(code: Code) -> Self {
        match code {
            Code::Disconnected | Code::NoListener | Code::Rejected | Code::StaleConnection => {
                Self::Answered
            }
            Code::NoPath | Code::NoAddress | Code::NoPkey | Code::NoSm | Code::LinkDown => {
                Self::NoPath
            }
            _ => Self::NoAnswer,
        }
    }
}

/// Gives every candidate one turn before any gets a second, however the list changes meanwhile.
#[derive(Default)]
pub(crate) struct Round {
    tried: KVec<(Route, Port)>,
    /// The one that last carried a connection.
    favourite: Option<(Route, Port)>,
    pub(crate) furthest: Option<(Reach, Fault)>,
}

impl Round {
    /// The one of `candidates` whose turn it is, unless the round is over.
    pub(crate) fn next<'a>(&self, candidates: &'a [Candidate]) -> Option<&'a Candidate> {
        let is =
            |it: &Candidate, (route, port): &(Route, Port)| it.route == *route && it.port == *port;
        let untried = candidates
            .iter()
            .filter(|it| !self.tried.iter().any(|tried| is(it, tried)));
        untried.min_by_key(|it| {
            !self
                .favourite
                .as_ref()
                .is_some_and(|favourite| is(it, favourite))
        })
    }

    /// Ends the turn of the candidate with this `route` and `port`.
    pub(crate) fn pass_over(&mut self, route: Route, port: &Port) -> Result {
        Ok(self.tried.push((route, port.clone()), GFP_KERNEL)?)
    }

    /// Keeps `fault`, unless an earlier one of this round got as far.
    pub(crate) fn note(&mut self, reach: Reach, fault: Fault) {
        if self.furthest.as_ref().is_none_or(|(best, _)| reach > *best) {
            self.furthest = Some((reach, fault));
        }
    }

    pub(crate) fn restart(&mut self) {
        self.tried.clear();
        self.furthest = None;
    }

    /// Starts a round in which the candidate with this `route` and `port` goes first.
    pub(crate) fn restart_with(&mut self, route: Route, port: &Port) {
        self.restart();
        self.favourite = Some((route, port.clone()));
    }
}

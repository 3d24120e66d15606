// SPDX-License-Identifier: GPL-2.0

//! The channels of this node's clients. There are up to `connections` for each destination.

use super::{Channels, Entry, Node, Origin};
use crate::{
    config::{Route, Settings},
    connection::stats::Time,
    fabric::fault::Code,
    socket::{
        channel::{is_loopback, Connections, Destination, Handle, Plan, SocketChannel},
        lane::Place,
        owner::{errno, Owner},
    },
};
use core::net::{Ipv6Addr, SocketAddrV6};
use kernel::{prelude::*, sync::MutexGuard, time::Delta};
use rdma::{Netdev, Text};
use rdma_support::{
    compat::errno::{ENETUNREACH, ENOBUFS},
    random,
    socket::ip,
};
use tandem_protocol::{
    policy::lanes::{Choice, Lanes, Link},
    socket::Request,
    wire::Side,
};

/// How long a destination gets no further channel, once there was no room for one.
const CROWDED: Delta = Delta::from_secs(60);

impl SocketChannel {
    fn leads_to(&self, destination: Destination) -> bool {
        self.side == Side::Primary && self.destination == destination
    }

    /// On a primary: the path of its connection, while it has one.
    pub(crate) fn route(&self) -> Option<Route> {
        self.lane.route()
    }

    /// Whether it was closed for lack of room, although its destination had another channel.
    pub(in crate::socket) fn is_turned_away(&self) -> bool {
        let state = self.state.lock();
        state.closed_with.is_some() && !state.pairing.is_paired() && self.lane.is_turned_away()
    }
}

impl Entry {
    fn source(&self) -> Option<Ipv6Addr> {
        match self.origin {
            Origin::Outgoing { source, .. } => Some(source),
            Origin::Incoming(..) => None,
        }
    }
}

/// Where a socket goes.
enum Spot {
    /// On the channel with this index.
    Entry(usize),
    /// On a new channel in this lane, which tries this path first.
    Lane(usize, Route),
}

impl Channels {
    /// The limit, if any, that keeps user `uid` from making a channel. Any user can think of addresses
    /// of this node, and of addresses that nobody has. Those must not use up the channels of all.
    ///
    /// `most` is the limit on all channels, from which the others follow.
    fn limit_reached(
        &self,
        most: usize,
        uid: u32,
        is_local: bool,
    ) -> Option<(usize, &'static str)> {
        let all = || self.of(Side::Primary);
        let is_own =
            |it: &Entry| matches!(it.origin, Origin::Outgoing { uid: own, .. } if own == uid);
        let own = || all().filter(|it| is_own(it));
        let local = own().filter(|it| is_local && it.channel.is_local).count();
        let unfinished = own().filter(|it| !it.is_paired()).count();
        let limits = [
            (all().count(), most, "channels"),
            (local, most / 4, "local channels of one user"),
            (unfinished, most / 2, "unfinished channels of one user"),
        ];
        let reached = limits.into_iter().find(|(count, limit, _)| count >= limit);
        reached.map(|(_, limit, what)| (limit, what))
    }

    /// The open channels to `destination`, each with its index.
    fn leading_to(
        &self,
        destination: Destination,
    ) -> impl Iterator<Item = (usize, &Entry)> + Clone {
        let entries = self.entries.iter().map(|it| &**it).enumerate();
        entries.filter(move |(_, it)| it.channel.leads_to(destination) && it.is_open())
    }

    /// Whether user `uid` may make another channel like `first`. Such channels stop at half of each
    /// limit, and leave the rest to destinations that have none.
    fn may_add_to(&self, first: &SocketChannel, uid: u32) -> bool {
        let same = self.entries.iter();
        let mut same = same.filter(|it| it.channel.leads_to(first.destination));
        let is_crowded = |it: &KBox<Entry>| {
            it.crowded.is_some_and(|at| at.elapsed() < CROWDED) || it.channel.is_turned_away()
        };
        !same.any(is_crowded)
            && self
                .limit_reached(self.limit / 2, uid, first.is_local)
                .is_none()
    }

    /// Lets the channels to the same address remember it if there was no room for `removed`.
    pub(in crate::socket) fn note_removal(&mut self, removed: &Entry) {
        if removed.channel.is_turned_away() {
            let (all, destination) = (self.entries.iter_mut(), removed.channel.destination);
            all.filter(|it| it.channel.leads_to(destination))
                .for_each(|it| it.crowded = Some(Time::now()));
        }
    }

    /// Chooses among `count` lanes for a socket of user `uid`. With `None`, the only new channel that
    /// it chooses is the destination's first.
    #[inline(never)]
    fn choose(&self, destination: Destination, count: usize, uid: Option<u32>) -> Spot {
        let (mut open, mut lanes) = (self.leading_to(destination), Lanes::new(count));
        for (_, Entry { channel, .. }) in open.clone() {
            let state = channel.state.lock();
            let link = match (channel.lane.route(), state.has_connected) {
                (Some(route), _) => Link::Up(route),
                (None, true) if state.qp.is_none() => Link::Down,
                (None, _) => Link::New,
            };
            lanes.set(channel.lane.place.index, state.connections.active(), link);
        }
        let mut choice = lanes.choose(true);
        if let (Choice::Open(..), Some((_, first))) = (choice, open.clone().next()) {
            choice = lanes.choose(uid.is_some_and(|uid| self.may_add_to(&first.channel, uid)));
        }
        match choice {
            Choice::Open(lane, route) => Spot::Lane(lane, route),
            Choice::Use(lane) => open
                .find(|(_, it)| it.channel.lane.place.index == lane)
                // It has just been closed.
                .map_or(Spot::Lane(lane, Route::Main), |it| Spot::Entry(it.0)),
        }
    }

    /// The place of a new channel in lane `index` of `count`, beside those that `destination` has.
    fn place(&self, destination: Destination, index: usize, count: usize) -> Place {
        let others = self.leading_to(destination).map(|(_, it)| &it.channel);
        let first = others.clone().next().map(|it| it.lane.place);
        // At random, so that the first lanes of all peers do not meet on one vector.
        let first_vector = (count > 1).then(|| random::next_u64() as u16);
        let mut vouchers = others.clone().map(|it| it.state.lock().pairing.resumes());
        Place {
            index,
            first_vector: first.map_or(first_vector, |it| it.first_vector),
            is_extra: first.is_some(),
            voucher: vouchers.find(|&it| it != 0).unwrap_or(0),
            told: others.clone().find_map(|it| it.lane.told()),
            ..Place::default()
        }
    }
}

impl Node {
    fn check_limits(&self, channels: &Channels, plan: &Plan, uid: u32) -> Result {
        let Some((limit, what)) = channels.limit_reached(channels.limit, uid, plan.is_local) else {
            return Ok(());
        };
        let peer = plan.peer;
        self.warn(
            Code::NoMemory,
            format_args!("{peer}: the limit of {limit} {what} is reached"),
        );
        Err(ENOBUFS)
    }

    /// The settings of the primary for `plan`, and its clients' address. `known` is that address in
    /// another channel to the same destination.
    #[inline(never)]
    fn outgoing(&self, plan: &Plan, known: Option<Ipv6Addr>) -> Result<(KBox<Settings>, Ipv6Addr)> {
        let Destination { address, scope } = plan.destination;
        // The route to an own link-local address is through the loopback interface.
        let own = Some(address).filter(|it| plan.is_local && it.is_unicast_link_local());
        let source = own.or(known).or_else(|| ip::source_towards(address, scope));
        let Some(source) = source.or_else(|| self.paths.source_besides(address)) else {
            self.warn(Code::NoPath, format_args!("no route to {}", plan.peer));
            return Err(ENETUNREACH);
        };
        let is_routed = own.is_none() && !is_loopback(address);
        let mut settings = self.primary(is_routed.then_some(&*plan.peer))?;
        if is_routed {
            self.paths.lead_to(&mut settings, source, address)?;
        }
        settings.path.is_ip = true;
        Ok((settings, source))
    }

    /// Makes a channel to `destination`, unless other callers have made enough meanwhile. Returns the
    /// index of the channel to use.
    #[inline(never)]
    fn add_outgoing<'a>(
        &'a self,
        channels: MutexGuard<'a, Channels>,
        destination: Destination,
        uid: u32,
    ) -> Result<(MutexGuard<'a, Channels>, usize)> {
        let (Destination { address, scope }, ip) =
            (destination, destination.address.to_canonical());
        let plan = Plan {
            side: Side::Primary,
            // By name, because an IPoIB interface has another index when its adapter comes back.
            peer: match Netdev::find(&Text::<16>::new(scope)).filter(|_| scope != 0) {
                Some(netdev) => Text::new(format_args!("{ip}%{netdev}")),
                None => Text::new(ip),
            },
            destination,
            // Through another interface, an own IPv4 address is routed like any other.
            is_local: ip::interface_of(address, scope).is_some_and(|it| scope == 0 || it == scope),
        };
        self.check_limits(&channels, &plan, uid)?;
        let known = channels
            .leading_to(destination)
            .find_map(|(_, it)| it.source());
        // The caller's cgroup may throttle it for the tables, which must not hold up others.
        drop(channels);
        let (settings, source) = self.outgoing(&plan, known)?;
        let connections = Connections::new().ok_or(ENOMEM)?;
        let (mut channels, count) = (self.channels.lock(), self.settings.connections);
        let (lane, route) = match channels.choose(destination, count, Some(uid)) {
            Spot::Entry(index) => return Ok((channels, index)),
            Spot::Lane(lane, route) => (lane, route),
        };
        self.check_limits(&channels, &plan, uid)?;
        let place = Place {
            start: Some(route),
            is_told: self.paths.has_two_devices() && settings.alt_peer.is_none() && !plan.is_local,
            ..channels.place(destination, lane, count)
        };
        let origin = (Origin::Outgoing { source, uid }, place);
        let index = self.add(&mut channels, &plan, connections, &settings, origin)?;
        Ok((channels, index))
    }

    /// The index of the channel for a new socket of user `uid`.
    fn channel_for(
        &self,
        destination: Destination,
        uid: u32,
    ) -> Result<(MutexGuard<'_, Channels>, usize)> {
        let (channels, count) = (self.channels.lock(), self.settings.connections);
        if let Spot::Entry(index) = channels.choose(destination, count, Some(uid)) {
            return Ok((channels, index));
        }
        self.add_outgoing(channels, destination, uid)
            .or_else(|error| {
                let channels = self.channels.lock();
                match channels.choose(destination, count, None) {
                    Spot::Entry(index) => Ok((channels, index)),
                    Spot::Lane(..) => Err(error),
                }
            })
    }

    /// Sends `request` to `destination`, on a new channel if need be. If the client has no address, it
    /// gets one. Returns the connection and the client's name.
    pub(in crate::socket) fn connect(
        &self,
        destination: Destination,
        mut request: Request,
        owner: Owner,
        timeout_ms: u32,
    ) -> Result<(Handle, SocketAddrV6)> {
        let (channels, index) = self.channel_for(destination, owner.uid)?;
        let entry = &channels.entries[index];
        let is_unnamed = request.client.ip().to_canonical().is_unspecified();
        if let Some(source) = entry.source().filter(|_| is_unnamed) {
            let scope = u32::from(source.is_unicast_link_local()) * destination.scope;
            request.client = SocketAddrV6::new(source, request.client.port(), 0, scope);
        }
        // The list stays locked until the channel has the request, or the timers could find it idle.
        let channel = entry.channel.clone();
        let mut state = channel.state.lock();
        let id = state.connections.connect(owner, request);
        let failure = state.closed_with.map_or(ENOBUFS, errno);
        state.was_used = true;
        id.inspect(|&id| state.connections.set_timeout(id, timeout_ms));
        drop(state);
        drop(channels);
        SocketChannel::unlock_and_send(channel.state.lock());
        Ok((Handle::new(channel, id.ok_or(failure)?), request.client))
    }
}

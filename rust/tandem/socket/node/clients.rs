// SPDX-License-Identifier: GPL-2.0

//! The channels of this node's clients. There is one for each destination.

use super::{max_channels, Channels, Entry, Node, Origin};
use crate::{
    fabric::fault::Code,
    socket::{
        channel::{is_loopback, Connections, Destination, Handle, Plan, SocketChannel},
        owner::{errno, Owner},
    },
};
use core::net::SocketAddrV6;
use kernel::{prelude::*, sync::MutexGuard};
use rdma::{Netdev, Text};
use rdma_support::{
    compat::errno::{ENETUNREACH, ENOBUFS},
    socket::ip,
};
use tandem_protocol::{socket::Request, wire::Side};

impl Channels {
    /// The limit, if any, that keeps user `uid` from making a channel. Any user can think of addresses
    /// of this node, and of addresses that nobody has. Those must not use up the channels of all.
    fn limit_reached(&self, uid: u32, is_local: bool) -> Option<(usize, &'static str)> {
        let (all, most) = (|| self.of(Side::Primary), max_channels());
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

    fn leading_to(&self, destination: Destination) -> Option<usize> {
        self.entries.iter().position(|it| {
            it.channel.side == Side::Primary
                && it.channel.destination == destination
                && it.is_open()
        })
    }
}

impl Node {
    fn check_limits(&self, channels: &Channels, plan: &Plan, uid: u32) -> Result {
        let Some((limit, what)) = channels.limit_reached(uid, plan.is_local) else {
            return Ok(());
        };
        let peer = plan.peer;
        self.warn(
            Code::NoMemory,
            format_args!("{peer}: the limit of {limit} {what} is reached"),
        );
        Err(ENOBUFS)
    }

    /// Makes the channel to `destination`, unless another caller does so first. Returns its index.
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
        // The caller's cgroup may throttle it for the tables, which must not hold up others.
        drop(channels);
        // The route to an own link-local address is through the loopback interface.
        let own = Some(address).filter(|it| plan.is_local && it.is_unicast_link_local());
        let Some(source) = own.or_else(|| ip::source_towards(address, scope)) else {
            self.warn(Code::NoPath, format_args!("no route to {}", plan.peer));
            return Err(ENETUNREACH);
        };
        let is_routed = own.is_none() && !is_loopback(address);
        let mut settings = self.primary(is_routed.then_some(&*plan.peer))?;
        settings.path.is_ip = true;
        let connections = Connections::new().ok_or(ENOMEM)?;
        let mut channels = self.channels.lock();
        if let Some(index) = channels.leading_to(destination) {
            return Ok((channels, index));
        }
        self.check_limits(&channels, &plan, uid)?;
        let origin = Origin::Outgoing { source, uid };
        let index = self.add(&mut channels, &plan, connections, &settings, origin)?;
        Ok((channels, index))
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
        let channels = self.channels.lock();
        let (channels, index) = match channels.leading_to(destination) {
            Some(index) => (channels, index),
            None => self.add_outgoing(channels, destination, owner.uid)?,
        };
        let entry = &channels.entries[index];
        let is_unnamed = request.client.ip().to_canonical().is_unspecified();
        if let (&Origin::Outgoing { source, .. }, true) = (&entry.origin, is_unnamed) {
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

// SPDX-License-Identifier: GPL-2.0

//! One end of a channel of the sockets, which its connection and its programs share.
//!
//! A queue pair's lock is taken before the channel's lock. So a program unlocks the channel before it
//! sends.

use super::{lane::Lane, owner::Owner, ports::Ports, workload::Attachment};
use crate::connection::{session::Session, stats::Time};
use core::net::{Ipv6Addr, SocketAddrV6};
use kernel::{
    alloc::flags::GFP_KERNEL_ACCOUNT,
    new_condvar,
    prelude::*,
    sync::{Arc, CondVar},
};
use rdma::{qp::QueuePair, Text};
use rdma_support::{
    lock::{SpinLockBh, SpinLockBhGuard},
    new_spinlock_bh, random,
    socket::ip,
    worker::Waker,
};
use tandem_protocol::{
    channel::Pairing,
    flow::{Demand, Payload},
    socket::{self as protocol, Connection, Id, Request},
    stream::Memory,
    wire::Side,
};

pub(super) type Connections = protocol::Connections<Heap, Owner>;
pub(super) type Guard<'a> = SpinLockBhGuard<'a, State>;

/// A channel's tables are charged to the program whose `connect` has made it.
pub(super) enum Heap {}

impl Memory for Heap {
    type Array<T> = VVec<T>;

    fn array<T: Clone>(len: usize, value: T) -> Option<VVec<T>> {
        VVec::from_elem(value, len, GFP_KERNEL_ACCOUNT).ok()
    }
}

pub(super) fn is_loopback(address: Ipv6Addr) -> bool {
    address.to_canonical().is_loopback()
}

/// Whether `address` can be that of one host.
pub(super) fn is_unicast(address: Ipv6Addr) -> bool {
    let is_broadcast = address.to_ipv4_mapped().is_some_and(|it| it.is_broadcast());
    let address = address.to_canonical();
    !(address.is_unspecified() || address.is_multicast() || is_broadcast)
}

/// Where a channel leads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Destination {
    /// The servers' address. An IPv4 address is mapped.
    pub(super) address: Ipv6Addr,
    /// The interface through which it goes, or 0 if that is left to the address.
    pub(super) scope: u32,
}

pub(super) struct State {
    pub(super) connections: Connections,
    pub(super) pairing: Pairing,
    /// The queue pair of the connection, while it is established.
    pub(super) qp: Option<Arc<QueuePair<Session<Attachment>>>>,
    /// A frame is due, but the connection is out of credits or send slots. It sends the frame when it
    /// gets more, so programs need not try.
    pub(super) is_backlogged: bool,
    /// A connection has been established since the last reset.
    pub(super) has_connected: bool,
    /// The connection has sent a goodbye, and has ended since.
    pub(super) has_left: bool,
    /// Once it takes no more connections, and waits to be removed: the error that they got.
    pub(super) closed_with: Option<protocol::Error>,
    /// A connection was made since the timers last looked.
    pub(super) was_used: bool,
    /// The rounds of attempts that have failed since the last connection.
    pub(super) failed_rounds: u32,
    /// Since when every round has found that the peer has no such channel to offer.
    pub(super) absent_since: Option<Time>,
}

impl State {
    /// The connection of `handle`, which must belong to this channel.
    #[inline(always)]
    pub(super) fn get(&self, handle: &Handle) -> Result<&Connection<Owner>> {
        self.connections.get(handle.id).ok_or(EBADF)
    }
}

#[pin_data]
pub(crate) struct SocketChannel {
    #[pin]
    pub(super) state: SpinLockBh<State>,
    /// Notified when `has_left` is set.
    #[pin]
    pub(super) left: CondVar,
    pub(super) number: u64,
    /// A primary has the clients, and a secondary the servers.
    pub(crate) side: Side,
    /// The other end's address, for people.
    pub(crate) peer: Text<64>,
    pub(super) destination: Destination,
    /// The other end is on this node.
    pub(super) is_local: bool,
    pub(super) lane: Arc<Lane>,
    ports: Arc<Ports>,
    timers: Waker,
}

/// What describes a new [`SocketChannel`].
pub(super) struct Plan {
    pub(super) side: Side,
    pub(super) peer: Text<64>,
    pub(super) destination: Destination,
    pub(super) is_local: bool,
}

impl SocketChannel {
    #[inline(never)]
    pub(super) fn new(
        number: u64,
        plan: &Plan,
        connections: Connections,
        lane: Arc<Lane>,
        ports: Arc<Ports>,
        timers: Waker,
    ) -> Result<Arc<Self>> {
        let state = init!(State {
            connections,
            pairing: Pairing::new(random::next_u64()),
            qp: None,
            is_backlogged: false,
            has_connected: false,
            has_left: false,
            closed_with: None,
            was_used: false,
            failed_rounds: 0,
            absent_since: None,
        });
        let channel = pin_init!(Self {
            state <- new_spinlock_bh!(state, "tandem::SocketChannel"),
            left <- new_condvar!(),
            number,
            side: plan.side,
            peer: plan.peer,
            destination: plan.destination,
            is_local: plan.is_local,
            lane,
            ports,
            timers,
        });
        Arc::pin_init(channel, GFP_KERNEL)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.state.lock().qp.is_some()
    }

    /// How many connections still need it.
    pub(crate) fn active(&self) -> usize {
        self.state.lock().connections.active()
    }

    /// Fails its connections with `error`, and has it removed. Returns how many they were.
    #[inline(never)]
    pub(super) fn close(&self, error: protocol::Error) -> usize {
        let mut state = self.state.lock();
        let active = state.connections.active();
        state.closed_with.get_or_insert(error);
        let tables = state.connections.close(error);
        drop(state);
        drop(tables);
        self.timers.wake();
        active
    }

    /// The interface on which `request` has arrived, if its addresses are credible. Only this node may
    /// speak for its own addresses.
    fn check(&self, request: &Request) -> Option<u32> {
        let (client, server) = (*request.client.ip(), self.destination.address);
        let is_credible = self.side == Side::Secondary
            && is_unicast(client)
            && client.to_ipv4_mapped().is_some() == server.to_ipv4_mapped().is_some()
            && (self.is_local || ip::interface_of(client, 0).is_none() && !is_loopback(client));
        ip::interface_of(server, self.destination.scope).filter(|_| is_credible)
    }

    /// Passes the requests of the last frame to their listeners.
    #[inline(always)]
    pub(super) fn take_requests(this: &Arc<Self>, state: &mut State) {
        while let Some((stream, request)) = state.connections.next_request() {
            state.was_used = true;
            Self::take_request(this, &mut state.connections, stream, request);
        }
    }

    #[inline(never)]
    fn take_request(
        this: &Arc<Self>,
        connections: &mut Connections,
        stream: tandem_protocol::stream::Incoming,
        mut request: Request,
    ) {
        let found = this.check(&request).and_then(|interface| {
            let server = this.destination.address;
            if request.client.ip().is_unicast_link_local() {
                request.client.set_scope_id(interface);
            }
            let listener = this.ports.find(&request, server, interface)?;
            Some((listener.new_owner()?, listener))
        });
        let Some((owner, listener)) = found else {
            return connections.refuse(stream);
        };
        let Some(id) = connections.admit(stream, request, owner) else {
            return;
        };
        match listener.push(this, id) {
            Some(true) => drop(connections.answer(id)),
            Some(false) => {}
            None => connections.release(id),
        }
    }

    /// The server's name in a connection that was made for `request`.
    pub(super) fn server(&self, request: &Request) -> SocketAddrV6 {
        let address = self.destination.address;
        let scope = match (address.is_unicast_link_local(), self.side) {
            (false, _) => 0,
            (true, Side::Primary) => self.destination.scope,
            (true, Side::Secondary) => request.client.scope_id(),
        };
        SocketAddrV6::new(address, request.port, 0, scope)
    }

    /// This end's name and the other's, in a connection that was made for `request`.
    pub(super) fn names(&self, request: &Request) -> [SocketAddrV6; 2] {
        match self.side {
            Side::Primary => [request.client, self.server(request)],
            Side::Secondary => [self.server(request), request.client],
        }
    }

    /// Drops the lock, and sends any frames that are due.
    #[inline(always)]
    pub(super) fn unlock_and_send(state: Guard<'_>) {
        if state.is_backlogged || state.connections.demand() != Demand::Ready {
            return;
        }
        let qp = state.qp.clone();
        drop(state);
        if let Some(qp) = qp {
            // If the connection has ended, the next connection sends the frames.
            let _ = qp.send_with(Session::kick);
        }
    }
}

/// The right to use a connection. Dropping it closes the connection, or resets one that no program has
/// accepted. That takes the channel's lock.
pub(super) struct Handle {
    pub(super) channel: Arc<SocketChannel>,
    pub(super) id: Id,
}

impl Handle {
    pub(super) fn new(channel: Arc<SocketChannel>, id: Id) -> Self {
        Self { channel, id }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_> {
        self.channel.state.lock()
    }

    /// Makes a call on the connection, and sends what that has made due.
    #[inline(always)]
    pub(super) fn call<R>(&self, call: impl FnOnce(&mut Connections, Id) -> R) -> R {
        let mut state = self.lock();
        let result = call(&mut state.connections, self.id);
        SocketChannel::unlock_and_send(state);
        result
    }

    /// See [`Connections::answer`].
    pub(super) fn answer(&self) -> bool {
        self.call(Connections::answer)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.call(|connections, id| {
            let is_accepted = |it: &Connection<Owner>| protocol::Owner::is_attached(&it.owner);
            if !connections.get(id).is_some_and(is_accepted) {
                connections.abort(id, None);
            }
            connections.edit_owner(id, Owner::detach);
            connections.release(id);
        });
    }
}

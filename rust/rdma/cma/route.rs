// SPDX-License-Identifier: GPL-2.0

//! Resolving a peer's address, and the side of the handshake that sends the request.

use super::{
    connection::failure,
    id::{address_of, ends, Id, Owner, Params, Sockaddr},
    Caller, Connectable, Connection, REQUEST_PRIVATE_DATA,
};
use crate::{
    device::{DeviceSet, LinkLayer, Port},
    runtime::{Cause, CauseResult, During, Handle, Phrase, RejectReason, Result},
};
use core::{net::SocketAddr, ptr};
use kernel::{error::to_result, prelude::*, sync::Arc};
use rdma_support::compat::errno::{
    EADDRINUSE, EADDRNOTAVAIL, ECONNREFUSED, EHOSTUNREACH, ENETUNREACH, ENODATA,
};
use rdma_sys as sys;

/// For each of the two steps of resolution.
const RESOLVE_TIMEOUT_MS: c_ulong = 5000;
/// `rdma_cm` itself would go on for over a minute.
const WAIT_LIMIT_MS: u32 = 30_000;

/// The way to a peer, for one connection. [`Route::resolve`] finds it.
pub struct Route {
    owner: Handle<Owner>,
    port: Port,
    ends: (SocketAddr, SocketAddr),
}

fn resolve_address(id: &Id, source: Option<SocketAddr>, peer: SocketAddr) -> CauseResult {
    if source.is_some_and(|source| source.is_ipv4() != peer.is_ipv4()) {
        return Err(mismatch!("one address is IPv4, and the other IPv6"));
    }
    let (mut from, mut to) = (source.map(Sockaddr::new).transpose()?, Sockaddr::new(peer)?);
    let from = from.as_mut().map_or(ptr::null_mut(), Sockaddr::as_ptr);
    let started = id.enter(|id| {
        // SAFETY: The ID is valid and idle, and the addresses are copied.
        Ok(unsafe { (id.caller.rdma_resolve_addr)(id.id, from, to.as_ptr(), RESOLVE_TIMEOUT_MS) })
    })?;
    match (to_result(started), source) {
        (Err(EADDRNOTAVAIL | ENODEV), Some(source)) => {
            return Err(Cause::NotAnRdmaAddress(source.ip()))
        }
        (Err(EADDRINUSE), Some(source)) => return Err(Cause::AddressInUse(source)),
        _ => {}
    }
    let wanted = [
        sys::RDMA_CM_EVENT_ADDR_RESOLVED,
        sys::RDMA_CM_EVENT_ADDR_ERROR,
    ];
    let status = match started {
        0 => id.wait(&wanted, WAIT_LIMIT_MS)?.1,
        failed => failed,
    };
    to_result(status).map_err(|errno| match errno {
        ENODEV => Cause::NoRdmaRoute(peer.ip()),
        ETIMEDOUT | ENODATA => Cause::NoNeighbour(address_of(peer)),
        ENETUNREACH | EHOSTUNREACH | EADDRNOTAVAIL => Cause::NoPath(address_of(peer)),
        _ => errno.into(),
    })
}

fn resolve_path(id: &Id, peer: SocketAddr) -> CauseResult {
    let started = id.enter(|id| {
        // SAFETY: The ID is valid, and `rdma_cm` checks its state.
        Ok(unsafe { (id.caller.rdma_resolve_route)(id.id, RESOLVE_TIMEOUT_MS) })
    })?;
    let wanted = [
        sys::RDMA_CM_EVENT_ROUTE_RESOLVED,
        sys::RDMA_CM_EVENT_ROUTE_ERROR,
    ];
    let status = match started {
        0 => id.wait(&wanted, WAIT_LIMIT_MS)?.1,
        failed => failed,
    };
    to_result(status).map_err(|errno| match errno {
        EAGAIN | ETIMEDOUT => Cause::NoSubnetManager,
        EINVAL => Cause::NoPath(address_of(peer)),
        _ => errno.into(),
    })
}

impl Route {
    pub(crate) fn among(
        devices: &DeviceSet,
        caller: Caller,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> Result<Self> {
        const STEP: Phrase = phrase!("resolving the route");
        let id = Id::new(caller, None).during(STEP)?;
        let route = Self::resolve_with(&id, devices, source, peer);
        route.inspect_err(|_| Id::release(&id)).during(STEP)
    }

    fn resolve_with(
        id: &Arc<Id>,
        devices: &DeviceSet,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> CauseResult<Self> {
        resolve_address(id, source, peer)?;
        // SAFETY: The ID is valid, and its address is resolved, so these no longer change.
        let (port, ends) = id.enter(|id| unsafe {
            Ok((
                devices.port((*id.id).device, (*id.id).port_num),
                ends(id.id)?,
            ))
        })?;
        let port = port.ok_or(Cause::NoRdmaRoute(peer.ip()))?;
        let owner = Owner::new(id.clone(), &port)?;
        resolve_path(id, peer)?;
        id.set_port(&port);
        Ok(Self { owner, port, ends })
    }

    /// The port that leads to the peer, on which to create the queue.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The address that the connection will come from.
    pub fn local_address(&self) -> SocketAddr {
        self.ends.0
    }

    /// Connects `queue`, which must be on [`Self::port`], with up to [`REQUEST_PRIVATE_DATA`] bytes for the
    /// listener. It sleeps until the handshake is over, for up to 30 seconds. Before that, Soft-iWARP
    /// waits for its TCP connection as long as TCP does, which also delays the removal of its device.
    ///
    /// `answer` is filled with the private data of the peer's acceptance or rejection, and with zeros after
    /// that.
    ///
    /// # Errors
    ///
    /// After a failure, `queue` is dropped.
    ///
    /// - [`Cause::Rejected`] if the peer has no listener there, or its program refuses.
    /// - [`Cause::NoAnswer`] if the time is up.
    /// - [`Cause::Limit`] if `private_data` is too long.
    /// - [`Cause::Mismatch`] if `queue` is on another port.
    /// - On Soft-RoCE, [`Cause::LinkDown`], [`Cause::NoPath`] or [`Cause::AddressChanged`] if the link, the
    ///   route or the address has gone, and [`Cause::Qp1Failed`] if the driver has stopped QP1.
    /// - [`Cause::Errno`] if memory runs out, the core or the driver refuses, or a signal arrives (`EINTR`).
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "rdma_connect")]
    pub fn connect<Q: Connectable>(
        self,
        queue: Q,
        private_data: &[u8],
        answer: &mut [u8],
    ) -> Result<Connection<Q>> {
        const STEP: Phrase = phrase!("connecting");
        answer.fill(0);
        self.port.check_cm()?;
        let mut params =
            Params::new(queue.queue(), private_data, REQUEST_PRIVATE_DATA).during(STEP)?;
        let connection = Connection::new(self.owner, queue, self.ends, None).during(STEP)?;
        let connected = connection.handshake(|id, queue| {
            let connected = request(id, queue, &mut params);
            let data = id.answer().map(|it| it.private_data);
            (answer.iter_mut().zip(data.into_iter().flatten())).for_each(|(to, byte)| *to = byte);
            connected
        });
        let received = connected.during(STEP)?;
        connection.start().during(STEP)?;
        connection.with_nudges(received).during(STEP)
    }
}

/// Sends the request, waits for the answer, and puts `queue` in service. Returns what
/// `read_socket` did before that.
fn request(id: &Id, queue: &impl Connectable, params: &mut Params<'_>) -> CauseResult<u64> {
    let (own, port) = (queue.queue().params(), queue.queue().port());
    id.enter(|id| id.check_port(port).and_then(|()| id.check_egress()))?;
    id.expect_peer();
    id.enter(|id| {
        if port.link_layer() == LinkLayer::Iwarp {
            id.advance(queue.queue(), own.reads, own.peer_reads)?;
        }
        // SAFETY: The ID is valid, `rdma_cm` checks its state, and it copies the private data.
        match to_result(unsafe { (id.caller.rdma_connect)(id.id, &mut params.0) }) {
            // Soft-iWARP makes the TCP connection within the call.
            Err(ECONNREFUSED) => Err(Cause::Rejected(RejectReason::INVALID_SERVICE_ID)),
            Err(ETIMEDOUT | EHOSTUNREACH) => Err(Cause::NoAnswer),
            Err(ERESTARTSYS) => Err(EINTR.into()),
            sent => Ok(sent?),
        }
    })?;
    let wanted = [
        sys::RDMA_CM_EVENT_CONNECT_RESPONSE,
        sys::RDMA_CM_EVENT_ESTABLISHED,
        sys::RDMA_CM_EVENT_REJECTED,
        sys::RDMA_CM_EVENT_UNREACHABLE,
        sys::RDMA_CM_EVENT_CONNECT_ERROR,
    ];
    let (event, status) = id.wait(&wanted, WAIT_LIMIT_MS)?;
    let reads = own.reads.min(id.answer().map_or(0, |it| it.reads));
    match event {
        sys::RDMA_CM_EVENT_CONNECT_RESPONSE => id.enter(|id| {
            id.advance(queue.queue(), reads, own.peer_reads)?;
            id.accept(None)
        })?,
        sys::RDMA_CM_EVENT_ESTABLISHED => {}
        _ => return Err(failure(event, status)),
    }
    // iWARP's drivers do not agree on which of the two depths is ours. They enforce the limit themselves.
    queue.allow_reads(if port.link_layer() == LinkLayer::Iwarp {
        own.reads
    } else {
        reads
    })?;
    let received = id.enter(|id| Ok(id.read_socket()))?;
    queue.open();
    Ok(received)
}

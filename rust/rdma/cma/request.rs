// SPDX-License-Identifier: GPL-2.0

//! An incoming request, and the side of the handshake that answers it.

use super::{
    id::{ends, withdrawn_or, Id, Offer, Owner, Params},
    listener::{Backlog, Ending},
    Caller, Connectable, Connection, ACCEPT_PRIVATE_DATA, REJECT_PRIVATE_DATA,
    REQUEST_PRIVATE_DATA,
};
use crate::{
    device::Port,
    runtime::{check_may_sleep, Cause, CauseResult, During, Handle, Result},
};
use core::net::SocketAddr;
use kernel::{error::to_result, sync::Arc};
use rdma_sys as sys;

/// A peer's request to connect. Accept or reject it within a few seconds, from any thread. Dropping the
/// request rejects it.
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct Request {
    owner: Handle<Owner>,
    backlog: Arc<Backlog>,
    port: Port,
    ends: (SocketAddr, SocketAddr),
    private_data: [u8; REQUEST_PRIVATE_DATA],
    reads: u8,
    peer_reads: u8,
}

impl Request {
    /// # Safety
    ///
    /// As for [`Id::adopt`], and `event` is the request.
    pub(super) unsafe fn receive(
        child: *mut sys::rdma_cm_id,
        event: &sys::rdma_cm_event,
        port: Port,
        caller: Caller,
        backlog: Arc<Backlog>,
    ) -> CauseResult<Self> {
        // SAFETY: By this function's requirements.
        let (offer, ends) = unsafe { (Offer::of(event), ends(child)?) };
        Ok(Self {
            // SAFETY: By this function's requirements; nothing can fail after this.
            owner: unsafe { Id::adopt(child, &port, caller) }?,
            backlog,
            port,
            ends,
            private_data: core::array::from_fn(|at| offer.private_data[at]),
            reads: offer.reads,
            peer_reads: offer.peer_reads,
        })
    }

    /// The port that the request came through, on which to create the queue.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// The address that the peer connects to.
    pub fn local_address(&self) -> SocketAddr {
        self.ends.0
    }

    /// The peer's address. On InfiniBand and RoCE it is what the peer claims.
    pub fn peer_address(&self) -> SocketAddr {
        self.ends.1
    }

    /// The request's private data, padded with zeros. iWARP can carry more, which is left out.
    pub fn private_data(&self) -> &[u8; REQUEST_PRIVATE_DATA] {
        &self.private_data
    }

    /// Connects `queue`, which must be on [`Self::port`], and answers with up to [`ACCEPT_PRIVATE_DATA`]
    /// bytes. It sleeps, but does not wait for the end of the handshake. On iWARP, the peer must send the
    /// first message.
    ///
    /// # Errors
    ///
    /// After a failure, `queue` is dropped and the request is rejected.
    ///
    /// - [`Cause::Limit`] if `private_data` is too long.
    /// - [`Cause::Mismatch`] if `queue` is on another port.
    /// - [`Cause::Withdrawn`] if the peer has given up.
    /// - On Soft-RoCE, [`Cause::LinkDown`], [`Cause::NoPath`] or [`Cause::AddressChanged`] if the link, the
    ///   route or the address has gone.
    /// - [`Cause::Errno`] if memory runs out, or the core or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "rdma_accept")]
    pub fn accept<Q: Connectable>(self, queue: Q, private_data: &[u8]) -> Result<Connection<Q>> {
        self.answer(queue, private_data)
            .during(phrase!("accepting"))
    }

    fn answer<Q: Connectable>(self, queue: Q, private_data: &[u8]) -> CauseResult<Connection<Q>> {
        check_may_sleep()?;
        let mut params = Params::new(queue.queue(), private_data, ACCEPT_PRIVATE_DATA)?;
        let reads = self.reads.min(params.0.initiator_depth);
        let peer_reads = self.peer_reads.min(params.0.responder_resources);
        (params.0.initiator_depth, params.0.responder_resources) = (reads, peer_reads);
        queue.allow_reads(reads)?;
        let ending = Ending::new(self.backlog)?;
        let connection = Connection::new(self.owner, queue, self.ends, Some(ending))?;
        connection.start()?;
        connection.handshake(|id, queue| {
            // The QP must be ready before the answer is sent, because data can arrive before the RTU.
            id.enter(|id| {
                id.advance(queue.queue(), reads, peer_reads)?;
                id.accept(Some(&mut params))
            })
        })?;
        Ok(connection)
    }

    /// Rejects the request, with up to [`REJECT_PRIVATE_DATA`] bytes that tell the peer why. It sleeps.
    ///
    /// # Errors
    ///
    /// After a failure the request is dropped, which rejects it without private data. The causes are those
    /// of [`Self::accept`].
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result {
        let rejected = self.owner.0.enter(|id| {
            let (data, len) = (private_data.as_ptr().cast(), private_data.len());
            Cause::limit(
                phrase!("bytes of private data"),
                len,
                0..=REJECT_PRIVATE_DATA,
            )?;
            id.check_egress()?;
            let reason = sys::IB_CM_REJ_CONSUMER_DEFINED as u8;
            // SAFETY: The ID is valid, `rdma_cm` checks its state, and it copies the private data.
            to_result(unsafe { (id.caller.rdma_reject)(id.id, data, len as u8, reason) })
                .map_err(withdrawn_or)
        });
        rejected.during(phrase!("rejecting"))
    }
}

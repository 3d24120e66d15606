// SPDX-License-Identifier: GPL-2.0

//! A connection, and how `rdma_cm`'s events change its queue.

use super::{
    id::{Id, Owner},
    listener::Ending,
    nudge::Nudges,
    Connectable,
};
use crate::{
    device::LinkLayer,
    qp::{self, QueuePair},
    queue::Managed,
    runtime::{
        code_of, work::Work, Cause, CauseResult, Error, Event, Handle, Object, RejectReason,
        Result, Scope,
    },
};
use core::net::SocketAddr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use rdma_support::{compat::errno::ECONNREFUSED, new_shared};
use rdma_sys as sys;

static NEXT_ID: Atomic<u64> = Atomic::new(1);

/// Identifies a [`Connection`] in [`super::ListenHandler::ended`]. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u64);

/// The cause for an event that ends a handshake.
pub(super) fn failure(event: sys::rdma_cm_event_type, status: c_int) -> Cause {
    match (event, to_result(status)) {
        (sys::RDMA_CM_EVENT_UNREACHABLE, _) => Cause::NoAnswer,
        (sys::RDMA_CM_EVENT_REJECTED, Ok(())) => Cause::Rejected(RejectReason(status as u32)),
        // iWARP has only these two reasons.
        (sys::RDMA_CM_EVENT_REJECTED, Err(ECONNREFUSED)) => {
            Cause::Rejected(RejectReason::CONSUMER_DEFINED)
        }
        (sys::RDMA_CM_EVENT_REJECTED, Err(_)) => Cause::Rejected(RejectReason::INVALID_SERVICE_ID),
        (_, result) => result.err().map_or(Cause::Withdrawn, Cause::from),
    }
}

/// The object that ties an ID to a queue. It is younger than the queue, so it is released first: iWARP's
/// ID holds a reference to the QP.
#[pin_data]
struct Link<Q> {
    owner: Handle<Owner>,
    queue: Q,
    id: ConnectionId,
    /// For an accepted connection, until it has ended.
    #[pin]
    ending: Mutex<Option<Ending>>,
}

impl<Q: Connectable> Link<Q> {
    fn cm(&self) -> &Arc<Id> {
        &self.owner.0
    }

    fn report(&self, reason: Error) {
        let ending = self.ending.lock().take();
        if let Some(ending) = ending {
            ending.report(self.id, reason);
        }
    }

    /// Sends a DREQ or a DREP, or closes iWARP's TCP connection. If that fails, the peer times out.
    fn disconnect(&self) {
        let _ = self.cm().enter(|id| {
            id.check_egress()?;
            // SAFETY: The ID is valid, and `rdma_cm` checks its state.
            Ok(unsafe { (id.caller.rdma_disconnect)(id.id) })
        });
    }

    fn end(&self, cause: Cause) {
        self.queue
            .drain(cause.during(phrase!("using the connection")));
        self.disconnect();
    }
}

impl<Q: Connectable> Object for Link<Q> {
    unsafe fn release(&self, revoked: bool) {
        if revoked {
            let reason = Cause::Revoked.during(phrase!("using the connection"));
            self.queue.fail(reason);
            self.report(reason);
        }
        Id::release(self.cm());
    }

    fn serve(&self) {
        let (events, status) = self.cm().take_events();
        // A DREQ can arrive before the RTU. Open first, to deliver the messages that are waiting.
        if events.has(sys::RDMA_CM_EVENT_ESTABLISHED) || events.has(sys::RDMA_CM_EVENT_DISCONNECTED)
        {
            self.queue.open();
        }
        let failures = [
            sys::RDMA_CM_EVENT_REJECTED,
            sys::RDMA_CM_EVENT_UNREACHABLE,
            sys::RDMA_CM_EVENT_CONNECT_ERROR,
        ];
        if let Some(event) = failures.into_iter().find(|&event| events.has(event)) {
            self.queue
                .drain(failure(event, status).during(phrase!("connecting")));
        } else if events.has(sys::RDMA_CM_EVENT_DISCONNECTED) {
            self.end(Cause::Disconnected);
        } else if events.has(sys::RDMA_CM_EVENT_ADDR_CHANGE) {
            self.end(Cause::AddressChanged);
        }
        if events.has(sys::RDMA_CM_EVENT_USER) {
            // This fails only if the connection is ending.
            // SAFETY: Only `Nudges` raises the event, within `Driver::nudges`. A QP connects only once.
            let _ = unsafe { self.queue.queue().nudge() };
        }
        if self.cm().is_removed() {
            self.end(Cause::Revoked);
            Id::release(self.cm());
        }

        let work = self.queue.take_cm_work();
        if work.early_data {
            // Data proves that the peer got our answer, even if its RTU is lost.
            let _ = self.cm().enter(|id| {
                // SAFETY: The ID is valid, and `rdma_cm` checks its state.
                Ok(unsafe { (id.caller.rdma_notify)(id.id, sys::IB_EVENT_COMM_EST) })
            });
        }
        if work.disconnect {
            self.disconnect();
        }
        work.ended
            .into_iter()
            .for_each(|reason| self.report(reason));
    }

    /// A RoCE connection cannot outlive its GID table entry, even if the address comes back.
    fn port_event(&self, number: u32, event: Event) {
        let port = self.queue.queue().port();
        if (event, number, port.link_layer())
            == (Event::GID_CHANGE, port.number(), LinkLayer::RoceV2)
            && self.cm().enter(|id| id.check_roce_route()) == Err(Cause::AddressChanged)
        {
            self.end(Cause::AddressChanged);
        }
    }
}

/// A queue and the `rdma_cm` ID that connects it. Dropping it tells the peer once, and does not wait for an
/// answer. Sends that are still in flight may be lost.
#[doc(alias = "rdma_cm_id")]
pub struct Connection<Q: Connectable> {
    link: Handle<Link<Q>>,
    ends: (SocketAddr, SocketAddr),
    nudges: Option<Work>,
}

impl<Q: Connectable> Connection<Q> {
    pub(super) fn new(
        owner: Handle<Owner>,
        queue: Q,
        ends: (SocketAddr, SocketAddr),
        ending: Option<Ending>,
    ) -> CauseResult<Self> {
        let scope = owner.scope().clone();
        if !Arc::ptr_eq(&scope, queue.queue().scope()) {
            return Err(mismatch!(
                "the queue is on another device than the one that rdma_cm has chosen"
            ));
        }
        let link = pin_init!(Link {
            owner,
            queue,
            id: ConnectionId(NEXT_ID.fetch_add(1, Relaxed)),
            ending <- new_shared!(Mutex(ending), "rdma::cma::Connection"),
        });
        let link = Scope::adopt_calling(&scope, link, code_of::<Q>())?;
        Ok(Self {
            link,
            ends,
            nudges: None,
        })
    }

    /// Lets the scope's worker act on the events of the ID and of the queue.
    pub(super) fn start(&self) -> CauseResult {
        let is_accepted = self.link.ending.lock().is_some();
        (self.link.queue).attach_cm(self.link.notifier().clone(), is_accepted)?;
        self.link.cm().observe(self.link.notifier());
        Ok(())
    }

    /// For the side that has connected, and has `received` bytes in the handshake.
    pub(super) fn with_nudges(mut self, received: u64) -> CauseResult<Self> {
        let count = self.link.queue.queue().port().device().driver().nudges();
        let start = || Nudges::start(self.link.scope(), self.link.cm().clone(), received, count);
        self.nudges = (count > 0).then(start).transpose()?;
        Ok(self)
    }

    /// Calls `run`, during which the QP is not destroyed. After a failure the ID is gone first.
    pub(super) fn handshake<T>(
        &self,
        run: impl FnOnce(&Id, &Q) -> CauseResult<T>,
    ) -> CauseResult<T> {
        let (id, queue) = (self.link.cm(), &self.link.queue);
        (queue.queue()).hold(|| run(id, queue).inspect_err(|_| Id::release(id)))
    }

    /// What identifies it in [`super::ListenHandler::ended`].
    pub fn id(&self) -> ConnectionId {
        self.link.id
    }

    /// Our address.
    pub fn local_address(&self) -> SocketAddr {
        self.ends.0
    }

    /// The peer's address.
    pub fn peer_address(&self) -> SocketAddr {
        self.ends.1
    }

    /// Drops the connection, and waits until its ID and its queue pair are destroyed. If a clone of the
    /// queue pair exists, the queue pair stays.
    #[doc(alias = "rdma_destroy_id")]
    pub fn close(self) {
        Scope::close(self.link.scope().clone(), self);
    }
}

impl<H: qp::Handler> Connection<QueuePair<H, qp::Init>> {
    /// The queue pair if it is in service, or `None` while the handshake of an accepted connection goes on.
    ///
    /// # Errors
    ///
    /// As for [`crate::cm::Connection::queue_pair`].
    pub fn queue_pair(&self) -> Result<Option<QueuePair<H>>> {
        Ok(self
            .link
            .queue
            .status()?
            .then(|| self.link.queue.clone_as()))
    }
}

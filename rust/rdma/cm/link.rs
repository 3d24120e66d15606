// SPDX-License-Identifier: GPL-2.0

//! What each message of the CM does to a connection's queue pair.

use super::{
    id::{Events, IdRef, Message, Unanswered},
    listener::SharedHandler,
    Handler, REP_PRIVATE_DATA,
};
use crate::{
    device::LinkLayer,
    path::Path,
    qp::{Engine, Init, QueuePair},
    runtime::{
        Cause, CauseResult, During, Mtu, Phrase, Psn, Qpn, RejectReason, Result, RetryCount,
    },
};
use kernel::sync::Arc;
use rdma_sys as sys;

pub(super) struct Link<H: Handler> {
    pub(super) qp: QueuePair<H, Init>,
    pub(super) path: Path,
    /// Of the listener that accepted it.
    pub(super) listener: Option<Arc<SharedHandler>>,
}

impl<H: Handler> Link<H> {
    fn replied(
        &self,
        id: IdRef<'_>,
        reply: &sys::ib_cm_rep_event_param,
        private_data: &[u8; REP_PRIVATE_DATA],
    ) -> Result {
        const STEP: Phrase = phrase!("reading the REP");
        let verdict = self.qp.engine(|engine| {
            engine.status()?;
            engine
                .handler()
                .replied(private_data)
                .map_err(|_| Cause::Refused.during(STEP))
        });
        verdict.during(STEP)??;
        self.qp
            .enter_rtr(&self.path, Qpn::masked(reply.remote_qpn))?;
        let rnr_retry = RetryCount::masked(reply.rnr_retry_count() as u8);
        self.qp.enter_rts(
            Psn::masked(reply.starting_psn),
            rnr_retry,
            reply.initiator_depth,
        )?;
        self.send(|| id.send_rtu())
            .during(phrase!("sending the RTU"))
    }

    /// Calls `send`, unless the CM must not send along the path. The ID's release then decides again.
    fn send(&self, send: impl FnOnce() -> CauseResult) -> CauseResult {
        let gate = self.path.port().device().enter()?;
        // SAFETY: The gate keeps the device, which is the path's.
        unsafe { self.path.check_cm_egress(gate.device()) }?;
        send()
    }

    fn open(&self) {
        // If the scope is revoked, the handler has been told that.
        let _ = self.qp.engine(Engine::open);
    }

    fn is_in_service(&self) -> bool {
        self.qp
            .engine(|engine| engine.is_settled() && engine.status().is_ok())
            == Ok(true)
    }

    fn is_settled(&self) -> bool {
        self.qp.engine(|engine| engine.is_settled()) != Ok(false)
    }
}

impl<H: Handler> Events for Link<H> {
    fn message(&self, id: IdRef<'_>, message: Message<'_>) {
        match message {
            Message::Reply(reply, private_data) => match self.replied(id, reply, private_data) {
                Ok(()) => self.open(),
                Err(error) => {
                    // If this is lost, the peer's REP times out.
                    let _ = self.send(|| id.reject(RejectReason::CONSUMER_DEFINED, &[], &[]));
                    self.qp.fail(error);
                }
            },
            Message::Established => self.open(),
            Message::Reject(reason, info, private_data) => {
                let peer_mtu = info.and_then(|info| Mtu::from_code((info >> 4).into()));
                let cause = match (reason, peer_mtu) {
                    (RejectReason::INVALID_MTU, Some(mtu)) => Cause::PeerMtu(mtu),
                    _ => Cause::Rejected(reason),
                };
                if reason == RejectReason::CONSUMER_DEFINED && !self.is_settled() {
                    let _ = self
                        .qp
                        .engine(|engine| engine.handler().rejected(private_data));
                }
                self.qp.drain(cause.during(phrase!("connecting")));
            }
            Message::DisconnectRequest => {
                // A DREQ can overtake the RTU, and then messages may be waiting.
                self.open();
                self.qp
                    .drain(Cause::Disconnected.during(phrase!("DREQ from the peer")));
                // If this fails or is lost, the peer's DREQ times out.
                let _ = self.send(|| id.send_drep());
            }
            Message::DisconnectReply => self
                .qp
                .drain(Cause::Disconnected.during(phrase!("DREP from the peer"))),
        }
    }

    fn unanswered(&self, message: Unanswered) {
        self.qp.fail(Cause::NoAnswer.during(match message {
            Unanswered::Request => phrase!("waiting for the REP"),
            Unanswered::Reply => phrase!("waiting for the RTU"),
            Unanswered::DisconnectRequest => phrase!("waiting for the DREP"),
        }));
    }

    fn serve(&self, id: Option<IdRef<'_>>) {
        let notices = self
            .qp
            .engine(|engine| core::mem::take(&mut engine.notices));
        let notices = notices.unwrap_or_default();
        if let Some(id) = id.filter(|_| notices.early_data) {
            // Data proves that the peer got our REP, even if its RTU is lost. This cannot be called from
            // a softirq: `ib_cm` takes a lock that leaves interrupts on under the one that this takes.
            //
            // A migration is never told. The CM would copy its alternate address, which a peer's LAP can
            // replace, without counting the GID reference in it, and later release that twice.
            // SAFETY: The ID is valid. If this fails, the RTU has come or is still awaited.
            unsafe { sys::ib_cm_notify(id.as_ptr(), sys::IB_EVENT_COMM_EST) };
        }
        if let Some(id) = id.filter(|_| notices.disconnect) {
            // If this fails, the peer has disconnected first or cannot be reached.
            let _ = self.send(|| id.send_dreq());
        }
        if let (Some(reason), Some(listener)) = (notices.ended, &self.listener) {
            listener.call(|handler| handler.ended(self.qp.number(), reason));
        }
    }

    fn path_failed(&self, cause: Cause) -> bool {
        // A link may come back in time for an established connection. A GID never does.
        let is_fatal = match cause {
            Cause::StalePath(_) => self.path.port().link_layer() == LinkLayer::RoceV2,
            Cause::LinkDown => self.path.port().device().is_soft_roce() && !self.is_in_service(),
            _ => false,
        };
        if is_fatal {
            self.qp.drain(cause.during(phrase!("using the path")));
        }
        is_fatal
    }
}

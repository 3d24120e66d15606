// SPDX-License-Identifier: GPL-2.0

//! How each CM event changes a connection's queue pair.

use super::{
    id::{IdOwner, IdRef, Message, TimedOut},
    listener::SharedHandler,
    Handler, REP_PRIVATE_DATA,
};
use crate::{
    device::LinkLayer,
    path::Path,
    qp::{Init, QueuePair},
    queue::Managed,
    runtime::{
        Cause, CauseResult, During, Mtu, Phrase, Psn, Qpn, RejectReason, Result, RetryCount,
    },
};
use kernel::sync::Arc;
use rdma_sys as sys;

/// The owner of a connection's CM ID.
pub(super) struct ConnectionEvents<H: Handler> {
    pub(super) qp: QueuePair<H, Init>,
    pub(super) path: Path,
    /// The handler of the listener that accepted the connection.
    pub(super) listener: Option<Arc<SharedHandler>>,
}

impl<H: Handler> ConnectionEvents<H> {
    /// Shows the REP to the handler, moves the QP to RTS and sends the RTU.
    fn replied(
        &self,
        id: IdRef<'_>,
        reply: &sys::ib_cm_rep_event_param,
        private_data: &[u8; REP_PRIVATE_DATA],
    ) -> Result {
        const STEP: Phrase = phrase!("reading the REP");
        let verdict = self.qp.with_engine(|engine| {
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

    /// Calls `send`, unless the CM must not send along the path now. In that case the message may still
    /// be sent when the ID is destroyed.
    fn send(&self, send: impl FnOnce() -> CauseResult) -> CauseResult {
        let gate = self.path.port().device().enter()?;
        // SAFETY: The gate keeps the device, which is the path's.
        unsafe { self.path.check_cm_egress(gate.device()) }?;
        send()
    }

    fn is_in_service(&self) -> bool {
        self.qp.status() == Ok(true)
    }

    fn is_connecting(&self) -> bool {
        self.qp.status() == Ok(false)
    }
}

impl<H: Handler> IdOwner for ConnectionEvents<H> {
    fn message(&self, id: IdRef<'_>, message: Message<'_>) {
        match message {
            Message::Reply(reply, private_data) => match self.replied(id, reply, private_data) {
                Ok(()) => self.qp.open(),
                Err(error) => {
                    // If this is lost, the peer's REP times out.
                    let _ = self.send(|| id.reject(RejectReason::CONSUMER_DEFINED, &[], &[]));
                    self.qp.fail(error);
                }
            },
            Message::Established => self.qp.open(),
            Message::Reject(reason, info, private_data) => {
                let peer_mtu = info.and_then(|info| Mtu::from_code((info >> 4).into()));
                let cause = match (reason, peer_mtu) {
                    (RejectReason::INVALID_MTU, Some(mtu)) => Cause::PeerMtu(mtu),
                    _ => Cause::Rejected(reason),
                };
                if reason == RejectReason::CONSUMER_DEFINED && self.is_connecting() {
                    let _ = self
                        .qp
                        .with_engine(|engine| engine.handler().rejected(private_data));
                }
                self.qp.drain(cause.during(phrase!("connecting")));
            }
            Message::DisconnectRequest => {
                // A DREQ can arrive before the RTU. Open first, to deliver the messages that are waiting.
                self.qp.open();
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

    fn timed_out(&self, message: TimedOut) {
        self.qp.fail(Cause::NoAnswer.during(match message {
            TimedOut::Request => phrase!("waiting for the REP"),
            TimedOut::Reply => phrase!("waiting for the RTU"),
            TimedOut::DisconnectRequest => phrase!("waiting for the DREP"),
        }));
    }

    fn serve(&self, id: Option<IdRef<'_>>) {
        let work = self.qp.take_cm_work();
        if let Some(id) = id.filter(|_| work.early_data) {
            // Data proves that the peer got our REP, even if its RTU is lost. If the call fails, the RTU
            // has already arrived, or the CM goes on waiting for it.
            //
            // `ib_cm_notify` must not run in a softirq. It takes a lock under which, elsewhere, `ib_cm`
            // takes a second lock that is also held with interrupts on.
            //
            // We never report `IB_EVENT_PATH_MIG` in this way. The CM would copy its alternate address,
            // which a peer's LAP can replace, without taking a reference to the GID entry. Later it would
            // put that reference twice.
            // SAFETY: The ID is valid.
            unsafe { sys::ib_cm_notify(id.as_ptr(), sys::IB_EVENT_COMM_EST) };
        }
        if let Some(id) = id.filter(|_| work.disconnect) {
            // If this fails, the peer has disconnected first or cannot be reached.
            let _ = self.send(|| id.send_dreq());
        }
        if let (Some(reason), Some(listener)) = (work.ended, &self.listener) {
            listener.call(|handler| handler.ended(self.qp.number(), reason));
        }
    }

    fn path_failed(&self, cause: Cause) -> bool {
        // An established connection can outlast a link that is down briefly. A GID table entry that
        // was removed never comes back.
        let is_fatal = match cause {
            Cause::StalePath(_) => self.path.port().link_layer() == LinkLayer::RoceV2,
            Cause::LinkDown => {
                self.path.port().device().driver().egress_errors_are_fatal && !self.is_in_service()
            }
            _ => false,
        };
        if is_fatal {
            self.qp.drain(cause.during(phrase!("using the path")));
        }
        is_fatal
    }
}

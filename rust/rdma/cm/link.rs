// SPDX-License-Identifier: GPL-2.0

//! What each message of the CM does to a connection's queue pair.

use super::{
    id::{answered, Events, IdRef, Message, Unanswered},
    Handler, REP_PRIVATE_DATA,
};
use crate::{
    error::During,
    qp::{Engine, Init, QueuePair},
    Cause, Mtu, Path, Psn, Qpn, RejectReason, Result, RetryCount,
};
use core::ptr;
use rdma_sys as sys;

pub(super) struct Link<H: Handler> {
    pub(super) qp: QueuePair<H, Init>,
    pub(super) path: Path,
}

impl<H: Handler> Link<H> {
    fn replied(
        &self,
        id: IdRef<'_>,
        reply: &sys::ib_cm_rep_event_param,
        private_data: &[u8; REP_PRIVATE_DATA],
    ) -> Result {
        const STEP: &str = "reading the REP";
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
        // SAFETY: The ID is valid.
        answered(unsafe { sys::ib_send_cm_rtu(id.as_ptr(), ptr::null(), 0) })
            .during("sending the RTU")
    }

    fn open(&self) {
        // If the scope is revoked, the handler has been told that.
        let _ = self.qp.engine(Engine::open);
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
                    let _ = id.reject(RejectReason::CONSUMER_DEFINED, &[], &[]);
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
                self.qp.drain(cause.during("connecting"));
            }
            Message::DisconnectRequest => {
                // A DREQ can overtake the RTU, and then messages may be waiting.
                self.open();
                self.qp
                    .drain(Cause::Disconnected.during("DREQ from the peer"));
                // SAFETY: The ID is valid. If this fails or is lost, the peer's DREQ times out.
                unsafe { sys::ib_send_cm_drep(id.as_ptr(), ptr::null(), 0) };
            }
            Message::DisconnectReply => self
                .qp
                .drain(Cause::Disconnected.during("DREP from the peer")),
        }
    }

    fn unanswered(&self, message: Unanswered) {
        self.qp.fail(Cause::NoAnswer.during(match message {
            Unanswered::Request => "waiting for the REP",
            Unanswered::Reply => "waiting for the RTU",
            Unanswered::DisconnectRequest => "waiting for the DREP",
        }));
    }

    fn detach(&self) {
        // An error means that the engine is gone, and its notifier with it.
        let _ = self.qp.engine(|engine| engine.early_data = None);
    }
}

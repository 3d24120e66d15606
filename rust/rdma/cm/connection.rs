// SPDX-License-Identifier: GPL-2.0

//! A connection, and its active opening.

use super::{id::Id, link::Link, listener::SharedHandler, Handler, ServiceId, REQ_PRIVATE_DATA};
use crate::{
    path::Path,
    qp::{Attributes, Engine, Init, QueuePair},
    runtime::{Cause, CauseResult, During, Phrase, Qpn, Result, Scope},
};
use core::ptr;
use kernel::{error::to_result, prelude::*, sync::Arc};
use rdma_sys as sys;

/// The peer has 4.096 µs × 2^18, about a second, to answer each try.
const RESPONSE_TIMEOUT: u8 = 18;
const RETRIES: u8 = 4;
/// A peer can ask the CM for hours, and a wait in a callback holds up the device's removal.
const WAIT_LIMIT_MS: u32 = 30_000;

/// A queue pair and the CM ID that connects it. Dropping it tells the peer, once and without waiting
/// for an answer, and abandons sends that are still in flight.
#[doc(alias = "ib_cm_id")]
pub struct Connection<H: Handler> {
    pub(super) id: Id,
    /// Lent out only once it has opened.
    qp: QueuePair<H>,
    path: Path,
}

impl<H: Handler> Connection<H> {
    pub(super) fn new(
        id: Id,
        qp: QueuePair<H, Init>,
        path: &Path,
        listener: Option<Arc<SharedHandler>>,
    ) -> CauseResult<Self> {
        qp.check_port(path)?;
        let connection = Self {
            id,
            qp: qp.share(),
            path: path.clone(),
        };
        let (path, is_accepted) = (path.clone(), listener.is_some());
        connection.id.attach(Link { qp, path, listener })?;
        if is_accepted {
            connection.qp.engine(Engine::mark_accepted)?;
        }
        Ok(connection)
    }

    /// Sends a REQ for `service` along `path`, with up to [`REQ_PRIVATE_DATA`] bytes for the listener.
    /// It sleeps, but does not wait for the answer. The CM tries for about eight seconds, unless
    /// the peer asks for more time.
    #[doc(alias = "ib_send_cm_req")]
    pub fn connect(
        qp: QueuePair<H, Init>,
        path: &Path,
        service: ServiceId,
        private_data: &[u8],
    ) -> Result<Self> {
        const STEP: Phrase = phrase!("sending the REQ");
        Cause::limit(
            phrase!("bytes of private data"),
            private_data.len(),
            0..=REQ_PRIVATE_DATA,
        )
        .during(STEP)?;
        path.port().check_cm()?;
        let id = Id::new(path.port().device(), Some(path)).during(phrase!("creating a CM ID"))?;
        let connection = Self::new(id, qp, path, None).during(STEP)?;
        connection
            .send_request(service, private_data)
            .during(STEP)?;
        Ok(connection)
    }

    fn send_request(&self, service: ServiceId, private_data: &[u8]) -> CauseResult {
        let config = self.qp.config();
        let to_raw = |path: &Path| {
            let mut record = path.to_raw();
            // The peer derives its acknowledgement timeout from this, and the CM its own.
            if let Some(half) = config.ack_timeout.get().checked_sub(1) {
                record.packet_life_time = record.packet_life_time.min(half);
            }
            record
        };
        let alternate = self.path.alternate();
        let (mut record, mut alternate_record) =
            (to_raw(&self.path), alternate.as_ref().map(to_raw));
        self.id.enter(|gate, id| {
            // The CM would answer both with a bare errno.
            let source = self.path.source_ref(gate)?;
            self.path.port().pkey_index(gate, self.path.pkey())?;
            if let Some(alternate) = &alternate {
                alternate.source_ref(gate)?;
                alternate.port().pkey_index(gate, alternate.pkey())?;
            }
            let mut request = sys::ib_cm_req_param {
                primary_path: &mut record,
                alternate_path: alternate_record
                    .as_mut()
                    .map_or(ptr::null_mut(), ptr::from_mut),
                initiator_depth: config.reads,
                responder_resources: config.peer_reads(),
                ppath_sgid_attr: source.as_ptr(),
                service_id: service.get().to_be(),
                qp_num: self.qp.number().get(),
                qp_type: sys::IB_QPT_RC,
                starting_psn: self.qp.psn().get(),
                private_data: private_data.as_ptr().cast(),
                private_data_len: private_data.len() as u8,
                remote_cm_response_timeout: RESPONSE_TIMEOUT,
                local_cm_response_timeout: RESPONSE_TIMEOUT,
                max_cm_retries: RETRIES,
                flow_control: 1,
                retry_count: config.retry_count.get(),
                rnr_retry_count: config.rnr_retry.get(),
                ..Default::default()
            };
            // SAFETY: The ID is valid and has sent nothing, and the CM copies what it keeps.
            match to_result(unsafe { sys::ib_send_cm_req(id.as_ptr(), &mut request) }) {
                Err(EINVAL) => Err(Cause::CmUnavailable),
                sent => Ok(sent?),
            }
        })
    }

    /// The number of its queue pair, by which [`super::ListenHandler::ended`] names it.
    pub fn number(&self) -> Qpn {
        self.qp.number()
    }

    /// The way to the peer when it connected; see also [`QueuePair::path`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The queue pair if it is in service, `None` during the handshake, or else why it is not.
    pub fn queue_pair(&self) -> Result<Option<&QueuePair<H>>> {
        let status = self
            .qp
            .engine(|engine| engine.status().map(|()| engine.is_settled()));
        Ok(status.during(phrase!("connecting"))??.then_some(&self.qp))
    }

    /// Sleeps until the handshake is over, for 30 seconds at most, or until a signal comes. It must
    /// not be called where it would keep a [`super::ListenHandler`] of the same client from answering.
    pub fn wait(&self) -> Result<&QueuePair<H>> {
        self.qp
            .wait_until_settled(WAIT_LIMIT_MS)
            .during(phrase!("connecting"))?;
        self.queue_pair().map(|_| &self.qp)
    }

    /// As [`QueuePair::with_handler`], at any stage.
    pub fn with_handler<R>(&self, look: impl FnOnce(&mut H) -> R) -> Result<R> {
        self.qp.with_handler(look)
    }

    /// As [`QueuePair::attributes`], at any stage.
    pub fn attributes(&self) -> Result<Attributes> {
        self.qp.attributes()
    }

    /// Sends a DREQ, again if need be. [`crate::qp::Handler::closed`] follows the peer's DREP. It
    /// sleeps, but does not wait for that. A handler uses [`crate::qp::SendQueue::disconnect`].
    #[doc(alias = "ib_send_cm_dreq")]
    pub fn disconnect(&self) -> Result {
        let sent = self.id.enter(|_, id| id.send_dreq());
        sent.during(phrase!("sending the DREQ"))
    }

    /// Drops it, and waits until the ID and, unless it was cloned, the queue pair are destroyed.
    #[doc(alias = "ib_destroy_cm_id")]
    pub fn close(self) {
        Scope::close(self.id.scope().clone(), self);
    }
}

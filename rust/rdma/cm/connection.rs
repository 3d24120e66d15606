// SPDX-License-Identifier: GPL-2.0

//! A connection, and the side of the handshake that sends the REQ.

use super::{
    events::ConnectionEvents, id::Id, listener::SharedHandler, Handler, ServiceId, REQ_PRIVATE_DATA,
};
use crate::{
    path::Path,
    qp::{Attributes, Init, QueuePair},
    queue::Managed,
    runtime::{Cause, CauseResult, During, Phrase, Qpn, Result, Scope},
};
use core::ptr;
use kernel::{error::to_result, prelude::*, sync::Arc};
use rdma_sys as sys;

/// The peer has 4.096 µs × 2^18, about a second, to answer each message.
const RESPONSE_TIMEOUT: u8 = 18;
const RETRIES: u8 = 4;
/// Bounds [`Connection::wait`]. With an MRA, a peer can make the CM wait for hours, and a wait in a
/// callback delays the device's removal.
const WAIT_LIMIT_MS: u32 = 30_000;

/// A queue pair and the CM ID that connects it. Dropping it sends the peer one DREQ or REJ and does
/// not wait for an answer. Sends that are still in flight may be lost.
#[doc(alias = "ib_cm_id")]
pub struct Connection<H: Handler> {
    pub(super) id: Id,
    /// Its type says "ready to send", so users get it only after the handshake.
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
        qp.queue().check_port(path)?;
        let connection = Self {
            id,
            qp: qp.clone_as(),
            path: path.clone(),
        };
        let (path, is_accepted) = (path.clone(), listener.is_some());
        connection
            .id
            .attach(ConnectionEvents { qp, path, listener })?;
        let notifier = connection.id.notifier();
        connection.qp.attach_cm(notifier, is_accepted)?;
        Ok(connection)
    }

    /// Sends a REQ for `service` along `path`, with up to [`REQ_PRIVATE_DATA`] bytes for the listener.
    /// It sleeps, but does not wait for the answer. The CM tries for about eight seconds, unless
    /// the peer asks for more time.
    ///
    /// # Errors
    ///
    /// After a failure, `qp` is dropped. A failure of the handshake itself is reported later, by
    /// [`Self::wait`] and [`crate::qp::Handler::closed`].
    ///
    /// - [`Cause::Limit`] if `private_data` is too long.
    /// - [`Cause::Mismatch`] if `path` does not start at the port of `qp`.
    /// - [`Cause::StalePath`] or [`Cause::MissingPKey`] if a port has lost the GID or P_Key of `path` or
    ///   of its alternate.
    /// - [`Cause::CmUnavailable`] if the CM cannot send along `path`.
    /// - On Soft-RoCE, [`Cause::LinkDown`] or [`Cause::NoPath`] if the path has lost its link or its
    ///   route, and [`Cause::Qp1Failed`] if the driver has stopped QP1.
    /// - [`Cause::Errno`] if memory runs out or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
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
            // The peer's ACK timeout and the CM's own timeouts derive from the packet lifetime.
            if let Some(half) = config.ack_timeout.get().checked_sub(1) {
                record.packet_life_time = record.packet_life_time.min(half);
            }
            record
        };
        let alternate = self.path.alternate();
        let (mut record, mut alternate_record) =
            (to_raw(&self.path), alternate.as_ref().map(to_raw));
        self.id.enter(|gate, id| {
            // The CM would report a missing GID or P_Key only as an errno.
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

    /// The number of its queue pair, which identifies it in [`super::ListenHandler::ended`].
    pub fn number(&self) -> Qpn {
        self.qp.number()
    }

    /// The path that the connection started on. After a migration, see [`QueuePair::path`].
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The queue pair if it is in service, or `None` during the handshake.
    ///
    /// # Errors
    ///
    /// - If the handshake has failed or the connection has ended: the reason, as for
    ///   [`crate::qp::Handler::closed`].
    /// - Those of [`QueuePair::with_handler`].
    pub fn queue_pair(&self) -> Result<Option<&QueuePair<H>>> {
        Ok(self.qp.status()?.then_some(&self.qp))
    }

    /// Sleeps until the handshake is over, and returns the queue pair.
    ///
    /// A device's callbacks run one at a time. So do not wait in one of them for a connection to a
    /// [`super::ListenHandler`] of the same client and device: the listener could not answer.
    ///
    /// # Errors
    ///
    /// - If the handshake fails or the connection has ended: the reason, as for
    ///   [`crate::qp::Handler::closed`]. Common ones are [`Cause::Rejected`], [`Cause::PeerMtu`] and
    ///   [`Cause::NoAnswer`].
    /// - [`Cause::NoAnswer`] after 30 seconds, and [`Cause::Errno`] with `EINTR` if a signal arrives. In
    ///   both cases the handshake goes on.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    pub fn wait(&self) -> Result<&QueuePair<H>> {
        self.qp
            .queue()
            .wait_while_connecting(WAIT_LIMIT_MS)
            .during(phrase!("connecting"))?;
        self.queue_pair().map(|_| &self.qp)
    }

    /// As [`QueuePair::with_handler`], also during the handshake.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::with_handler`].
    pub fn with_handler<R>(&self, call: impl FnOnce(&mut H) -> R) -> Result<R> {
        self.qp.with_handler(call)
    }

    /// As [`QueuePair::attributes`], also during the handshake.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::attributes`].
    pub fn attributes(&self) -> Result<Attributes> {
        self.qp.attributes()
    }

    /// As [`QueuePair::requested_attributes`], also during the handshake.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::requested_attributes`].
    pub fn requested_attributes(&self) -> Result<Attributes> {
        self.qp.requested_attributes()
    }

    /// Sends a DREQ, which the CM retransmits until the peer's DREP arrives or the retries run out.
    /// [`crate::qp::Handler::closed`] then follows. This call sleeps, but does not wait for the DREP.
    /// In a handler, use [`crate::qp::SendQueue::disconnect`] instead.
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] if the connection is not yet established, or has ended.
    /// - On Soft-RoCE, [`Cause::LinkDown`], [`Cause::NoPath`] or [`Cause::StalePath`] if the path has lost
    ///   its link, its route or its GID.
    /// - [`Cause::Errno`] if the CM cannot send the DREQ.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "ib_send_cm_dreq")]
    pub fn disconnect(&self) -> Result {
        let sent = self.id.enter(|_, id| id.send_dreq());
        sent.during(phrase!("sending the DREQ"))
    }

    /// Drops the connection, and waits until its CM ID and its queue pair are destroyed. If a clone of
    /// the queue pair exists, the queue pair stays.
    #[doc(alias = "ib_destroy_cm_id")]
    pub fn close(self) {
        Scope::close(self.id.scope().clone(), self);
    }
}

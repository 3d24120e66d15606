// SPDX-License-Identifier: GPL-2.0

//! An incoming REQ, and the passive opening of a connection.

use super::{
    id::{answered, Id, IdRef},
    listener::SharedHandler,
    Connection, Handler, REP_PRIVATE_DATA, REQ_PRIVATE_DATA,
};
use crate::{
    device::{Device, LinkLayer},
    path::{Path, Record},
    qp::{Init, QueuePair},
    runtime::{Cause, During, Phrase, Psn, Qpn, RejectReason, Result, RetryCount},
};
use kernel::{error::code::*, sync::Arc};
use rdma_address::Guid;
use rdma_sys as sys;

/// A peer's wish to connect. Answer within a few seconds, from any thread. Dropping it rejects it.
pub struct Request {
    id: Id,
    listener: Arc<SharedHandler>,
    path: Path,
    private_data: [u8; REQ_PRIVATE_DATA],
    node: Guid,
    qpn: Qpn,
    psn: Psn,
    rnr_retry: RetryCount,
    /// How many READs the peer takes, and how many it wants to make.
    reads: u8,
    peer_reads: u8,
}

/// Adds the alternate path of a REQ, if it starts at a port of the same adapter.
fn with_alternate(path: &Path, alternate: &sys::sa_path_rec) -> Option<Path> {
    let record = Record::from_raw(alternate)?;
    let mut ports = path.port().device().ports();
    let alternate = ports.find_map(|port| Path::bind(&port, &port.gids().ok()?, record).ok())?;
    path.with_alternate(&alternate).ok()
}

impl Request {
    /// Checks what the peer sent, and rejects by itself what no queue pair here could serve.
    ///
    /// # Safety
    ///
    /// `event` is the REQ that made `child` on `device`. If this succeeds, its callback returns 0.
    pub(super) unsafe fn receive(
        device: &Device,
        child: IdRef<'_>,
        event: &sys::ib_cm_event,
        listener: Arc<SharedHandler>,
    ) -> kernel::error::Result<Self> {
        // SAFETY: The event is a REQ, so these are valid for the callback.
        let (request, record, private_data) = unsafe {
            let request = event.param.req_rcvd.as_ref();
            (request, &*request.primary_path, *event.private_data.cast())
        };
        let refuse = |reason, info: &[u8]| {
            // Otherwise the CM sends its own REJ, which only lacks the reason.
            let _ = child.reject(reason, info, &[]);
            ECONNREFUSED
        };
        if request.qp_type != sys::IB_QPT_RC {
            return Err(refuse(RejectReason::INVALID_TRANSPORT_TYPE, &[]));
        }
        let port = device.port(request.port.into());
        let port = port.ok_or_else(|| refuse(RejectReason::UNSUPPORTED, &[]))?;
        let mtu = port.status()?.mtu;
        if !(1..=mtu.code()).contains(&record.mtu) {
            return Err(refuse(RejectReason::INVALID_MTU, &[mtu.code() << 4]));
        }
        let mut gids = port.gids()?;
        if !request.ppath_sgid_attr.is_null() {
            // SAFETY: The CM holds a reference for the callback.
            let index = unsafe { (*request.ppath_sgid_attr).index };
            gids.retain(|entry| entry.index == index);
        }
        let mut path = match Record::from_raw(record).map(|it| Path::bind(&port, &gids, it)) {
            Some(Ok(path)) => path,
            Some(Err(Cause::Errno(errno))) => return Err(errno),
            _ => return Err(refuse(RejectReason::INVALID_GID, &[])),
        };
        // A VLAN or a route can carry less than the port.
        if let Err(Cause::RouteMtu(mtu)) = path.check().map_err(|error| error.cause()) {
            return Err(refuse(RejectReason::INVALID_MTU, &[mtu.code() << 4]));
        }
        // SAFETY: It is null, or valid for the callback.
        let alternate = unsafe { request.alternate_path.as_ref() };
        if let Some(record) = alternate.filter(|_| port.link_layer() == LinkLayer::InfiniBand) {
            path = with_alternate(&path, record)
                .ok_or_else(|| refuse(RejectReason::INVALID_ALT_GID, &[]))?;
        }
        Ok(Self {
            // SAFETY: By this function's requirements; nothing can fail after this.
            id: unsafe { Id::adopt(&path, child) }.during(phrase!("taking a REQ"))?,
            listener,
            path,
            private_data,
            node: Guid(u64::from_be(request.remote_ca_guid)),
            qpn: Qpn::masked(request.remote_qpn),
            psn: Psn::masked(request.starting_psn),
            // SAFETY: It only reads `request`.
            rnr_retry: RetryCount::masked(unsafe { sys::req_rnr_retry_count(request) }),
            reads: request.initiator_depth,
            peer_reads: request.responder_resources,
        })
    }

    /// The way back to the peer, as the peer describes it. Accepting loads its alternate too.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the peer's program sent along.
    pub fn private_data(&self) -> &[u8; REQ_PRIVATE_DATA] {
        &self.private_data
    }

    /// The node GUID that the peer gives.
    pub fn remote_node(&self) -> Guid {
        self.node
    }

    /// The number of the peer's queue pair.
    pub fn remote_qpn(&self) -> Qpn {
        self.qpn
    }

    /// Connects `qp`, which must be on the port of [`Self::path`], and sends a REP with up to
    /// [`REP_PRIVATE_DATA`] bytes. It sleeps, but does not wait for the RTU.
    #[doc(alias = "ib_send_cm_rep")]
    pub fn accept<H: Handler>(
        self,
        qp: QueuePair<H, Init>,
        private_data: &[u8],
    ) -> Result<Connection<H>> {
        const STEP: Phrase = phrase!("sending the REP");
        Cause::limit(
            phrase!("bytes of private data"),
            private_data.len(),
            0..=REP_PRIVATE_DATA,
        )
        .during(STEP)?;
        // Ready before the REP leaves, because data can arrive before the RTU.
        qp.enter_rtr(&self.path, self.qpn)?;
        qp.enter_rts(self.psn, self.rnr_retry, self.reads)?;
        let connection =
            Connection::new(self.id, qp.share(), &self.path, Some(self.listener)).during(STEP)?;
        let mut reply = sys::ib_cm_rep_param {
            qp_num: qp.number().get(),
            starting_psn: qp.psn().get(),
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data.len() as u8,
            flow_control: 1,
            initiator_depth: self.reads.min(qp.config().reads),
            responder_resources: self.peer_reads.min(qp.config().peer_reads()),
            rnr_retry_count: qp.config().rnr_retry.get(),
            ..Default::default()
        };
        let sent = connection.id.enter(|_, id| {
            // SAFETY: The ID is valid, and the CM copies what it keeps.
            answered(unsafe { sys::ib_send_cm_rep(id.as_ptr(), &mut reply) })
        });
        sent.during(STEP)?;
        Ok(connection)
    }

    /// Sends a REJ with up to [`super::REJ_PRIVATE_DATA`] bytes that tell the peer why. It sleeps.
    #[doc(alias = "ib_send_cm_rej")]
    pub fn reject(self, private_data: &[u8]) -> Result {
        let sent = self
            .id
            .enter(|_, id| id.reject(RejectReason::CONSUMER_DEFINED, &[], private_data));
        sent.during(phrase!("sending the REJ"))
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Hides a queue pair's [`DataPath`] type from the endpoint's worker.
//!
//! There is one trait object for each stage of a queue pair. No message passes through them.

use super::{
    ending::Ending,
    session::{Report, Session},
    stats::Time,
    workload::DataPath,
};
use crate::fabric::fault::Fault;
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{Connection, Request, ServiceId},
    qp::{Attributes, Init, QueuePair},
    Path, ProtectionDomain, Psn, Qpn,
};
use tandem_protocol::{
    auth::Decision,
    flow::Alternate,
    wire::{hello::Hello, Side},
};

/// How to connect a queue pair.
pub(super) enum Handshake<'a> {
    /// Send a REQ.
    Connect(ServiceId),
    /// Answer a REQ with a REP.
    Accept(Request),
    /// Go to RTS without the CM, using what was written to `remote_info`.
    Manual {
        qpn: Qpn,
        psn: Psn,
        theirs: &'a Hello,
    },
}

/// Whose account of a queue pair's attributes to take.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// What the driver reports.
    Adapter,
    /// What it was asked for.
    Request,
}

/// A queue pair in the INIT state.
pub(super) trait InitQp: Send {
    /// Whether its device still exists.
    fn is_alive(&self) -> bool;

    /// `ours` goes into the REQ or the REP.
    fn start(
        self: KBox<Self>,
        path: &Path,
        handshake: Handshake<'_>,
        ours: &Hello,
    ) -> Result<KBox<dyn Transport>, Fault>;
}

/// A queue pair whose handshake has started. It may have failed since.
pub(super) trait Transport: Send {
    /// It fails if the device was removed.
    fn report(&self) -> rdma::Result<Report>;

    fn attributes(&self, origin: Origin) -> Option<Attributes>;

    /// The queue pair, while it can send.
    fn active(&self) -> Option<&dyn ActiveQp>;

    /// Calls [`DataPath::bind`] and returns a shared handle, unless the queue pair has failed.
    fn bind(&mut self) -> Result<Option<Arc<dyn ActiveQp>>>;

    /// Takes the alternate path that the primary has offered since the last call.
    fn take_offered_alternate(&self) -> Option<Alternate>;

    /// Stops the data path, so that the counters are final.
    fn halt(&self);

    fn is_manual(&self) -> bool;
}

/// A queue pair that has reached RTS.
pub(super) trait ActiveQp: Send + Sync {
    fn attributes(&self, origin: Origin) -> Option<Attributes>;

    /// Its current path, with the alternate that is loaded.
    fn path(&self) -> Option<Path>;

    fn load_alternate(&self, alternate: &Path) -> rdma::Result;

    fn migrate(&self) -> rdma::Result;

    /// See [`Session::offer_alternate`].
    fn offer_alternate(&self, alternate: Alternate);

    /// See [`Session::decide`].
    fn decide(&self, decision: Decision);

    /// See [`Session::start`].
    fn start(&self, at: Time);

    /// See [`Session::tick`].
    fn tick(&self, heartbeat: bool);
}

pub(super) struct Unconnected<D: DataPath> {
    pub(super) qp: QueuePair<Session<D>, Init>,
    pub(super) pd: ProtectionDomain,
    pub(super) side: Side,
}

impl<D: DataPath> Unconnected<D> {
    #[inline(never)]
    fn introduce(&self, ours: &Hello, theirs: &Hello) -> Result<(), Fault> {
        let depth = ours.depth.min(theirs.depth);
        let mut replacement = match self.side {
            Side::Primary => None,
            Side::Secondary => Some(D::for_late_request(&self.pd, &Hello { depth, ..*theirs })?),
        };
        let introduce = |session: &mut Session<D>| session.introduce(*theirs, replacement.as_mut());
        Ok(self.qp.with_handler(introduce)?)
    }
}

impl<D: DataPath> InitQp for Unconnected<D> {
    fn is_alive(&self) -> bool {
        self.qp.with_handler(|_| ()).is_ok()
    }

    fn start(
        self: KBox<Self>,
        path: &Path,
        handshake: Handshake<'_>,
        ours: &Hello,
    ) -> Result<KBox<dyn Transport>, Fault> {
        // Allocated first, so that no failure follows a REQ or a REP.
        let memory = KBox::<Started<D>>::new_uninit(GFP_KERNEL)?;
        let this = KBox::into_inner(self);
        this.qp.with_handler(|session| session.set_path(path))?;
        let handle = match handshake {
            Handshake::Connect(service) => {
                Handle::Cm(Connection::connect(this.qp, path, service, &ours.encode())?)
            }
            Handshake::Accept(request) => Handle::Cm(request.accept(this.qp, &ours.encode())?),
            Handshake::Manual { qpn, psn, theirs } => {
                this.introduce(ours, theirs)?;
                Handle::Manual(this.qp.ready_to_receive(path, qpn)?.ready_to_send(psn)?)
            }
        };
        let started: KBox<Started<D>> = KBox::write(
            memory,
            Started {
                binding: None,
                handle,
            },
        );
        Ok(started)
    }
}

enum Handle<D: DataPath> {
    Cm(Connection<Session<D>>),
    Manual(QueuePair<Session<D>>),
}

/// Fields drop in order: the workload's users stop sending before the connection closes.
struct Started<D: DataPath> {
    binding: Option<D::Binding>,
    handle: Handle<D>,
}

impl<D: DataPath> Started<D> {
    fn with_session<R>(&self, call: impl FnOnce(&mut Session<D>) -> R) -> rdma::Result<R> {
        match &self.handle {
            Handle::Cm(connection) => connection.with_handler(call),
            Handle::Manual(qp) => qp.with_handler(call),
        }
    }

    fn queue_pair(&self) -> Option<&QueuePair<Session<D>>> {
        match &self.handle {
            Handle::Cm(connection) => connection.queue_pair().ok()?,
            Handle::Manual(qp) => Some(qp),
        }
    }
}

impl<D: DataPath> Transport for Started<D> {
    fn report(&self) -> rdma::Result<Report> {
        self.with_session(|session| session.report())
    }

    fn attributes(&self, origin: Origin) -> Option<Attributes> {
        match (&self.handle, origin) {
            (Handle::Cm(connection), Origin::Adapter) => connection.attributes().ok(),
            (Handle::Cm(connection), Origin::Request) => connection.requested_attributes().ok(),
            (Handle::Manual(qp), _) => ActiveQp::attributes(qp, origin),
        }
    }

    fn active(&self) -> Option<&dyn ActiveQp> {
        Some(self.queue_pair()?)
    }

    fn bind(&mut self) -> Result<Option<Arc<dyn ActiveQp>>> {
        let Some(qp) = self.queue_pair() else {
            return Ok(None);
        };
        let qp = Arc::new(qp.clone(), GFP_KERNEL)?;
        self.binding = D::bind(&qp);
        Ok(Some(qp))
    }

    fn take_offered_alternate(&self) -> Option<Alternate> {
        self.with_session(|session| session.state.framing.link.take_offer())
            .ok()?
    }

    fn halt(&self) {
        // This fails only on a removed device, where the session has already ended.
        let _ = self.with_session(|session| session.state.end(Ending::Halted));
    }

    fn is_manual(&self) -> bool {
        matches!(self.handle, Handle::Manual(_))
    }
}

// `send_with` fails only if the session has ended, and the worker is notified of that.
impl<D: DataPath> ActiveQp for QueuePair<Session<D>> {
    fn attributes(&self, origin: Origin) -> Option<Attributes> {
        match origin {
            Origin::Adapter => QueuePair::attributes(self).ok(),
            Origin::Request => self.requested_attributes().ok(),
        }
    }

    fn path(&self) -> Option<Path> {
        QueuePair::path(self).ok()
    }

    fn load_alternate(&self, alternate: &Path) -> rdma::Result {
        QueuePair::load_alternate(self, alternate)
    }

    fn migrate(&self) -> rdma::Result {
        QueuePair::migrate(self)
    }

    fn offer_alternate(&self, alternate: Alternate) {
        let _ = self.send_with(|session, send| session.offer_alternate(send, alternate));
    }

    fn decide(&self, decision: Decision) {
        let _ = self.send_with(|session, send| session.decide(send, decision));
    }

    fn start(&self, at: Time) {
        let _ = self.send_with(|session, send| session.start(send, at));
    }

    fn tick(&self, heartbeat: bool) {
        let _ = self.send_with(|session, send| session.tick(send, heartbeat));
    }
}

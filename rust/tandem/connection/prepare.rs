// SPDX-License-Identifier: GPL-2.0

//! Makes a connection's PD, CQ and QP, and starts its handshake.

use super::{
    authentication::{Authentication, Secret},
    context::Notifier,
    latency::Latency,
    session::{Session, SessionState},
    stats::Meter,
    supervisor::Supervisor,
    transport::{Handshake, InitQp, Unconnected},
    workload::DataPath,
};
use crate::{config::Settings, fabric::fault::Fault};
use core::fmt::Display;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    cm::{Request, ServiceId},
    qp::{self, QueuePair},
    Path, Port, ProtectionDomain, Psn, Qpn,
};
use tandem_protocol::{
    flow::FREE_FRAMES,
    policy::queues::{Adapter, Queues},
    wire::{
        hello::{Hello, Identity, Mode},
        Side,
    },
};

/// As much of `window` as the adapter's queues have room for.
fn fit_window(window: usize, port: &Port) -> usize {
    let depth = port.device().limits().queue_depth;
    window.min(depth.saturating_sub(FREE_FRAMES)).max(1)
}

/// The queues for a primary's `settings`, or for the `request` that a secondary has received.
fn plan_queues(settings: &Settings, port: &Port, request: Option<&Hello>, spent: usize) -> Queues {
    let (depth, limits) = (settings.depth, port.device().limits());
    let adapter = Adapter {
        receives: limits.queue_depth,
        sends: limits.queue_depth / limits.requests_per_read.max(1),
        requests_per_read: limits.requests_per_read,
    };
    match request {
        Some(request) => Queues::of_secondary(request, depth, spent, adapter),
        None if settings.is_secondary() => Queues::of_manual_secondary(depth, adapter),
        None => Queues::of_primary(
            settings.mode,
            settings.size,
            depth,
            !settings.is_manual,
            adapter,
        ),
    }
}

/// The node GUID. Virtual functions that were given none all have 0, so an address stands in for it.
fn node_id(port: &Port) -> Result<u64, Fault> {
    Ok(match port.device().guid().0 {
        0 => port.gids()?.first().map_or(0, |own| own.gid.guid().0),
        guid => guid,
    })
}

/// Logs one step of a connection's set-up.
pub(crate) type Trace<'a> = &'a mut dyn FnMut(&dyn Display);

/// What an endpoint's other connections mean for a new one. The default is for one that is alone.
#[derive(Clone, Copy, Default)]
pub(crate) struct Siblings {
    /// The completion vector of the same check's previous connection on this device.
    pub(crate) vector: Option<u32>,
    /// On a primary: the check starts only when all its connections are established.
    pub(crate) is_held: bool,
    /// On a secondary: the sum of their [`Queues::extra_bytes`].
    pub(crate) extra_bytes: usize,
}

/// A queue pair that is about to be made. A workload can adjust `hello` and `config` first.
pub(crate) struct QpSetup<'a> {
    pub(crate) side: Side,
    /// What we will send to the peer. Its mode, count and size are the primary's.
    pub(crate) hello: Hello,
    pub(crate) config: qp::Config,
    pub(crate) pd: ProtectionDomain,
    /// The histogram for round trips, if the workload makes one.
    pub(crate) latency: Option<Arc<Latency>>,
    /// See [`Siblings::is_held`].
    pub(crate) is_held: bool,
    /// The primary's hello, on a secondary that has received a REQ.
    pub(crate) request: Option<&'a Hello>,
    /// With a `key`.
    pub(crate) secret: Option<Secret>,
    queues: Queues,
    port: &'a Port,
    peer_timeout: Delta,
    notifier: Notifier,
    trace: Trace<'a>,
}

impl<'a> QpSetup<'a> {
    /// Makes the PD.
    #[inline(never)]
    pub(crate) fn new(
        settings: &Settings,
        port: &'a Port,
        request: Option<&'a Hello>,
        siblings: Siblings,
        notifier: Notifier,
        trace: Trace<'a>,
    ) -> Result<Self, Fault> {
        let queues = plan_queues(settings, port, request, siblings.extra_bytes);
        let side = if settings.is_secondary() {
            Side::Secondary
        } else {
            Side::Primary
        };
        let (mode, count, size) = match (request, side) {
            (Some(request), _) => (request.mode, request.count, request.size),
            (None, Side::Primary) => (settings.mode, settings.count, settings.size),
            // With `connect=manual`, these stand in until `remote_info` is written.
            (None, Side::Secondary) => (Mode::Ping, 0, 0),
        };
        let hello = Hello {
            mode,
            count,
            size,
            identity: Identity {
                node: node_id(port)?,
                name: notifier.context().name,
            },
            incarnation: rdma_support::random::next_u64().max(1),
            resumes: 0,
            frame_size: queues.frame_size as u32,
            window: queues.window as u16,
            depth: queues.depth,
            timeout_ms: settings.peer_timeout_ms,
            has_key: settings.key.is_some(),
        };

        let receives = queues.window + FREE_FRAMES;
        let mut config = qp::Config::new(queues.sends, receives, queues.frame_size);
        config.ack_timeout = settings.ack_timeout(port);
        (config.retry_count, config.rnr_retry) = (settings.retry_count, settings.rnr_retry);
        config.reads = queues.reads;
        config.vector = siblings.vector.map(|previous| previous + 1);

        let pd = ProtectionDomain::new(port.device())?;
        trace(&pd);
        Ok(Self {
            side,
            hello,
            config,
            pd,
            latency: None,
            is_held: siblings.is_held,
            request,
            secret: None,
            queues,
            port,
            peer_timeout: settings.peer_timeout(),
            notifier,
            trace,
        })
    }

    /// Gives the peer `window` credits instead of the usual number.
    pub(crate) fn set_window(&mut self, window: usize) {
        let window = fit_window(window, self.port);
        (self.hello.window, self.config.receives) = (window as u16, window + FREE_FRAMES);
    }

    /// Makes the CQ and the QP.
    #[inline(never)]
    pub(crate) fn finish<D: DataPath>(self, data_path: D) -> Result<Prepared, Fault> {
        let Self {
            side,
            hello,
            config,
            pd,
            secret,
            notifier,
            trace,
            ..
        } = self;
        let (meter, request) = (Meter::new(self.latency)?, self.request.copied());
        let authentication = secret.map(|secret| Authentication::new(secret, side, &hello));
        let authentication = authentication.transpose()?;
        let state = SessionState::new(
            side,
            hello,
            request,
            authentication,
            meter.clone(),
            notifier.clone(),
        );
        let qp = QueuePair::new(&pd, self.port, config, Session { data_path, state })?;
        let (granted, psn) = (qp.resources(), qp.psn());
        qp.with_handler(|session| session.state.framing.qpn = granted.qpn.get())?;
        trace(&format_args!(
            "CQ with {} entries on vector {}",
            granted.completions, granted.completion_vector
        ));
        trace(&format_args!(
            "QP {} in INIT, PSN {psn}, {} sends and {} receives of {} bytes, inline to {}",
            granted.qpn, config.sends, config.receives, config.message_size, granted.inline_size
        ));
        Ok(Prepared {
            qp: KBox::new(Unconnected { qp, pd, side }, GFP_KERNEL)?,
            side,
            hello,
            qpn: granted.qpn,
            psn,
            vector: granted.completion_vector,
            meter,
            queues: self.queues,
            peer_timeout: self.peer_timeout,
            notifier,
        })
    }
}

/// A queue pair that is ready for its handshake.
pub(crate) struct Prepared {
    qp: KBox<dyn InitQp>,
    pub(crate) side: Side,
    pub(crate) hello: Hello,
    pub(crate) qpn: Qpn,
    pub(crate) psn: Psn,
    vector: u32,
    meter: Arc<Meter>,
    queues: Queues,
    peer_timeout: Delta,
    notifier: Notifier,
}

impl Prepared {
    /// Whether its device still exists.
    pub(crate) fn is_alive(&self) -> bool {
        self.qp.is_alive()
    }

    /// Sends a REQ.
    pub(crate) fn connect(self, path: &Path, service: ServiceId) -> Result<Supervisor, Fault> {
        self.start(path, Handshake::Connect(service))
    }

    /// Sends a REP.
    pub(crate) fn accept(self, request: Request) -> Result<Supervisor, Fault> {
        self.start(&request.path().clone(), Handshake::Accept(request))
    }

    /// Moves to RTR and RTS without the CM. `qpn`, `psn` and `theirs` describe the other end.
    pub(crate) fn connect_manually(
        self,
        path: &Path,
        qpn: Qpn,
        psn: Psn,
        theirs: &Hello,
    ) -> Result<Supervisor, Fault> {
        self.start(path, Handshake::Manual { qpn, psn, theirs })
    }

    fn start(self, path: &Path, handshake: Handshake<'_>) -> Result<Supervisor, Fault> {
        let transport = self.qp.start(path, handshake, &self.hello)?;
        Supervisor::new(
            transport,
            path,
            self.vector,
            self.meter,
            self.queues,
            self.peer_timeout,
            self.notifier,
        )
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Making what a connection needs before its handshake.

use crate::{
    channel::Attachment,
    check::one_sided::{self, OneSided},
    config::Settings,
    connection::{
        session::{Session, Stopwatch, Work},
        stats::{Latency, Meter},
    },
    endpoint::status::Shared,
    fabric::fault::Fault,
};
use core::fmt::Display;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    qp::{self, Init, QueuePair},
    Access, Port, ProtectionDomain,
};
use tandem_protocol::{
    check::Check,
    flow::FREE_FRAMES,
    wire::{
        hello::{Hello, Identity, Mode},
        Side,
    },
};

/// The largest allocation that the kernel does not give up on easily.
const FRAME_SIZE: usize = 32 << 10;
/// With the spare receives and the sends, a connection's frames take 1.4 MiB.
const WINDOW: usize = 18;
const READS: u8 = 16;

/// A queue pair that is ready for the handshake.
pub(crate) struct Prepared {
    pub(crate) qp: QueuePair<Session, Init>,
    pub(crate) side: Side,
    pub(crate) hello: Hello,
    pub(crate) parts: Parts,
    pd: ProtectionDomain,
}

/// What a [`crate::connection::supervisor::Supervisor`] needs besides its connection.
pub(crate) struct Parts {
    pub(crate) meter: Arc<Meter>,
    pub(crate) attachment: Option<Attachment>,
    pub(crate) timeout: Delta,
}

/// What a connection is to carry.
pub(crate) enum Purpose {
    /// The check in the settings. A ping's round trips go to the histogram.
    OurCheck(Arc<Latency>),
    /// The check in the peer's hello.
    TheirCheck,
    Channel(Attachment),
}

fn check(
    pd: &ProtectionDomain,
    side: Side,
    request: &Hello,
    sends: usize,
    latency: Option<Arc<Latency>>,
) -> Result<Work, Fault> {
    Ok(match request.mode {
        Mode::Read | Mode::Write => Work::OneSided(KBox::new(
            OneSided::new(pd, side, request, sends)?,
            GFP_KERNEL,
        )?),
        mode => {
            let stopwatch = latency.filter(|_| mode == Mode::Ping).map(Stopwatch::new);
            Work::Check(Check::new(side, request), stopwatch)
        }
    })
}

/// Makes the PD, the CQ and the QP, and tells `trace` of each. A secondary passes the primary's hello
/// if it has that yet.
pub(crate) fn prepare(
    shared: &Shared,
    settings: &Settings,
    port: &Port,
    theirs: Option<Hello>,
    purpose: Purpose,
    mut trace: impl FnMut(&dyn Display),
) -> Result<Prepared, Fault> {
    let (device, limits) = (port.device(), port.device().limits());
    let window = WINDOW
        .min(limits.queue_depth.saturating_sub(FREE_FRAMES))
        .max(1);
    let side = if settings.is_secondary() {
        Side::Secondary
    } else {
        Side::Primary
    };
    let (mode, count, size) = match (theirs, side) {
        (Some(theirs), _) => (theirs.mode, theirs.count, theirs.size),
        (None, Side::Primary) => (settings.mode, settings.count, settings.size),
        (None, Side::Secondary) => (Mode::Ping, 0, 0),
    };
    let mut hello = Hello {
        mode,
        count,
        size,
        identity: Identity {
            node: device.guid().0,
            name: shared.name,
        },
        incarnation: rdma_support::random::next_u64().max(1),
        resumes: 0,
        frame_size: FRAME_SIZE as u32,
        window: window as u16,
        timeout_ms: settings.peer_timeout_ms,
    };

    // More sends than the peer has receives could never be in flight.
    let sends = settings
        .depth
        .min(WINDOW + FREE_FRAMES)
        .min(limits.queue_depth);
    let mut config = qp::Config::new(sends, window + FREE_FRAMES, FRAME_SIZE);
    config.ack_timeout = settings.ack_timeout();
    (config.retry_count, config.rnr_retry) = (settings.retry_count, settings.rnr_retry);
    config.reads = READS;
    match (side, mode) {
        (Side::Primary, Mode::Read | Mode::Write) => config.segments = one_sided::segments(limits),
        // The mode is not known yet. Only a region's own rights give access to it.
        (Side::Secondary, _) if theirs.is_none() => config.remote_access = Access::ReadWrite,
        (Side::Secondary, Mode::Read) => config.remote_access = Access::Read,
        (Side::Secondary, Mode::Write) => config.remote_access = Access::Write,
        _ => {}
    }

    let meter = Meter::new()?;
    let pd = ProtectionDomain::new(device)?;
    trace(&pd);
    let (work, attachment) = match purpose {
        Purpose::OurCheck(latency) => (check(&pd, side, &hello, sends, Some(latency))?, None),
        Purpose::TheirCheck => (check(&pd, side, &hello, sends, None)?, None),
        Purpose::Channel(attachment) => {
            attachment.introduce(&mut hello);
            (Work::Channel(attachment.clone()), Some(attachment))
        }
    };
    let session = Session::new(side, hello, theirs, work, meter.clone(), shared.qp_ticket());
    let qp = QueuePair::new(&pd, port, config, session)?;
    let granted = qp.resources();
    qp.with_handler(|session| session.set_qpn(granted.qpn))?;
    trace(&format_args!(
        "CQ with {} entries on vector {}",
        granted.completions, granted.completion_vector
    ));
    trace(&format_args!(
        "QP {} in INIT, PSN {}, {sends} sends and {} receives of {FRAME_SIZE} bytes, inline to {}",
        granted.qpn,
        qp.psn(),
        config.receives,
        granted.inline_size
    ));
    let parts = Parts {
        meter,
        attachment,
        timeout: settings.peer_timeout(),
    };
    Ok(Prepared {
        qp,
        side,
        hello,
        parts,
        pd,
    })
}

impl Prepared {
    /// Without the CM: gives the session the other end's hello, and a secondary the check in it.
    pub(crate) fn introduce(&self, theirs: Hello) -> Result<(), Fault> {
        let mut work = match self.side {
            Side::Primary => None,
            Side::Secondary => Some(check(&self.pd, self.side, &theirs, 0, None)?),
        };
        Ok(self
            .qp
            .with_handler(|session| session.introduce(theirs, work.as_mut()))?)
    }
}

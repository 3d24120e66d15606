// SPDX-License-Identifier: GPL-2.0

//! One connection as an endpoint's worker sees it: its making, its heartbeats and its end.

use crate::{
    channel::Attachment,
    fault::{Code, Fault},
    session::{Ending, Report, Session, Stopwatch, Work},
    settings::Settings,
    stats::{Latency, Meter, Time},
    status::{Shared, View},
};
use core::fmt::Display;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    cm::Connection,
    qp::{self, Init, QueuePair},
    Cause, LinkLayer, Path, ProtectionDomain,
};
use tandem_protocol::{
    check::{Check, Side, Verdict},
    hello::{Hello, Identity, Mode},
    link::FREE_FRAMES,
};

/// The largest allocation that the kernel does not give up on easily.
const FRAME_SIZE: usize = 32 << 10;
/// With the spare receives and the sends, a connection's frames take 1.5 MiB.
const WINDOW: usize = 20;
/// The least time that a peer has to finish the handshake. The CM would let it ask for hours.
const HANDSHAKE_TIME: Delta = Delta::from_secs(15);
const LINK_SETTLING_TIME: Delta = Delta::from_secs(1);
const LONGEST_TICK: Delta = Delta::from_millis(250);

/// A queue pair that is ready for the handshake.
pub(crate) struct Prepared {
    pub(crate) qp: QueuePair<Session, Init>,
    pub(crate) hello: Hello,
    pub(crate) parts: Parts,
}

/// What a [`Peer`] needs besides its connection.
pub(crate) struct Parts {
    meter: Arc<Meter>,
    attachment: Option<Attachment>,
    timeout: Delta,
}

/// What a connection is to carry.
pub(crate) enum Purpose {
    /// The check in the settings. A ping's round trips go to the histogram.
    OurCheck(Arc<Latency>),
    /// The check in the peer's hello.
    TheirCheck,
    Channel(Attachment),
}

/// Makes the PD, the CQ and the QP, and tells `trace` of each. A secondary passes the primary's hello.
pub(crate) fn prepare(
    shared: &Shared,
    settings: &Settings,
    path: &Path,
    theirs: Option<Hello>,
    purpose: Purpose,
    mut trace: impl FnMut(&dyn Display),
) -> Result<Prepared, Fault> {
    let (port, device) = (path.port(), path.port().device());
    let queue_depth = device.limits().queue_depth;
    let window = WINDOW.min(queue_depth.saturating_sub(FREE_FRAMES)).max(1);
    let (mode, count, size) = theirs
        .map_or((settings.mode, settings.count, settings.size), |theirs| {
            (theirs.mode, theirs.count, theirs.size)
        });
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
    let (work, attachment) = match purpose {
        Purpose::OurCheck(latency) => {
            let stopwatch = (mode == Mode::Ping).then(|| Stopwatch::new(latency));
            (
                Work::Check(Check::new(Side::Primary, &hello), stopwatch),
                None,
            )
        }
        Purpose::TheirCheck => (Work::Check(Check::new(Side::Secondary, &hello), None), None),
        Purpose::Channel(attachment) => {
            attachment.introduce(&mut hello);
            (Work::Channel(attachment.clone()), Some(attachment))
        }
    };

    // More sends than the peer has receives could never be in flight.
    let sends = settings.depth.min(WINDOW + FREE_FRAMES).min(queue_depth);
    let mut config = qp::Config::new(sends, window + FREE_FRAMES, FRAME_SIZE);
    config.ack_timeout = settings.ack_timeout();
    (config.retry_count, config.rnr_retry) = (settings.retry_count, settings.rnr_retry);

    let meter = Meter::new()?;
    let pd = ProtectionDomain::new(device)?;
    trace(&pd);
    let session = Session::new(hello, theirs, work, meter.clone(), shared.waker.clone());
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
    Ok(Prepared { qp, hello, parts })
}

/// What [`Peer::poll`] found.
pub(crate) enum News {
    Nothing,
    /// The handshake is over; this is the peer's hello. It comes once, before any ending.
    Established(Hello),
    /// A secondary has found a wrong byte. It repeats.
    Verdict(Verdict),
    Ended(Ending),
    Lost(Fault),
}

/// When a count last changed.
struct Activity {
    count: u64,
    at: Time,
}

impl Activity {
    fn idle_for(&mut self, count: u64, now: Time) -> Delta {
        if core::mem::replace(&mut self.count, count) != count {
            self.at = now;
        }
        now - self.at
    }
}

pub(crate) struct Peer {
    connection: Connection<Session>,
    pub(crate) view: Arc<View>,
    attachment: Option<Attachment>,
    timeout: Delta,
    /// Set once the handshake is over.
    heartbeat: Option<Delta>,
    heard: Activity,
    spoke: Activity,
    /// When the connection was found to have ended together with its Ethernet link.
    link_fell: Option<Time>,
}

impl Peer {
    pub(crate) fn new(connection: Connection<Session>, parts: Parts) -> Result<Self, Fault> {
        let activity = || Activity {
            count: 0,
            at: Time::now(),
        };
        Ok(Self {
            view: View::new(connection.path().clone(), parts.meter)?,
            connection,
            attachment: parts.attachment,
            timeout: parts.timeout,
            heartbeat: None,
            heard: activity(),
            spoke: activity(),
            link_fell: None,
        })
    }

    pub(crate) fn is_established(&self) -> bool {
        self.heartbeat.is_some()
    }

    /// How soon [`Self::poll`] must be called again.
    pub(crate) fn tick(&self) -> Delta {
        self.heartbeat
            .map_or(LONGEST_TICK, |heartbeat| heartbeat.min(LONGEST_TICK))
    }

    pub(crate) fn poll(&mut self) -> News {
        match self.connection.with_handler(|session| session.report()) {
            Ok(report) => self.review(report).unwrap_or_else(News::Lost),
            Err(error) => News::Lost(Code::from(error.cause()).because("the device was removed")),
        }
    }

    fn review(&mut self, report: Report) -> Result<News, Fault> {
        let now = Time::now();
        let Some(heartbeat) = self.heartbeat else {
            return Ok(match (report.opened, report.theirs, report.ending) {
                (true, Some(theirs), _) => {
                    self.establish(&theirs, now)?;
                    News::Established(theirs)
                }
                (_, _, Some(ending)) => News::Ended(ending),
                _ if now - self.heard.at < HANDSHAKE_TIME.max(self.timeout) => News::Nothing,
                _ => News::Lost(Code::NoAnswer.because("the peer did not finish the handshake")),
            });
        };
        if let Some(ending) = report.ending {
            return self.conclude(ending, now);
        }
        if self.heard.idle_for(report.frames_received, now) >= self.timeout {
            let ms = self.timeout.as_millis();
            return Err(Code::PeerTimeout.because(format_args!(
                "the peer has been silent for {ms} ms (peer_timeout_ms)"
            )));
        }
        let beat = self.spoke.idle_for(report.frames_sent, now) >= heartbeat;
        if let Ok(Some(qp)) = self.connection.queue_pair() {
            // If this fails, the session has ended and we are woken again.
            let _ = qp.send_with(|session, send| session.tick(send, beat));
        }
        Ok(report
            .verdict
            .filter(|verdict| *verdict != Verdict::Pass)
            .map_or(News::Nothing, News::Verdict))
    }

    fn establish(&mut self, theirs: &Hello, now: Time) -> Result<(), Fault> {
        let shorter = self
            .timeout
            .min(Delta::from_millis(theirs.timeout_ms.into()));
        // Noticing silence can take two ticks, so this keeps well inside the peer's patience.
        self.heartbeat = Some(Delta::from_nanos(shorter.as_nanos() / 8));
        (self.heard.at, self.spoke.at) = (now, now);
        // A short check may be over already.
        self.view.remember(self.connection.attributes().ok());
        if let Ok(Some(qp)) = self.connection.queue_pair() {
            let qp = Arc::new(qp.clone(), GFP_KERNEL)?;
            self.view.set_queue_pair(Some(qp.clone()));
            if let Some(attachment) = &self.attachment {
                attachment.set_queue_pair(Some(qp));
            }
        }
        Ok(())
    }

    /// For a moment after losing its carrier, a netdev refuses packets, and Soft-RoCE then fails the
    /// sending QP for good. That is our QP first; were the DREQ sent at once, QP1 would follow, and
    /// the device could never connect again.
    fn conclude(&mut self, ending: Ending, now: Time) -> Result<News, Fault> {
        let port = self.view.path.port();
        let is_down = || port.status().is_ok_and(|status| status.obstacle.is_some());
        if matches!(ending, Ending::Closed(_))
            && port.link_layer() == LinkLayer::RoceV2
            && is_down()
        {
            self.link_fell.get_or_insert(now);
        }
        match self.link_fell {
            None => Ok(News::Ended(ending)),
            Some(at) if now - at < LINK_SETTLING_TIME => Ok(News::Nothing),
            Some(_) => Err(Code::LinkDown.because(Cause::LinkDown).at(port)),
        }
    }

    /// The secondary's verdict, if it has one.
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        self.connection
            .with_handler(|session| session.report().verdict)
            .ok()?
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // On a removed device the session has already ended.
        let _ = self.connection.with_handler(Session::halt);
        if self.is_established() {
            self.view.remember(self.connection.attributes().ok());
        }
        self.view.set_queue_pair(None);
        if let Some(attachment) = &self.attachment {
            attachment.set_queue_pair(None);
        }
    }
}

impl Ending {
    /// What went wrong, unless a check passed.
    pub(crate) fn fault(self) -> Option<Fault> {
        Some(match self {
            Self::Verdict(Verdict::Pass) => return None,
            Self::Verdict(Verdict::Corrupt(side, corruption)) => {
                let side = if side == Side::Primary {
                    "primary"
                } else {
                    "secondary"
                };
                Code::Corrupt.because(format_args!("{corruption}, as the {side} received it"))
            }
            Self::Violation(violation) => {
                Code::Protocol.because(format_args!("the peer broke the protocol: {violation}"))
            }
            Self::Refused(refusal) => {
                Code::Rejected.because(format_args!("the secondary refused (REJ 28): {refusal}"))
            }
            Self::BadReply(refusal) => {
                Code::Rejected.because(format_args!("refused the secondary's REP: {refusal}"))
            }
            Self::Closed(error) => error.into(),
            Self::Halted => Code::Stopped.because("stopped"),
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! One connection as an endpoint's worker sees it: its heartbeats, its migrations and its end.

use crate::{
    channel::Attachment,
    connection::{
        alternate::Spare,
        diagnosis,
        prepare::Parts,
        progress::Progress,
        session::{Ending, Report, Session},
        stats::Time,
    },
    endpoint::status::{Shared, View},
    fabric::fault::{Code, Fault},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{
    cm::Connection,
    qp::{Attributes, QueuePair},
    Path, PathQuery,
};
use tandem_protocol::{check::Verdict, flow::Alternate, wire::hello::Hello};

/// The least time that a peer has to finish the handshake. The CM would let it ask for hours.
const HANDSHAKE_TIME: Delta = Delta::from_secs(15);
const LONGEST_TICK: Delta = Delta::from_millis(250);

/// How a queue pair was connected.
pub(crate) enum Transport {
    Cm(Connection<Session>),
    Manual(QueuePair<Session>),
}

impl Transport {
    fn with_handler<R>(&self, look: impl FnOnce(&mut Session) -> R) -> rdma::Result<R> {
        match self {
            Self::Cm(connection) => connection.with_handler(look),
            Self::Manual(qp) => qp.with_handler(look),
        }
    }

    fn attributes(&self) -> Option<Attributes> {
        match self {
            Self::Cm(connection) => connection.attributes().ok(),
            Self::Manual(qp) => qp.attributes().ok(),
        }
    }

    fn queue_pair(&self) -> Option<&QueuePair<Session>> {
        match self {
            Self::Cm(connection) => connection.queue_pair().ok()?,
            Self::Manual(qp) => Some(qp),
        }
    }
}

/// What [`Supervisor::poll`] found.
pub(crate) enum Event {
    Nothing,
    /// The handshake is over; this is the peer's hello. It comes once, before any ending.
    Established(Hello),
    /// A secondary has found a wrong byte. It repeats.
    Verdict(Verdict),
    /// The connection has moved to its alternate path, which this is.
    Migrated(Path),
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

pub(crate) struct Supervisor {
    connection: Transport,
    pub(crate) view: Arc<View>,
    attachment: Option<Attachment>,
    timeout: Delta,
    /// Set once the handshake is over.
    heartbeat: Option<Delta>,
    heard: Activity,
    spoke: Activity,
    /// Of a channel.
    progress: Option<Progress>,
    migrations: u64,
    spare: Spare,
}

impl Supervisor {
    #[inline(never)]
    pub(crate) fn new(connection: Transport, path: &Path, parts: Parts) -> Result<Self, Fault> {
        let activity = || Activity {
            count: 0,
            at: Time::now(),
        };
        Ok(Self {
            view: View::new(path.clone(), parts.meter)?,
            connection,
            progress: parts.attachment.as_ref().map(Progress::new),
            attachment: parts.attachment,
            timeout: parts.timeout,
            heartbeat: None,
            heard: activity(),
            spoke: activity(),
            migrations: 0,
            spare: Spare::default(),
        })
    }

    pub(crate) fn is_established(&self) -> bool {
        self.heartbeat.is_some()
    }

    pub(crate) fn is_manual(&self) -> bool {
        matches!(self.connection, Transport::Manual(_))
    }

    /// Whether a channel has got any further on this connection.
    pub(crate) fn has_progressed(&self) -> bool {
        self.progress
            .as_ref()
            .is_some_and(|progress| progress.is_made)
    }

    /// Counts the connection of a channel. Its first pairs the two ends, which is progress.
    pub(crate) fn count_channel_connection(&mut self, shared: &Shared) {
        if let Some(progress) = &mut self.progress {
            progress.is_made |= !shared.channel_connected();
        }
    }

    /// Says more than `fault` of why an established connection ended, if more is known.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        match self.connection.with_handler(|session| session.report()) {
            Ok(report)
                if self.is_established() && !matches!(report.ending, Some(Ending::Damaged)) =>
            {
                diagnosis::explain(fault, &self.view.current_path(), &report)
            }
            _ => fault,
        }
    }

    /// How soon [`Self::poll`] must be called again.
    pub(crate) fn tick(&self) -> Delta {
        self.heartbeat
            .map_or(LONGEST_TICK, |heartbeat| heartbeat.min(LONGEST_TICK))
    }

    pub(crate) fn poll(&mut self) -> Event {
        match self.connection.with_handler(|session| session.report()) {
            Ok(report) => self.review(report).unwrap_or_else(Event::Lost),
            Err(error) => Event::Lost(Code::from(error.cause()).because("the device was removed")),
        }
    }

    fn review(&mut self, report: Report) -> Result<Event, Fault> {
        let now = Time::now();
        let Some(mut heartbeat) = self.heartbeat else {
            return Ok(match (report.opened, report.theirs, report.ending) {
                (true, Some(theirs), _) => {
                    self.establish(&theirs, now)?;
                    Event::Established(theirs)
                }
                (_, _, Some(ending)) => Event::Ended(ending),
                // The user has yet to write the other line.
                _ if self.is_manual() => Event::Nothing,
                _ if now - self.heard.at < HANDSHAKE_TIME.max(self.timeout) => Event::Nothing,
                _ => Event::Lost(Code::NoAnswer.because("the peer did not finish the handshake")),
            });
        };
        if let (Some(progress), Some(attachment)) = (&mut self.progress, &self.attachment) {
            progress.update(&report, attachment);
            heartbeat = progress.heartbeat(heartbeat);
        }
        if let Some(ending) = report.ending {
            return Ok(Event::Ended(ending));
        }
        if report.migrations != self.migrations {
            if let Some(path) = self.connection.queue_pair().and_then(|qp| qp.path().ok()) {
                self.migrations += 1;
                self.spare.spent();
                self.view.migrated(path.clone(), self.migrations);
                return Ok(Event::Migrated(path));
            }
        }
        if self.heard.idle_for(report.frames_received, now) >= self.timeout {
            let ms = self.timeout.as_millis();
            return Err(Code::PeerTimeout.because(format_args!(
                "the peer has been silent for {ms} ms (peer_timeout_ms)"
            )));
        }
        let beat = self.spoke.idle_for(report.frames_sent, now) >= heartbeat;
        if let Some(qp) = self.connection.queue_pair() {
            // If this fails, the session has ended and we are woken again.
            let _ = qp.send_with(|session, send| session.tick(send, beat));
        }
        Ok(report
            .verdict
            .filter(|verdict| *verdict != Verdict::Pass)
            .map_or(Event::Nothing, Event::Verdict))
    }

    fn establish(&mut self, theirs: &Hello, now: Time) -> Result<(), Fault> {
        let shorter = self
            .timeout
            .min(Delta::from_millis(theirs.timeout_ms.into()));
        // Noticing silence can take two ticks, so this keeps well inside the peer's patience.
        self.heartbeat = Some(Delta::from_nanos(shorter.as_nanos() / 8));
        (self.heard.at, self.spoke.at) = (now, now);
        self.progress
            .iter_mut()
            .for_each(|progress| progress.start(now));
        // A short check may be over already.
        self.view.remember(self.connection.attributes());
        if let Some(qp) = self.connection.queue_pair() {
            let qp = Arc::new(qp.clone(), GFP_KERNEL)?;
            self.view.set_queue_pair(Some(qp.clone()));
            if let Some(attachment) = &self.attachment {
                attachment.set_queue_pair(Some(qp));
            }
        }
        Ok(())
    }

    /// On a primary: works towards an armed alternate path, which `find` starts to resolve.
    pub(crate) fn arm(
        &mut self,
        shared: &Shared,
        find: impl FnOnce(&Path, usize) -> Result<PathQuery, Fault>,
    ) {
        let Some(qp) = self
            .connection
            .queue_pair()
            .filter(|_| !self.spare.is_armed())
        else {
            return;
        };
        if let Some(path) = self
            .spare
            .advance(shared, qp, |path, turn| Some(find(path, turn)))
        {
            let alternate = [path.source().gid.0, path.dgid().0];
            // If this fails, the session has ended and we are woken again.
            let _ = qp.send_with(|session, send| session.offer(send, alternate));
        }
    }

    /// On a secondary: loads what the primary offers, which `find` starts to resolve.
    pub(crate) fn follow(
        &mut self,
        shared: &Shared,
        find: impl FnOnce(Alternate, &Path) -> Option<Result<PathQuery, Fault>>,
    ) {
        let offer = self
            .connection
            .with_handler(Session::take_offer)
            .ok()
            .flatten();
        if let Some(qp) = self
            .connection
            .queue_pair()
            .filter(|_| !self.spare.is_armed())
        {
            self.spare.advance(shared, qp, |path, _| find(offer?, path));
        }
    }

    /// The secondary's verdict, if it has one.
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        self.connection
            .with_handler(|session| session.report().verdict)
            .ok()?
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // On a removed device the session has already ended.
        let _ = self.connection.with_handler(Session::halt);
        if self.is_established() {
            self.view.remember(self.connection.attributes());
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
                let side = side.name();
                Code::Corrupt.because(format_args!("{corruption}, as the {side} received it"))
            }
            Self::Violation(violation) => {
                Code::Protocol.because(format_args!("the peer broke the protocol: {violation}"))
            }
            Self::Damaged => Code::Transport.because(
                "a frame's seal is wrong: it was repeated, cut or spliced, as Soft-RoCE can do when it resends",
            ),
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

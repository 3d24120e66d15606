// SPDX-License-Identifier: GPL-2.0

//! Watches one connection from the endpoint's worker: its handshake, heartbeats, migrations and end.

use super::{
    alternate::Rearming,
    context::Notifier,
    diagnosis,
    ending::Ending,
    session::Report,
    stats::{Meter, Time},
    transport::Transport,
    view::View,
};
use crate::fabric::{
    clock,
    fault::{Code, Fault},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{Path, PathQuery};
use tandem_protocol::{
    auth::Decision,
    check::Verdict,
    flow::Alternate,
    policy::{queues::Queues, Counts, Instant, Keepalive, Progress},
    wire::hello::Hello,
};

/// The result of [`Supervisor::poll`].
pub(crate) enum Event {
    Nothing,
    /// On a secondary with a key: the primary with this hello has proved that it holds the key. Every
    /// poll returns this until [`Supervisor::decide`].
    Proven(Hello),
    /// The handshake is over; this is the peer's hello. It is returned once, before any ending.
    Established(Hello),
    /// A secondary's check has failed. Every poll returns this until the connection ends.
    Verdict(Verdict),
    /// The connection has migrated to this path.
    Migrated(Path),
    /// The session has ended.
    Ended(Ending),
    /// A timeout has passed, the device is gone, or memory is short.
    Lost(Fault),
}

/// Owns a connection. Dropping it disconnects.
pub(crate) struct Supervisor {
    transport: KBox<dyn Transport>,
    pub(crate) view: Arc<View>,
    notifier: Notifier,
    keepalive: Keepalive,
    /// Only for a persistent workload.
    progress: Option<Progress>,
    migrations: u64,
    rearming: Rearming,
}

impl Supervisor {
    #[inline(never)]
    pub(super) fn new(
        transport: KBox<dyn Transport>,
        path: &Path,
        vector: u32,
        meter: Arc<Meter>,
        queues: Queues,
        peer_timeout: Delta,
        notifier: Notifier,
    ) -> Result<Self, Fault> {
        let now = clock::now();
        let acknowledged = transport
            .report()
            .ok()
            .and_then(|report| report.data.acknowledged);
        Ok(Self {
            view: View::new(path.clone(), vector, meter, queues)?,
            transport,
            notifier,
            keepalive: Keepalive::new(now, clock::duration(peer_timeout)),
            progress: acknowledged.map(|acknowledged| Progress::new(now, acknowledged)),
            migrations: 0,
            rearming: Rearming::default(),
        })
    }

    /// The notifier that asks the worker to poll this connection.
    pub(crate) fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    pub(crate) fn is_established(&self) -> bool {
        self.keepalive.is_established()
    }

    /// Whether it was connected without the CM.
    pub(crate) fn is_manual(&self) -> bool {
        self.transport.is_manual()
    }

    /// Whether a persistent workload has made [`Progress`] on this connection.
    pub(crate) fn has_progressed(&self) -> bool {
        self.progress.as_ref().is_some_and(Progress::is_made)
    }

    /// Records that this is a persistent workload's first connection, which counts as progress.
    pub(crate) fn mark_as_first(&mut self) {
        self.progress.iter_mut().for_each(Progress::paired);
    }

    /// Answers [`Event::Proven`].
    pub(crate) fn decide(&self, decision: Decision) {
        if let Some(qp) = self.transport.active() {
            qp.decide(decision);
        }
    }

    /// Lets a check that was held send. Its time counts from `at`.
    pub(crate) fn start(&self, at: Time) {
        if let Some(qp) = self.transport.active() {
            qp.start(at);
        }
    }

    /// A check's verdict, once this end knows it.
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        self.transport.report().ok()?.data.verdict
    }

    /// Adds the likely cause to the `fault` that ended an established connection, if one is found.
    pub(crate) fn explain(&self, fault: Fault) -> Fault {
        match self.transport.report() {
            Ok(report)
                if self.is_established() && !matches!(report.ending, Some(Ending::Damaged)) =>
            {
                diagnosis::explain(fault, &self.view.current_path(), &report)
            }
            _ => fault,
        }
    }

    /// How soon [`Self::poll`] must be called again, if no notification comes first.
    pub(crate) fn poll_period(&self) -> Delta {
        clock::delta(self.keepalive.poll_period())
    }

    /// Returns the next event, and sends a heartbeat if one is due.
    pub(crate) fn poll(&mut self) -> Event {
        let (report, now) = (self.transport.report(), clock::now());
        match report {
            Ok(report) if self.is_established() => self.poll_established(&report, now),
            Ok(report) => self.poll_handshake(&report, now),
            Err(error) => Event::Lost(Code::from(error.cause()).because("the device was removed")),
        }
    }

    fn poll_handshake(&mut self, report: &Report, now: Instant) -> Event {
        match (report.opened, report.theirs, report.ending) {
            (true, Some(theirs), _) => match self.establish(&theirs, now) {
                Ok(()) => Event::Established(theirs),
                Err(errno) => Event::Lost(errno.into()),
            },
            (_, _, Some(ending)) => Event::Ended(ending),
            (_, Some(theirs), _) if report.is_proven && self.transport.active().is_some() => {
                Event::Proven(theirs)
            }
            // The user may take any time to write the other end's `remote_info`.
            _ if self.is_manual() || !self.keepalive.is_handshake_overdue(now) => Event::Nothing,
            _ => Event::Lost(Code::NoAnswer.because("the peer did not finish the handshake")),
        }
    }

    fn establish(&mut self, theirs: &Hello, now: Instant) -> Result {
        self.keepalive.establish(now, theirs.timeout_ms);
        if let Some(progress) = &mut self.progress {
            progress.establish(now);
        }
        // A short check may be over already, and then `bind` gives no queue pair to query later.
        self.view.save_attributes(&*self.transport);
        self.view.set_queue_pair(self.transport.bind()?);
        Ok(())
    }

    fn poll_established(&mut self, report: &Report, now: Instant) -> Event {
        if let (Some(progress), Some(acknowledged)) = (&mut self.progress, report.data.acknowledged)
        {
            let counts = Counts {
                acknowledged,
                messages_received: report.rx_messages,
                frames_received: report.frames_received,
                credits_spent: report.credits_spent,
                credits_returned: report.credits_returned,
            };
            progress.update(now, counts);
        }
        if let Some(ending) = report.ending {
            return Event::Ended(ending);
        }
        if report.migrations != self.migrations {
            if let Some(path) = self.transport.active().and_then(|qp| qp.path()) {
                self.migrations += 1;
                self.rearming = Rearming::default();
                self.view.migrated(path.clone(), self.migrations);
                return Event::Migrated(path);
            }
        }
        if self.keepalive.is_peer_silent(now, report.frames_received) {
            let ms = self.keepalive.timeout().as_millis();
            return Event::Lost(Code::PeerTimeout.because(format_args!(
                "the peer has been silent for {ms} ms (peer_timeout_ms)"
            )));
        }
        let progress = self.progress.as_ref();
        let heartbeat = self
            .keepalive
            .is_heartbeat_due(now, report.frames_sent, progress);
        if let Some(qp) = self.transport.active() {
            if self.rearming.is_armed() && self.keepalive.is_path_suspect(now) {
                // If this fails, the adapter has migrated by itself, or the queue pair has failed.
                let _ = qp.migrate();
            }
            qp.tick(heartbeat);
        }
        match report.data.verdict {
            None | Some(Verdict::Pass) => Event::Nothing,
            Some(verdict) => Event::Verdict(verdict),
        }
    }

    /// On a primary: takes the next step towards an armed alternate path.
    ///
    /// `query` starts to resolve an alternate. It gets the current path and the number of earlier
    /// queries.
    pub(crate) fn offer_alternate(
        &mut self,
        query: impl FnOnce(&Path, usize) -> Result<PathQuery, Fault>,
    ) {
        let Some(qp) = self.transport.active() else {
            return;
        };
        let log = &self.notifier.context().log;
        if let Some(path) = self
            .rearming
            .advance(log, qp, |path, turn| Some(query(path, turn)))
        {
            qp.offer_alternate([path.source().gid.0, path.dgid().0]);
        }
    }

    /// On a secondary: takes the next step towards loading the alternate path that the primary offers.
    ///
    /// `query` starts to resolve the offer, unless it is unusable. It also gets the current path.
    pub(crate) fn accept_alternate(
        &mut self,
        query: impl FnOnce(Alternate, &Path) -> Option<Result<PathQuery, Fault>>,
    ) {
        let offer = self.transport.take_offered_alternate();
        if let Some(qp) = self.transport.active() {
            let log = &self.notifier.context().log;
            self.rearming
                .advance(log, qp, |path, _| query(offer?, path));
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.transport.halt();
        if self.is_established() {
            self.view.save_attributes(&*self.transport);
        }
        self.view.set_queue_pair(None);
    }
}

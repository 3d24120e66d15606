// SPDX-License-Identifier: GPL-2.0

//! The state machine of an endpoint that connects.
//!
//! [`attempt`] has the steps up to the REQ, [`connected`] those from the REQ on, and [`finish`] what
//! follows a failure or the end of a check. [`Connector`] decides which candidate to try, and when.
//!
//! Steps with large locals are `#[inline(never)]`, so that their stack frames do not add up.

mod attempt;
mod connected;
mod finish;

use super::{manual::ManualQp, Shared};
use crate::{
    config::Settings,
    connection::supervisor::{Event, Supervisor},
    fabric::{clock, fault::Fault, retry::Connector, Watch},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{Path, PathQuery};
use rdma_support::worker::{Job, Worker};

/// A primary has one connection at a time, so it needs only one slot.
const SLOT: usize = 0;

enum Step {
    /// No check is running, or the channel was given up.
    Idle,
    /// Waits until the next attempt may start.
    Pause,
    /// Waits for the path.
    Resolve(PathQuery),
    /// Waits for an alternate to this path.
    ResolveAlternate(PathQuery, Path),
    /// With `connect=manual`: waits until `remote_info` is written.
    AwaitRemoteInfo(ManualQp),
    /// The handshake is under way, or the connection is established.
    Supervise(Supervisor),
}

impl Step {
    fn is_established(&self) -> bool {
        matches!(self, Self::Supervise(supervisor) if supervisor.is_established())
    }

    /// Whether `connect_timeout_ms` applies.
    fn is_connecting(&self) -> bool {
        !matches!(self, Self::Idle) && !self.is_established()
    }
}

pub(super) struct Primary {
    shared: Arc<Shared>,
    watch: Watch,
    /// A copy, made when the check or the channel started. Boxed to keep [`Self::spawn`]'s stack
    /// frame small.
    settings: KBox<Settings>,
    step: Step,
    connector: Connector,
}

impl Job for Primary {
    fn run(&mut self) -> Option<Delta> {
        let commands = self.shared.status.take_commands();
        if commands.start {
            self.start();
        }
        if commands.stop {
            self.step = self.stop();
        }
        let step = core::mem::replace(&mut self.step, Step::Idle);
        self.step = self.advance(step);
        self.steer();
        self.next_run()
    }
}

impl Drop for Primary {
    /// Frees the secondary's channel for another primary.
    fn drop(&mut self) {
        let Some(persistent) = self.shared.persistent() else {
            return;
        };
        if let Step::Supervise(supervisor) = &mut self.step {
            // The handshake may have finished since the last run.
            if !matches!(supervisor.poll(), Event::Ended(_) | Event::Lost(_)) {
                persistent.leave();
            }
        }
    }
}

fn new_connector(shared: &Shared, settings: &Settings) -> Connector {
    let timeout = settings.connect_timeout().map(clock::duration);
    Connector::new(clock::now(), shared.persistent().is_some(), timeout)
}

impl Primary {
    /// Makes a primary the job of `worker`.
    #[inline(never)]
    pub(super) fn spawn(worker: &mut Worker, shared: Arc<Shared>, watch: Watch) -> Result {
        let settings = KBox::new(shared.status.settings(), GFP_KERNEL)?;
        worker.start(Self {
            connector: new_connector(&shared, &settings),
            shared,
            watch,
            settings,
            step: Step::Idle,
        })
    }

    #[inline(never)]
    fn start(&mut self) {
        *self.settings = self.shared.status.settings();
        self.connector = new_connector(&self.shared, &self.settings);
        self.step = Step::Pause;
        self.steer();
    }

    /// Lets a persistent workload choose the path.
    #[inline(never)]
    fn steer(&mut self) {
        let route = self.connector.candidate().map(|it| it.route);
        let route = route.filter(|_| self.step.is_established());
        let persistent = self.shared.persistent();
        let turn = persistent.and_then(|it| it.steer(&mut self.settings, route));
        if let Some(route) = turn.filter(|_| !matches!(self.step, Step::Idle)) {
            let step = core::mem::replace(&mut self.step, Step::Pause);
            self.disconnect(step);
            self.connector.turn_to(clock::now(), route);
        }
    }

    /// Whether the previous attempt's queue pair still waits to be destroyed.
    fn has_old_qp(&self) -> bool {
        !self.settings.is_manual && self.shared.context.queue_pairs() != 0
    }

    /// Does what is due in `step`, and returns the next step.
    fn advance(&mut self, step: Step) -> Step {
        let (fabric_changed, has_old_qp) = (self.watch.has_changed(), self.has_old_qp());
        let next = match step {
            Step::Idle => Ok(Step::Idle),
            Step::Pause
                if !self
                    .connector
                    .may_start(clock::now(), fabric_changed, has_old_qp) =>
            {
                Ok(Step::Pause)
            }
            Step::Pause if self.settings.is_manual => self.make_manual_qp(),
            Step::Pause => self.resolve(),
            Step::Resolve(query) => self.poll_path(query),
            Step::ResolveAlternate(query, path) => self.poll_alternate(query, path),
            Step::AwaitRemoteInfo(qp) => Ok(self.poll_remote_info(qp)),
            Step::Supervise(supervisor) => Ok(self.supervise(supervisor)),
        };
        let next = next.unwrap_or_else(|fault: Fault| self.attempt_failed(fault));
        let time_left = self.connector.time_left(clock::now());
        if next.is_connecting() && time_left.is_some_and(|left| left.is_zero()) {
            return self.give_up(next);
        }
        next
    }

    /// When to run again, if nothing wakes the worker before.
    fn next_run(&self) -> Option<Delta> {
        let now = clock::now();
        let step = match &self.step {
            Step::Pause if !self.has_old_qp() => Some(clock::delta(self.connector.pause_left(now))),
            Step::Supervise(supervisor) => Some(supervisor.poll_period()),
            _ => None,
        };
        let timeout = self
            .connector
            .time_left(now)
            .filter(|_| self.step.is_connecting());
        [step, timeout.map(clock::delta)]
            .into_iter()
            .flatten()
            .min()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The state machine of one of a primary's connections. [`Connector`] decides which candidate to try,
//! and when.

use crate::{
    config::{Route, Settings},
    connection::supervisor::{Event, Supervisor},
    endpoint::{manual::ManualQp, Shared},
    fabric::{candidate::Candidate, clock, fault::Fault, retry::Connector, Fabric},
};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::{Path, PathQuery, Port};
use tandem_protocol::policy::{Preference, Spread};

pub(super) enum Step {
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
    pub(super) fn is_established(&self) -> bool {
        matches!(self, Self::Supervise(supervisor) if supervisor.is_established())
    }

    /// Whether `connect_timeout_ms` applies.
    fn is_connecting(&self) -> bool {
        !matches!(self, Self::Idle) && !self.is_established()
    }
}

pub(super) struct Dialer {
    pub(super) shared: Arc<Shared>,
    pub(super) fabric: Arc<Fabric>,
    /// A copy, made when the dialer started, with its share of `count`.
    pub(super) settings: KBox<Settings>,
    /// How many dialers come before it.
    pub(super) slot: usize,
    pub(super) preference: Preference<Port>,
    /// Its connection sends no message until the primary starts it.
    pub(super) is_held: bool,
    pub(super) step: Step,
    pub(super) connector: Connector,
    /// How its part of the check has ended, or why it has given up its channel.
    pub(super) outcome: Option<Result<(), Fault>>,
}

impl Drop for Dialer {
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

impl Dialer {
    /// An idle dialer.
    #[inline(never)]
    pub(super) fn new(shared: &Arc<Shared>, fabric: &Arc<Fabric>) -> Result<KBox<Self>> {
        let dialer = Self {
            settings: KBox::new(shared.status.settings(), GFP_KERNEL)?,
            shared: shared.clone(),
            fabric: fabric.clone(),
            slot: 0,
            preference: Preference {
                route: Route::Main,
                port: None,
            },
            is_held: false,
            step: Step::Idle,
            connector: Connector::new(clock::now(), false, None),
            outcome: None,
        };
        Ok(KBox::new(dialer, GFP_KERNEL)?)
    }

    /// Starts to make the next connection of `spread`.
    #[inline(never)]
    pub(super) fn start(&mut self, settings: &Settings, spread: &Spread<Port>, is_held: bool) {
        Settings::clone_from(&mut self.settings, settings);
        self.settings.set_count(spread.next_count());
        (self.slot, self.preference) = (spread.made(), spread.next_preference());
        let (now, timeout) = (
            clock::now(),
            settings.connect_timeout().map(clock::duration),
        );
        self.connector = match self.slot {
            0 => Connector::new(now, self.shared.persistent().is_some(), timeout),
            _ => Connector::for_another(now, timeout),
        };
        (self.step, self.is_held, self.outcome) = (Step::Pause, is_held, None);
        self.steer();
    }

    /// Lets a persistent workload choose the path.
    #[inline(never)]
    fn steer(&mut self) {
        let route = self.connection().map(|(_, candidate)| candidate.route);
        let persistent = self.shared.persistent();
        let turn = persistent.and_then(|it| it.steer(&mut self.settings, route));
        if let Some(route) = turn.filter(|_| !matches!(self.step, Step::Idle)) {
            let step = core::mem::replace(&mut self.step, Step::Pause);
            self.disconnect(step);
            self.connector.turn_to(clock::now(), route);
        }
    }

    /// Its connection and the candidate that carries it, while that is established.
    pub(super) fn connection(&self) -> Option<(&Supervisor, &Candidate)> {
        match &self.step {
            Step::Supervise(supervisor) if supervisor.is_established() => {
                Some((supervisor, self.connector.candidate()?))
            }
            _ => None,
        }
    }

    /// Whether the previous attempt's queue pair still waits to be destroyed. Each earlier dialer has one.
    fn has_old_qp(&self) -> bool {
        !self.settings.is_manual && self.shared.context.queue_pairs() > self.slot
    }

    /// Does what is due.
    #[inline(never)]
    pub(super) fn advance(&mut self, fabric_changed: bool) {
        let step = core::mem::replace(&mut self.step, Step::Idle);
        self.step = self.step_after(step, fabric_changed);
        self.steer();
    }

    /// Does what is due in `step`, and returns the next step.
    fn step_after(&mut self, step: Step, fabric_changed: bool) -> Step {
        let has_old_qp = self.has_old_qp();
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
    pub(super) fn next_run(&self) -> Option<Delta> {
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

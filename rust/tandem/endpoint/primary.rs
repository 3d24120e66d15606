// SPDX-License-Identifier: GPL-2.0

//! An endpoint that connects.
//!
//! A [`dialer`] is the state machine of one connection. A channel has one dialer, and a check has as many as
//! `connections` says. [`Primary`] starts each dialer when the one before is established, lets them all
//! send together, and makes one result of their outcomes. [`Spread`] gives each its messages and route.
//!
//! [`attempt`] has a dialer's steps up to the REQ, [`connected`] those from the REQ on, and [`finish`] what
//! follows a failure or the end of its check. [`summary`] logs a pass.
//!
//! Steps with large locals are `#[inline(never)]`, so that their stack frames do not add up.

mod attempt;
mod connected;
mod dialer;
mod finish;
mod summary;

use super::{directory::ConnectionsDirectory, Shared};
use crate::{
    config::{Route, Settings},
    connection::stats::Time,
    fabric::{
        fault::{Code, Fault},
        Watch,
    },
};
use dialer::Dialer;
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma::Port;
use rdma_support::{
    sysfs::Directory,
    worker::{Job, Worker},
};
use tandem_protocol::policy::Spread;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The result is final, or nothing has started yet.
    Over,
    /// The dialers that are established wait for the others.
    Gathering,
    /// No dialer waits for another.
    Running,
}

pub(super) struct Primary {
    shared: Arc<Shared>,
    watch: Watch,
    phase: Phase,
    /// Never empty. The first is kept from one check to the next, so starting it cannot fail.
    dialers: KVec<KBox<Dialer>>,
    spread: Spread<Port>,
    /// The subdirectories of `directory`. They last until the next check.
    files: KVec<Directory>,
    /// Only an endpoint that has this makes more than one connection.
    directory: Option<ConnectionsDirectory>,
}

impl Job for Primary {
    fn run(&mut self) -> Option<Delta> {
        let commands = self.shared.status.take_commands();
        if commands.start {
            self.start();
        }
        if commands.stop {
            self.dialers.iter_mut().for_each(|dialer| dialer.stop());
        }
        let fabric_changed = self.watch.has_changed();
        for dialer in &mut self.dialers {
            dialer.advance(fabric_changed);
        }
        self.conclude();
        if self.phase == Phase::Gathering {
            if let Err(errno) = self.gather() {
                self.fail(errno.into());
            }
        }
        self.dialers
            .iter()
            .filter_map(|dialer| dialer.next_run())
            .min()
    }
}

impl Primary {
    /// Makes a primary the job of `worker`. `directory` is its `per_connection/`.
    #[inline(never)]
    pub(super) fn spawn(
        worker: &mut Worker,
        shared: Arc<Shared>,
        watch: Watch,
        directory: Option<ConnectionsDirectory>,
    ) -> Result {
        let mut dialers = KVec::new();
        dialers.push(Dialer::new(&shared, &watch.fabric)?, GFP_KERNEL)?;
        worker.start(Self {
            shared,
            watch,
            phase: Phase::Over,
            dialers,
            spread: Spread::new(0, 1, false),
            files: KVec::new(),
            directory,
        })
    }

    #[inline(never)]
    fn start(&mut self) {
        self.files.clear();
        self.dialers.truncate(1);
        let settings = self.shared.status.settings();
        let is_held = self.directory.is_some();
        let connections = if is_held { settings.connections } else { 1 };
        self.spread = Spread::new(settings.count, connections, settings.alt_peer.is_some());
        self.dialers[0].start(&settings, &self.spread, is_held);
        self.phase = if is_held {
            Phase::Gathering
        } else {
            Phase::Running
        };
    }

    /// What all dialers have in common: every setting but `count`.
    fn settings(&self) -> &Settings {
        &self.dialers[0].settings
    }

    /// Once the newest dialer is established, starts the next. After the last, it lets them all send.
    #[inline(never)]
    fn gather(&mut self) -> Result {
        let (number, newest) = (self.dialers.len(), self.dialers.last());
        let Some((supervisor, candidate)) = newest.and_then(|dialer| dialer.connection()) else {
            return Ok(());
        };
        if let Some(directory) = &self.directory {
            let files = directory.add(number as u64, &supervisor.view)?;
            self.files.push(files, GFP_KERNEL)?;
        }
        if let Some(route) = (self.spread).connected(candidate.route, candidate.port.clone()) {
            let name = match route {
                Route::Main => "peer",
                Route::Alternate => "alt_peer",
            };
            self.shared.log().result(format_args!(
                "connection {number} cannot reach {name}; it and the rest use the other path"
            ));
        }
        if number < self.spread.connections() {
            let mut dialer = Dialer::new(&self.shared, &self.watch.fabric)?;
            dialer.start(self.settings(), &self.spread, true);
            self.dialers.push(dialer, GFP_KERNEL)?;
            self.shared.context.waker.wake();
            return Ok(());
        }
        self.phase = Phase::Running;
        self.shared.status.all_connected();
        let now = Time::now();
        for (supervisor, _) in self.dialers.iter().filter_map(|dialer| dialer.connection()) {
            supervisor.start(now);
        }
        Ok(())
    }

    /// Sets the result once one dialer has failed, or all have passed.
    #[inline(never)]
    fn conclude(&mut self) {
        if self.phase == Phase::Over {
            return;
        }
        let mut outcomes = self.dialers.iter().map(|dialer| &dialer.outcome);
        let mut numbered = outcomes.clone().zip(1..);
        let failure = numbered.find_map(|(it, number)| Some((it.clone()?.err()?, number)));
        let all = self.spread.connections();
        match failure {
            Some((fault, _)) if all == 1 => self.fail(fault),
            Some((fault, number)) => {
                self.fail(fault.at(format_args!("connection {number} of {all}")))
            }
            None if outcomes.any(Option::is_none) => {}
            None if self.phase == Phase::Gathering => {
                self.fail(Code::Stopped.because("stopped before all connections were made"))
            }
            None => {
                self.phase = Phase::Over;
                summary::pass(&self.shared, self.settings());
            }
        }
    }

    fn fail(&mut self, fault: Fault) {
        self.dialers.iter_mut().for_each(|dialer| dialer.halt());
        self.phase = Phase::Over;
        self.shared.status.failed(fault);
    }
}

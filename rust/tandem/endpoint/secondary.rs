// SPDX-License-Identifier: GPL-2.0

//! The state machine of an endpoint that listens.
//!
//! [`listeners`] queues the REQs, and [`requests`] answers them. [`accepted`] looks after one
//! connection, and [`table`] says which connections need that. [`manual`] takes the place of the
//! listeners with `connect=manual`.
//!
//! Steps with large locals are `#[inline(never)]`, so that their stack frames do not add up.

mod accepted;
mod listeners;
mod manual;
mod requests;
mod table;

pub(super) use listeners::RequestQueue;

use super::{directory::ConnectionsDirectory, manual::ManualQp, Shared};
use crate::{
    config::Settings,
    connection::{stats::Time, workload::Reset},
    fabric::{clock, fault::Fault, Watch},
};
use accepted::Polled;
use kernel::{prelude::*, sync::Arc, time::Delta};
use listeners::{Listeners, Obstacle};
use rdma_support::worker::{Job, Worker};
use table::Table;
use tandem_protocol::policy::ReconnectDeadline;

/// How often to retry after an [`Obstacle`]. Routes, names and other listeners change without an event.
const RETRY_PERIOD: Delta = Delta::from_secs(1);

/// Fields drop in order: no request arrives while the connections close.
pub(super) struct Secondary {
    /// `None` if another endpoint listens, and passes the requests on.
    listeners: Option<Listeners>,
    requests: RequestQueue,
    shared: Arc<Shared>,
    watch: Watch,
    /// A copy, made at each run.
    settings: Settings,
    /// When the last update of the ports met an [`Obstacle`], if it did.
    obstructed: Option<Time>,
    connections: Table,
    directory: Option<ConnectionsDirectory>,
    /// The number of the newest connection, for sysfs and the log.
    last_number: u64,
    /// With `connect=manual`: the queue pair that waits for `remote_info`.
    manual_qp: Option<ManualQp>,
    /// How long the persistent workload waits for its primary.
    deadline: ReconnectDeadline,
}

impl Job for Secondary {
    fn run(&mut self) -> Option<Delta> {
        let commands = self.shared.status.take_commands();
        self.settings = self.shared.status.settings();

        let is_retry_due = self
            .obstructed
            .is_some_and(|at| at.elapsed() >= RETRY_PERIOD);
        if self.watch.has_changed() || is_retry_due {
            self.update_ports();
        }
        // This comes before the requests, so that ended connections do not count against the limit.
        for slot in self.connections.take_due(&self.shared.context.ready) {
            self.poll(slot);
        }
        if commands.stop {
            self.reset_persistent(Reset::Requested);
        }
        if self.settings.is_manual {
            self.advance_manual(commands.stop);
        }
        if self.time_left().is_some_and(Delta::is_zero) {
            self.reset_persistent(Reset::TimedOut);
        }
        self.answer_requests();

        let retry = self.obstructed.map(|_| RETRY_PERIOD);
        [self.connections.next_timer(), self.time_left(), retry]
            .into_iter()
            .flatten()
            .min()
    }
}

impl Secondary {
    /// Makes a secondary the job of `worker`. `directory` is its `connections/`. With `requests`, it
    /// takes those instead of listening.
    #[inline(never)]
    pub(super) fn spawn(
        worker: &mut Worker,
        shared: Arc<Shared>,
        watch: Watch,
        directory: Option<ConnectionsDirectory>,
        requests: Option<RequestQueue>,
    ) -> Result {
        let listens = requests.is_none();
        let requests = requests.map_or_else(|| RequestQueue::new(worker.waker()), Ok)?;
        worker.start(Self {
            listeners: listens.then(|| Listeners::new(requests.clone())),
            requests,
            settings: shared.status.settings(),
            shared,
            watch,
            obstructed: None,
            connections: Table::default(),
            directory,
            last_number: 0,
            manual_qp: None,
            deadline: ReconnectDeadline::default(),
        })
    }

    /// Gets ready for connections on the ports as they are now, and sets `state`.
    #[inline(never)]
    fn update_ports(&mut self) {
        let result = if self.settings.is_manual {
            self.renew_manual_qp().map_err(Obstacle::AllPorts)
        } else if let Some(listeners) = &mut self.listeners {
            listeners.update(&self.shared.context, &self.watch.fabric, &self.settings)
        } else {
            Ok(())
        };
        let was_obstructed = self.obstructed.is_some();
        self.obstructed = result.is_err().then(Time::now);
        match result {
            Ok(()) => self.shared.status.listening(was_obstructed),
            Err(Obstacle::SomePorts(fault)) => self.shared.status.listening_in_part(fault),
            Err(Obstacle::AllPorts(fault)) => self.shared.status.waiting(fault),
        }
    }

    fn poll(&mut self, slot: usize) {
        let poll = |it: &mut accepted::Accepted| {
            it.poll(&self.shared, &self.settings, self.directory.as_ref())
        };
        match self.connections.poll(slot, poll) {
            None | Some(Polled::Nothing) => {}
            Some(Polled::Proven(hello)) => self.answer_proven(slot, &hello),
            Some(Polled::Close(fault)) => self.close(slot, fault),
            Some(Polled::Left) => self.reset_persistent(Reset::Left),
        }
    }

    /// Closes the connection in `slot`, which has ended with `fault`, or cleanly.
    fn close(&mut self, slot: usize, fault: Option<Fault>) {
        let Some(connection) = self.connections.remove(slot) else {
            return;
        };
        connection.log_end(&self.shared, fault);
        if connection.is_persistent {
            self.deadline
                .disconnected(clock::now(), connection.supervisor.has_progressed());
        }
        let view = connection.supervisor.view.clone();
        drop(connection);
        self.shared.status.remove_connection(&view);
    }

    /// Closes the persistent workload's connection, if it has one.
    fn close_persistent(&mut self) {
        if let Some(slot) = self.connections.persistent().map(|it| it.slot()) {
            self.close(slot, None);
        }
    }

    fn reset_persistent(&mut self, why: Reset) {
        self.close_persistent();
        self.shared.reset_persistent(why);
        self.deadline.stop();
    }

    /// The rest of `connect_timeout_ms`, while the persistent workload waits for its primary.
    fn time_left(&self) -> Option<Delta> {
        let timeout = self.settings.connect_timeout().map(clock::duration);
        let is_connected = self
            .connections
            .persistent()
            .is_some_and(|it| it.supervisor.is_established());
        self.deadline
            .time_left(clock::now(), timeout, is_connected)
            .map(clock::delta)
    }
}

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

use super::{manual::ManualQp, Shared, SysfsLayout};
use crate::{
    config::Settings,
    connection::stats::Time,
    fabric::{clock, fault::Fault, Watch},
};
use accepted::{ConnectionsDirectory, Polled};
use kernel::{prelude::*, sync::Arc, time::Delta};
use listeners::{Listeners, Obstacle};
use rdma_support::{
    sysfs::Directory,
    worker::{Job, Worker},
};
use table::Table;
use tandem_protocol::policy::ReconnectDeadline;

/// How often to retry after an [`Obstacle`]. Routes, names and other listeners change without an event.
const RETRY_PERIOD: Delta = Delta::from_secs(1);

/// Fields drop in order: no request arrives while the connections close.
pub(super) struct Secondary {
    listeners: Listeners,
    shared: Arc<Shared>,
    watch: Watch,
    /// A copy, made at each run.
    settings: Settings,
    /// When the last update of the ports met an [`Obstacle`], if it did.
    obstructed: Option<Time>,
    connections: Table,
    directory: ConnectionsDirectory,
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
            self.reset_persistent("0 was written to run");
        }
        if self.settings.is_manual {
            self.advance_manual(commands.stop);
        }
        if self.time_left().is_some_and(Delta::is_zero) {
            self.reset_persistent("connect_timeout_ms has passed");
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
    /// Makes a secondary the job of `worker`. `directory` is its `connections/`.
    #[inline(never)]
    pub(super) fn spawn(
        worker: &mut Worker,
        shared: Arc<Shared>,
        watch: Watch,
        directory: Directory,
        sysfs: SysfsLayout,
    ) -> Result {
        worker.start(Self {
            listeners: Listeners::new()?,
            settings: shared.status.settings(),
            shared,
            watch,
            obstructed: None,
            connections: Table::default(),
            directory: ConnectionsDirectory::new(directory, sysfs)?,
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
        } else {
            self.listeners
                .update(&self.shared.context, &self.watch.fabric, &self.settings)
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
        let poll =
            |it: &mut accepted::Accepted| it.poll(&self.shared, &self.settings, &self.directory);
        match self.connections.poll(slot, poll) {
            None | Some(Polled::Nothing) => {}
            Some(Polled::Proven(hello)) => self.answer_proven(slot, &hello),
            Some(Polled::Close(fault)) => self.close(slot, fault),
            Some(Polled::Left) => self.reset_persistent("the primary was removed"),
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

    fn reset_persistent(&mut self, why: &str) {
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

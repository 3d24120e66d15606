// SPDX-License-Identifier: GPL-2.0

//! The job that watches the clock for all sockets. It ends connections and requests whose time is up,
//! frees spare pages, starts probes and scouts, and removes the channels that are closed or idle. Without
//! channels it does not run.

use super::{
    channel::SocketChannel,
    node::{Entry, Node},
    workload::loss,
};
use crate::{connection::stats::Time, endpoint::Shared};
use kernel::{prelude::*, sync::Arc, time::Delta};
use rdma_support::worker::Job;
use tandem_protocol::wire::Side;

const PERIOD: Delta = Delta::from_millis(500);
/// The period while a connection has a `TCP_USER_TIMEOUT`.
const SHORT_PERIOD: Delta = Delta::from_millis(100);

/// How long a channel stays without a connection that needs it.
const IDLE: Delta = Delta::from_secs(15);
/// How long a secondary waits for its primary before it probes, or for a new one to be admitted.
const GRACE: Delta = Delta::from_secs(2);
/// How long an outage may last if programs have closed all of the channel's sockets. It is about TCP's.
const ABANDONED: Delta = Delta::from_secs(15 * 60);

/// How many connections are looked at under one hold of their channel's lock.
const BATCH: usize = 256;

pub(super) struct Timers {
    node: Arc<Node>,
    /// The listening endpoint, which shows the last error of the channels that are gone.
    front: Arc<Shared>,
    start: Time,
}

impl Job for Timers {
    fn run(&mut self) -> Option<Delta> {
        self.node.listeners.lock().iter().for_each(|it| it.expire());
        let (mut index, mut period) = (0, None);
        loop {
            let mut channels = self.node.channels.lock();
            let Some(entry) = channels.entries.get_mut(index) else {
                return period;
            };
            if self.is_over(entry) {
                let entry = channels.entries.remove(index).ok()?;
                channels.note_removal(&entry);
                drop(channels);
                self.remove(entry);
                continue;
            }
            let channel = entry.channel.clone();
            let finished_probe = entry.probe.take_if(|_| channel.is_connected());
            self.start_probe(entry);
            let errand = self.node.look_homewards(entry);
            drop(channels);
            drop(finished_probe);
            errand.finish();
            period = Some(self.tick(&channel).min(period.unwrap_or(PERIOD)));
            index += 1;
        }
    }
}

impl Timers {
    pub(super) fn new(node: Arc<Node>, front: Arc<Shared>) -> Self {
        let start = Time::now();
        Self { node, front, start }
    }

    fn is_over(&self, entry: &mut Entry) -> bool {
        let (mut state, now) = (entry.channel.state.lock(), Time::now());
        let (active, is_connected) = (state.connections.active(), state.qp.is_some());
        if core::mem::take(&mut state.was_used) || active != 0 {
            entry.used = now;
        }
        if is_connected {
            entry.connected = now;
        }
        let is_idle = match (entry.channel.side, state.pairing.is_paired()) {
            (Side::Primary, true) => now - entry.used >= IDLE,
            (Side::Primary, false) => active == 0,
            // The primary decides, while it can.
            (Side::Secondary, true) => now - entry.used >= IDLE && now - entry.connected >= IDLE,
            (Side::Secondary, false) => {
                now - entry.created >= GRACE && !entry.endpoint.shared.has_queue_pair()
            }
        };
        let is_abandoned =
            active == state.connections.orphans() && now - entry.connected >= ABANDONED;
        is_idle || is_abandoned || state.closed_with.is_some()
    }

    #[inline(never)]
    fn remove(&self, entry: KBox<Entry>) {
        let (channel, probe) = (&entry.channel, entry.probe.as_ref());
        let was_abandoned = entry.connected.elapsed() >= ABANDONED;
        let lost = usize::from(was_abandoned) * channel.active();
        if let Some(fault) = loss(format_args!("{} did not come back", channel.peer), lost) {
            self.node.log.fault("", &fault);
        }
        let fault = probe.unwrap_or(&entry.endpoint).shared.status.fault();
        if let Some(fault) = fault {
            self.front.status.adopt_fault(fault);
        }
        Node::remove(entry);
    }

    #[inline(never)]
    fn start_probe(&self, entry: &mut Entry) {
        let is_due = entry.channel.side == Side::Secondary
            && entry.probe.is_none()
            && entry.connected.elapsed() >= GRACE
            && entry.channel.active() != 0;
        let status = &entry.endpoint.shared.status;
        if let Some(view) = is_due.then(|| status.latest_connection()).flatten() {
            // If memory is short, the next run tries again.
            entry.probe = self.node.probe(&entry.channel, &view.current_path()).ok();
        }
    }

    /// Lets each connection see the time. Returns when to do so again.
    fn tick(&self, channel: &SocketChannel) -> Delta {
        let (now, mut state) = (
            self.start.elapsed().as_millis() as u64,
            channel.state.lock(),
        );
        for (index, id) in state.connections.ids().enumerate() {
            if index % BATCH == BATCH - 1 {
                drop(state);
                state = channel.state.lock();
            }
            while state.connections.return_frame(id) {
                drop(state);
                state = channel.state.lock();
            }
            let is_connected = state.qp.is_some();
            state.connections.tick(id, now, is_connected);
        }
        let is_urgent = state.connections.has_timeouts();
        SocketChannel::unlock_and_send(state);
        if is_urgent {
            SHORT_PERIOD
        } else {
            PERIOD
        }
    }
}

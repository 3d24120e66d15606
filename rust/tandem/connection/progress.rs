// SPDX-License-Identifier: GPL-2.0

//! Whether a channel's connection has worked.
//!
//! A handshake proves little: its packets are small, and a path that loses large ones connects every
//! time. So the back-off and `connect_timeout_ms` start again only after progress.

use crate::{
    channel::Attachment,
    connection::{session::Report, stats::Time},
};
use kernel::time::Delta;

/// By this time both ends have sent what the last connection left over, as far as credits allow.
const REPLAY_TIME: Delta = Delta::from_millis(200);
/// A new connection's heartbeats come this often, so that an idle one soon shows progress.
const PROBE_PERIOD: Delta = Delta::from_millis(200);
/// How long a connection counts as new.
const PROBE_TIME: Delta = Delta::from_secs(2);

pub(crate) struct Progress {
    since: Time,
    /// How many of the channel's messages were acknowledged before this connection.
    acknowledged: u64,
    /// The credits spent and the frames received after [`REPLAY_TIME`].
    mark: Option<(u64, u64)>,
    pub(crate) is_made: bool,
}

impl Progress {
    pub(crate) fn new(attachment: &Attachment) -> Self {
        Self {
            since: Time::now(),
            acknowledged: attachment.acknowledged(),
            mark: None,
            is_made: false,
        }
    }

    /// The handshake is over.
    pub(crate) fn start(&mut self, now: Time) {
        self.since = now;
    }

    /// The time between heartbeats, which is `usual` once the connection is no longer new.
    pub(crate) fn heartbeat(&self, usual: Delta) -> Delta {
        if self.since.elapsed() < PROBE_TIME {
            usual.min(PROBE_PERIOD)
        } else {
            usual
        }
    }

    /// Progress is a new message that has crossed. Where none does, it is a later frame from the peer
    /// that confirms all of our replay: frames keep their order, so neither direction is stuck.
    pub(crate) fn update(&mut self, report: &Report, attachment: &Attachment) {
        let is_clear = |(spent, received)| {
            report.credits_returned >= spent && report.frames_received > received
        };
        self.is_made = self.is_made
            || report.rx_messages != 0
            || attachment.acknowledged() != self.acknowledged
            || self.mark.is_some_and(is_clear);
        if self.mark.is_none() && self.since.elapsed() >= REPLAY_TIME {
            self.mark = Some((report.credits_spent, report.frames_received));
        }
    }
}

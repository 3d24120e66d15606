// SPDX-License-Identifier: GPL-2.0

//! Whether a channel's connection has worked.

use super::Instant;
use core::time::Duration;

/// By this time both ends have resent their unacknowledged messages, as far as credits allow.
const REPLAY_TIME: Duration = Duration::from_millis(200);
/// A new connection sends heartbeats this often, so that it soon shows progress even when idle.
const PROBE_PERIOD: Duration = Duration::from_millis(200);
/// How long a connection counts as new.
const PROBE_TIME: Duration = Duration::from_secs(2);

/// The counters from which [`Progress`] is judged.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// The channel's messages that the peer has acknowledged, on any connection.
    pub acknowledged: u64,
    /// The new messages that this connection has received.
    pub messages_received: u64,
    /// The frames that this connection has received.
    pub frames_received: u64,
    /// The credits that this connection has spent on sending.
    pub credits_spent: u64,
    /// How many of those credits the peer has returned.
    pub credits_returned: u64,
}

/// Detects that a channel's connection carries data.
///
/// A handshake proves little: its packets are small, so a path that loses large packets connects
/// every time. The back-off and `connect_timeout_ms` therefore restart only after progress.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    since: Instant,
    acknowledged_before: u64,
    /// The credits spent and the frames received when [`REPLAY_TIME`] had passed.
    after_replay: Option<(u64, u64)>,
    is_made: bool,
}

impl Progress {
    /// A connection starts, on a channel that has `acknowledged` messages so far.
    pub fn new(now: Instant, acknowledged: u64) -> Self {
        Self {
            since: now,
            acknowledged_before: acknowledged,
            after_replay: None,
            is_made: false,
        }
    }

    /// The handshake is over.
    pub fn establish(&mut self, now: Instant) {
        self.since = now;
    }

    /// This is the channel's first connection. It pairs the two ends, which counts as progress.
    pub fn paired(&mut self) {
        self.is_made = true;
    }

    /// Looks for progress on an established connection.
    ///
    /// A new message in either direction is progress. On an idle channel, so is a frame that arrives
    /// after the replay, once the peer has returned the replay's credits. Frames stay in order, so
    /// neither direction can then be stuck.
    pub fn update(&mut self, now: Instant, counts: Counts) {
        let is_replay_confirmed = self.after_replay.is_some_and(|(spent, received)| {
            counts.credits_returned >= spent && counts.frames_received > received
        });
        self.is_made |= counts.messages_received != 0
            || counts.acknowledged != self.acknowledged_before
            || is_replay_confirmed;
        if self.after_replay.is_none() && now.since(self.since) >= REPLAY_TIME {
            self.after_replay = Some((counts.credits_spent, counts.frames_received));
        }
    }

    /// Whether the connection has made progress.
    pub fn is_made(&self) -> bool {
        self.is_made
    }

    /// The time between heartbeats, which is `usual` once the connection is no longer new.
    pub(super) fn heartbeat_period(&self, now: Instant, usual: Duration) -> Duration {
        if now.since(self.since) < PROBE_TIME {
            usual.min(PROBE_PERIOD)
        } else {
            usual
        }
    }
}

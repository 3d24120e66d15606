// SPDX-License-Identifier: GPL-2.0

//! How long a secondary keeps its channel for a primary that has gone.

use super::Instant;
use core::time::Duration;

/// A secondary's `connect_timeout_ms`. It runs while the channel has a primary, but no connection
/// that makes [`Progress`](super::Progress). The default one is stopped.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReconnectDeadline {
    since: Option<Instant>,
}

impl ReconnectDeadline {
    /// A REQ for the channel was admitted. Starts the timeout, unless it is running.
    pub fn admitted(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    /// The channel's connection has ended. Only progress restarts a running timeout.
    pub fn disconnected(&mut self, now: Instant, has_progressed: bool) {
        if has_progressed || self.since.is_none() {
            self.since = Some(now);
        }
    }

    /// The channel was reset, so it has no primary to wait for.
    pub fn stop(&mut self) {
        self.since = None;
    }

    /// The rest of `timeout`. At zero, the secondary resets the channel.
    ///
    /// There is no deadline while the channel has an established connection.
    pub fn time_left(
        &self,
        now: Instant,
        timeout: Option<Duration>,
        is_connected: bool,
    ) -> Option<Duration> {
        let left = timeout?.saturating_sub(now.since(self.since?));
        (!is_connected).then_some(left)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! When a connection looks for a new alternate path.

use super::Instant;
use core::time::Duration;

const QUERY_PERIOD: Duration = Duration::from_millis(500);
/// The secondary needs one path query to load the path that the primary offers.
const ARMING_TIME: Duration = Duration::from_secs(5);

/// The timers of a connection that has no armed alternate path. Each migration starts a new one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arming {
    last_query: Option<Instant>,
    queries: usize,
    /// Since when a loaded path has waited for the peer.
    loaded: Option<Instant>,
}

impl Arming {
    /// If a path query may start, the number of earlier queries. The primary uses that number to
    /// rotate through the candidates.
    pub fn next_query(&self, now: Instant) -> Option<usize> {
        let is_due = |last| now.since(last) >= QUERY_PERIOD;
        self.last_query.is_none_or(is_due).then_some(self.queries)
    }

    /// A query was started, or failed to start.
    pub fn queried(&mut self, now: Instant) {
        self.last_query = Some(now);
        self.queries = self.queries.wrapping_add(1);
    }

    /// Records that a path is loaded but not armed, and returns whether the peer is late to load it.
    pub fn is_peer_late(&mut self, now: Instant) -> bool {
        now.since(*self.loaded.get_or_insert(now)) >= ARMING_TIME
    }

    /// Whether [`is_peer_late`](Self::is_peer_late) has recorded a loaded path.
    pub fn is_loaded(&self) -> bool {
        self.loaded.is_some()
    }
}

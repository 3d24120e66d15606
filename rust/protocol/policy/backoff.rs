// SPDX-License-Identifier: GPL-2.0

//! Exponential back-off with jitter.

use core::time::Duration;

const FIRST_LIMIT_MS: u64 = 50;
const LAST_LIMIT_MS: u64 = 2000;

/// The pauses between a primary's rounds of attempts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    pauses: u32,
}

impl Backoff {
    /// Returns the next pause. Its upper limit starts at 50 ms and doubles each time, up to 2 s.
    ///
    /// `random` picks a pause between half the limit and the limit, so that many primaries do not
    /// retry in step.
    pub fn next_pause(&mut self, random: u64) -> Duration {
        let limit = (FIRST_LIMIT_MS << self.pauses.min(8)).min(LAST_LIMIT_MS);
        self.pauses = self.pauses.saturating_add(1);
        Duration::from_millis(limit / 2 + limit * (random % 512) / 1024)
    }
}

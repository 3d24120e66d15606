// SPDX-License-Identifier: GPL-2.0

//! Holds CM messages back while the network stack may be refusing Soft-RoCE's packets.
//!
//! When a full qdisc refuses a packet, the driver flushes the QP that sent it. A DREQ sent at that moment
//! would meet the same full qdisc, and the driver would stop QP1 for good. The stack does not say when
//! it has room again, so the library pauses.

use kernel::{
    sync::atomic::{Atomic, Relaxed},
    time::{delay::fsleep, Delta, Instant, Monotonic},
};

/// One packet of 1 KiB leaves in this time at 100 kbit/s, which makes room for a CM message.
const PAUSE: Delta = Delta::from_millis(100);

pub(crate) struct Backoff {
    epoch: Instant<Monotonic>,
    /// The end of the pause, in nanoseconds since `epoch`.
    end: Atomic<i64>,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self {
            epoch: Instant::now(),
            end: Atomic::new(0),
        }
    }

    /// Starts a pause. It does not sleep.
    pub(crate) fn start(&self) {
        let end = self.epoch.elapsed() + PAUSE;
        self.end.store(end.as_nanos(), Relaxed);
    }

    /// Sleeps for the rest of the pause, if there is one.
    pub(crate) fn wait(&self) {
        let left = Delta::from_nanos(self.end.load(Relaxed)) - self.epoch.elapsed();
        if left > Delta::ZERO {
            fsleep(left);
        }
    }
}

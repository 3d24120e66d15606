// SPDX-License-Identifier: GPL-2.0

//! Exact results of each decision in `policy`. `connecting/` tests them together, under random faults.

mod admission;
#[path = "../common/mod.rs"]
mod common;
mod connector;
mod lanes;
mod ports;
mod queues;
mod spread;
mod timers;
mod unproven;

use std::time::Duration;
use tandem_protocol::policy::Instant;

fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn at(ms: u64) -> Instant {
    Instant::from_nanos(ms * 1_000_000)
}

// SPDX-License-Identifier: GPL-2.0

//! `stats/`: the [`COUNTERS`], percentiles of the round-trip time, and the depth in effect.

use super::{table::Table, Subject};
use crate::connection::{latency, stats::COUNTERS};
use core::fmt::Write;
use kernel::prelude::*;
use rdma_support::sysfs::Files;

const PERCENTILES: [(&CStr, u64); 4] = [
    (c"rtt_min_ns", 0),
    (c"rtt_p50_ns", 50),
    (c"rtt_p99_ns", 99),
    (c"rtt_max_ns", 100),
];

const DEPTH: &CStr = c"effective_depth";

/// The names in [`COUNTERS`], those in [`PERCENTILES`], and [`DEPTH`].
const NAMES: [&CStr; COUNTERS.len() + PERCENTILES.len() + 1] = {
    let (mut names, mut index) = ([DEPTH; COUNTERS.len() + PERCENTILES.len() + 1], 0);
    while index < COUNTERS.len() + PERCENTILES.len() {
        names[index] = match index.checked_sub(COUNTERS.len()) {
            None => COUNTERS[index],
            Some(rest) => PERCENTILES[rest].0,
        };
        index += 1;
    }
    names
};

pub(super) struct StatsFiles(pub(super) Subject);

impl StatsFiles {
    fn counter(&self, file: &str) -> Option<u64> {
        let totals = match &self.0 {
            Subject::Endpoint(shared) => shared.status.totals(),
            Subject::Connection(view) => view.meter.read(),
        };
        totals.by_name(file)
    }

    fn percentile(&self, file: &str) -> Option<u64> {
        let &(_, percent) = PERCENTILES
            .iter()
            .find(|(name, _)| name.to_bytes() == file.as_bytes())?;
        Some(match &self.0 {
            Subject::Endpoint(shared) => shared.status.round_trip(percent),
            Subject::Connection(view) => {
                latency::percentile(view.meter.latency().into_iter(), percent)
            }
        })
    }

    fn depth(&self) -> u64 {
        match &self.0 {
            Subject::Endpoint(shared) => shared.status.depth(),
            Subject::Connection(view) => view.meter.depth(),
        }
    }
}

impl Table for StatsFiles {
    const DIRECTORY: Option<&CStr> = Some(c"stats");
    const READ_ONLY: &[&CStr] = &NAMES;
}

impl Files for StatsFiles {
    fn show(&self, file: &str, out: &mut dyn Write) -> Result {
        let value = self.counter(file).or_else(|| self.percentile(file));
        Ok(write!(out, "{}", value.unwrap_or_else(|| self.depth()))?)
    }
}

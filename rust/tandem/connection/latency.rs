// SPDX-License-Identifier: GPL-2.0

//! A histogram of round-trip times.

use kernel::{prelude::*, sync::Arc};
use rdma_support::gauge::Gauge;

/// Each power of two has 32 buckets, so a percentile is off by at most 1.6%.
const FINE_BITS: u32 = 5;
const BUCKETS: usize = 40 << FINE_BITS;

/// Only one session writes it, so it needs no atomic additions. It is aligned, so that no two
/// connections write to one cache line.
#[repr(align(128))]
pub(crate) struct Latency {
    buckets: KVVec<Gauge>,
    min: Gauge,
    max: Gauge,
}

impl Latency {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let mut buckets = KVVec::with_capacity(BUCKETS, GFP_KERNEL)?;
        for _ in 0..BUCKETS {
            buckets.push(Gauge::new(0), GFP_KERNEL)?;
        }
        let latency = Self {
            buckets,
            min: Gauge::new(u64::MAX),
            max: Gauge::new(0),
        };
        Ok(Arc::new(latency, GFP_KERNEL)?)
    }

    #[inline(always)]
    pub(crate) fn record(&self, ns: u64) {
        let shift = (u64::BITS - ns.leading_zeros()).saturating_sub(FINE_BITS + 1);
        let index = ((shift as usize) << FINE_BITS) + (ns >> shift) as usize;
        let bucket = &self.buckets[index.min(BUCKETS - 1)];
        bucket.set(bucket.get() + 1);
        if ns < self.min.get() {
            self.min.set(ns);
        }
        if ns > self.max.get() {
            self.max.set(ns);
        }
    }
}

/// Of the round trips in all `histograms`, in ns. Percentiles 0 and 100 are exact. All are 0 if no round
/// trip was recorded.
pub(crate) fn percentile<'a>(
    histograms: impl Iterator<Item = &'a Latency> + Clone,
    percent: u64,
) -> u64 {
    let all = || histograms.clone();
    let min = all().map(|it| it.min.get()).min().unwrap_or(0);
    let max = all().map(|it| it.max.get()).max().unwrap_or(0);
    let count = |index: usize| -> u64 { all().map(|it| it.buckets[index].get()).sum() };
    let total: u64 = (0..BUCKETS).map(count).sum();
    let (rank, mut seen) = (total.saturating_mul(percent).div_ceil(100), 0);
    let index = (0..BUCKETS).position(|index| {
        seen += count(index);
        seen >= rank
    });
    let index = index.unwrap_or(0) as u64;
    let shift = (index >> FINE_BITS).saturating_sub(1);
    let middle = ((index - (shift << FINE_BITS)) << shift) + ((1 << shift) >> 1);
    if percent == 100 {
        max
    } else {
        middle.max(min).min(max)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Counters that the data path writes and sysfs reads, with no lock and nothing shared between
//! connections.

use core::ops::AddAssign;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
    time::{Instant, Monotonic},
};
use tandem_protocol::flow::Traffic;

pub(crate) type Time = Instant<Monotonic>;

/// The files of `stats/` that add up over connections, in the order of [`Counter`].
pub(crate) const COUNTERS: [&CStr; 9] = [
    c"tx_messages",
    c"rx_messages",
    c"tx_bytes",
    c"rx_bytes",
    c"credit_stalls",
    c"errors",
    c"reconnects",
    c"migrations",
    c"elapsed_ns",
];

#[derive(Clone, Copy)]
pub(crate) enum Counter {
    TxMessages,
    RxMessages,
    TxBytes,
    RxBytes,
    CreditStalls,
    Errors,
    Reconnects,
    Migrations,
    ElapsedNs,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals([u64; COUNTERS.len()]);

impl Totals {
    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    pub(crate) fn by_name(&self, name: &str) -> Option<u64> {
        let index = COUNTERS
            .iter()
            .position(|known| known.to_bytes() == name.as_bytes())?;
        Some(self.0[index])
    }

    pub(crate) fn count(&mut self, counter: Counter) {
        self.0[counter as usize] += 1;
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        for (sum, value) in self.0.iter_mut().zip(other.0) {
            *sum = sum.wrapping_add(value);
        }
    }
}

/// One connection's counters. Each has one writer.
pub(crate) struct Meter {
    values: [Atomic<u64>; COUNTERS.len()],
    created: Time,
    /// When the clock started, in ns since `created`; 0 while it stands still.
    running_since: Atomic<i64>,
}

impl Meter {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let meter = Self {
            values: [const { Atomic::new(0) }; COUNTERS.len()],
            created: Time::now(),
            running_since: Atomic::new(0),
        };
        Ok(Arc::new(meter, GFP_KERNEL)?)
    }

    #[inline]
    fn set(&self, counter: Counter, value: u64) {
        self.values[counter as usize].store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn publish(&self, traffic: &Traffic) {
        self.set(Counter::TxMessages, traffic.tx_messages);
        self.set(Counter::RxMessages, traffic.rx_messages);
        self.set(Counter::TxBytes, traffic.tx_bytes);
        self.set(Counter::RxBytes, traffic.rx_bytes);
        self.set(Counter::CreditStalls, traffic.credit_stalls);
    }

    pub(crate) fn set_migrations(&self, count: u64) {
        self.set(Counter::Migrations, count);
    }

    pub(crate) fn start_clock(&self) {
        self.running_since
            .store(self.created.elapsed().as_nanos().max(1), Relaxed);
    }

    fn running_for(&self) -> Option<u64> {
        let since = self.running_since.load(Acquire);
        (since != 0).then(|| (self.created.elapsed().as_nanos() - since) as u64)
    }

    pub(crate) fn stop_clock(&self) {
        if let Some(elapsed) = self.running_for() {
            self.set(Counter::ElapsedNs, elapsed);
            self.running_since.store(0, Release);
        }
    }

    pub(crate) fn read(&self) -> Totals {
        let running = self.running_for();
        let mut totals = Totals(core::array::from_fn(|index| {
            self.values[index].load(Relaxed)
        }));
        if let Some(elapsed) = running {
            totals.0[Counter::ElapsedNs as usize] = elapsed;
        }
        totals
    }
}

/// 32 buckets for each doubling, so a percentile is at most 1.6% off.
const FINE_BITS: u32 = 5;
const BUCKETS: usize = 40 << FINE_BITS;

/// A histogram of round trips. Only one session writes it.
pub(crate) struct Latency {
    buckets: KVVec<Atomic<u64>>,
    min: Atomic<u64>,
    max: Atomic<u64>,
}

impl Latency {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let mut buckets = KVVec::with_capacity(BUCKETS, GFP_KERNEL)?;
        for _ in 0..BUCKETS {
            buckets.push(Atomic::new(0), GFP_KERNEL)?;
        }
        let latency = Self {
            buckets,
            min: Atomic::new(u64::MAX),
            max: Atomic::new(0),
        };
        Ok(Arc::new(latency, GFP_KERNEL)?)
    }

    #[inline(always)]
    pub(crate) fn record(&self, ns: u64) {
        let shift = (u64::BITS - ns.leading_zeros()).saturating_sub(FINE_BITS + 1);
        let index = ((shift as usize) << FINE_BITS) + (ns >> shift) as usize;
        let bucket = &self.buckets[index.min(BUCKETS - 1)];
        bucket.store(bucket.load(Relaxed) + 1, Relaxed);
        if ns < self.min.load(Relaxed) {
            self.min.store(ns, Relaxed);
        }
        if ns > self.max.load(Relaxed) {
            self.max.store(ns, Relaxed);
        }
    }

    /// In ns. The 0th and the 100th are exact; without a round trip, all are 0.
    pub(crate) fn percentile(&self, percent: u64) -> u64 {
        let (min, max) = (self.min.load(Relaxed), self.max.load(Relaxed));
        let counts = || self.buckets.iter().map(|bucket| bucket.load(Relaxed));
        let (rank, mut seen) = (
            counts().sum::<u64>().saturating_mul(percent).div_ceil(100),
            0,
        );
        let index = counts().position(|count| {
            seen += count;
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
}

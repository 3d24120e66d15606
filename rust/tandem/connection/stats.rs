// SPDX-License-Identifier: GPL-2.0

//! Counters that the data path writes and sysfs reads. They need no lock, and no two connections
//! share one.

use super::latency::Latency;
use core::ops::AddAssign;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc,
    },
    time::{Instant, Monotonic},
};
use rdma_support::gauge::Gauge;
use tandem_protocol::flow::Traffic;

pub(crate) type Time = Instant<Monotonic>;

macro_rules! counters {
    ($($counter:ident => $file:literal,)*) => {
        /// A statistic that adds up over connections.
        #[derive(Clone, Copy)]
        pub(crate) enum Counter {
            $($counter,)*
        }

        /// The name of each [`Counter`]'s file in `stats/`.
        pub(crate) const COUNTERS: &[&CStr] = &[$($file),*];
    };
}

counters! {
    TxMessages => c"tx_messages",
    RxMessages => c"rx_messages",
    TxBytes => c"tx_bytes",
    RxBytes => c"rx_bytes",
    CreditStalls => c"credit_stalls",
    Errors => c"errors",
    Reconnects => c"reconnects",
    Migrations => c"migrations",
    ElapsedNs => c"elapsed_ns",
}

/// A value for each [`Counter`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals([u64; COUNTERS.len()]);

impl Totals {
    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    pub(crate) fn set(&mut self, counter: Counter, value: u64) {
        self.0[counter as usize] = value;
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

/// One connection's counters. Each counter has only one writer. It is aligned, so that no two
/// connections write to one cache line.
#[repr(align(128))]
pub(crate) struct Meter {
    values: [Gauge; COUNTERS.len()],
    created: Time,
    /// When `elapsed_ns` started to count, in ns since `created`. It is 0 while the clock is stopped.
    running_since: Atomic<i64>,
    /// On a primary: the depth in effect.
    depth: Atomic<u64>,
    /// On the primary of a ping.
    latency: Option<Arc<Latency>>,
}

impl Meter {
    pub(crate) fn new(latency: Option<Arc<Latency>>) -> Result<Arc<Self>> {
        let meter = Self {
            values: [const { Gauge::new(0) }; COUNTERS.len()],
            created: Time::now(),
            running_since: Atomic::new(0),
            depth: Atomic::new(0),
            latency,
        };
        Ok(Arc::new(meter, GFP_KERNEL)?)
    }

    #[inline]
    fn set(&self, counter: Counter, value: u64) {
        self.values[counter as usize].set(value);
    }

    #[inline(always)]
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

    pub(crate) fn set_depth(&self, depth: usize) {
        self.depth.store(depth as u64, Relaxed);
    }

    pub(crate) fn depth(&self) -> u64 {
        self.depth.load(Relaxed)
    }

    pub(crate) fn latency(&self) -> Option<&Latency> {
        self.latency.as_deref()
    }

    pub(crate) fn start_clock(&self) {
        self.start_clock_at(Time::now());
    }

    /// `elapsed_ns` counts from `start`, which is not in the future.
    pub(crate) fn start_clock_at(&self, start: Time) {
        self.running_since
            .store((start - self.created).as_nanos().max(1), Relaxed);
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
        let mut totals = Totals(core::array::from_fn(|index| self.values[index].get()));
        if let Some(elapsed) = running {
            totals.0[Counter::ElapsedNs as usize] = elapsed;
        }
        totals
    }
}

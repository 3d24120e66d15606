// SPDX-License-Identifier: GPL-2.0

//! Converts between the kernel's time types and those of [`tandem_protocol::policy`].

use core::time::Duration;
use kernel::time::{ClockSource, Delta, Monotonic};
use tandem_protocol::policy::Instant;

pub(crate) fn now() -> Instant {
    // `ClockSource` guarantees that the time is not negative.
    Instant::from_nanos(Monotonic::ktime_get() as u64)
}

pub(crate) fn delta(duration: Duration) -> Delta {
    Delta::from_nanos(duration.as_nanos().try_into().unwrap_or(i64::MAX))
}

/// A negative `delta` becomes zero.
pub(crate) fn duration(delta: Delta) -> Duration {
    Duration::from_nanos(delta.as_nanos().try_into().unwrap_or(0))
}

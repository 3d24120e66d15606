// SPDX-License-Identifier: GPL-2.0

//! The parts of an adapter that all its QPs use.

use crate::{bus::Bus, cq::Cqs, memory::Memory, port::Ports, srq::Srqs};

/// A time on the monotonic clock, or a duration, in nanoseconds.
pub type Nanos = u64;

/// What all QPs share.
pub struct Resources<B: Bus> {
    /// The ports.
    pub ports: Ports,
    /// The memory regions.
    pub memory: Memory<B>,
    /// The completion queues.
    pub cqs: Cqs<B>,
    /// The shared receive queues.
    pub srqs: Srqs<B>,
    /// The time that was passed to the call in progress.
    pub(crate) now: Nanos,
}

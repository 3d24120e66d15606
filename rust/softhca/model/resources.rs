// SPDX-License-Identifier: GPL-2.0

//! The parts of an adapter that all its QPs use.

use crate::port::{PortId, Ports};
use crate::{bus::Bus, cq::Cqs, memory::Memory, ring::Ring, srq::Srqs};
use softhca_wire::Header;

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
    /// Acknowledgements that QPs still owed when they were reset or destroyed. Hardware has sent
    /// them by the time that a consumer sees the receive complete, and programs exit at that point.
    pub(crate) last_acks: Ring<B, (PortId, Header)>,
    /// The time that was passed to the call in progress.
    pub(crate) now: Nanos,
}

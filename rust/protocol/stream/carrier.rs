// SPDX-License-Identifier: GPL-2.0

//! What a connection needs from a payload that consists of [`Streams`](super::Streams).

use super::Gather;
use crate::{flow::Payload, wire::seal::Seals};

/// A payload that can send and receive long data without copying it.
pub trait Carrier: Payload {
    /// A piece of memory that holds outgoing data.
    type Chunk;
    /// A received frame that can be kept.
    type Frame;

    /// See [`Streams::take_signal`](super::Streams::take_signal).
    fn take_signal(&mut self) -> bool;

    /// Whether the frame just written has gaps, so that [`Self::fill_gaps`] must come next.
    fn has_gaps(&self) -> bool;

    /// Fills the gaps of the frame in `out`, which `seals` must close next. Returns how many bytes needed
    /// no copy.
    fn fill_gaps(&mut self, seals: &Seals, out: &mut impl Gather<Self::Chunk>) -> usize;

    /// Offers the frame that is about to be received, whose data may then stay there. Call it again with
    /// `None` afterwards.
    fn lend(&mut self, frame: Option<Self::Frame>);
}

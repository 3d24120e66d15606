// SPDX-License-Identifier: GPL-2.0

//! The interface between flow control and the layer above it.

use crate::wire::{
    frame::{Header, Records, Writer},
    Violation,
};

/// The counters of one connection. Bytes count message content only, and a replayed message counts
/// once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Traffic {
    pub tx_messages: u64,
    pub tx_bytes: u64,
    pub rx_messages: u64,
    pub rx_bytes: u64,
    /// How often sending had to stop because the peer had no room.
    pub credit_stalls: u64,
}

/// Whether a payload has a frame to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// It has nothing to send.
    Idle,
    /// It has messages for which the peer has no room.
    Blocked,
    /// It has something to send now.
    Ready,
}

/// The layer above a [`super::Link`]: a check or a channel. It fills and reads the frames.
pub trait Payload {
    /// Whether there is something to send.
    fn demand(&self) -> Demand;

    /// Adds records to `frame` and sets its sequence number. Not called for a frame that costs no
    /// credit or that carries an alternate path.
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic);

    /// Writes the acknowledgement fields of `header`. Called for every frame, after any
    /// [`Self::fill`].
    fn acknowledge(&mut self, header: &mut Header);

    /// Handles a received frame.
    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation>;
}

// SPDX-License-Identifier: GPL-2.0

//! A channel: messages both ways, once and in order, over any number of connections.
//!
//! Each direction is a stream in which a message takes 8 bytes plus its padded length. The [`Outbox`]
//! keeps what is unacknowledged, and replays it on the next connection; the [`Inbox`] drops what it
//! already has, and says up to which place in the stream it has room. So a slow reader stops the
//! writer while frames, credits and heartbeats keep flowing.

use crate::{
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{Header, Records, Writer, ACKNOWLEDGE_NOW},
        Violation, MAX_MESSAGE,
    },
};
use core::ops::DerefMut;

mod inbox;
mod outbox;
mod pairing;
mod ring;

pub use inbox::{Inbox, Next};
pub use outbox::Outbox;
pub use pairing::{Admission, Pairing};

/// The size of each direction's buffer. What exceeds the largest message lets a reader's progress be
/// reported in large steps.
pub const BUFFER: usize = MAX_MESSAGE + (128 << 10);

/// One end of a channel, in two buffers `B`.
pub struct Channel<B> {
    /// What users write.
    pub outbox: Outbox<B>,
    /// What users read.
    pub inbox: Inbox<B>,
    /// A send is in flight whose completion will be reported, so small messages can wait for it.
    gathering: bool,
    /// Messages have been sent since one last arrived, which a conversation would not do twice.
    streaming: bool,
    signal_due: bool,
    frame_size: usize,
}

impl<B: DerefMut<Target = [u8]>> Channel<B> {
    /// Both ends' buffers are equally long, and a multiple of 8 bytes: [`BUFFER`] in the product. The
    /// largest message is 8/9 of that.
    pub fn new(outgoing: B, incoming: B) -> Self {
        Self {
            outbox: Outbox::new(outgoing),
            inbox: Inbox::new(incoming),
            gathering: false,
            streaming: false,
            signal_due: false,
            frame_size: 0,
        }
    }

    /// A new connection begins. Half-received messages are forgotten, and replay starts.
    pub fn connect(&mut self, frame_size: usize) {
        self.outbox.rewind();
        self.inbox.rewind();
        (self.gathering, self.streaming, self.signal_due) = (false, false, false);
        self.frame_size = frame_size;
    }

    /// Whether the frame just written needs its completion reported to [`Self::send_completed`].
    #[inline]
    pub fn take_signal(&mut self) -> bool {
        core::mem::take(&mut self.signal_due)
    }

    /// A send has completed.
    #[inline]
    pub fn send_completed(&mut self) {
        self.gathering = false;
    }
}

impl<B: DerefMut<Target = [u8]>> Payload for Channel<B> {
    #[inline(always)]
    fn demand(&self) -> Demand {
        let sendable = self.outbox.sendable();
        let worth_a_frame = sendable != 0 && (!self.gathering || sendable >= self.frame_size);
        if worth_a_frame || self.outbox.needs_acknowledgement() || self.inbox.has_news() {
            Demand::Ready
        } else if sendable == 0 && self.outbox.has_unsent() {
            Demand::Blocked
        } else {
            Demand::Idle
        }
    }

    #[inline]
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        self.outbox.fill(frame, traffic);
        if !frame.is_empty() {
            // A lone message goes unsignalled, which keeps a round trip cheap.
            self.signal_due = self.streaming && !self.gathering;
            self.gathering |= self.signal_due;
            self.streaming = true;
        }
        if self.outbox.needs_acknowledgement() {
            self.outbox.acknowledgement_requested();
            frame.header.flags = ACKNOWLEDGE_NOW.into();
        }
    }

    #[inline]
    fn acknowledge(&mut self, header: &mut Header) {
        self.inbox.acknowledge(header);
    }

    #[inline]
    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.streaming &= records.is_empty();
        self.outbox.take_acknowledgement(header)?;
        self.inbox.receive(header, records, traffic)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A channel delivers messages in both directions, exactly once and in order, over any number of
//! successive connections.
//!
//! Each direction is a byte stream in which a message takes 8 bytes plus its padded length. The
//! [`Outbox`] keeps unacknowledged messages, and replays them on the next connection. The [`Inbox`]
//! drops duplicates, and advertises a *limit*: the stream position up to which it has room. A slow
//! reader therefore stops the writer, while frames, credits and heartbeats keep flowing.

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

/// The size of each direction's buffer. The 128 KiB beyond the largest message let the receiver
/// raise its limit in large steps.
pub const BUFFER: usize = MAX_MESSAGE + (128 << 10);

/// One end of a channel. `B` is the type of its two buffers.
pub struct Channel<B> {
    /// What users write.
    pub outbox: Outbox<B>,
    /// What users read.
    pub inbox: Inbox<B>,
    /// A signalled send is in flight. Small messages wait for its completion, and then share a
    /// frame.
    batching: bool,
    /// This end has sent messages since it last received any. If it sends again, the traffic is a
    /// stream and not request and reply, so batching pays.
    streaming: bool,
    signal_due: bool,
    frame_size: usize,
}

impl<B: DerefMut<Target = [u8]>> Channel<B> {
    /// Creates a channel. All buffers at both ends must have the same length, a multiple of 8. The
    /// module uses [`BUFFER`], and tests use less. The largest message is 8/9 of that length.
    pub fn new(outgoing: B, incoming: B) -> Self {
        Self {
            outbox: Outbox::new(outgoing),
            inbox: Inbox::new(incoming),
            batching: false,
            streaming: false,
            signal_due: false,
            frame_size: 0,
        }
    }

    /// Starts a new connection: drops any partly received message, and replays unacknowledged ones.
    pub fn connect(&mut self, frame_size: usize) {
        self.outbox.rewind();
        self.inbox.rewind();
        (self.batching, self.streaming, self.signal_due) = (false, false, false);
        self.frame_size = frame_size;
    }

    /// Whether the frame just written must be posted as signalled. The caller then reports its
    /// completion with [`Self::send_completed`].
    #[inline]
    pub fn take_signal(&mut self) -> bool {
        core::mem::take(&mut self.signal_due)
    }

    /// Notes that a send has completed.
    #[inline]
    pub fn send_completed(&mut self) {
        self.batching = false;
    }
}

impl<B: DerefMut<Target = [u8]>> Payload for Channel<B> {
    #[inline(always)]
    fn demand(&self) -> Demand {
        let sendable = self.outbox.sendable();
        let worth_a_frame = sendable != 0 && (!self.batching || sendable >= self.frame_size);
        if worth_a_frame || self.outbox.needs_acknowledgement() || self.inbox.is_update_due() {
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
            self.signal_due = self.streaming && !self.batching;
            self.batching |= self.signal_due;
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

// SPDX-License-Identifier: GPL-2.0

//! Moves frames between a queue pair and the protocol: credits, seals, counters and tracepoints.

use super::{carrying::Frame, stats::Meter};
use kernel::sync::Arc;
use rdma::{
    memory::Chunk,
    qp::{Message, SendQueue, Slot},
};
use rdma_support::trace;
use tandem_protocol::{
    flow::{Link, Payload},
    stream::Carrier,
    wire::{
        frame::{self, MAX_FRAME},
        seal::Seals,
        Violation,
    },
};

pub(crate) struct Framing {
    pub(crate) link: Link,
    pub(super) seals: Seals,
    pub(super) meter: Arc<Meter>,
    /// The frame that is being received, if it has left the receive ring.
    pub(super) kept: Option<Message>,
    /// The bytes that were received under this hold of the lock.
    received: usize,
    /// The longest frame that fits in a SEND with its seals.
    room: usize,
    /// For the tracepoints.
    pub(super) qpn: u32,
    pub(super) frames_received: u64,
    pub(super) frames_sent: u64,
}

impl Framing {
    pub(super) fn new(link: Link, meter: Arc<Meter>) -> Self {
        Self {
            link,
            seals: Seals::default(),
            meter,
            kept: None,
            received: 0,
            room: 0,
            qpn: 0,
            frames_received: 0,
            frames_sent: 0,
        }
    }

    /// The link and the seals are final.
    pub(super) fn open(&mut self) {
        self.room = self.seals.room(self.link.frame_size());
    }

    /// It reads the header again, so that the other frames need not keep it at hand.
    #[cold]
    fn trace(&self, sent: bool, frame: &[u8]) {
        let (Ok((header, _)), len) = (frame::parse(frame), frame.len()) else {
            return;
        };
        let (credits, flags) = (header.credits.get(), header.flags.get());
        trace::frame(
            sent,
            self.qpn,
            len as u32,
            credits,
            flags,
            header.sequence.get(),
            header.acknowledged.get(),
        );
    }

    /// Takes the credits in `frame`, and passes its records to `payload`.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        frame: &[u8],
        payload: &mut impl Payload,
    ) -> Result<(), Violation> {
        (self.frames_received, self.received) = (self.frames_received + 1, frame.len());
        self.link.receive(frame, payload)?;
        if trace::wants_frame(false) {
            self.trace(false, frame);
        }
        Ok(())
    }

    /// As [`Self::receive`], but `carrier` may keep the frame.
    #[inline(always)]
    pub(crate) fn receive_streams(
        &mut self,
        frame: &[u8],
        carrier: &mut impl Carrier<Frame = Message>,
    ) -> Result<(), Violation> {
        let is_kept = self.kept.is_some();
        if is_kept {
            carrier.lend(self.kept.take());
        }
        let result = self.receive(frame, carrier);
        if is_kept {
            carrier.lend(None);
        }
        result
    }

    /// Seals and sends `message`, outside flow control. A slot must be free.
    pub(super) fn send_raw(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if let Some(mut slot) = send.reserve() {
            slot[..message.len()].copy_from_slice(message);
            // Neither step can fail: a slot is far larger than the message.
            let _ = self
                .seals
                .close(&mut slot, message.len())
                .map(|len| slot.post(len));
        }
    }

    /// Sends frames until none is due or the send queue is full. `signal` is called after each frame
    /// is built, and returns whether that send needs a completion.
    ///
    /// Returns whether the payload has certainly sent all that it can.
    #[inline(always)]
    pub(crate) fn send_due<P: Payload>(
        &mut self,
        send: &mut SendQueue<'_>,
        payload: &mut P,
        signal: impl Fn(&mut P) -> bool,
    ) -> bool {
        self.send_frames(
            send,
            payload,
            #[inline(always)]
            |payload, seals, slot, len| post(slot, seals, len, signal(payload)),
        )
    }

    /// As [`Self::send_due`], for frames that can have gaps.
    #[inline(always)]
    pub(crate) fn send_streams(
        &mut self,
        send: &mut SendQueue<'_>,
        carrier: &mut impl Carrier<Chunk = Chunk>,
    ) -> bool {
        self.send_frames(
            send,
            carrier,
            #[inline(always)]
            |carrier, seals, slot, len| match carrier.has_gaps() {
                true => post_with_gaps(carrier, slot, seals, len),
                false => post(slot, seals, len, carrier.take_signal()),
            },
        )
    }

    /// `finish` seals and posts a frame, and returns how many bytes the CPU has written for it. Together
    /// with what was just received, those make at most one frame for each hold of the lock.
    #[inline(always)]
    fn send_frames<P: Payload>(
        &mut self,
        send: &mut SendQueue<'_>,
        payload: &mut P,
        finish: impl Fn(&mut P, &mut Seals, Slot<'_>, usize) -> usize,
    ) -> bool {
        let mut touched = core::mem::take(&mut self.received);
        let is_done = loop {
            if !self.link.is_due(payload) {
                break self.link.has_credit();
            }
            if touched > MAX_FRAME / 8 {
                send.call_again();
                break false;
            }
            let Some(mut slot) = send.reserve() else {
                break false;
            };
            let room = slot.len().min(self.room).min(MAX_FRAME - touched);
            let Some((_, len)) = self.link.write(&mut slot[..room], payload) else {
                break false;
            };
            if trace::wants_frame(true) {
                self.trace(true, &slot[..len]);
            }
            self.frames_sent += 1;
            touched += finish(payload, &mut self.seals, slot, len);
        };
        self.meter.publish(&self.link.traffic);
        is_done
    }
}

// Neither sealing nor posting can fail, since the frame was built in the room that the seals leave.

#[inline(always)]
fn post(mut slot: Slot<'_>, seals: &mut Seals, len: usize, signal: bool) -> usize {
    let _ = match seals.close(&mut slot, len) {
        Some(len) if signal => slot.post_signalled(len),
        Some(len) => slot.post(len),
        None => Ok(()),
    };
    len
}

#[inline(never)]
fn post_with_gaps(
    carrier: &mut impl Carrier<Chunk = Chunk>,
    slot: Slot<'_>,
    seals: &mut Seals,
    len: usize,
) -> usize {
    let mut frame = Frame(slot.gather());
    let attached = carrier.fill_gaps(seals, &mut frame);
    let _ = (seals.close(&mut frame, len)).map(|len| match carrier.take_signal() {
        true => frame.0.post_signalled(len),
        false => frame.0.post(len),
    });
    len - attached
}

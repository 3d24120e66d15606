// SPDX-License-Identifier: GPL-2.0

//! Moves frames between a queue pair and the protocol: credits, seals, counters and tracepoints.

use super::stats::Meter;
use kernel::sync::Arc;
use rdma::qp::SendQueue;
use rdma_support::trace;
use tandem_protocol::{
    flow::{Link, Payload},
    wire::{
        frame::Header,
        seal::{Seals, SEAL},
        Violation,
    },
};

pub(crate) struct Framing {
    pub(crate) link: Link,
    pub(super) seals: Seals,
    pub(super) meter: Arc<Meter>,
    /// The path's MTU in bytes.
    pub(crate) mtu: usize,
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
            mtu: 0,
            qpn: 0,
            frames_received: 0,
            frames_sent: 0,
        }
    }

    #[inline]
    fn trace(&self, sent: bool, header: &Header, len: usize) {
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
        self.frames_received += 1;
        let header = self.link.receive(frame, payload)?;
        self.trace(false, &header, frame.len());
        Ok(())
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
        let mut has_slots = true;
        while self.link.is_due(payload) {
            let Some(mut slot) = send.reserve() else {
                has_slots = false;
                break;
            };
            let room = slot.len().min(self.link.frame_size()).saturating_sub(SEAL);
            let Some((header, len)) = self.link.write(&mut slot[..room], payload) else {
                break;
            };
            self.trace(true, &header, len);
            let Some(len) = self.seals.close(&mut slot, len) else {
                break;
            };
            self.frames_sent += 1;
            // Posting fails only if `len` exceeds the slot, and the frame was built in the slot.
            let _ = if signal(payload) {
                slot.post_signalled(len)
            } else {
                slot.post(len)
            };
        }
        self.meter.publish(&self.link.traffic);
        has_slots && self.link.has_credit()
    }
}

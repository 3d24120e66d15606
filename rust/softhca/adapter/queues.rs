// SPDX-License-Identifier: GPL-2.0

//! A QP's send and receive queues.
//!
//! As on hardware, a request keeps its slot until its completion, or that of a later request,
//! has been polled.

use super::cq::Cqs;
use super::ring::Ring;
use super::work::{Completion, Failure, ReceiveRequest, SendRequest, Slots, Success};
use core::{mem::take, ops::Range};
use kernel::prelude::*;

pub(super) struct QueuedSend {
    pub(super) request: SendRequest,
    /// On a connection, the sequence numbers of its packets. See `Requester`.
    pub(super) packets: Range<u64>,
    /// A memory operation has been carried out, which a retransmission must not repeat.
    pub(super) executed: bool,
}

pub(super) struct Queues {
    pub(super) sends: Ring<QueuedSend>,
    pub(super) receives: Ring<ReceiveRequest>,
    /// The QP's table number.
    pub(super) qp: u32,
    send_cq: u32,
    receive_cq: u32,
    send_slots_used: usize,
    receive_slots_used: usize,
    /// Sends that are done, but that no completion covers yet.
    unreported: usize,
    /// A completion found no room.
    pub(super) overrun: bool,
}

impl Queues {
    pub(super) fn new(sends: u32, receives: u32, send_cq: u32, receive_cq: u32) -> Result<Self> {
        Ok(Self {
            sends: Ring::new(sends as usize)?,
            receives: Ring::new(receives as usize)?,
            qp: 0,
            send_cq,
            receive_cq,
            send_slots_used: 0,
            receive_slots_used: 0,
            unreported: 0,
            overrun: false,
        })
    }

    pub(super) fn post_send(&mut self, request: SendRequest, packets: Range<u64>) -> Result {
        if self.send_slots_used == self.sends.capacity() {
            return Err(ENOMEM);
        }
        self.send_slots_used += 1;
        self.sends.push(QueuedSend {
            request,
            packets,
            executed: false,
        })
    }

    pub(super) fn post_receive(&mut self, request: ReceiveRequest) -> Result {
        if self.receive_slots_used == self.receives.capacity() {
            return Err(ENOMEM);
        }
        self.receive_slots_used += 1;
        self.receives.push(request)
    }

    /// Completes the oldest send. A failure is reported even if the request is unsignalled.
    pub(super) fn complete_send(&mut self, cqs: &mut Cqs, outcome: Result<(), Failure>) {
        let Some(QueuedSend { request, .. }) = self.sends.pop() else {
            return;
        };
        self.unreported += 1;
        if request.signaled || outcome.is_err() {
            let completion = Completion {
                id: request.id,
                qp: self.qp,
                frees: Slots::Send(take(&mut self.unreported)),
                outcome: outcome.map(|()| request.success()),
            };
            self.overrun |= !cqs.push(self.send_cq, completion);
        }
    }

    /// Completes the oldest receive.
    pub(super) fn complete_receive(&mut self, cqs: &mut Cqs, outcome: Result<Success, Failure>) {
        if let Some(request) = self.receives.pop() {
            let completion = Completion {
                id: request.id,
                qp: self.qp,
                frees: Slots::Receive,
                outcome,
            };
            self.overrun |= !cqs.push(self.receive_cq, completion);
        }
    }

    pub(super) fn flush_sends(&mut self, cqs: &mut Cqs) {
        while !self.sends.is_empty() {
            self.complete_send(cqs, Err(Failure::Flushed));
        }
    }

    pub(super) fn flush_receives(&mut self, cqs: &mut Cqs) {
        while !self.receives.is_empty() {
            self.complete_receive(cqs, Err(Failure::Flushed));
        }
    }

    pub(super) fn free(&mut self, slots: Slots) {
        match slots {
            Slots::Send(count) => self.send_slots_used -= count,
            Slots::Receive => self.receive_slots_used -= 1,
        }
    }

    /// Forgets every request, and every completion that has not been polled.
    pub(super) fn reset(&mut self, cqs: &mut Cqs) {
        cqs.purge(self.send_cq, self.qp);
        cqs.purge(self.receive_cq, self.qp);
        self.sends.clear();
        self.receives.clear();
        (self.send_slots_used, self.receive_slots_used) = (0, 0);
        (self.unreported, self.overrun) = (0, false);
    }
}

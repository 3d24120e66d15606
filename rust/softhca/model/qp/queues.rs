// SPDX-License-Identifier: GPL-2.0

//! A QP's send and receive queues.
//!
//! As on hardware, a request keeps its slot until its completion, or that of a later request,
//! has been polled.

use crate::bus::Bus;
use crate::completion::{Completion, Slots, Success, WcError};
use crate::cq::Cqs;
use crate::error::{Error, Result};
use crate::qp::attributes::InitAttributes;
use crate::work::{ReceiveRequest, SendRequest};
use crate::{ring::Ring, srq::Srqs};
use core::{mem::take, ops::Range};

pub(super) struct QueuedSend<B: Bus> {
    pub(super) request: SendRequest<B>,
    /// On an RC QP, the sequence numbers of the request's packets. See `Requester`.
    pub(super) packets: Range<u64>,
    /// This registration or invalidation has been executed. A retransmission must not repeat it.
    pub(super) executed: bool,
}

/// The work that a QP would take with it if it were destroyed now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Undrained {
    /// Work requests that have neither finished nor been flushed.
    pub unflushed: usize,
    /// Completions that are still in a CQ.
    pub unpolled: usize,
}

pub(super) struct Queues<B: Bus> {
    pub(super) sends: Ring<B, QueuedSend<B>>,
    /// With an SRQ, this holds only the request that the current message has taken from there.
    pub(super) receives: Ring<B, ReceiveRequest<B>>,
    srq: Option<u32>,
    /// The ID of the QP.
    pub(super) qp: u32,
    send_cq: u32,
    receive_cq: u32,
    send_slots_used: usize,
    receive_slots_used: usize,
    /// The number of sends that have finished since the last send completion.
    unsignaled: usize,
    /// The numbers of completions that are still in a CQ.
    unpolled_sends: usize,
    unpolled_receives: usize,
    /// So many of the oldest sends must be flushed, even if the QP is ready to send again.
    pub(super) sends_to_flush: usize,
    /// A completion was lost because its CQ was full.
    pub(super) overrun: bool,
}

impl<B: Bus> Queues<B> {
    pub(super) fn new(init: &InitAttributes) -> Result<Self> {
        Ok(Self {
            sends: Ring::new(init.owner, init.max_send_wr as usize)?,
            receives: Ring::new(
                init.owner,
                init.srq.map_or(init.max_recv_wr as usize, |_| 1),
            )?,
            srq: init.srq.map(|shared| shared.srq),
            qp: 0,
            send_cq: init.send_cq,
            receive_cq: init.receive_cq,
            send_slots_used: 0,
            receive_slots_used: 0,
            unsignaled: 0,
            unpolled_sends: 0,
            unpolled_receives: 0,
            sends_to_flush: 0,
            overrun: false,
        })
    }

    pub(super) fn post_send(&mut self, request: SendRequest<B>, packets: Range<u64>) -> Result {
        if self.send_slots_used == self.sends.capacity() {
            return Err(Error::NoMemory);
        }
        self.send_slots_used += 1;
        self.sends.push(QueuedSend {
            request,
            packets,
            executed: false,
        })
    }

    pub(super) fn post_receive(&mut self, request: ReceiveRequest<B>) -> Result {
        if self.receive_slots_used == self.receives.capacity() {
            return Err(Error::NoMemory);
        }
        self.receive_slots_used += 1;
        self.receives.push(request)
    }

    /// The receive for the current message, if there is one with room for `len` bytes.
    pub(super) fn claim_receive(
        &mut self,
        srqs: &mut Srqs<B>,
        len: usize,
    ) -> Option<&ReceiveRequest<B>> {
        if let Some(srq) = self.srq.filter(|_| self.receives.is_empty()) {
            self.receives.push(srqs.take(srq, len)?).ok()?;
        }
        self.receives
            .get(0)
            .filter(|oldest| oldest.buffers.bytes() >= len)
    }

    fn complete(&mut self, cqs: &mut Cqs<B>, cq: u32, completion: Completion) {
        let slots = completion.frees;
        *self.unpolled(slots) += 1;
        if !cqs.push(cq, completion) {
            self.overrun = true;
            self.free(slots);
        }
    }

    fn unpolled(&mut self, slots: Slots) -> &mut usize {
        match slots {
            Slots::Send(_) => &mut self.unpolled_sends,
            Slots::Receive | Slots::None => &mut self.unpolled_receives,
        }
    }

    /// Completes the oldest send. A failure is reported even if the request is unsignalled.
    pub(super) fn complete_send(&mut self, cqs: &mut Cqs<B>, result: Result<(), WcError>) {
        let Some(QueuedSend { request, .. }) = self.sends.pop() else {
            return;
        };
        self.unsignaled += 1;
        if request.signaled || result.is_err() {
            let completion = Completion {
                id: request.id,
                qp: self.qp,
                frees: Slots::Send(take(&mut self.unsignaled)),
                result: result.map(|()| request.success()),
            };
            self.complete(cqs, self.send_cq, completion);
        }
    }

    /// Completes the oldest receive.
    pub(super) fn complete_receive(&mut self, cqs: &mut Cqs<B>, result: Result<Success, WcError>) {
        if let Some(request) = self.receives.pop() {
            let completion = Completion {
                id: request.id,
                qp: self.qp,
                frees: self.srq.map_or(Slots::Receive, |_| Slots::None),
                result,
            };
            self.complete(cqs, self.receive_cq, completion);
        }
    }

    pub(super) fn flush_sends(&mut self, cqs: &mut Cqs<B>, most: usize) {
        for _ in 0..self.sends_to_flush.min(most) {
            self.sends_to_flush -= 1;
            self.complete_send(cqs, Err(WcError::Flushed));
        }
    }

    pub(super) fn flush_receives(&mut self, cqs: &mut Cqs<B>, most: usize) {
        for _ in 0..self.receives.len().min(most) {
            self.complete_receive(cqs, Err(WcError::Flushed));
        }
    }

    /// Accounts for a completion that has been polled or discarded.
    pub(super) fn free(&mut self, slots: Slots) {
        *self.unpolled(slots) -= 1;
        match slots {
            Slots::Send(count) => self.send_slots_used -= count,
            Slots::Receive => self.receive_slots_used -= 1,
            Slots::None => {}
        }
    }

    pub(super) fn undrained(&self) -> Undrained {
        Undrained {
            unflushed: self.sends.len() + self.receives.len(),
            unpolled: self.unpolled_sends + self.unpolled_receives,
        }
    }

    /// A CQ whose sweep has not ended, or that holds completions from before a reset.
    pub(super) fn cq_to_sweep(&self, cqs: &Cqs<B>, is_reset: bool) -> Option<u32> {
        let both = [
            (self.send_cq, self.unpolled_sends),
            (self.receive_cq, self.unpolled_receives),
        ];
        let found = both
            .into_iter()
            .find(|&(cq, unpolled)| (is_reset && unpolled > 0) || cqs.is_sweeping(cq));
        found.map(|(cq, _)| cq)
    }

    /// Discards every request. Completions keep their slots until they are discarded too.
    pub(super) fn reset(&mut self) {
        self.send_slots_used -= self.sends.len() + take(&mut self.unsignaled);
        if self.srq.is_none() {
            self.receive_slots_used -= self.receives.len();
        }
        self.sends.clear();
        self.receives.clear();
        (self.sends_to_flush, self.overrun) = (0, false);
    }
}

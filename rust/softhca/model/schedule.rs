// SPDX-License-Identifier: GPL-2.0

//! The lists of the QPs that have work to do.

use crate::bus::Bus;
use crate::error::Result;
use crate::limits::MAX_QPS;
use crate::owner::Owner;
use crate::qp::Qp;
use crate::resources::Nanos;
use crate::ring::IdQueue;

pub(crate) struct Schedule<B: Bus> {
    /// For each owner, the QPs that may have a packet to send, an expired timer or requests to
    /// flush. The owners take turns, so the kernel's QPs do not wait behind all the programs'.
    to_serve: [IdQueue<B, MAX_QPS>; Owner::COUNT],
    turn: usize,
    pub(crate) to_notify: IdQueue<B, MAX_QPS>,
    /// No timer expires before this, except those of QPs in `to_serve`.
    pub(crate) deadline: Option<Nanos>,
}

impl<B: Bus> Schedule<B> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            to_serve: [IdQueue::new()?, IdQueue::new()?],
            turn: 0,
            to_notify: IdQueue::new()?,
            deadline: None,
        })
    }

    /// Schedules the events, the flush and the timer of `qp`. Call it after each change to the QP.
    pub(crate) fn update(&mut self, qp: &mut Qp<B>) {
        qp.fail_if_overrun();
        if qp.needs_flush() {
            self.serve(qp);
        }
        if !qp.events.is_empty() {
            self.to_notify.add(qp.id());
        }
        if let Some(deadline) = qp.deadline() {
            self.wake_by(deadline);
        }
    }

    /// Like [`Self::update`], for a QP that may now have a packet to send.
    pub(crate) fn wake(&mut self, qp: &mut Qp<B>) {
        self.update(qp);
        self.serve(qp);
    }

    pub(crate) fn serve(&mut self, qp: &Qp<B>) {
        self.to_serve[qp.init.owner as usize].add(qp.id());
    }

    pub(crate) fn wake_by(&mut self, deadline: Nanos) {
        self.deadline = Some(deadline.min(self.deadline.unwrap_or(Nanos::MAX)));
    }

    pub(crate) fn next_to_serve(&mut self) -> Option<u32> {
        (0..Owner::COUNT).find_map(|_| {
            self.turn = (self.turn + 1) % Owner::COUNT;
            self.to_serve[self.turn].pop()
        })
    }

    pub(crate) fn remove(&mut self, qp: &Qp<B>) {
        self.to_serve[qp.init.owner as usize].remove(qp.id());
        self.to_notify.remove(qp.id());
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.to_notify.is_empty() || self.to_serve.iter().any(|queue| !queue.is_empty())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their state, and what the RC and UD transports share.

pub mod attributes;

mod imitation;
mod queues;
mod rc;
mod requester;
mod responder;
mod ud;

pub use imitation::Report;
pub use queues::Undrained;

use crate::bus::Bus;
use crate::completion::Slots;
use crate::cq::Cqs;
use crate::error::{require, Error, Result};
use crate::event::{Event, Events};
use crate::limits::Limits;
use crate::path::Path;
use crate::port::PortId;
use crate::profile::Profile;
use crate::resources::{Nanos, Resources};
use crate::sge::Payload;
use crate::work::{ReceiveRequest, SendOp, SendRequest};
use attributes::{Attributes, Changes, InitAttributes, Migration, QpState, QpType};
use queues::Queues;
use requester::Requester;
use responder::Responder;
use softhca_wire::{Header, LocalRoute, Psn};

/// The most requests that a QP flushes at a time, from each of its queues.
pub const FLUSH_BATCH: usize = 32;

/// The port and the LRH of a packet that a QP has built.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing {
    pub(crate) port: PortId,
    pub(crate) route: LocalRoute,
}

impl Outgoing {
    pub(crate) fn new(port: PortId, header: &Header) -> Self {
        let route = header.local;
        Self { port, route }
    }
}

/// A queue pair.
pub struct Qp<B: Bus> {
    pub(crate) handle: B::QpHandle,
    /// The attributes that are fixed at creation.
    pub init: InitAttributes,
    /// The state, and the attributes that can be modified.
    pub attributes: Attributes,
    profile: &'static Profile,
    /// The send PSN and the receive PSN that the consumer set.
    first_psns: (Psn, Psn),
    queues: Queues<B>,
    requester: Requester,
    responder: Responder<B>,
    /// The QP has an SRQ and has failed, but has not raised [`Event::LastWqeReached`] yet.
    owes_last_wqe: bool,
    pub(crate) events: Events,
}

impl<B: Bus> Qp<B> {
    /// Allocates a QP in the reset state. Fails if `init` exceeds `limits`.
    pub fn new(
        handle: B::QpHandle,
        mut init: InitAttributes,
        limits: &Limits,
        profile: &'static Profile,
    ) -> Result<Self> {
        if init.srq.is_some() {
            (init.max_recv_wr, init.max_recv_sge) = (0, 0);
        }
        require(init.fits(limits), "the QP exceeds the adapter's limits")?;
        init.max_inline_data = profile.grant_inline(&init, limits)?;
        let max_reads = profile.programmed_responder_resources(profile.responder_resources);
        Ok(Self {
            handle,
            init,
            attributes: Self::initial_attributes(init.qp_type, profile),
            profile,
            first_psns: Default::default(),
            queues: Queues::new(&init)?,
            requester: Requester::default(),
            responder: Responder::new(init.owner, max_reads)?,
            owes_last_wqe: false,
            events: Events::default(),
        })
    }

    fn initial_attributes(qp_type: QpType, profile: &Profile) -> Attributes {
        let mut path = Path::default();
        if let Some((port, _)) = qp_type.special() {
            path.address.port = port;
        }
        Attributes {
            path,
            initiator_depth: profile.programmed_initiator_depth(0),
            responder_resources: profile.programmed_responder_resources(0),
            ..Attributes::default()
        }
    }

    /// The QP's ID in the adapter's table.
    pub(crate) fn id(&self) -> u32 {
        self.queues.qp
    }

    pub(crate) fn set_id(&mut self, id: u32) {
        self.queues.qp = id;
    }

    /// The QP number that packets carry.
    pub(crate) fn number(&self) -> u32 {
        let special = self.init.qp_type.special();
        special.map_or(self.id(), |(_, number)| number as u32)
    }

    /// When the ACK or RNR timer expires, if one is running.
    pub(crate) fn deadline(&self) -> Option<Nanos> {
        self.requester.deadline()
    }

    pub(crate) fn free_slots(&mut self, slots: Slots) {
        self.queues.free(slots);
    }

    pub(crate) fn has_completions(&self) -> bool {
        self.queues.undrained().unpolled > 0
    }

    /// The CQ that must be swept next, to finish a reset.
    pub(crate) fn cq_to_sweep(&self, cqs: &Cqs<B>) -> Option<u32> {
        self.queues
            .cq_to_sweep(cqs, self.attributes.state == QpState::Reset)
    }

    /// What is left to drain, if this is an RC QP and there is anything.
    pub fn undrained(&self) -> Option<Undrained> {
        let left = self.queues.undrained();
        (self.init.qp_type == QpType::Rc && left != Undrained::default()).then_some(left)
    }

    /// The caller has checked that the transition allows these changes.
    pub(crate) fn modify(&mut self, shared: &mut Resources<B>, changes: &Changes) -> Result {
        let changes = &self.profile.programmed(changes, &self.attributes)?;
        let was_armed = self.attributes.migration == Migration::Armed;
        let attributes = self.attributes.with(changes, &shared.ports)?;
        if changes.state == QpState::Error {
            self.abandon_responses();
            self.fail();
        }
        self.mark_sends_to_flush();
        self.attributes = attributes;
        if let Some(psn) = changes.receive_psn {
            self.responder.reset(psn);
            self.first_psns.1 = psn;
        }
        if let Some(psn) = changes.send_psn {
            self.requester = Requester::new(psn, &self.attributes);
            self.first_psns.0 = psn;
        }
        if was_armed && changes.migration == Some(Migration::Migrated) {
            self.migrate();
        }
        match changes.state {
            QpState::Reset => self.reset(shared),
            _ => self.flush(shared),
        }
        Ok(())
    }

    pub(crate) fn reset(&mut self, shared: &mut Resources<B>) {
        if let Some(header) = self.take_acknowledgement(&shared.ports) {
            let _ = shared
                .last_acks
                .push((self.attributes.path.address.port, header));
        }
        self.attributes = Self::initial_attributes(self.init.qp_type, self.profile);
        self.first_psns = Default::default();
        self.queues.reset();
        self.requester = Requester::default();
        self.responder.reset(Psn::default());
        self.owes_last_wqe = false;
    }

    /// Enters the error state. [`Self::flush`] must follow.
    fn fail(&mut self) {
        self.owes_last_wqe |= self.init.srq.is_some() && self.attributes.state != QpState::Error;
        self.attributes.state = QpState::Error;
        self.requester.stop();
    }

    /// A QP that has lost a completion to a CQ overrun must enter the error state.
    pub(crate) fn fail_if_overrun(&mut self) {
        if self.queues.overrun && self.attributes.state != QpState::Error {
            self.events.raise(Event::QpFatal);
            self.fail();
        }
    }

    pub(crate) fn needs_flush(&self) -> bool {
        match self.attributes.state {
            QpState::SendError => !self.queues.sends.is_empty(),
            QpState::Error => self.queues.undrained().unflushed > 0 || self.owes_last_wqe,
            _ => self.queues.sends_to_flush > 0,
        }
    }

    fn mark_sends_to_flush(&mut self) {
        if matches!(self.attributes.state, QpState::SendError | QpState::Error) {
            self.queues.sends_to_flush = self.queues.sends.len();
        }
    }

    /// Flushes a batch of the requests that the QP's state does not let it execute.
    pub(crate) fn flush(&mut self, shared: &mut Resources<B>) {
        self.mark_sends_to_flush();
        self.queues.flush_sends(&mut shared.cqs, FLUSH_BATCH);
        if self.attributes.state == QpState::Error {
            self.queues.flush_receives(&mut shared.cqs, FLUSH_BATCH);
            if core::mem::take(&mut self.owes_last_wqe) {
                self.events.raise(Event::LastWqeReached);
            }
        }
    }

    pub(crate) fn post_send(
        &mut self,
        shared: &mut Resources<B>,
        mut request: SendRequest<B>,
    ) -> Result {
        self.profile.post(&mut request)?;
        let fits = match &request.payload {
            Payload::Sges(list) => list.entries().len() <= self.init.max_send_sge as usize,
            Payload::Inline(_, len) => *len <= self.init.max_inline_data as usize,
        };
        require(fits, "more SGEs or inline data than the QP was created for")?;
        request.signaled |= self.init.signal_all;

        match self.attributes.state {
            QpState::ReadyToSend if self.init.qp_type == QpType::Rc => self.post_rc(request),
            QpState::ReadyToSend => {
                let is_datagram = matches!(request.op, SendOp::Datagram(..));
                require(is_datagram, "a datagram QP can only send")?;
                self.queues.post_send(request, 0..0)
            }
            QpState::SendError | QpState::Error => {
                self.queues.post_send(request, 0..0)?;
                self.flush(shared);
                Ok(())
            }
            _ => Err(Error::Invalid("the QP is not ready to send")),
        }
    }

    pub(crate) fn post_receive(
        &mut self,
        shared: &mut Resources<B>,
        request: ReceiveRequest<B>,
    ) -> Result {
        require(
            self.init.srq.is_none(),
            "the QP takes its receives from an SRQ",
        )?;
        let fits = request.buffers.entries().len() <= self.init.max_recv_sge as usize;
        require(fits, "more SGEs than the QP was created for")?;
        require(
            self.attributes.state != QpState::Reset,
            "the QP is in the reset state",
        )?;
        self.queues.post_receive(request)?;
        self.flush(shared);
        Ok(())
    }
}

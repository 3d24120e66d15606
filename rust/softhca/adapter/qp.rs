// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their state, and what both transports share.

use super::attributes::{require, Attributes, Changes, Migration, QpKind, QpSetup, QpState};
use super::event::{Event, Events};
use super::limits::Limits;
use super::path::Path;
use super::queues::Queues;
use super::rc::{Requester, Responder};
use super::work::{Action, Payload, ReceiveRequest, SendRequest};
use super::Resources;
use crate::edge::QpHandle;
use kernel::prelude::*;
use softhca_wire::Psn;

pub(crate) struct Qp {
    pub(super) handle: QpHandle,
    pub(crate) setup: QpSetup,
    pub(crate) attributes: Attributes,
    pub(super) queues: Queues,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    pub(super) events: Events,
}

impl Qp {
    pub(crate) fn new(handle: QpHandle, setup: QpSetup, limits: &Limits) -> Result<Self> {
        require(setup.fits(limits), "the QP is beyond the adapter's limits")?;
        Ok(Self {
            handle,
            setup,
            attributes: Self::initial_attributes(setup.kind),
            queues: Queues::new(setup.sends, setup.receives, setup.send_cq, setup.receive_cq)?,
            requester: Requester::default(),
            responder: Responder::new()?,
            events: Events::default(),
        })
    }

    fn initial_attributes(kind: QpKind) -> Attributes {
        let mut path = Path::default();
        if let Some((port, _)) = kind.management() {
            path.address.port = port;
        }
        Attributes {
            path,
            ..Attributes::default()
        }
    }

    /// The number that packets carry.
    pub(crate) fn number(&self) -> u32 {
        let management = self.setup.kind.management();
        management.map_or(self.queues.qp, |(_, number)| number as u32)
    }

    /// The next new PSN to send, and the next to receive.
    pub(crate) fn psns(&self) -> (Psn, Psn) {
        (self.requester.next_psn(), self.responder.expected_psn())
    }

    /// The caller has checked that the transition allows these changes.
    pub(super) fn modify(&mut self, shared: &mut Resources, changes: &Changes) -> Result {
        let was_armed = self.attributes.migration == Migration::Armed;
        self.attributes = self.attributes.with(changes, &shared.ports)?;
        if let Some(psn) = changes.receive_psn {
            self.responder.reset(psn);
        }
        if let Some(psn) = changes.send_psn {
            self.requester = Requester::new(psn, &self.attributes);
        }
        if was_armed && changes.migration == Some(Migration::Migrated) {
            self.migrate();
        }
        match changes.state {
            QpState::Reset => self.reset(shared),
            QpState::Error => {
                self.abandon_reads();
                self.fail(shared);
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn reset(&mut self, shared: &mut Resources) {
        self.attributes = Self::initial_attributes(self.setup.kind);
        self.queues.reset(&mut shared.cqs);
        self.requester = Requester::default();
        self.responder.reset(Psn::default());
    }

    /// Enters the error state, and flushes both queues.
    pub(super) fn fail(&mut self, shared: &mut Resources) {
        self.attributes.state = QpState::Error;
        self.requester.stop();
        self.queues.flush_sends(&mut shared.cqs);
        self.queues.flush_receives(&mut shared.cqs);
    }

    /// A QP cannot go on once it has lost a completion.
    pub(super) fn fail_if_overrun(&mut self, shared: &mut Resources) {
        if self.queues.overrun && self.attributes.state != QpState::Error {
            self.events.raise(Event::QpFatal);
            self.fail(shared);
        }
    }

    pub(super) fn post_send(&mut self, shared: &mut Resources, mut request: SendRequest) -> Result {
        let fits = match &request.payload {
            Payload::Listed(list) => list.entries().len() <= self.setup.send_sges as usize,
            Payload::Inline(_, len) => *len <= self.setup.inline_bytes as usize,
        };
        require(fits, "more SGEs or inline data than the QP was made for")?;
        request.signaled |= self.setup.signal_all;

        match self.attributes.state {
            QpState::ReadyToSend if self.setup.kind == QpKind::Reliable => {
                self.post_reliable(request)
            }
            QpState::ReadyToSend => {
                let is_datagram = matches!(request.action, Action::Datagram(..));
                require(is_datagram, "a datagram QP can only send")?;
                self.queues.post_send(request, 0..0)
            }
            QpState::SendError | QpState::Error => {
                self.queues.post_send(request, 0..0)?;
                self.queues.flush_sends(&mut shared.cqs);
                Ok(())
            }
            _ => require(false, "the QP is not ready to send"),
        }
    }

    pub(super) fn post_receive(
        &mut self,
        shared: &mut Resources,
        request: ReceiveRequest,
    ) -> Result {
        let fits = request.buffers.entries().len() <= self.setup.receive_sges as usize;
        require(fits, "more SGEs than the QP was made for")?;
        require(self.attributes.state != QpState::Reset, "the QP is reset")?;
        self.queues.post_receive(request)?;
        if self.attributes.state == QpState::Error {
            self.queues.flush_receives(&mut shared.cqs);
        }
        Ok(())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The unreliable datagram transport, which QP0 and QP1 also use.

use crate::bus::Bus;
use crate::completion::{Source, Success, WcError, WcOpcode};
use crate::management::MAD_LEN;
use crate::port::{Port, PortId};
use crate::qp::attributes::{QpState, QpType};
use crate::qp::{Outgoing, Qp};
use crate::resources::Resources;
use crate::work::{ReceiveRequest, SendOp};
use softhca_wire::{
    BaseTransport, Datagram, GlobalRoute, Header, LocalRoute, Operation, PKey, Packet,
    PacketBuffer, SendExtension,
};

/// If a send request's Q_Key has this bit, the QP's own Q_Key is sent instead.
const CONTROLLED_QKEY: u32 = 1 << 31;

impl<B: Bus> Qp<B> {
    /// Builds the next datagram, and completes its request at once: datagrams are not acknowledged.
    pub(crate) fn next_datagram(
        &mut self,
        shared: &mut Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Outgoing> {
        let built = self.build_datagram(shared, buffer).transpose()?;
        self.queues.complete_send(&mut shared.cqs, built.map(drop));
        if built.is_err() {
            self.attributes.state = QpState::SendError;
        }
        built.ok()
    }

    fn build_datagram(
        &mut self,
        shared: &Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Result<Option<Outgoing>, WcError> {
        let oldest = self
            .queues
            .sends
            .get(0)
            .filter(|_| self.attributes.state == QpState::ReadyToSend && !self.needs_flush());
        let Some(request) = oldest.map(|send| &send.request) else {
            return Ok(None);
        };
        let port_id = self.attributes.path.address.port;
        let port = &shared.ports[port_id];
        let (to, immediate) = match request.op {
            SendOp::Datagram(to, immediate) if to.address.port == port_id => (to, immediate),
            _ => return Err(WcError::LocalOperation),
        };
        let len = request.payload.bytes();
        if len > port.mtu.bytes() {
            return Err(WcError::LocalLength);
        }

        let mut local = to.address.local_route(port);
        let pkey = match self.init.qp_type {
            QpType::Smi(_) => {
                local.virtual_lane = LocalRoute::MANAGEMENT_LANE;
                Some(PKey::DEFAULT)
            }
            QpType::Gsi(_) => port.pkey(to.pkey_index),
            _ => port.pkey(self.attributes.path.pkey_index),
        };
        let header = Header {
            local,
            global: to.address.global_route(port),
            transport: BaseTransport {
                solicited: request.solicited,
                migrated: true,
                pkey: pkey.ok_or(WcError::LocalOperation)?,
                destination_qp: to.qp,
                ack_request: false,
                psn: self.requester.take_psn(),
            },
            operation: Operation::Datagram(Datagram {
                qkey: match to.qkey & CONTROLLED_QKEY {
                    0 => to.qkey,
                    _ => self.attributes.qkey,
                },
                source_qp: self.number(),
                immediate,
            }),
        };
        let payload = buffer.start(&header, len);
        (shared.memory).gather(self.init.pd, &request.payload, 0, payload)?;
        Ok(Some(Outgoing::new(port_id, &header)))
    }

    /// The index of the local P_Key that matches `pkey`, among those that this QP may use.
    fn pkey_index_for(&self, port: &Port, pkey: PKey) -> Option<u16> {
        let index = self.attributes.path.pkey_index;
        match self.init.qp_type {
            QpType::Smi(_) => Some(0),
            QpType::Gsi(_) => {
                let found = port.pkeys.iter().position(|own| own.matches(pkey));
                found.map(|index| index as u16)
            }
            _ => port.pkey(index)?.matches(pkey).then_some(index),
        }
    }

    pub(crate) fn receive_datagram(
        &mut self,
        shared: &mut Resources<B>,
        port_id: PortId,
        packet: &Packet<'_>,
        datagram: Datagram,
    ) {
        let (header, port) = (&packet.header, &mut shared.ports[port_id]);
        let is_qp0 = matches!(self.init.qp_type, QpType::Smi(_));
        if !self.attributes.state.can_receive() || self.attributes.path.address.port != port_id {
            return;
        }
        // `ib_mad` reads a whole MAD from its buffer, whatever length arrived.
        if self.init.qp_type.special().is_some() && packet.payload.len() != MAD_LEN {
            port.counters.receive_errors += 1;
            return;
        }
        let Some(pkey_index) = self.pkey_index_for(port, header.transport.pkey) else {
            return port.count_pkey_violation();
        };
        if !is_qp0 && datagram.qkey != self.attributes.qkey {
            port.counters.qkey_violations = port.counters.qkey_violations.saturating_add(1);
            return;
        }
        // Drops a datagram that does not fit. An error would let any sender stop the QP.
        let len = GlobalRoute::LEN + packet.payload.len();
        let Some(ReceiveRequest { buffers, .. }) = self.queues.claim_receive(&mut shared.srqs, len)
        else {
            port.counters.management_dropped += u64::from(is_qp0);
            return;
        };

        let success = Success {
            opcode: WcOpcode::Receive,
            len,
            extension: datagram
                .immediate
                .map_or(SendExtension::None, SendExtension::Immediate),
            source: Source {
                qp: datagram.source_qp,
                lid: header.local.source,
                service_level: header.local.service_level,
                path_bits: port.path_bits(header.local.destination),
                pkey_index,
                port: port_id.number(),
                global: header.global.is_some(),
            },
            solicited: header.transport.solicited,
        };
        let place = |offset, bytes| {
            shared
                .memory
                .scatter(self.init.receive_pd(), buffers, offset, bytes)
        };
        let placed =
            place(0, packet.global_bytes).and_then(|()| place(GlobalRoute::LEN, packet.payload));
        (self.queues).complete_receive(&mut shared.cqs, placed.map(|()| success));
        if placed.is_err() {
            self.fail();
        }
    }
}

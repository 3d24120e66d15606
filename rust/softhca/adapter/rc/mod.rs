// SPDX-License-Identifier: GPL-2.0

//! Reliable connections: which packets belong to one, and automatic path migration.
//!
//! Each end is both a [`Requester`], which sends requests until they are acknowledged, and a
//! [`Responder`], which carries out the peer's requests exactly once and in order.

mod requester;
mod responder;

pub(super) use requester::Requester;
pub(super) use responder::Responder;

use super::attributes::Migration;
use super::event::Event;
use super::path::Path;
use super::port::{PortId, Ports};
use super::qp::Qp;
use super::{Outgoing, Resources};
use softhca_wire::{BaseTransport, Header, Operation, Packet, PacketBuffer, Psn};

/// How many packets a message of `len` bytes takes.
fn packet_count(len: usize, mtu: usize) -> usize {
    len.div_ceil(mtu).max(1)
}

impl Qp {
    fn header(&self, ports: &Ports, operation: Operation, psn: Psn) -> Header {
        let path = &self.attributes.path;
        let port = &ports[path.address.port];
        Header {
            local: path.address.local_route(port),
            global: path.address.global_route(port),
            transport: BaseTransport {
                migrated: self.attributes.migration == Migration::Migrated,
                pkey: port.pkey(path.pkey_index).unwrap_or_default(),
                destination_qp: self.attributes.peer_qp,
                psn,
                ..BaseTransport::default()
            },
            operation,
        }
    }

    /// Responses go first, because the peer's timer is running.
    pub(super) fn next_reliable(
        &mut self,
        shared: &mut Resources,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Outgoing> {
        let header =
            (self.next_response(shared, buffer)).or_else(|| self.next_request(shared, buffer))?;
        Some(Outgoing::new(self.attributes.path.address.port, &header))
    }

    pub(super) fn receive_reliable(
        &mut self,
        shared: &mut Resources,
        port: PortId,
        packet: &Packet<'_>,
    ) {
        if !self.attributes.state.receives() || !self.admit(&mut shared.ports, port, &packet.header)
        {
            return;
        }
        match packet.header.operation {
            Operation::Acknowledge(syndrome, _) => {
                self.receive_acknowledgement(shared, packet.header.transport.psn, syndrome);
            }
            Operation::ReadResponse(part, _) => self.receive_read_response(shared, packet, part),
            _ => self.receive_request(shared, packet),
        }
    }

    /// Whether a packet came along this connection's path. Its MigReq bit may arm or migrate us.
    fn admit(&mut self, ports: &mut Ports, port: PortId, header: &Header) -> bool {
        let mut came_along = |path: &Path| {
            if !path.address.sent(port, header) {
                return false;
            }
            let own = ports[port].pkey(path.pkey_index).unwrap_or_default();
            let admitted = own.admits(header.transport.pkey);
            if !admitted {
                ports[port].count_pkey_violation();
            }
            admitted
        };
        let attributes = &mut self.attributes;

        if attributes.migration == Migration::Armed && header.transport.migrated {
            let follow = attributes.alternate.as_ref().is_some_and(came_along);
            match follow {
                true => self.migrate(),
                false => self.events.raise(Event::MigrationRefused),
            }
            return follow;
        }
        if !came_along(&attributes.path) {
            return false;
        }
        if attributes.migration == Migration::Rearm && !header.transport.migrated {
            attributes.migration = Migration::Armed;
        }
        true
    }

    /// Makes the alternate path the only one, and sends again what the old one may have lost.
    pub(super) fn migrate(&mut self) {
        if let Some(alternate) = self.attributes.alternate.take() {
            self.attributes.path = alternate;
            self.attributes.migration = Migration::Migrated;
            self.requester.start_over(&self.attributes);
            self.events.raise(Event::Migrated);
        }
    }
}

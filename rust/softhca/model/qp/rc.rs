// SPDX-License-Identifier: GPL-2.0

//! Reliable connections: checking a packet's path, and automatic path migration.
//!
//! Each end is both a requester, which sends requests until they are acknowledged, and a
//! responder, which executes the peer's requests exactly once and in order.

use crate::bus::Bus;
use crate::event::Event;
use crate::path::Path;
use crate::port::{PortId, Ports};
use crate::qp::attributes::Migration;
use crate::qp::{Outgoing, Qp};
use crate::resources::Resources;
use softhca_wire::{BaseTransport, Header, Operation, Packet, PacketBuffer, Psn};

/// How many packets a message of `len` bytes takes.
pub(super) fn packet_count(len: usize, mtu: usize) -> usize {
    // The MTU is a power of two.
    (len.saturating_sub(1) >> mtu.trailing_zeros()) + 1
}

impl<B: Bus> Qp<B> {
    pub(super) fn header(&self, ports: &Ports, operation: Operation, psn: Psn) -> Header {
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

    /// Builds the next packet. Responses go first, because the peer's ACK timer is running.
    pub(crate) fn next_rc_packet(
        &mut self,
        shared: &mut Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Outgoing> {
        let header =
            (self.next_response(shared, buffer)).or_else(|| self.next_request(shared, buffer))?;
        Some(Outgoing::new(self.attributes.path.address.port, &header))
    }

    pub(crate) fn receive_rc_packet(
        &mut self,
        shared: &mut Resources<B>,
        port: PortId,
        packet: &Packet<'_>,
    ) {
        if !self.attributes.state.can_receive()
            || !self.check_path(&mut shared.ports, port, &packet.header)
        {
            return;
        }
        match packet.header.operation {
            Operation::Acknowledge(syndrome, _) => {
                self.receive_acknowledgement(shared, packet.header.transport.psn, syndrome);
            }
            Operation::ReadResponse(..) | Operation::AtomicAcknowledge(..) => {
                self.receive_response(shared, packet)
            }
            _ => self.receive_request(shared, packet),
        }
    }

    /// Whether a packet arrived on this connection's path. Its MigReq bit may arm the QP, or make
    /// it migrate.
    fn check_path(&mut self, ports: &mut Ports, port: PortId, header: &Header) -> bool {
        let mut matches_path = |path: &Path| {
            if !path.address.is_source_of(port, header) {
                return false;
            }
            let port_pkey = ports[port].pkey(path.pkey_index).unwrap_or_default();
            let valid = port_pkey.matches(header.transport.pkey);
            if !valid {
                ports[port].count_pkey_violation();
            }
            valid
        };
        let attributes = &mut self.attributes;

        if attributes.migration == Migration::Armed && header.transport.migrated {
            let follow = attributes.alternate.as_ref().is_some_and(matches_path);
            match follow {
                true => self.migrate(),
                false => self.events.raise(Event::PathMigrationError),
            }
            return follow;
        }
        if !matches_path(&attributes.path) {
            return false;
        }
        if attributes.migration == Migration::Rearm && !header.transport.migrated {
            attributes.migration = Migration::Armed;
        }
        true
    }

    /// Switches to the alternate path, and retransmits all that is unacknowledged.
    pub(super) fn migrate(&mut self) {
        if let Some(alternate) = self.attributes.alternate.take() {
            self.attributes.path = alternate;
            self.attributes.migration = Migration::Migrated;
            self.requester.restart(&self.attributes);
            self.events.raise(Event::PathMigrated);
        }
    }
}

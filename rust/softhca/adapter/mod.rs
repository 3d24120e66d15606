// SPDX-License-Identifier: GPL-2.0

//! The adapter itself, as one state machine in safe Rust.
//!
//! Verbs, packets and the time go in; packets and reports for consumers come out. Nothing here
//! sleeps, locks or calls back, and only constructors allocate. The edge keeps an [`Adapter`]
//! under one spin lock, so an object that has left its table is not in use anywhere.

#![forbid(unsafe_code)]

pub(crate) mod attributes;
pub(crate) mod cq;
pub(crate) mod event;
pub(crate) mod limits;
pub(crate) mod management;
pub(crate) mod memory;
pub(crate) mod path;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod work;

mod queues;
mod rc;
mod ring;
mod table;
mod ud;

use crate::edge::{Bus, QpHandle};
use attributes::{Changes, QpKind};
use core::mem::take;
use cq::{CqReport, Cqs};
use event::Events;
use kernel::prelude::*;
use limits::{MAX_MULTICAST_MEMBERS, MAX_QPS};
use management::Node;
use memory::Memory;
use port::{PortId, PortState, Ports};
use qp::Qp;
use ring::{Agenda, Ring};
use softhca_wire::{BaseTransport, Gid, Header, Lid, LocalRoute, Operation, Packet, PacketBuffer};
use table::Table;
use work::{Completion, ReceiveRequest, SendRequest};

/// A time on the monotonic clock, or a length of time.
pub(crate) type Nanos = u64;

/// What all QPs share.
pub(crate) struct Resources {
    pub(crate) ports: Ports,
    pub(crate) memory: Memory,
    pub(crate) cqs: Cqs,
    /// When the packet or the timer in hand is being handled.
    now: Nanos,
}

/// A packet that a QP has built.
#[derive(Clone, Copy)]
struct Outgoing {
    port: PortId,
    route: LocalRoute,
}

impl Outgoing {
    fn new(port: PortId, header: &Header) -> Self {
        let route = header.local;
        Self { port, route }
    }
}

/// Where to take a packet: nowhere, over the port's cable, back into the port, or both.
pub(crate) struct Delivery {
    pub(crate) port: PortId,
    pub(crate) cable: bool,
    pub(crate) loopback: bool,
}

/// Something to tell a consumer, which must be done without the adapter's lock.
pub(crate) enum Report {
    Port(PortId, Events),
    Qp(QpHandle, Events),
    Cq(CqReport),
}

/// A QP's attachment to a multicast group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Membership {
    pub(crate) qp: u32,
    pub(crate) gid: Gid,
    pub(crate) lid: Lid,
}

/// What the QPs need done.
struct Schedule {
    to_send: Agenda,
    to_report: Agenda,
    /// No timer expires before this.
    deadline: Option<Nanos>,
}

impl Schedule {
    /// Takes note of what has become of `qp`.
    fn update(&mut self, qp: &mut Qp, shared: &mut Resources) {
        qp.fail_if_overrun(shared);
        if !qp.events.is_empty() {
            self.to_report.add(qp.queues.qp);
        }
        if let Some(deadline) = qp.requester.deadline() {
            self.deadline = Some(deadline.min(self.deadline.unwrap_or(Nanos::MAX)));
        }
    }

    /// As [`Self::update`], for a QP that may now have a packet to send.
    fn wake(&mut self, qp: &mut Qp, shared: &mut Resources) {
        self.update(qp, shared);
        self.to_send.add(qp.queues.qp);
    }
}

pub(crate) struct Adapter {
    pub(crate) node: Node,
    pub(crate) shared: Resources,
    qps: Table<Qp, MAX_QPS>,
    multicast: Ring<Membership>,
    schedule: Schedule,
}

impl Adapter {
    #[inline(never)]
    pub(crate) fn new(node: Node, ports: usize, bus: Bus) -> Result<Self> {
        Ok(Self {
            shared: Resources {
                ports: Ports::new(node.guid, ports),
                memory: Memory::new(bus)?,
                cqs: Cqs::new()?,
                now: 0,
            },
            node,
            qps: Table::new()?,
            multicast: Ring::new(MAX_MULTICAST_MEMBERS as usize)?,
            schedule: Schedule {
                to_send: Agenda::new(MAX_QPS)?,
                to_report: Agenda::new(MAX_QPS)?,
                deadline: None,
            },
        })
    }

    /// Returns the QP's table number, which but for QP0 and QP1 is also its number on the wire.
    pub(crate) fn add_qp(&mut self, qp: KBox<Qp>) -> Result<u32, KBox<Qp>> {
        let management = qp.setup.kind.management();
        let slot =
            management.map(|(port, number)| &mut self.shared.ports[port].management_qps[number]);
        if matches!(slot, Some(Some(_))) {
            return Err(qp);
        }
        let id = self.qps.insert(qp)?;
        if let Some(slot) = slot {
            *slot = Some(id);
        }
        if let Some(qp) = self.qps.get_mut(id) {
            qp.queues.qp = id;
        }
        Ok(id)
    }

    pub(crate) fn remove_qp(&mut self, id: u32) -> Option<KBox<Qp>> {
        let mut qp = self.qps.remove(id)?;
        qp.reset(&mut self.shared);
        if let Some((port, number)) = qp.setup.kind.management() {
            self.shared.ports[port].management_qps[number] = None;
        }
        self.schedule.to_send.remove(id);
        self.schedule.to_report.remove(id);
        self.multicast.retain(|member| member.qp != id);
        Some(qp)
    }

    /// Whether QP0 or QP1 of a port is in `pd`.
    pub(crate) fn is_management_pd(&self, pd: memory::Pd) -> bool {
        let ports = &self.shared.ports;
        let mut ids = ports
            .ids()
            .flat_map(|port| ports[port].management_qps)
            .flatten();
        ids.any(|id| self.qp(id).is_ok_and(|qp| qp.setup.pd == pd))
    }

    pub(crate) fn qp(&self, id: u32) -> Result<&Qp> {
        self.qps.get(id).ok_or(EINVAL)
    }

    pub(crate) fn modify_qp(&mut self, id: u32, changes: &Changes) -> Result {
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        qp.modify(&mut self.shared, changes)?;
        self.schedule.wake(qp, &mut self.shared);
        Ok(())
    }

    pub(crate) fn post_send(&mut self, id: u32, request: SendRequest) -> Result {
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        qp.post_send(&mut self.shared, request)?;
        self.schedule.wake(qp, &mut self.shared);
        Ok(())
    }

    pub(crate) fn post_receive(&mut self, id: u32, request: ReceiveRequest) -> Result {
        let qp = self.qps.get_mut(id).ok_or(EINVAL)?;
        qp.post_receive(&mut self.shared, request)
    }

    pub(crate) fn poll(&mut self, cq: u32) -> Option<(Completion, QpHandle)> {
        let completion = self.shared.cqs.pop(cq)?;
        let qp = self.qps.get_mut(completion.qp)?;
        qp.queues.free(completion.frees);
        Some((completion, qp.handle))
    }

    pub(crate) fn attach(&mut self, membership: Membership) -> Result {
        self.multicast.retain(|member| *member != membership);
        self.multicast.push(membership)
    }

    pub(crate) fn detach(&mut self, membership: Membership) -> Result {
        let attached = self.multicast.iter().any(|member| *member == membership);
        self.multicast.retain(|member| *member != membership);
        attached.then_some(()).ok_or(EINVAL)
    }

    /// Takes a packet from the cable of `port`.
    pub(crate) fn receive(&mut self, port: PortId, packet: &Packet<'_>, now: Nanos) {
        let counters = &mut self.shared.ports[port].counters;
        (counters.received).count(packet.header.local.destination, packet.len);
        self.deliver(port, packet, now);
    }

    /// Hands a packet to the QPs that it is for.
    pub(crate) fn deliver(&mut self, port_id: PortId, packet: &Packet<'_>, now: Nanos) {
        let (header, shared) = (&packet.header, &mut self.shared);
        shared.now = now;
        let port = &mut shared.ports[port_id];
        if packet.payload.len() > port.mtu.bytes() {
            port.counters.receive_errors += 1;
            return;
        }
        if !port.accepts(header) {
            return;
        }
        let (number, management_qps) = (header.transport.destination_qp, port.management_qps);

        let mut deliver_to = |id: u32, number: u32| {
            let Some(qp) = self.qps.get_mut(id).filter(|qp| qp.number() == number) else {
                return;
            };
            match (header.operation, qp.setup.kind == QpKind::Reliable) {
                (Operation::Datagram(datagram), false) => {
                    qp.receive_datagram(shared, port_id, packet, datagram);
                    self.schedule.update(qp, shared);
                }
                (Operation::Datagram(_), true) | (_, false) => {}
                (_, true) => {
                    qp.receive_reliable(shared, port_id, packet);
                    self.schedule.wake(qp, shared);
                }
            }
        };
        if !header.local.destination.is_multicast() {
            let id = management_qps
                .get(number as usize)
                .map_or(Some(number), |id| *id);
            if let Some(id) = id {
                deliver_to(id, number);
            }
        } else if let (Some(global), BaseTransport::MULTICAST_QP) = (header.global, number) {
            for member in self.multicast.iter() {
                if (member.gid, member.lid) == (global.destination, header.local.destination) {
                    deliver_to(member.qp, member.qp);
                }
            }
        }
    }

    /// Builds the next packet in `buffer`. The QPs take turns.
    pub(crate) fn transmit(
        &mut self,
        buffer: &mut PacketBuffer<'_>,
        now: Nanos,
    ) -> Option<Delivery> {
        self.shared.now = now;
        loop {
            let qp = self.qps.get_mut(self.schedule.to_send.pop()?)?;
            let outgoing = match qp.setup.kind {
                QpKind::Reliable => qp.next_reliable(&mut self.shared, buffer),
                _ => qp.next_datagram(&mut self.shared, buffer),
            };
            if let Some(outgoing) = outgoing {
                self.schedule.wake(qp, &mut self.shared);
                return Some(self.route(outgoing, buffer.packet_len()));
            }
            self.schedule.update(qp, &mut self.shared);
        }
    }

    fn route(&mut self, Outgoing { port: id, route }: Outgoing, len: usize) -> Delivery {
        let port = &mut self.shared.ports[id];
        let link_allows = match route.virtual_lane {
            LocalRoute::MANAGEMENT_LANE => port.state >= PortState::Init,
            _ => port.state == PortState::Active,
        };
        let to_self = port.owns(route.destination);
        let delivery = Delivery {
            port: id,
            cable: link_allows && !to_self,
            loopback: link_allows && (to_self || route.destination.is_multicast()),
        };
        if delivery.cable {
            port.counters.sent.count(route.destination, len);
        }
        port.counters.send_discards += u64::from(!link_allows);
        delivery
    }

    /// A port whose link has started afresh, which the other end must be told.
    pub(crate) fn next_training(&mut self) -> Option<PortId> {
        let ports = &mut self.shared.ports;
        ports
            .ids()
            .find(|&id| take(&mut ports[id].announce_training))
    }

    /// When [`Self::expire_timers`] may next have something to do.
    pub(crate) fn deadline(&self) -> Option<Nanos> {
        self.schedule.deadline
    }

    pub(crate) fn expire_timers(&mut self, now: Nanos) {
        if self
            .schedule
            .deadline
            .take_if(|first| *first <= now)
            .is_none()
        {
            return;
        }
        self.shared.now = now;
        for qp in self.qps.iter_mut() {
            if qp.requester.deadline().is_some_and(|due| due <= now) {
                qp.expire_timer(&mut self.shared);
                self.schedule.to_send.add(qp.queues.qp);
            }
            self.schedule.update(qp, &mut self.shared);
        }
    }

    pub(crate) fn next_report(&mut self) -> Option<Report> {
        let ports = &mut self.shared.ports;
        if let Some(id) = ports.ids().find(|&id| !ports[id].events.is_empty()) {
            return Some(Report::Port(id, take(&mut ports[id].events)));
        }
        if let Some(id) = self.schedule.to_report.pop() {
            let qp = self.qps.get_mut(id)?;
            return Some(Report::Qp(qp.handle, take(&mut qp.events)));
        }
        self.shared.cqs.next_report().map(Report::Cq)
    }

    /// Whether there is something to transmit or to report.
    pub(crate) fn has_work(&self) -> bool {
        let ports = &self.shared.ports;
        let port_has_work = |id| ports[id].announce_training || !ports[id].events.is_empty();
        !self.schedule.to_send.is_empty()
            || !self.schedule.to_report.is_empty()
            || self.shared.cqs.has_reports()
            || ports.ids().any(port_has_work)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The adapter: its QPs, and the scheduling of their packets, timers and upcalls.

use crate::bus::Bus;
use crate::completion::Completion;
use crate::cq::{CqUpcall, Cqs};
use crate::error::{require, Error, Result};
use crate::event::Events;
use crate::limits::{MAX_AHS, MAX_MCAST_ATTACHMENTS, MAX_PDS, MAX_QPS};
use crate::management::firmware::{with_opa_mtu, SmpReply};
use crate::management::{Mad, MadResult, Node};
use crate::memory::{Memory, Pd};
use crate::owner::{Owner, Quota};
use crate::port::{PortId, PortState, Ports};
use crate::profile::Quirks;
use crate::qp::attributes::{Changes, QpState, QpType};
use crate::qp::{Outgoing, Qp};
use crate::resources::{Nanos, Resources};
use crate::table::{slot_count, Table};
use crate::work::{ReceiveRequest, SendRequest};
use crate::{ring::Ring, schedule::Schedule, srq::Srqs};
use core::{mem::take, ops::Range};
use softhca_wire::{BaseTransport, Gid, Lid, LocalRoute, Operation, Packet, PacketBuffer};

const NO_SUCH_QP: Error = Error::Invalid("no such QP");
/// A subnet manager has a few SMPs outstanding, and repeats one that is dropped.
const SMP_REPLIES: usize = 16;
/// The most QPs that one call of [`Adapter::transmit`] serves.
pub const QPS_PER_CALL: usize = 16;
/// Events go before completions, but only this many at a time: a program can raise them endlessly.
pub const EVENTS_IN_A_ROW: usize = 8;
/// No two QPs have the same ID modulo this number.
pub const QP_SLOTS: usize = slot_count(MAX_QPS);

/// Where the caller must take a packet. If neither flag is set, the packet is dropped.
pub struct Delivery {
    /// The port that sends the packet.
    pub port: PortId,
    /// Send the packet on the port's cable.
    pub cable: bool,
    /// Pass the packet to [`Adapter::deliver`] for the same port.
    pub loopback: bool,
}

/// A call to a consumer's handler, which the caller must make without the adapter's lock.
pub enum Upcall<B: Bus> {
    /// Events of a port.
    Port(PortId, Events),
    /// Events of a QP.
    Qp(B::QpHandle, Events),
    /// An SRQ has fallen below its limit.
    SrqLimit(B::SrqHandle),
    /// A completion or an overrun on a CQ.
    Cq(CqUpcall<B>),
}

/// A QP's attachment to a multicast group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct McastAttachment {
    /// The ID of the QP.
    pub qp: u32,
    /// The group's MGID.
    pub gid: Gid,
    /// The group's MLID.
    pub lid: Lid,
}

/// An InfiniBand adapter.
///
/// The driver keeps it under one spin lock, so an object that has been removed from its table is
/// not in use anywhere. That lock keeps interrupts off, so no method does more than to pass over one
/// table, or to resize one queue. Flushes and sweeps of a CQ go in steps.
pub struct Adapter<B: Bus> {
    /// The GUID and the description.
    pub node: Node,
    /// The ports, memory regions, CQs and SRQs.
    pub shared: Resources<B>,
    /// The oddities of the ports.
    pub quirks: Quirks,
    /// Counts the PDs. The model keeps nothing else of them.
    pub pds: Quota<MAX_PDS>,
    /// Counts the address handles.
    pub ahs: Quota<MAX_AHS>,
    smp_replies: Ring<B, SmpReply>,
    qps: Table<B, Qp<B>, MAX_QPS>,
    multicast: Ring<B, McastAttachment>,
    schedule: Schedule<B>,
    /// How many upcalls for QPs and SRQs have gone before the CQ that is next.
    events_in_a_row: usize,
    srqs_turn: bool,
}

impl<B: Bus> Adapter<B> {
    /// Allocates an adapter with the ports of its card that have the indexes `ports`, all
    /// unplugged.
    #[inline(never)]
    pub fn new(node: Node, ports: Range<usize>, quirks: Quirks, bus: B) -> Result<Self> {
        let first_guid = node.system_guid + 1 + ports.start as u64;
        Ok(Self {
            shared: Resources {
                ports: Ports::new(first_guid, ports.len(), quirks.require_grh),
                memory: Memory::new(bus)?,
                cqs: Cqs::new()?,
                srqs: Srqs::new()?,
                last_acks: Ring::new(Owner::Kernel, QP_SLOTS)?,
                now: 0,
            },
            node,
            quirks,
            pds: Quota::default(),
            ahs: Quota::default(),
            smp_replies: Ring::new(Owner::Kernel, SMP_REPLIES)?,
            qps: Table::new()?,
            multicast: Ring::new(Owner::Kernel, slot_count(MAX_MCAST_ATTACHMENTS))?,
            schedule: Schedule::new()?,
            events_in_a_row: 0,
            srqs_turn: false,
        })
    }

    /// Returns the QP's ID, which is also its QP number unless it is QP0 or QP1.
    ///
    /// Returns the QP itself if its owner has its share, or if the port already has that special QP.
    pub fn add_qp(&mut self, qp: B::Box<Qp<B>>) -> Result<u32, B::Box<Qp<B>>> {
        let special = qp.init.qp_type.special();
        let slot = special.map(|(port, number)| &mut self.shared.ports[port].special_qps[number]);
        if matches!(slot, Some(Some(_))) {
            return Err(qp);
        }
        let id = self.qps.insert(qp.init.owner, qp)?;
        if let Some(slot) = slot {
            *slot = Some(id);
        }
        if let Some(qp) = self.qps.get_mut(id) {
            qp.set_id(id);
        }
        Ok(id)
    }

    /// Puts a QP in the reset state, which cannot fail.
    pub fn reset_qp(&mut self, id: u32) {
        if let Some(qp) = self.qps.get_mut(id) {
            qp.reset(&mut self.shared);
        }
    }

    /// Does one step of discarding the completions of a QP that was reset. Returns false once there
    /// is nothing left to do.
    pub fn discard_completions(&mut self, id: u32) -> bool {
        let Some(cq) = self
            .qps
            .get(id)
            .and_then(|qp| qp.cq_to_sweep(&self.shared.cqs))
        else {
            return false;
        };
        self.shared.cqs.sweep(cq, |completion| {
            let qp = self.qps.get_mut(completion.qp);
            let reset = qp.filter(|qp| qp.attributes.state == QpState::Reset);
            reset.map(|qp| qp.free_slots(completion.frees)).is_none()
        })
    }

    /// Takes a QP out of the adapter, for the caller to free. Its completions are discarded, all in
    /// this call unless the caller has reset the QP and discarded them before.
    pub fn remove_qp(&mut self, id: u32) -> Option<B::Box<Qp<B>>> {
        self.reset_qp(id);
        while self.qp(id).is_ok_and(Qp::has_completions) && self.discard_completions(id) {}
        let qp = self.qps.remove(id)?;
        if let Some((port, number)) = qp.init.qp_type.special() {
            self.shared.ports[port].special_qps[number] = None;
        }
        self.schedule.remove(&qp);
        self.multicast.retain(|member| member.qp != id);
        Some(qp)
    }

    /// Whether QP0 or QP1 of a port is in `pd`.
    pub fn has_special_qp(&self, pd: Pd) -> bool {
        let ports = &self.shared.ports;
        let mut ids = ports
            .ids()
            .flat_map(|port| ports[port].special_qps)
            .flatten();
        ids.any(|id| self.qp(id).is_ok_and(|qp| qp.init.pd == pd))
    }

    /// The QP with this ID.
    pub fn qp(&self, id: u32) -> Result<&Qp<B>> {
        self.qps.get(id).ok_or(NO_SUCH_QP)
    }

    /// Applies all of `changes`, or none. The caller must have checked that the state transition
    /// exists and allows these attributes, as `ib_modify_qp_is_ok` does. After a reset, it must
    /// call [`Self::discard_completions`].
    pub fn modify_qp(&mut self, id: u32, changes: &Changes) -> Result {
        let qp = self.qps.get_mut(id).ok_or(NO_SUCH_QP)?;
        qp.modify(&mut self.shared, changes)?;
        self.schedule.wake(qp);
        Ok(())
    }

    /// Appends a work request to a QP's send queue.
    pub fn post_send(&mut self, id: u32, request: SendRequest<B>) -> Result {
        let qp = self.qps.get_mut(id).ok_or(NO_SUCH_QP)?;
        qp.post_send(&mut self.shared, request)?;
        self.schedule.wake(qp);
        Ok(())
    }

    /// Appends a work request to a QP's receive queue.
    pub fn post_receive(&mut self, id: u32, request: ReceiveRequest<B>) -> Result {
        let qp = self.qps.get_mut(id).ok_or(NO_SUCH_QP)?;
        qp.post_receive(&mut self.shared, request)?;
        self.schedule.update(qp);
        Ok(())
    }

    /// Takes the oldest completion from a CQ, and frees the queue slots that it covers.
    pub fn poll(&mut self, cq: u32) -> Option<(Completion, B::QpHandle)> {
        let completion = self.shared.cqs.pop(cq)?;
        let qp = self.qps.get_mut(completion.qp)?;
        qp.free_slots(completion.frees);
        Some((completion, qp.handle))
    }

    /// Attaches a QP to a multicast group. Attaching it twice has no further effect.
    pub fn attach(&mut self, attachment: McastAttachment) -> Result {
        if self.multicast.iter().any(|member| *member == attachment) {
            return Ok(());
        }
        let owner_of = |member: &McastAttachment| self.qp(member.qp).map(|qp| qp.init.owner);
        let owner = owner_of(&attachment)?;
        let own = self
            .multicast
            .iter()
            .filter(|member| owner_of(member) == Ok(owner));
        if own.count() >= MAX_MCAST_ATTACHMENTS as usize {
            return Err(Error::Exhausted("max_total_mcast_qp_attach"));
        }
        self.multicast.push(attachment)
    }

    /// Detaches a QP from a multicast group.
    pub fn detach(&mut self, attachment: McastAttachment) -> Result {
        let attached = self.multicast.iter().any(|member| *member == attachment);
        self.multicast.retain(|member| *member != attachment);
        require(attached, "the QP is not attached to that group")
    }

    /// Offers a MAD that arrived at `port` to the management agents.
    pub fn process_mad(&mut self, port: PortId, mad: &mut Mad) -> MadResult {
        self.node.process_mad(&mut self.shared.ports, port, mad)
    }

    /// Counts and delivers a packet from the cable of `port`.
    pub fn receive(&mut self, port: PortId, packet: &Packet<'_>, now: Nanos) {
        let counters = &mut self.shared.ports[port].counters;
        (counters.received).count(packet.header.local.destination, packet.len);
        self.deliver(port, packet, now);
    }

    /// Passes a packet to the QPs that it is addressed to.
    pub fn deliver(&mut self, port: PortId, packet: &Packet<'_>, now: Nanos) {
        match self.quirks.opa_mtu.then(|| with_opa_mtu(packet)).flatten() {
            Some(ref payload) => self.deliver_as_is(port, &Packet { payload, ..*packet }, now),
            None => self.deliver_as_is(port, packet, now),
        }
    }

    fn deliver_as_is(&mut self, port_id: PortId, packet: &Packet<'_>, now: Nanos) {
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
        let (number, special_qps) = (header.transport.destination_qp, port.special_qps);
        if number == 0 && self.quirks.require_grh {
            if let Some(reply) = SmpReply::to(packet, &self.node, &mut shared.ports, port_id) {
                let _ = self.smp_replies.push(reply);
            }
            return;
        }

        let mut deliver_to = |id: u32, number: u32| {
            let Some(qp) = self.qps.get_mut(id).filter(|qp| qp.number() == number) else {
                return;
            };
            match (header.operation, qp.init.qp_type == QpType::Rc) {
                (Operation::Datagram(datagram), false) => {
                    qp.receive_datagram(shared, port_id, packet, datagram);
                    self.schedule.update(qp);
                }
                (Operation::Datagram(_), true) | (_, false) => {}
                (_, true) => {
                    qp.receive_rc_packet(shared, port_id, packet);
                    self.schedule.wake(qp);
                }
            }
        };
        if !header.local.destination.is_multicast() {
            let id = special_qps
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

    /// Builds the next packet in `buffer`, if there is one. The QPs are served round-robin.
    ///
    /// It also gives up after [`QPS_PER_CALL`] QPs without a packet. [`Self::has_work`] then holds.
    pub fn transmit(&mut self, buffer: &mut PacketBuffer<'_>, now: Nanos) -> Option<Delivery> {
        self.shared.now = now;
        if let Some(reply) = self.smp_replies.pop() {
            let outgoing = reply.build(&self.shared.ports, buffer);
            return Some(self.route(outgoing, buffer.packet_len()));
        }
        if let Some((port, header)) = self.shared.last_acks.pop() {
            buffer.start(&header, 0);
            return Some(self.route(Outgoing::new(port, &header), buffer.packet_len()));
        }
        for _ in 0..QPS_PER_CALL {
            let qp = self.qps.get_mut(self.schedule.next_to_serve()?)?;
            if qp.deadline().is_some_and(|due| due <= now) {
                qp.expire_timer(&mut self.shared);
            }
            qp.flush(&mut self.shared);
            let outgoing = match qp.init.qp_type {
                QpType::Rc => qp.next_rc_packet(&mut self.shared, buffer),
                _ => qp.next_datagram(&mut self.shared, buffer),
            };
            if let Some(outgoing) = outgoing {
                self.schedule.wake(qp);
                return Some(self.route(outgoing, buffer.packet_len()));
            }
            self.schedule.update(qp);
        }
        None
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

    /// The next port whose link has restarted. The caller must tell the other end of its cable.
    pub fn next_training(&mut self) -> Option<PortId> {
        let ports = &mut self.shared.ports;
        ports
            .ids()
            .find(|&id| take(&mut ports[id].training_pending))
    }

    /// The earliest time at which a timer may expire.
    pub fn deadline(&self) -> Option<Nanos> {
        self.schedule.deadline
    }

    /// Finds the ACK and RNR timers that have expired by `now`, for [`Self::transmit`] to handle.
    pub fn expire_timers(&mut self, now: Nanos) {
        if self
            .schedule
            .deadline
            .take_if(|first| *first <= now)
            .is_none()
        {
            return;
        }
        for qp in self.qps.iter() {
            match qp.deadline() {
                Some(due) if due <= now => self.schedule.serve(qp),
                Some(due) => self.schedule.wake_by(due),
                None => {}
            }
        }
    }

    /// Takes the next pending upcall.
    pub fn next_upcall(&mut self) -> Option<Upcall<B>> {
        let ports = &mut self.shared.ports;
        if let Some(id) = ports.ids().find(|&id| !ports[id].events.is_empty()) {
            return Some(Upcall::Port(id, take(&mut ports[id].events)));
        }
        if self.events_in_a_row < EVENTS_IN_A_ROW || !self.shared.cqs.has_upcalls() {
            if let Some(event) = self.next_event() {
                self.events_in_a_row += usize::from(self.shared.cqs.has_upcalls());
                return Some(event);
            }
        }
        self.events_in_a_row = 0;
        self.shared.cqs.next_upcall().map(Upcall::Cq)
    }

    /// QPs and SRQs take turns.
    fn next_event(&mut self) -> Option<Upcall<B>> {
        (0..2).find_map(|_| {
            self.srqs_turn = !self.srqs_turn;
            if self.srqs_turn {
                return self.shared.srqs.next_upcall().map(Upcall::SrqLimit);
            }
            let qp = self.qps.get_mut(self.schedule.to_notify.pop()?)?;
            Some(Upcall::Qp(qp.handle, take(&mut qp.events)))
        })
    }

    /// Whether a packet, a link restart or an upcall may be pending.
    pub fn has_work(&self) -> bool {
        let ports = &self.shared.ports;
        let port_has_work = |id| ports[id].training_pending || !ports[id].events.is_empty();
        self.schedule.has_work()
            || !self.smp_replies.is_empty()
            || !self.shared.last_acks.is_empty()
            || self.shared.srqs.has_upcalls()
            || self.shared.cqs.has_upcalls()
            || ports.ids().any(port_has_work)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The responder: it carries out each request once, in order, and answers it.

use super::packet_count;
use crate::adapter::attributes::QpState;
use crate::adapter::event::Event;
use crate::adapter::limits::{MAX_MESSAGE, MAX_READS};
use crate::adapter::memory::{Access, Denied};
use crate::adapter::qp::Qp;
use crate::adapter::ring::Ring;
use crate::adapter::work::{Failure, Opcode, Origin, Success};
use crate::adapter::Resources;
use kernel::prelude::*;
use softhca_wire::{
    Header, Nak, Notice, Operation, Packet, PacketBuffer, Part, Psn, RemoteRange, Syndrome,
};

/// The message whose first packet has arrived, but not its last.
#[derive(Clone, Copy)]
enum Message {
    None,
    Send { received: usize },
    Write { rest: RemoteRange, len: u32 },
}

/// A read whose data is still to be sent.
#[derive(Clone, Copy)]
struct PendingRead {
    psn: Psn,
    rest: RemoteRange,
    started: bool,
    /// It repeats a read that has been answered before, perhaps successfully.
    repeated: bool,
}

/// Why the request that was expected next is not carried out.
enum Refusal {
    NoReceive,
    Invalid,
    Access,
    /// The posted receive is at fault.
    Receive(Failure),
}

impl From<Denied> for Refusal {
    fn from(_: Denied) -> Self {
        Self::Access
    }
}

pub(crate) struct Responder {
    expected: Psn,
    /// The message sequence number: how many requests are complete.
    messages: u32,
    message: Message,
    reads: Ring<PendingRead>,
    /// Goes out after the reads. A later one replaces it.
    answer: Option<(Psn, Syndrome)>,
    /// `expected` has been asked for, so later packets are dropped in silence.
    nak_sent: bool,
    heard_from_peer: bool,
}

impl Responder {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            expected: Psn::default(),
            messages: 0,
            message: Message::None,
            // Repeated reads have as much room again.
            reads: Ring::new(2 * usize::from(MAX_READS))?,
            answer: None,
            nak_sent: false,
            heard_from_peer: false,
        })
    }

    pub(crate) fn reset(&mut self, expected: Psn) {
        (self.expected, self.messages) = (expected, 0);
        (self.message, self.answer) = (Message::None, None);
        (self.nak_sent, self.heard_from_peer) = (false, false);
        self.reads.clear();
    }

    pub(crate) fn expected_psn(&self) -> Psn {
        self.expected
    }

    fn ask_again(&mut self, syndrome: Syndrome) {
        self.answer = Some((self.expected, syndrome));
        self.nak_sent = true;
    }

    fn finish_message(&mut self) {
        self.message = Message::None;
        self.messages = self.messages.wrapping_add(1);
    }
}

fn after(range: RemoteRange, bytes: usize) -> RemoteRange {
    RemoteRange {
        address: range.address.wrapping_add(bytes as u64),
        key: range.key,
        len: range.len.saturating_sub(bytes as u32),
    }
}

impl Qp {
    pub(super) fn receive_request(&mut self, shared: &mut Resources, packet: &Packet<'_>) {
        let (responder, transport) = (&mut self.responder, &packet.header.transport);
        if !responder.heard_from_peer && self.attributes.state == QpState::ReadyToReceive {
            self.events.raise(Event::Established);
        }
        responder.heard_from_peer = true;

        match transport.psn.ahead_of(responder.expected) {
            ..0 => self.answer_duplicate(&packet.header),
            1.. if responder.nak_sent => {}
            1.. => responder.ask_again(Syndrome::Nak(Nak::Sequence)),
            0 => match self.execute(shared, packet) {
                Ok(packets) => {
                    let responder = &mut self.responder;
                    responder.expected = responder.expected.plus(packets);
                    responder.nak_sent = false;
                    responder.answer.take_if(|answer| answer.1 != Syndrome::Ack);
                    if transport.ack_request
                        && !matches!(packet.header.operation, Operation::Read(_))
                    {
                        responder.answer = Some((transport.psn, Syndrome::Ack));
                    }
                }
                Err(refusal) => self.refuse(shared, transport.psn, refusal),
            },
        }
    }

    fn answer_duplicate(&mut self, header: &Header) {
        let (responder, psn) = (&mut self.responder, header.transport.psn);
        let Operation::Read(rest) = header.operation else {
            let latest = (responder.expected.previous(), Syndrome::Ack);
            responder.answer.get_or_insert(latest);
            return;
        };
        let mtu = self.attributes.mtu_bytes();
        let packets = |range: RemoteRange| packet_count(range.len as usize, mtu) as i64;
        if packets(rest) > responder.expected.ahead_of(psn).into()
            || !self.attributes.access.allows(Access::REMOTE_READ)
        {
            return;
        }
        // The requester has gone back, and will ask again for all that follows.
        let reads = &mut responder.reads;
        reads.retain(|read| packets(read.rest) <= psn.ahead_of(read.psn).into());
        if reads.iter().filter(|read| read.repeated).count() < MAX_READS.into() {
            let _ = reads.push(PendingRead {
                psn,
                rest,
                started: false,
                repeated: true,
            });
        }
    }

    fn refuse(&mut self, shared: &mut Resources, psn: Psn, refusal: Refusal) {
        let nak = match refusal {
            Refusal::NoReceive => {
                let not_ready = Syndrome::ReceiverNotReady(self.attributes.min_rnr_timer);
                return self.responder.ask_again(not_ready);
            }
            Refusal::Invalid => {
                self.events.raise(Event::InvalidRequest);
                Nak::InvalidRequest
            }
            Refusal::Access => {
                self.events.raise(Event::AccessViolation);
                Nak::RemoteAccess
            }
            Refusal::Receive(failure) => {
                self.queues.complete_receive(&mut shared.cqs, Err(failure));
                match failure {
                    Failure::LocalLength => Nak::InvalidRequest,
                    _ => Nak::RemoteOperation,
                }
            }
        };
        self.responder.answer = Some((psn, Syndrome::Nak(nak)));
        self.fail(shared);
    }

    /// Returns how many PSNs the packet takes.
    fn execute(&mut self, shared: &mut Resources, packet: &Packet<'_>) -> Result<u32, Refusal> {
        match packet.header.operation {
            Operation::Send(part) => self.execute_send(shared, packet, part).map(|()| 1),
            Operation::Write(part) => self.execute_write(shared, packet, part).map(|()| 1),
            Operation::Read(range) if packet.payload.is_empty() => self.accept_read(shared, range),
            _ => Err(Refusal::Invalid),
        }
    }

    /// Every packet but the last is full, and only an only packet may be empty.
    fn check_length<S, E>(&self, part: &Part<S, E>, len: usize) -> Result<(), Refusal> {
        let mtu = self.attributes.mtu_bytes();
        let least = match (&part.start, &part.end) {
            (_, None) => mtu,
            (None, Some(_)) => 1,
            (Some(_), Some(_)) => 0,
        };
        let valid = (least..=mtu).contains(&len);
        valid.then_some(()).ok_or(Refusal::Invalid)
    }

    fn execute_send(
        &mut self,
        shared: &mut Resources,
        packet: &Packet<'_>,
        part: Part<(), Notice>,
    ) -> Result<(), Refusal> {
        self.check_length(&part, packet.payload.len())?;
        let offset = match (part.start, self.responder.message) {
            (Some(()), Message::None) => 0,
            (None, Message::Send { received }) => received,
            _ => return Err(Refusal::Invalid),
        };
        let receive = self.queues.receives.get(0).ok_or(Refusal::NoReceive)?;
        let placed =
            (shared.memory).scatter(self.setup.pd, &receive.buffers, offset, packet.payload);
        placed.map_err(Refusal::Receive)?;

        let received = offset + packet.payload.len();
        self.responder.message = Message::Send { received };
        if let Some(notice) = part.end {
            if let Notice::Invalidate(key) = notice {
                shared.memory.invalidate(self.setup.pd, key)?;
            }
            self.deliver(shared, &packet.header, Opcode::Receive, received, notice);
            self.responder.finish_message();
        }
        Ok(())
    }

    fn execute_write(
        &mut self,
        shared: &mut Resources,
        packet: &Packet<'_>,
        part: Part<RemoteRange, Option<u32>>,
    ) -> Result<(), Refusal> {
        let data = packet.payload;
        self.check_length(&part, data.len())?;
        let (rest, len) = match (part.start, self.responder.message) {
            (Some(range), Message::None) => (range, range.len),
            (None, Message::Write { rest, len }) => (rest, len),
            _ => return Err(Refusal::Invalid),
        };
        let lengths_agree = match part.end {
            Some(_) => data.len() == rest.len as usize,
            None => data.len() < rest.len as usize,
        };
        if !lengths_agree {
            return Err(Refusal::Invalid);
        }
        if !self.attributes.access.allows(Access::REMOTE_WRITE) {
            return Err(Refusal::Access);
        }
        let immediate = part.end.flatten();
        if immediate.is_some() && self.queues.receives.is_empty() {
            return Err(Refusal::NoReceive);
        }
        shared.memory.write(self.setup.pd, rest, data)?;

        let rest = after(rest, data.len());
        self.responder.message = Message::Write { rest, len };
        if let Some(notice) = immediate.map(Notice::Immediate) {
            self.deliver(
                shared,
                &packet.header,
                Opcode::ReceiveWrite,
                len as usize,
                notice,
            );
        }
        if part.end.is_some() {
            self.responder.finish_message();
        }
        Ok(())
    }

    fn accept_read(&mut self, shared: &Resources, range: RemoteRange) -> Result<u32, Refusal> {
        let responder = &mut self.responder;
        if !matches!(responder.message, Message::None) || range.len > MAX_MESSAGE {
            return Err(Refusal::Invalid);
        }
        if !self.attributes.access.allows(Access::REMOTE_READ)
            || !(shared.memory).check_remote(self.setup.pd, range, Access::REMOTE_READ)
        {
            return Err(Refusal::Access);
        }
        let outstanding = responder.reads.iter().filter(|read| !read.repeated).count();
        if outstanding >= self.attributes.responder_resources.into() {
            return Err(Refusal::Invalid);
        }
        let read = PendingRead {
            psn: responder.expected,
            rest: range,
            started: false,
            repeated: false,
        };
        responder.reads.push(read).or(Err(Refusal::Invalid))?;
        responder.finish_message();
        Ok(packet_count(range.len as usize, self.attributes.mtu_bytes()) as u32)
    }

    fn deliver(
        &mut self,
        shared: &mut Resources,
        header: &Header,
        opcode: Opcode,
        len: usize,
        notice: Notice,
    ) {
        let path = &self.attributes.path;
        let success = Success {
            opcode,
            len,
            notice,
            origin: Origin {
                qp: self.attributes.peer_qp,
                lid: header.local.source,
                service_level: header.local.service_level,
                pkey_index: path.pkey_index,
                port: path.address.port.number(),
                ..Origin::default()
            },
            solicited: header.transport.solicited,
        };
        self.queues.complete_receive(&mut shared.cqs, Ok(success));
    }

    /// This goes on in the error state, so that the peer learns what was done and what was refused.
    pub(super) fn next_response(
        &mut self,
        shared: &mut Resources,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Header> {
        while let Some(&read) = self.responder.reads.get(0) {
            match self.next_read_response(shared, buffer, read) {
                Ok(header) => return Some(header),
                // The first answer may have arrived after all, and the key been rightly revoked.
                Err(Denied) if read.repeated => drop(self.responder.reads.pop()),
                Err(Denied) => {
                    self.responder.reads.clear();
                    self.refuse(shared, read.psn, Refusal::Access);
                }
            }
        }
        let (psn, syndrome) = self.responder.answer.take()?;
        let operation = Operation::Acknowledge(syndrome, self.responder.messages);
        let header = self.header(&shared.ports, operation, psn);
        buffer.start(&header, 0);
        Some(header)
    }

    fn next_read_response(
        &mut self,
        shared: &Resources,
        buffer: &mut PacketBuffer<'_>,
        read: PendingRead,
    ) -> Result<Header, Denied> {
        let len = self.attributes.mtu_bytes().min(read.rest.len as usize);
        let rest = after(read.rest, len);
        let part = Part {
            start: (!read.started).then_some(()),
            end: (rest.len == 0).then_some(()),
        };
        let operation = Operation::ReadResponse(part, self.responder.messages);
        let header = self.header(&shared.ports, operation, read.psn);
        (shared.memory).read(self.setup.pd, read.rest, buffer.start(&header, len))?;

        if part.end.is_some() {
            self.responder.reads.pop();
        } else if let Some(read) = self.responder.reads.get_mut(0) {
            (read.psn, read.rest, read.started) = (read.psn.plus(1), rest, true);
        }
        Ok(header)
    }

    /// Forgets the reads, whose memory a consumer that stops the QP is about to take away.
    pub(crate) fn abandon_reads(&mut self) {
        self.responder.reads.clear();
    }
}

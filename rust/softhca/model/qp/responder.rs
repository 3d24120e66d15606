// SPDX-License-Identifier: GPL-2.0

//! The RC responder. It executes each request once and in order, and responds to it.

use crate::bus::Bus;
use crate::completion::{Source, Success, WcError, WcOpcode};
use crate::error::{Denied, Result};
use crate::event::Event;
use crate::limits::MAX_MESSAGE;
use crate::memory::Access;
use crate::qp::{attributes::QpState, rc::packet_count, Qp};
use crate::resources::Resources;
use crate::{owner::Owner, port::Ports, ring::Ring};
use softhca_wire::{
    Atomic, Header, Nak, Operation, Packet, PacketBuffer, Part, Psn, RemoteRange, SendExtension,
    Syndrome,
};

/// The message whose first packet has arrived, but not its last.
#[derive(Clone, Copy)]
enum Message {
    None,
    Send { received: usize },
    Write { rest: RemoteRange, len: u32 },
}

/// The response to a READ or an atomic, which has not all been sent.
#[derive(Clone, Copy)]
struct Response {
    psn: Psn,
    data: Data,
    /// The request was a duplicate. The requester may already have the first response.
    duplicate: bool,
}

#[derive(Clone, Copy)]
enum Data {
    Read {
        rest: RemoteRange,
        started: bool,
    },
    /// The value that the atomic found.
    Atomic(u64),
}

impl Data {
    fn packets(&self, mtu: usize) -> u32 {
        match self {
            Self::Read { rest, .. } => packet_count(rest.len as usize, mtu) as u32,
            Self::Atomic(_) => 1,
        }
    }
}

/// Why a request with the expected PSN was not executed.
enum RequestError {
    NoReceive,
    /// The request is malformed, or the QP does not allow its kind.
    Invalid,
    /// The key does not allow the access.
    Access,
    /// The posted receive request is faulty, or the SEND that consumed it named a bad key.
    Receive(WcError),
}

impl From<Denied> for RequestError {
    fn from(_: Denied) -> Self {
        Self::Access
    }
}

pub(super) struct Responder<B: Bus> {
    expected: Psn,
    /// The message sequence number: how many requests are complete.
    messages: u32,
    message: Message,
    responses: Ring<B, Response>,
    /// The PSNs and results of the latest atomics. A duplicate gets its result from here, since an
    /// atomic must not be executed twice.
    atomics: Ring<B, (Psn, u64)>,
    /// The ACK or NAK to send after the responses. A newer one replaces it.
    pending_ack: Option<(Psn, Syndrome)>,
    /// A NAK has asked for `expected`, so packets with later PSNs are dropped without another NAK.
    nak_sent: bool,
    request_seen: bool,
}

impl<B: Bus> Responder<B> {
    pub(super) fn new(owner: Owner, max_reads: u8) -> Result<Self> {
        Ok(Self {
            expected: Psn::default(),
            messages: 0,
            message: Message::None,
            // Room for `max_reads` new requests, and for as many duplicates.
            responses: Ring::new(owner, 2 * usize::from(max_reads))?,
            atomics: Ring::new(owner, max_reads.into())?,
            pending_ack: None,
            nak_sent: false,
            request_seen: false,
        })
    }

    pub(super) fn reset(&mut self, expected: Psn) {
        (self.expected, self.messages) = (expected, 0);
        (self.message, self.pending_ack) = (Message::None, None);
        (self.nak_sent, self.request_seen) = (false, false);
        self.responses.clear();
        self.atomics.clear();
    }

    pub(super) fn expected_psn(&self) -> Psn {
        self.expected
    }

    fn nak_expected_psn(&mut self, syndrome: Syndrome) {
        self.pending_ack = Some((self.expected, syndrome));
        self.nak_sent = true;
    }

    fn finish_message(&mut self) {
        self.message = Message::None;
        self.messages = self.messages.wrapping_add(1);
    }
}

/// What is left of `range` after its first `bytes` bytes.
fn advance(range: RemoteRange, bytes: usize) -> RemoteRange {
    RemoteRange {
        address: range.address.wrapping_add(bytes as u64),
        key: range.key,
        len: range.len.saturating_sub(bytes as u32),
    }
}

impl<B: Bus> Qp<B> {
    pub(super) fn receive_request(&mut self, shared: &mut Resources<B>, packet: &Packet<'_>) {
        let (responder, transport) = (&mut self.responder, &packet.header.transport);
        if !responder.request_seen && self.attributes.state == QpState::ReadyToReceive {
            self.events.raise(Event::CommEstablished);
        }
        responder.request_seen = true;

        match transport.psn.ahead_of(responder.expected) {
            ..0 => self.handle_duplicate(&packet.header),
            1.. if responder.nak_sent => {}
            1.. => responder.nak_expected_psn(Syndrome::Nak(Nak::Sequence)),
            0 => match self.execute(shared, packet) {
                Ok(packets) => {
                    let responder = &mut self.responder;
                    responder.expected = responder.expected.plus(packets);
                    responder.nak_sent = false;
                    responder
                        .pending_ack
                        .take_if(|(_, syndrome)| *syndrome != Syndrome::Ack);
                    if transport.ack_request
                        && !matches!(
                            packet.header.operation,
                            Operation::Read(_) | Operation::Atomic(_)
                        )
                    {
                        responder.pending_ack = Some((transport.psn, Syndrome::Ack));
                    }
                }
                Err(error) => self.refuse(shared, transport.psn, error),
            },
        }
    }

    fn handle_duplicate(&mut self, header: &Header) {
        let (responder, psn) = (&mut self.responder, header.transport.psn);
        let mtu = self.attributes.mtu_bytes();
        let data = match header.operation {
            Operation::Read(rest) => {
                let is_allowed = self.attributes.access.allows(Access::REMOTE_READ);
                is_allowed.then_some(Data::Read {
                    rest,
                    started: false,
                })
            }
            Operation::Atomic(_) => {
                let saved = responder.atomics.iter().rfind(|saved| saved.0 == psn);
                saved.map(|&(_, original)| Data::Atomic(original))
            }
            _ => {
                let latest = (responder.expected.previous(), Syndrome::Ack);
                responder.pending_ack.get_or_insert(latest);
                None
            }
        };
        let ends_by = |data: &Data, first: Psn, end: Psn| {
            i64::from(data.packets(mtu)) <= end.ahead_of(first).into()
        };
        let Some(data) = data.filter(|data| ends_by(data, psn, responder.expected)) else {
            return;
        };
        // The requester is retransmitting from `psn`, so it will repeat all later requests too.
        let responses = &mut responder.responses;
        responses.retain(|earlier| ends_by(&earlier.data, earlier.psn, psn));
        if responses.iter().filter(|other| other.duplicate).count() < responses.capacity() / 2 {
            let _ = responses.push(Response {
                psn,
                data,
                duplicate: true,
            });
        }
    }

    fn refuse(&mut self, shared: &mut Resources<B>, psn: Psn, error: RequestError) {
        let nak = match error {
            RequestError::NoReceive => {
                let not_ready = Syndrome::ReceiverNotReady(self.attributes.min_rnr_timer);
                return self.responder.nak_expected_psn(not_ready);
            }
            RequestError::Invalid => {
                self.events.raise(Event::InvalidRequest);
                Nak::InvalidRequest
            }
            RequestError::Access => {
                self.events.raise(Event::AccessViolation);
                Nak::RemoteAccess
            }
            RequestError::Receive(error) => {
                self.queues.complete_receive(&mut shared.cqs, Err(error));
                match error {
                    WcError::LocalLength | WcError::RemoteInvalidRequest => Nak::InvalidRequest,
                    _ => Nak::RemoteOperation,
                }
            }
        };
        self.responder.pending_ack = Some((psn, Syndrome::Nak(nak)));
        self.fail();
    }

    /// Returns how many PSNs the packet takes.
    fn execute(
        &mut self,
        shared: &mut Resources<B>,
        packet: &Packet<'_>,
    ) -> Result<u32, RequestError> {
        match packet.header.operation {
            Operation::Send(part) => self.execute_send(shared, packet, part).map(|()| 1),
            Operation::Write(part) => self.execute_write(shared, packet, part).map(|()| 1),
            Operation::Read(range) if packet.payload.is_empty() => self.accept_read(shared, range),
            Operation::Atomic(atomic) if packet.payload.is_empty() => {
                self.execute_atomic(shared, atomic)
            }
            _ => Err(RequestError::Invalid),
        }
    }

    /// Every packet but the last must be full. Only a single-packet message may be empty.
    fn check_length<S, E>(&self, part: &Part<S, E>, len: usize) -> Result<(), RequestError> {
        let mtu = self.attributes.mtu_bytes();
        let least = match (&part.start, &part.end) {
            (_, None) => mtu,
            (None, Some(_)) => 1,
            (Some(_), Some(_)) => 0,
        };
        let valid = (least..=mtu).contains(&len);
        valid.then_some(()).ok_or(RequestError::Invalid)
    }

    fn execute_send(
        &mut self,
        shared: &mut Resources<B>,
        packet: &Packet<'_>,
        part: Part<(), SendExtension>,
    ) -> Result<(), RequestError> {
        self.check_length(&part, packet.payload.len())?;
        let offset = match (part.start, self.responder.message) {
            (Some(()), Message::None) => 0,
            (None, Message::Send { received }) => received,
            _ => return Err(RequestError::Invalid),
        };
        let receive = self.queues.claim_receive(&mut shared.srqs, 0);
        let buffers = &receive.ok_or(RequestError::NoReceive)?.buffers;
        let placed =
            (shared.memory).scatter(self.init.receive_pd(), buffers, offset, packet.payload);
        placed.map_err(RequestError::Receive)?;

        let received = offset + packet.payload.len();
        self.responder.message = Message::Send { received };
        if let Some(extension) = part.end {
            if let SendExtension::Invalidate(key) = extension {
                let invalidated = shared.memory.invalidate(self.init.pd, key);
                invalidated.or(Err(RequestError::Receive(WcError::RemoteInvalidRequest)))?;
            }
            self.complete_receive(
                shared,
                &packet.header,
                WcOpcode::Receive,
                received,
                extension,
            );
            self.responder.finish_message();
        }
        Ok(())
    }

    fn execute_write(
        &mut self,
        shared: &mut Resources<B>,
        packet: &Packet<'_>,
        part: Part<RemoteRange, Option<u32>>,
    ) -> Result<(), RequestError> {
        let data = packet.payload;
        self.check_length(&part, data.len())?;
        let (rest, len) = match (part.start, self.responder.message) {
            (Some(range), Message::None) => (range, range.len),
            (None, Message::Write { rest, len }) => (rest, len),
            _ => return Err(RequestError::Invalid),
        };
        let lengths_agree = match part.end {
            Some(_) => data.len() == rest.len as usize,
            None => data.len() < rest.len as usize,
        };
        if !lengths_agree {
            return Err(RequestError::Invalid);
        }
        if !self.attributes.access.allows(Access::REMOTE_WRITE) {
            return Err(RequestError::Invalid);
        }
        let immediate = part.end.flatten();
        if immediate.is_some() && self.queues.claim_receive(&mut shared.srqs, 0).is_none() {
            return Err(RequestError::NoReceive);
        }
        shared.memory.write(self.init.pd, rest, data)?;

        let rest = advance(rest, data.len());
        self.responder.message = Message::Write { rest, len };
        if let Some(extension) = immediate.map(SendExtension::Immediate) {
            self.complete_receive(
                shared,
                &packet.header,
                WcOpcode::ReceiveWrite,
                len as usize,
                extension,
            );
        }
        if part.end.is_some() {
            self.responder.finish_message();
        }
        Ok(())
    }

    /// Whether the QP can take another READ or atomic, which needs the right `wanted`.
    fn check_can_respond(&self, wanted: Access) -> Result<(), RequestError> {
        let new = self
            .responder
            .responses
            .iter()
            .filter(|response| !response.duplicate);
        let can = matches!(self.responder.message, Message::None)
            && self.attributes.access.allows(wanted)
            && new.count() < self.attributes.responder_resources.into();
        can.then_some(()).ok_or(RequestError::Invalid)
    }

    /// Queues the response to the expected request, and returns how many PSNs it takes.
    fn respond(&mut self, data: Data) -> Result<u32, RequestError> {
        let responder = &mut self.responder;
        let response = Response {
            psn: responder.expected,
            data,
            duplicate: false,
        };
        responder
            .responses
            .push(response)
            .or(Err(RequestError::Invalid))?;
        responder.finish_message();
        Ok(data.packets(self.attributes.mtu_bytes()))
    }

    fn accept_read(
        &mut self,
        shared: &Resources<B>,
        rest: RemoteRange,
    ) -> Result<u32, RequestError> {
        self.check_can_respond(Access::REMOTE_READ)?;
        if rest.len > MAX_MESSAGE {
            return Err(RequestError::Invalid);
        }
        if !(shared.memory).check_remote(self.init.pd, rest, Access::REMOTE_READ) {
            return Err(RequestError::Access);
        }
        self.respond(Data::Read {
            rest,
            started: false,
        })
    }

    fn execute_atomic(
        &mut self,
        shared: &Resources<B>,
        atomic: Atomic,
    ) -> Result<u32, RequestError> {
        self.check_can_respond(Access::REMOTE_ATOMIC)?;
        if atomic.address % Atomic::LEN as u64 != 0 {
            return Err(RequestError::Invalid);
        }
        let original = shared.memory.atomic(self.init.pd, atomic)?;
        let Responder {
            atomics, expected, ..
        } = &mut self.responder;
        if atomics.len() == atomics.capacity() {
            atomics.pop();
        }
        let _ = atomics.push((*expected, original));
        self.respond(Data::Atomic(original))
    }

    fn complete_receive(
        &mut self,
        shared: &mut Resources<B>,
        header: &Header,
        opcode: WcOpcode,
        len: usize,
        extension: SendExtension,
    ) {
        let path = &self.attributes.path;
        let success = Success {
            opcode,
            len,
            extension,
            source: Source {
                qp: self.attributes.peer_qp,
                lid: header.local.source,
                service_level: header.local.service_level,
                pkey_index: path.pkey_index,
                port: path.address.port.number(),
                ..Source::default()
            },
            solicited: header.transport.solicited,
        };
        self.queues.complete_receive(&mut shared.cqs, Ok(success));
    }

    /// Builds the next response. This continues in the error state, so that the peer learns which
    /// requests succeeded and which failed.
    pub(super) fn next_response(
        &mut self,
        shared: &mut Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Header> {
        while let Some(&response) = self.responder.responses.get(0) {
            match self.build_response(shared, buffer, response) {
                Ok(header) => return Some(header),
                // Not an error: the first response may have arrived, and the key been invalidated
                // since.
                Err(Denied) if response.duplicate => drop(self.responder.responses.pop()),
                Err(Denied) => {
                    self.abandon_responses();
                    self.refuse(shared, response.psn, RequestError::Access);
                }
            }
        }
        let header = self.take_acknowledgement(&shared.ports)?;
        buffer.start(&header, 0);
        Some(header)
    }

    /// The ACK or NAK that the QP has yet to send.
    pub(crate) fn take_acknowledgement(&mut self, ports: &Ports) -> Option<Header> {
        let (psn, syndrome) = self.responder.pending_ack.take()?;
        let operation = Operation::Acknowledge(syndrome, self.responder.messages);
        Some(self.header(ports, operation, psn))
    }

    /// Builds the next packet of `response`, which is the oldest.
    fn build_response(
        &mut self,
        shared: &Resources<B>,
        buffer: &mut PacketBuffer<'_>,
        response: Response,
    ) -> Result<Header, Denied> {
        let header = |operation| self.header(&shared.ports, operation, response.psn);
        let (header, unsent) = match response.data {
            Data::Atomic(original) => {
                let header = header(Operation::AtomicAcknowledge(
                    original,
                    self.responder.messages,
                ));
                buffer.start(&header, 0);
                (header, None)
            }
            Data::Read { rest, started } => {
                let len = self.attributes.mtu_bytes().min(rest.len as usize);
                let unsent = Some(advance(rest, len)).filter(|unsent| unsent.len > 0);
                let part = Part {
                    start: (!started).then_some(()),
                    end: unsent.is_none().then_some(()),
                };
                let header = header(Operation::ReadResponse(part, self.responder.messages));
                (shared.memory).read(self.init.pd, rest, buffer.start(&header, len))?;
                (header, unsent)
            }
        };
        match unsent.zip(self.responder.responses.get_mut(0)) {
            Some((rest, oldest)) => {
                (oldest.psn, oldest.data) = (
                    oldest.psn.plus(1),
                    Data::Read {
                        rest,
                        started: true,
                    },
                );
            }
            None => drop(self.responder.responses.pop()),
        }
        Ok(header)
    }

    /// Drops the pending responses. A consumer that stops the QP may free their memory next.
    pub(super) fn abandon_responses(&mut self) {
        self.responder.responses.clear();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The RC requester. It sends the send queue's packets, and retransmits from the first lost one.

use crate::bus::Bus;
use crate::completion::WcError;
use crate::error::{require, Result};
use crate::limits::MAX_MESSAGE;
use crate::qp::attributes::{Attributes, Migration, QpState};
use crate::qp::{queues::QueuedSend, rc::packet_count, Qp};
use crate::resources::{Nanos, Resources};
use crate::sge::Payload;
use crate::work::{RemoteAddress, SendOp, SendRequest};
use softhca_wire::{
    Atomic, Header, Nak, Operation, Packet, PacketBuffer, Part, Psn, RemoteRange, Syndrome,
};

/// The most packets in flight. This replaces link-level flow control, which Ethernet lacks.
const WINDOW: u64 = 64;
/// In a long message, one packet in this many asks for an acknowledgement.
const ACK_INTERVAL: u64 = WINDOW / 4;
const RNR_RETRY_FOREVER: u8 = 7;

/// The delay that an RNR NAK's timer code asks for: from 10 µs for code 1 to 655.36 ms for code 0.
fn rnr_delay(code: u8) -> Nanos {
    let tens_of_micros = match code {
        0 => 1 << 16,
        1 => 1,
        _ if code % 2 == 0 => 1 << (code / 2),
        _ => 3 << (code / 2 - 1),
    };
    tens_of_micros * 10_000
}

#[derive(Clone, Copy, Default)]
enum Timer {
    #[default]
    Off,
    /// Retransmit at this time, unless an acknowledgement arrives first.
    Acknowledgement(Nanos),
    /// An RNR NAK arrived. Send no request until this time.
    ReceiverNotReady(Nanos),
}

/// Packets have 64-bit sequence numbers, which never wrap. A packet's PSN is the low 24 bits of its
/// sequence number. A READ takes one number for each response packet.
///
/// `acknowledged <= cursor <= sent <= posted`.
#[derive(Default)]
pub(super) struct Requester {
    /// The first packet that is not acknowledged.
    acknowledged: u64,
    /// The packet to send next.
    cursor: u64,
    /// The first packet that has never been sent.
    sent: u64,
    /// The first packet of the next request to be posted.
    posted: u64,
    /// The send queue index of the request that contains `cursor`, or of an earlier request.
    index: usize,
    retries: u8,
    rnr_retries: u8,
    /// A retransmission has started. Responses to earlier packets may still report the same loss.
    recovering: bool,
    timer: Timer,
}

impl Requester {
    pub(super) fn new(psn: Psn, attributes: &Attributes) -> Self {
        let first = psn.get().into();
        Self {
            acknowledged: first,
            cursor: first,
            sent: first,
            posted: first,
            retries: attributes.retry_count,
            rnr_retries: attributes.rnr_retry,
            ..Self::default()
        }
    }

    pub(super) fn next_psn(&self) -> Psn {
        Psn::new(self.sent as u32)
    }

    /// Takes the PSN for a datagram. Datagrams are not acknowledged.
    pub(super) fn take_psn(&mut self) -> Psn {
        let psn = self.next_psn();
        self.sent += 1;
        psn
    }

    pub(super) fn deadline(&self) -> Option<Nanos> {
        match self.timer {
            Timer::Off => None,
            Timer::Acknowledgement(deadline) | Timer::ReceiverNotReady(deadline) => Some(deadline),
        }
    }

    /// Treats every packet as acknowledged and stops the timer, so that later responses are
    /// ignored.
    pub(super) fn stop(&mut self) {
        self.acknowledged = self.sent;
        self.go_back();
    }

    /// Retransmits from the first unacknowledged packet, with a full retry count.
    pub(super) fn restart(&mut self, attributes: &Attributes) {
        self.retries = attributes.retry_count;
        self.go_back();
    }

    fn go_back(&mut self) {
        (self.cursor, self.index) = (self.acknowledged, 0);
        self.recovering = self.acknowledged < self.sent;
        self.timer = Timer::Off;
    }

    fn restart_timer(&mut self, attributes: &Attributes, now: Nanos) {
        self.timer = match attributes.path.timeout {
            exponent @ 1.. if self.acknowledged < self.cursor => {
                Timer::Acknowledgement(now + (4096 << exponent))
            }
            _ => Timer::Off,
        };
    }

    /// The sequence number of `psn`, if that packet is waiting to be acknowledged.
    fn in_flight(&self, psn: Psn) -> Option<u64> {
        let ahead = psn.ahead_of(Psn::new(self.acknowledged as u32));
        let sequence = self.acknowledged + u64::try_from(ahead).ok()?;
        (sequence < self.sent).then_some(sequence)
    }
}

fn fetches<B: Bus>(send: &QueuedSend<B>) -> bool {
    send.request.op.fetches()
}

/// The result of processing one entry of the send queue.
enum Step {
    /// A packet with this header is in the buffer.
    Built(Header),
    /// The entry has nothing more to send.
    Finished,
    /// The entry must wait, or there is none.
    Blocked,
}

impl<B: Bus> Qp<B> {
    pub(super) fn post_rc(&mut self, request: SendRequest<B>) -> Result {
        let is_inline = matches!(request.payload, Payload::Inline(..));
        require(
            !(is_inline && request.op.fetches()),
            "a read or an atomic cannot be inline",
        )?;
        let packets = match request.op {
            SendOp::Register(_) | SendOp::Invalidate(_) => 0,
            _ => packet_count(request.payload.bytes(), self.attributes.mtu_bytes()),
        };
        let packets = self.requester.posted..self.requester.posted + packets as u64;
        self.queues.post_send(request, packets.clone())?;
        self.requester.posted = packets.end;
        Ok(())
    }

    pub(super) fn next_request(
        &mut self,
        shared: &mut Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Option<Header> {
        if self.attributes.state != QpState::ReadyToSend
            || matches!(self.requester.timer, Timer::ReceiverNotReady(_))
        {
            return None;
        }
        loop {
            match self.step(shared, buffer) {
                Ok(Step::Built(header)) => return Some(header),
                Ok(Step::Finished) => {
                    self.requester.index += 1;
                    self.complete_finished(shared);
                }
                Err(error) if self.requester.index == 0 => {
                    self.fail_oldest(shared, error);
                    return None;
                }
                // Requests complete in order, so a faulty request fails only once it is the oldest.
                Ok(Step::Blocked) | Err(_) => return None,
            }
        }
    }

    fn step(
        &mut self,
        shared: &mut Resources<B>,
        buffer: &mut PacketBuffer<'_>,
    ) -> Result<Step, WcError> {
        let Requester { index, cursor, .. } = self.requester;
        let Some(send) = self.queues.sends.get(index) else {
            return Ok(Step::Blocked);
        };
        let (request, packets) = (&send.request, &send.packets);
        if send.executed || (!packets.is_empty() && packets.end <= cursor) {
            return Ok(Step::Finished);
        }
        let earlier_fetches = match request.fenced || fetches(send) {
            true => self
                .queues
                .sends
                .iter()
                .take(index)
                .filter(|send| fetches(send))
                .count(),
            false => 0,
        };
        if (request.fenced && earlier_fetches > 0) || cursor - self.requester.acknowledged >= WINDOW
        {
            return Ok(Step::Blocked);
        }
        if request.payload.bytes() > MAX_MESSAGE as usize {
            return Err(WcError::LocalLength);
        }

        let mtu = self.attributes.mtu_bytes();
        let offset = (cursor - packets.start) as usize * mtu;
        let left = request.payload.bytes() - offset;
        let (first, last) = (offset == 0, left <= mtu);
        let rest = |remote: RemoteAddress| RemoteRange {
            address: remote.address.wrapping_add(offset as u64),
            key: remote.key,
            len: left as u32,
        };
        let depth = usize::from(self.attributes.initiator_depth);
        let operation = match request.op {
            SendOp::Send(extension) => Operation::Send(Part {
                start: first.then_some(()),
                end: last.then_some(extension),
            }),
            SendOp::Write(remote, immediate) => Operation::Write(Part {
                start: first.then(|| rest(remote)),
                end: last.then_some(immediate),
            }),
            op if op.fetches() && depth == 0 => return Err(WcError::LocalOperation),
            op if op.fetches() && earlier_fetches >= depth => return Ok(Step::Blocked),
            SendOp::Read(remote) => Operation::Read(rest(remote)),
            SendOp::Atomic(atomic) if left == Atomic::LEN => Operation::Atomic(atomic),
            SendOp::Atomic(_) => return Err(WcError::LocalLength),
            // Waits for earlier requests, whose retransmission may still need the region.
            SendOp::Invalidate(_) if index > 0 => return Ok(Step::Blocked),
            op => return self.execute_locally(shared, op),
        };

        let mut header = self.header(&shared.ports, operation, Psn::new(cursor as u32));
        let (len, next) = match operation {
            Operation::Read(_) | Operation::Atomic(_) => (0, packets.end),
            _ => {
                header.transport.solicited = last && request.solicited;
                header.transport.ack_request = last || cursor % ACK_INTERVAL == 0;
                (left.min(mtu), cursor + 1)
            }
        };
        let payload = buffer.start(&header, len);
        (shared.memory).gather(self.init.pd, &request.payload, offset, payload)?;

        let requester = &mut self.requester;
        (requester.cursor, requester.sent) = (next, requester.sent.max(next));
        if matches!(requester.timer, Timer::Off) {
            requester.restart_timer(&self.attributes, shared.now);
        }
        Ok(Step::Built(header))
    }

    fn execute_locally(&mut self, shared: &mut Resources<B>, op: SendOp) -> Result<Step, WcError> {
        match op {
            SendOp::Register(registration) => shared.memory.register(self.init.pd, registration),
            SendOp::Invalidate(key) => shared.memory.invalidate(self.init.pd, key),
            _ => return Err(WcError::LocalOperation),
        }
        .or(Err(WcError::MemoryManagement))?;
        if let Some(send) = self.queues.sends.get_mut(self.requester.index) {
            send.executed = true;
        }
        Ok(Step::Finished)
    }

    /// Completes the requests at the head of the queue that are acknowledged or executed.
    fn complete_finished(&mut self, shared: &mut Resources<B>) {
        while let Some(QueuedSend {
            packets, executed, ..
        }) = self.queues.sends.get(0)
        {
            if !executed && (packets.is_empty() || packets.end > self.requester.acknowledged) {
                break;
            }
            self.queues.complete_send(&mut shared.cqs, Ok(()));
            self.requester.index = self.requester.index.saturating_sub(1);
        }
    }

    fn fail_oldest(&mut self, shared: &mut Resources<B>, error: WcError) {
        self.queues.complete_send(&mut shared.cqs, Err(error));
        self.fail();
    }

    fn advance_acknowledged(&mut self, shared: &mut Resources<B>, acknowledged: u64) {
        let requester = &mut self.requester;
        if acknowledged > requester.acknowledged {
            requester.acknowledged = acknowledged;
            requester.cursor = requester.cursor.max(acknowledged);
            requester.retries = self.attributes.retry_count;
            requester.rnr_retries = self.attributes.rnr_retry;
            requester.recovering = false;
            requester.restart_timer(&self.attributes, shared.now);
            self.complete_finished(shared);
        }
    }

    /// Marks all packets before `sequence` as acknowledged. A READ or an atomic is acknowledged
    /// only by its data. If the range includes one, its data was lost, so this retransmits and
    /// returns false.
    fn acknowledge_before(&mut self, shared: &mut Resources<B>, sequence: u64) -> bool {
        let read = (self.queues.sends.iter())
            .take_while(|send| send.packets.start < sequence)
            .find(|send| fetches(send));
        self.advance_acknowledged(shared, read.map_or(sequence, |read| read.packets.start));
        let reached = self.requester.acknowledged == sequence;
        if !reached {
            self.recover(shared);
        }
        reached
    }

    /// Retries once per loss, however many responses report the loss.
    fn recover(&mut self, shared: &mut Resources<B>) {
        if !self.requester.recovering {
            self.retry(shared);
        }
    }

    /// Retransmits. If no retry is left, migrates to the alternate path or fails the QP.
    fn retry(&mut self, shared: &mut Resources<B>) {
        if let Some(retries) = self.requester.retries.checked_sub(1) {
            self.requester.retries = retries;
            self.requester.go_back();
        } else if self.attributes.migration == Migration::Armed {
            self.migrate();
        } else {
            self.fail_oldest(shared, WcError::RetriesExceeded);
        }
    }

    fn wait_for_receiver(&mut self, shared: &mut Resources<B>, timer_code: u8) {
        let requester = &mut self.requester;
        if matches!(requester.timer, Timer::ReceiverNotReady(_)) {
            return;
        }
        match requester.rnr_retries {
            0 => return self.fail_oldest(shared, WcError::RnrRetriesExceeded),
            RNR_RETRY_FOREVER => {}
            _ => requester.rnr_retries -= 1,
        }
        requester.restart(&self.attributes);
        requester.timer = Timer::ReceiverNotReady(shared.now + rnr_delay(timer_code));
    }

    pub(crate) fn expire_timer(&mut self, shared: &mut Resources<B>) {
        if let Timer::Acknowledgement(_) = core::mem::take(&mut self.requester.timer) {
            self.retry(shared);
        }
    }

    pub(super) fn receive_acknowledgement(
        &mut self,
        shared: &mut Resources<B>,
        psn: Psn,
        syndrome: Syndrome,
    ) {
        let Some(sequence) = self.requester.in_flight(psn) else {
            return;
        };
        if !self.acknowledge_before(shared, sequence + u64::from(syndrome == Syndrome::Ack)) {
            return;
        }
        let error = match syndrome {
            Syndrome::Ack => return,
            Syndrome::ReceiverNotReady(code) => return self.wait_for_receiver(shared, code),
            Syndrome::Nak(Nak::Sequence) => return self.recover(shared),
            Syndrome::Nak(Nak::InvalidRequest) => WcError::RemoteInvalidRequest,
            Syndrome::Nak(Nak::RemoteAccess) => WcError::RemoteAccess,
            Syndrome::Nak(Nak::RemoteOperation) => WcError::RemoteOperation,
        };
        self.fail_oldest(shared, error);
    }

    /// Handles a READ response or an atomic acknowledgement.
    pub(super) fn receive_response(&mut self, shared: &mut Resources<B>, packet: &Packet<'_>) {
        let Some(sequence) = self.requester.in_flight(packet.header.transport.psn) else {
            return;
        };
        if self.acknowledge_before(shared, sequence) {
            match self.place_response(shared, sequence, packet) {
                Ok(()) => self.advance_acknowledged(shared, sequence + 1),
                Err(error) => self.fail_oldest(shared, error),
            }
        }
    }

    fn place_response(
        &self,
        shared: &Resources<B>,
        sequence: u64,
        packet: &Packet<'_>,
    ) -> Result<(), WcError> {
        let oldest = self.queues.sends.get(0).ok_or(WcError::BadResponse)?;
        let Payload::Sges(buffers) = &oldest.request.payload else {
            return Err(WcError::BadResponse);
        };
        let place =
            |offset, data: &[u8]| shared.memory.scatter(self.init.pd, buffers, offset, data);
        match (oldest.request.op, packet.header.operation, packet.payload) {
            (SendOp::Atomic(_), Operation::AtomicAcknowledge(original, _), []) => {
                place(0, &original.to_ne_bytes())
            }
            (SendOp::Read(_), Operation::ReadResponse(part, _), data) => {
                let mtu = self.attributes.mtu_bytes();
                let offset = (sequence - oldest.packets.start) as usize * mtu;
                let left = buffers.bytes() - offset;
                if data.len() != left.min(mtu) || part.end.is_some() != (left <= mtu) {
                    return Err(WcError::BadResponse);
                }
                place(offset, data)
            }
            _ => Err(WcError::BadResponse),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The requester: it sends the send queue's packets, and goes back to the first one that is lost.

use super::packet_count;
use crate::adapter::attributes::{require, Attributes, Migration, QpState};
use crate::adapter::limits::MAX_MESSAGE;
use crate::adapter::qp::Qp;
use crate::adapter::queues::QueuedSend;
use crate::adapter::work::{Action, Failure, Payload, Remote, SendRequest};
use crate::adapter::{Nanos, Resources};
use kernel::prelude::*;
use softhca_wire::{
    Header, Nak, Operation, Packet, PacketBuffer, Part, Psn, RemoteRange, Syndrome,
};

/// The most packets in flight. This stands in for the link's flow control, which Ethernet lacks.
const WINDOW: u64 = 64;
/// Within a long message, every so many packets ask for an acknowledgement.
const ACK_INTERVAL: u64 = WINDOW / 4;
const RNR_RETRY_FOREVER: u8 = 7;

/// How long an RNR NAK's timer code asks to wait: 10 µs for 1, up to 655.36 ms for 0.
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
    /// Retransmit then, unless something is acknowledged.
    Acknowledgement(Nanos),
    /// Send nothing until then.
    ReceiverNotReady(Nanos),
}

/// Counts packets in 64 bits, so that only the wire has to think about wrapping: a packet's PSN is
/// the low 24 bits of its sequence number. A read takes one number for each response packet.
///
/// `acknowledged <= cursor <= sent <= posted`.
#[derive(Default)]
pub(crate) struct Requester {
    /// The first packet that is not acknowledged.
    acknowledged: u64,
    /// The packet to send next.
    cursor: u64,
    /// The first packet that has never been sent.
    sent: u64,
    /// The first packet of the next request to be posted.
    posted: u64,
    /// Where in the send queue `cursor` is, or an earlier place.
    index: usize,
    retries: u8,
    rnr_retries: u8,
    /// We have gone back, and what is still in flight will show the same gap again.
    recovering: bool,
    timer: Timer,
}

impl Requester {
    pub(crate) fn new(psn: Psn, attributes: &Attributes) -> Self {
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

    pub(crate) fn next_psn(&self) -> Psn {
        Psn::new(self.sent as u32)
    }

    /// Numbers a datagram, which nobody acknowledges.
    pub(crate) fn take_psn(&mut self) -> Psn {
        let psn = self.next_psn();
        self.sent += 1;
        psn
    }

    pub(crate) fn deadline(&self) -> Option<Nanos> {
        match self.timer {
            Timer::Off => None,
            Timer::Acknowledgement(deadline) | Timer::ReceiverNotReady(deadline) => Some(deadline),
        }
    }

    /// Leaves nothing in flight, so that no response or timer matters any more.
    pub(crate) fn stop(&mut self) {
        self.acknowledged = self.sent;
        self.go_back();
    }

    /// Retransmits with a full retry count.
    pub(super) fn start_over(&mut self, attributes: &Attributes) {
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

fn is_read(send: &QueuedSend) -> bool {
    matches!(send.request.action, Action::Read(_))
}

/// The outcome of looking at one entry of the send queue.
enum Step {
    Built(Header),
    Finished,
    Blocked,
}

impl Qp {
    pub(crate) fn post_reliable(&mut self, request: SendRequest) -> Result {
        let inline_read = matches!(
            (&request.action, &request.payload),
            (Action::Read(_), Payload::Inline(..))
        );
        require(!inline_read, "a read cannot be inline")?;
        let packets = match request.action {
            Action::Register(_) | Action::Invalidate(_) => 0,
            _ => packet_count(request.payload.bytes(), self.attributes.mtu_bytes()),
        };
        let packets = self.requester.posted..self.requester.posted + packets as u64;
        self.queues.post_send(request, packets.clone())?;
        self.requester.posted = packets.end;
        Ok(())
    }

    pub(super) fn next_request(
        &mut self,
        shared: &mut Resources,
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
                    self.retire(shared);
                }
                Err(failure) if self.requester.index == 0 => {
                    self.fail_oldest(shared, failure);
                    return None;
                }
                // Requests complete in order, so a faulty one waits until it is the oldest.
                Ok(Step::Blocked) | Err(_) => return None,
            }
        }
    }

    fn step(
        &mut self,
        shared: &mut Resources,
        buffer: &mut PacketBuffer<'_>,
    ) -> Result<Step, Failure> {
        let Requester { index, cursor, .. } = self.requester;
        let Some(send) = self.queues.sends.get(index) else {
            return Ok(Step::Blocked);
        };
        let (request, packets) = (&send.request, &send.packets);
        if send.executed || (!packets.is_empty() && packets.end <= cursor) {
            return Ok(Step::Finished);
        }
        let earlier_reads = match request.fenced || is_read(send) {
            true => self
                .queues
                .sends
                .iter()
                .take(index)
                .filter(|send| is_read(send))
                .count(),
            false => 0,
        };
        if (request.fenced && earlier_reads > 0) || cursor - self.requester.acknowledged >= WINDOW {
            return Ok(Step::Blocked);
        }
        if request.payload.bytes() > MAX_MESSAGE as usize {
            return Err(Failure::LocalLength);
        }

        let mtu = self.attributes.mtu_bytes();
        let offset = (cursor - packets.start) as usize * mtu;
        let left = request.payload.bytes() - offset;
        let (first, last) = (offset == 0, left <= mtu);
        let rest = |remote: Remote| RemoteRange {
            address: remote.address.wrapping_add(offset as u64),
            key: remote.key,
            len: left as u32,
        };
        let operation = match request.action {
            Action::Send(notice) => Operation::Send(Part {
                start: first.then_some(()),
                end: last.then_some(notice),
            }),
            Action::Write(remote, immediate) => Operation::Write(Part {
                start: first.then(|| rest(remote)),
                end: last.then_some(immediate),
            }),
            Action::Read(remote) => match self.attributes.initiator_depth {
                0 => return Err(Failure::LocalOperation),
                depth if earlier_reads >= depth.into() => return Ok(Step::Blocked),
                _ => Operation::Read(rest(remote)),
            },
            // An earlier request may have to be sent again from the memory in question.
            Action::Invalidate(_) if index > 0 => return Ok(Step::Blocked),
            action => return self.execute_locally(shared, action),
        };

        let mut header = self.header(&shared.ports, operation, Psn::new(cursor as u32));
        let (len, next) = match operation {
            Operation::Read(_) => (0, packets.end),
            _ => {
                header.transport.solicited = last && request.solicited;
                header.transport.ack_request = last || cursor % ACK_INTERVAL == 0;
                (left.min(mtu), cursor + 1)
            }
        };
        let payload = buffer.start(&header, len);
        (shared.memory).gather(self.setup.pd, &request.payload, offset, payload)?;

        let requester = &mut self.requester;
        (requester.cursor, requester.sent) = (next, requester.sent.max(next));
        if matches!(requester.timer, Timer::Off) {
            requester.restart_timer(&self.attributes, shared.now);
        }
        Ok(Step::Built(header))
    }

    fn execute_locally(&mut self, shared: &mut Resources, action: Action) -> Result<Step, Failure> {
        match action {
            Action::Register(registration) => shared.memory.register(self.setup.pd, registration),
            Action::Invalidate(key) => shared.memory.invalidate(self.setup.pd, key),
            _ => return Err(Failure::LocalOperation),
        }
        .or(Err(Failure::MemoryManagement))?;
        if let Some(send) = self.queues.sends.get_mut(self.requester.index) {
            send.executed = true;
        }
        Ok(Step::Finished)
    }

    /// Completes the requests at the head of the queue that need nothing more.
    fn retire(&mut self, shared: &mut Resources) {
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

    fn fail_oldest(&mut self, shared: &mut Resources, failure: Failure) {
        self.queues.complete_send(&mut shared.cqs, Err(failure));
        self.fail(shared);
    }

    fn make_progress(&mut self, shared: &mut Resources, acknowledged: u64) {
        let requester = &mut self.requester;
        if acknowledged > requester.acknowledged {
            requester.acknowledged = acknowledged;
            requester.cursor = requester.cursor.max(acknowledged);
            requester.retries = self.attributes.retry_count;
            requester.rnr_retries = self.attributes.rnr_retry;
            requester.recovering = false;
            requester.restart_timer(&self.attributes, shared.now);
            self.retire(shared);
        }
    }

    /// Takes all packets before `sequence` as acknowledged. Only its data can acknowledge a read:
    /// if one is in the way then that data was lost, so this asks again and returns false.
    fn acknowledge_before(&mut self, shared: &mut Resources, sequence: u64) -> bool {
        let read = (self.queues.sends.iter())
            .take_while(|send| send.packets.start < sequence)
            .find(|send| is_read(send));
        self.make_progress(shared, read.map_or(sequence, |read| read.packets.start));
        let reached = self.requester.acknowledged == sequence;
        if !reached {
            self.recover(shared);
        }
        reached
    }

    /// Retries once for a gap, however many packets show it.
    fn recover(&mut self, shared: &mut Resources) {
        if !self.requester.recovering {
            self.retry(shared);
        }
    }

    fn retry(&mut self, shared: &mut Resources) {
        if let Some(retries) = self.requester.retries.checked_sub(1) {
            self.requester.retries = retries;
            self.requester.go_back();
        } else if self.attributes.migration == Migration::Armed {
            self.migrate();
        } else {
            self.fail_oldest(shared, Failure::RetriesExceeded);
        }
    }

    fn wait_for_receiver(&mut self, shared: &mut Resources, timer_code: u8) {
        let requester = &mut self.requester;
        if matches!(requester.timer, Timer::ReceiverNotReady(_)) {
            return;
        }
        match requester.rnr_retries {
            0 => return self.fail_oldest(shared, Failure::RnrRetriesExceeded),
            RNR_RETRY_FOREVER => {}
            _ => requester.rnr_retries -= 1,
        }
        requester.start_over(&self.attributes);
        requester.timer = Timer::ReceiverNotReady(shared.now + rnr_delay(timer_code));
    }

    pub(crate) fn expire_timer(&mut self, shared: &mut Resources) {
        if let Timer::Acknowledgement(_) = core::mem::take(&mut self.requester.timer) {
            self.retry(shared);
        }
    }

    pub(super) fn receive_acknowledgement(
        &mut self,
        shared: &mut Resources,
        psn: Psn,
        syndrome: Syndrome,
    ) {
        let Some(sequence) = self.requester.in_flight(psn) else {
            return;
        };
        if !self.acknowledge_before(shared, sequence + u64::from(syndrome == Syndrome::Ack)) {
            return;
        }
        let failure = match syndrome {
            Syndrome::Ack => return,
            Syndrome::ReceiverNotReady(code) => return self.wait_for_receiver(shared, code),
            Syndrome::Nak(Nak::Sequence) => return self.recover(shared),
            Syndrome::Nak(Nak::InvalidRequest) => Failure::RemoteInvalidRequest,
            Syndrome::Nak(Nak::RemoteAccess) => Failure::RemoteAccess,
            Syndrome::Nak(Nak::RemoteOperation) => Failure::RemoteOperation,
        };
        self.fail_oldest(shared, failure);
    }

    pub(super) fn receive_read_response(
        &mut self,
        shared: &mut Resources,
        packet: &Packet<'_>,
        part: Part,
    ) {
        let Some(sequence) = self.requester.in_flight(packet.header.transport.psn) else {
            return;
        };
        if self.acknowledge_before(shared, sequence) {
            match self.place_read_data(shared, sequence, packet.payload, part) {
                Ok(()) => self.make_progress(shared, sequence + 1),
                Err(failure) => self.fail_oldest(shared, failure),
            }
        }
    }

    fn place_read_data(
        &self,
        shared: &Resources,
        sequence: u64,
        data: &[u8],
        part: Part,
    ) -> Result<(), Failure> {
        let oldest = self.queues.sends.get(0).filter(|send| is_read(send));
        let read = oldest.ok_or(Failure::BadResponse)?;
        let Payload::Listed(buffers) = &read.request.payload else {
            return Err(Failure::LocalOperation);
        };
        let mtu = self.attributes.mtu_bytes();
        let offset = (sequence - read.packets.start) as usize * mtu;
        let left = buffers.bytes() - offset;
        if data.len() != left.min(mtu) || part.end.is_some() != (left <= mtu) {
            return Err(Failure::BadResponse);
        }
        shared.memory.scatter(self.setup.pd, buffers, offset, data)
    }
}

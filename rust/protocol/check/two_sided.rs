// SPDX-License-Identifier: GPL-2.0

//! The two-sided checks, `ping` and `stream`.
//!
//! Messages are generated and verified directly in the frames, piece by piece. A check therefore
//! stores no message, and needs the same memory for every message size.

use super::{pattern, verdict::CorruptionReport, Verdict};
use crate::{
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{Header, Kind, Record, Records, Writer},
        hello::{Hello, Mode},
        require, Side, Violation,
    },
};

#[derive(Clone, Copy, Default)]
struct Position {
    message: u64,
    offset: usize,
}

impl Position {
    /// Advances by `len` bytes. Returns whether that completes a message of `size` bytes.
    #[inline(always)]
    fn advance(&mut self, len: usize, size: usize) -> bool {
        self.offset += len;
        let ended = self.offset == size;
        if ended {
            (self.message, self.offset) = (self.message + 1, 0);
        }
        ended
    }
}

/// One end of a `ping` or `stream` check.
pub struct Check {
    side: Side,
    echoes: bool,
    count: u64,
    size: usize,
    sent: Position,
    received: Position,
    /// Messages below this number may be sent now.
    send_limit: u64,
    verdict: Option<Verdict>,
    /// The secondary has not yet sent its verdict to the primary.
    verdict_due: bool,
}

impl Check {
    /// Creates one side of the check that the primary's hello requests.
    pub fn new(side: Side, request: &Hello) -> Self {
        let echoes = request.mode == Mode::Ping;
        let count = match request.count {
            0 => u64::MAX,
            count => count,
        };
        Self {
            side,
            echoes,
            count,
            send_limit: match (side, echoes) {
                (Side::Secondary, _) => 0,
                (Side::Primary, true) => 1,
                (Side::Primary, false) => count,
            },
            size: request.size as usize,
            sent: Position::default(),
            received: Position::default(),
            verdict: None,
            verdict_due: false,
        }
    }

    /// Keeps a primary from sending its first message until [`Self::start`].
    pub fn hold(&mut self) {
        self.send_limit = 0;
    }

    /// Whether a primary waits for [`Self::start`].
    pub fn is_held(&self) -> bool {
        self.side == Side::Primary && self.send_limit == 0 && self.verdict.is_none()
    }

    /// Undoes [`Self::hold`].
    pub fn start(&mut self) {
        if self.is_held() {
            self.send_limit = if self.echoes { 1 } else { self.count };
        }
    }

    /// The result, once the check has ended.
    #[inline]
    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }

    /// Messages below this number may arrive now.
    #[inline]
    fn receive_limit(&self) -> u64 {
        match (self.side, self.echoes) {
            (Side::Secondary, _) => self.count,
            (Side::Primary, true) => self.sent.message,
            (Side::Primary, false) => 0,
        }
    }

    #[inline(always)]
    fn take_data(&mut self, record: Record<'_>, traffic: &mut Traffic) -> Result<(), Violation> {
        let Position { message, offset } = self.received;
        require(
            message < self.receive_limit(),
            "an unexpected message arrived",
        )?;
        let end = offset + record.bytes.len();
        require(
            end <= self.size && record.last == (end == self.size),
            "a message has the wrong length",
        )?;
        if let Err(corruption) = pattern::verify(message, offset, record.bytes) {
            self.conclude(Verdict::Corrupt(self.side, corruption));
        } else if self.received.advance(record.bytes.len(), self.size) {
            traffic.rx_messages += 1;
            traffic.rx_bytes += self.size as u64;
            self.send_limit += u64::from(self.echoes && self.send_limit < self.count);
        }
        Ok(())
    }

    fn conclude(&mut self, verdict: Verdict) {
        self.verdict = Some(verdict);
        self.verdict_due = self.side == Side::Secondary;
        if verdict != Verdict::Pass {
            self.send_limit = 0;
        }
    }
}

impl Payload for Check {
    #[inline(always)]
    fn demand(&self) -> Demand {
        if self.verdict_due || self.sent.message < self.send_limit {
            Demand::Ready
        } else {
            Demand::Idle
        }
    }

    #[inline(always)]
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        frame.header.sequence = self.sent.message.into();
        // A pass needs no record: the acknowledgement in the header shows it.
        if let (true, Some(Verdict::Corrupt(_, wrong))) =
            (core::mem::take(&mut self.verdict_due), self.verdict)
        {
            CorruptionReport::write(frame, wrong);
        }
        let (limit, first) = (self.send_limit, self.sent.message);
        while self.sent.message < limit {
            let Position { message, offset } = self.sent;
            let Some(bytes) = frame.record(Kind::Data, self.size - offset, usize::MAX) else {
                break;
            };
            pattern::fill(message, offset, bytes);
            self.sent.advance(bytes.len(), self.size);
        }
        traffic.tx_messages += self.sent.message - first;
        traffic.tx_bytes += (self.sent.message - first) * self.size as u64;
    }

    #[inline]
    fn acknowledge(&mut self, header: &mut Header) {
        header.acknowledged = self.received.message.into();
    }

    #[inline(always)]
    fn receive(
        &mut self,
        header: &Header,
        mut records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        // Ignores frames that the peer sent before it learnt of the corruption.
        if let Some(Verdict::Corrupt(..)) = self.verdict {
            return Ok(());
        }
        let acknowledged = header.acknowledged.get();
        require(
            acknowledged <= self.sent.message,
            "a message was acknowledged before it was sent",
        )?;
        let in_order = records.is_empty() || header.sequence.get() == self.received.message;
        require(in_order, "a frame has the wrong sequence number")?;
        while let Some(record) = records.take()? {
            match record.kind {
                Kind::Data => self.take_data(record, traffic)?,
                Kind::Corrupt => self.conclude(CorruptionReport::read(record.bytes, self.side)?),
                Kind::Grant | Kind::Alternate => {
                    return Err(Violation("a record does not belong to this mode"))
                }
            }
            if self.verdict.is_some() {
                return Ok(());
            }
        }
        let verified = match (self.side, self.echoes) {
            (Side::Primary, false) => acknowledged,
            _ => self.received.message,
        };
        if verified == self.count && self.verdict.is_none() {
            self.conclude(Verdict::Pass);
        }
        Ok(())
    }
}

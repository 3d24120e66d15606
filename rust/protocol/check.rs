// SPDX-License-Identifier: GPL-2.0

//! The checks `ping` and `stream`. Messages are made and verified in the frames, piece by piece, so a
//! check holds no message and needs the same memory at every size.

pub mod pattern;
pub mod transfer;

use crate::{
    check::pattern::Corruption,
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{Header, Kind, Record, Records, Writer},
        hello::{Hello, Mode},
        require, Side, Violation,
    },
};
use zerocopy::{
    little_endian::{U32, U64},
    FromBytes, IntoBytes,
};

/// How a check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every message was verified.
    Pass,
    /// That side received a wrong byte.
    Corrupt(Side, Corruption),
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub(crate) struct Report {
    message: U64,
    offset: U32,
    expected: u8,
    found: u8,
}

impl Report {
    pub(crate) fn write(frame: &mut Writer<'_>, wrong: Corruption) {
        let report = Self {
            message: wrong.message.into(),
            offset: wrong.offset.into(),
            expected: wrong.expected,
            found: wrong.found,
        };
        frame.put(Kind::Corrupt, report.as_bytes());
    }

    /// `reader` is the end that received it.
    pub(crate) fn read(bytes: &[u8], reader: Side) -> Result<Verdict, Violation> {
        let report = Self::read_from_bytes(bytes)
            .ok()
            .filter(|_| reader == Side::Primary);
        let report = report.ok_or(Violation("a report of corruption is malformed"))?;
        let corruption = Corruption {
            message: report.message.get(),
            offset: report.offset.get(),
            expected: report.expected,
            found: report.found,
        };
        Ok(Verdict::Corrupt(Side::Secondary, corruption))
    }
}

#[derive(Clone, Copy, Default)]
struct Place {
    message: u64,
    offset: usize,
}

impl Place {
    /// Moves on by `len` bytes, and says whether that ends a message of `size`.
    #[inline]
    fn advance(&mut self, len: usize, size: usize) -> bool {
        self.offset += len;
        let ended = self.offset == size;
        if ended {
            (self.message, self.offset) = (self.message + 1, 0);
        }
        ended
    }
}

/// One end of a check.
pub struct Check {
    side: Side,
    echoes: bool,
    count: u64,
    size: usize,
    sent: Place,
    received: Place,
    /// Messages below this number may be sent now.
    send_limit: u64,
    verdict: Option<Verdict>,
    /// The secondary has yet to tell the primary its verdict.
    verdict_due: bool,
}

impl Check {
    /// The check that the primary's hello asks for.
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
            sent: Place::default(),
            received: Place::default(),
            verdict: None,
            verdict_due: false,
        }
    }

    /// How it ended, once it has.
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
        let Place { message, offset } = self.received;
        require(
            message < self.receive_limit(),
            "a message came that was not asked for",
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
        // A pass is told by the acknowledgement in the header.
        if let (true, Some(Verdict::Corrupt(_, wrong))) =
            (core::mem::take(&mut self.verdict_due), self.verdict)
        {
            Report::write(frame, wrong);
        }
        let (limit, first) = (self.send_limit, self.sent.message);
        while self.sent.message < limit {
            let Place { message, offset } = self.sent;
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
        // Frames that the peer sent before it heard of the corruption.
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
                Kind::Corrupt => self.conclude(Report::read(record.bytes, self.side)?),
                Kind::End => return Err(Violation("an end mark came during a check")),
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

// SPDX-License-Identifier: GPL-2.0

//! The one-sided checks, `read` and `write`.
//!
//! Messages pass through the slots of a memory region on the secondary. The producer puts messages
//! into slots, and the consumer verifies them. The primary is the producer in `write` and the
//! consumer in `read`. Frames carry only two counts: messages produced in `sequence`, and messages
//! consumed in `acknowledged`.

use super::{pattern::Corruption, verdict::CorruptionReport, Verdict};
use crate::{
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{padded, Header, Kind, Records, Writer},
        hello::{Hello, Mode},
        require, Side, Violation, MAX_MESSAGE,
    },
};

const MAX_SLOTS: usize = 64;

/// The region's address, remote key and length, as the `rdma` crate encodes them.
pub type Grant = [u8; 16];

/// One end of a one-sided check. It only keeps count; the caller moves and verifies the bytes.
pub struct Transfer {
    side: Side,
    produces: bool,
    count: u64,
    size: usize,
    /// The number of slots, a power of two.
    slots: u64,
    produced: u64,
    consumed: u64,
    /// The value of [`Self::own_count`] that was last sent to the peer.
    reported: u64,
    grant: Option<Grant>,
    grant_due: bool,
    verdict: Option<Verdict>,
    verdict_due: bool,
}

impl Transfer {
    /// Creates one side of the check that the primary's hello requests.
    pub fn new(side: Side, request: &Hello) -> Self {
        let size = request.size as usize;
        let stride = padded(size).next_power_of_two();
        Self {
            side,
            produces: (request.mode == Mode::Write) == (side == Side::Primary),
            count: if request.count == 0 {
                u64::MAX
            } else {
                request.count
            },
            size,
            slots: (MAX_MESSAGE >> stride.trailing_zeros()).clamp(1, MAX_SLOTS) as u64,
            produced: 0,
            consumed: 0,
            reported: 0,
            grant: None,
            grant_due: false,
            verdict: None,
            verdict_due: false,
        }
    }

    /// Whether this end is the producer.
    pub fn produces(&self) -> bool {
        self.produces
    }

    /// The size of each message.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size of the region: 1 to [`MAX_MESSAGE`] bytes.
    pub fn region_size(&self) -> usize {
        (self.slots as usize * padded(self.size)).max(1)
    }

    /// The offset of `message`'s slot in the region.
    #[inline]
    pub fn offset(&self, message: u64) -> usize {
        (message & (self.slots - 1)) as usize * padded(self.size)
    }

    /// On the secondary: records the exposed region, and queues it for sending to the primary.
    pub fn set_grant(&mut self, grant: Grant) {
        (self.grant, self.grant_due) = (Some(grant), true);
    }

    /// The region, once the secondary has exposed it or the primary has received it.
    pub fn grant(&self) -> Option<Grant> {
        self.grant
    }

    /// The messages that this end may now produce or verify. [`Self::finish`] removes the first.
    #[inline]
    pub fn pending(&self) -> core::ops::Range<u64> {
        match (self.grant, self.verdict, self.produces) {
            (Some(_), None, true) => self.produced..self.slot_limit(),
            (Some(_), None, false) => self.consumed..self.produced,
            _ => 0..0,
        }
    }

    /// Messages below this number have a slot.
    fn slot_limit(&self) -> u64 {
        self.count.min(self.consumed.saturating_add(self.slots))
    }

    /// Counts the first pending message as done. A producer has put it in its slot or posted the
    /// WRITE; a consumer has verified it.
    pub fn finish(&mut self, traffic: &mut Traffic) {
        let (own, messages, bytes) = match self.produces {
            true => (
                &mut self.produced,
                &mut traffic.tx_messages,
                &mut traffic.tx_bytes,
            ),
            false => (
                &mut self.consumed,
                &mut traffic.rx_messages,
                &mut traffic.rx_bytes,
            ),
        };
        *own += 1;
        *messages += 1;
        *bytes += self.size as u64;
        self.pass_if_done();
    }

    /// Records that this end found a wrong byte.
    pub fn fail(&mut self, corruption: Corruption) {
        if self.verdict.is_none() {
            self.verdict = Some(Verdict::Corrupt(self.side, corruption));
            self.verdict_due = self.side == Side::Secondary;
        }
    }

    /// The result, once the check has ended.
    #[inline]
    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }

    fn pass_if_done(&mut self) {
        if self.consumed == self.count {
            self.verdict.get_or_insert(Verdict::Pass);
        }
    }

    fn own_count(&self) -> u64 {
        if self.produces {
            self.produced
        } else {
            self.consumed
        }
    }

    fn take_records(&mut self, mut records: Records<'_>) -> Result<(), Violation> {
        while let Some(record) = records.take()? {
            match (record.kind, self.side, self.grant, record.bytes.try_into()) {
                (Kind::Grant, Side::Primary, None, Ok(grant)) => self.grant = Some(grant),
                (Kind::Corrupt, ..) => {
                    self.verdict = Some(CorruptionReport::read(record.bytes, self.side)?)
                }
                _ => return Err(Violation("a record does not belong to this mode")),
            }
        }
        Ok(())
    }
}

impl Payload for Transfer {
    #[inline]
    fn demand(&self) -> Demand {
        let (unreported, must_wait) = (self.own_count() - self.reported, self.pending().is_empty());
        if self.grant_due
            || self.verdict_due
            || 2 * unreported >= self.slots
            || (unreported != 0 && must_wait)
        {
            Demand::Ready
        } else if self.produces && must_wait && self.grant.is_some() && self.produced < self.count {
            Demand::Blocked
        } else {
            Demand::Idle
        }
    }

    fn fill(&mut self, frame: &mut Writer<'_>, _traffic: &mut Traffic) {
        if let (true, Some(grant)) = (core::mem::take(&mut self.grant_due), &self.grant) {
            frame.put(Kind::Grant, grant);
        }
        if let (true, Some(Verdict::Corrupt(_, wrong))) =
            (core::mem::take(&mut self.verdict_due), self.verdict)
        {
            CorruptionReport::write(frame, wrong);
        }
    }

    fn acknowledge(&mut self, header: &mut Header) {
        self.reported = self.own_count();
        match self.produces {
            true => header.sequence = self.reported.into(),
            false => header.acknowledged = self.reported.into(),
        }
    }

    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        _traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.take_records(records)?;
        if self.produces {
            let consumed = header.acknowledged.get();
            require(
                (self.consumed..=self.reported).contains(&consumed),
                "a message was acknowledged before it was sent",
            )?;
            self.consumed = consumed;
            self.pass_if_done();
        } else {
            let produced = header.sequence.get();
            require(
                (self.produced..=self.slot_limit()).contains(&produced),
                "a frame has the wrong sequence number",
            )?;
            self.produced = produced;
        }
        Ok(())
    }
}

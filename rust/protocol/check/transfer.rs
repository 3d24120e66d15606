// SPDX-License-Identifier: GPL-2.0

//! The checks `read` and `write`. Messages pass through slots of a region on the secondary, and frames
//! only say how far each end is: the producer in `sequence`, and the consumer in `acknowledged`.

use crate::{
    check::{pattern::Corruption, Report, Verdict},
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{padded, Header, Kind, Records, Writer},
        hello::{Hello, Mode},
        require, Side, Violation, MAX_MESSAGE,
    },
};

const MOST_SLOTS: usize = 64;

/// The region's address, key and length, as the RDMA library writes them.
pub type Grant = [u8; 16];

/// One end of a one-sided check. Its user moves the bytes.
pub struct Transfer {
    side: Side,
    produces: bool,
    count: u64,
    size: usize,
    /// A power of two.
    slots: u64,
    produced: u64,
    consumed: u64,
    /// Our own count, as the peer knows it.
    told: u64,
    grant: Option<Grant>,
    grant_due: bool,
    verdict: Option<Verdict>,
    verdict_due: bool,
}

impl Transfer {
    /// The check that the primary's hello asks for.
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
            slots: (MAX_MESSAGE >> stride.trailing_zeros()).clamp(1, MOST_SLOTS) as u64,
            produced: 0,
            consumed: 0,
            told: 0,
            grant: None,
            grant_due: false,
            verdict: None,
            verdict_due: false,
        }
    }

    /// Whether this end makes the messages.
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

    /// Where in the region `message` lies.
    #[inline]
    pub fn offset(&self, message: u64) -> usize {
        (message & (self.slots - 1)) as usize * padded(self.size)
    }

    /// On the secondary: names the region to the primary.
    pub fn set_grant(&mut self, grant: Grant) {
        (self.grant, self.grant_due) = (Some(grant), true);
    }

    /// The region, once it has been named.
    pub fn grant(&self) -> Option<Grant> {
        self.grant
    }

    /// The messages that this end may now make, or verify. [`Self::finish`] removes the first.
    #[inline]
    pub fn pending(&self) -> core::ops::Range<u64> {
        match (self.grant, self.verdict, self.produces) {
            (Some(_), None, true) => self.produced..self.room(),
            (Some(_), None, false) => self.consumed..self.produced,
            _ => 0..0,
        }
    }

    /// Messages below this number have a slot.
    fn room(&self) -> u64 {
        self.count.min(self.consumed.saturating_add(self.slots))
    }

    /// The first pending message is in its slot, or on its way there, or has been verified.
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

    /// This end has found a wrong byte.
    pub fn fail(&mut self, corruption: Corruption) {
        if self.verdict.is_none() {
            self.verdict = Some(Verdict::Corrupt(self.side, corruption));
            self.verdict_due = self.side == Side::Secondary;
        }
    }

    /// How it ended, once it has.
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
                (Kind::Corrupt, ..) => self.verdict = Some(Report::read(record.bytes, self.side)?),
                _ => return Err(Violation("a record does not belong to this mode")),
            }
        }
        Ok(())
    }
}

impl Payload for Transfer {
    #[inline]
    fn demand(&self) -> Demand {
        let (untold, is_stuck) = (self.own_count() - self.told, self.pending().is_empty());
        if self.grant_due
            || self.verdict_due
            || 2 * untold >= self.slots
            || (untold != 0 && is_stuck)
        {
            Demand::Ready
        } else if self.produces && is_stuck && self.grant.is_some() && self.produced < self.count {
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
            Report::write(frame, wrong);
        }
    }

    fn acknowledge(&mut self, header: &mut Header) {
        self.told = self.own_count();
        match self.produces {
            true => header.sequence = self.told.into(),
            false => header.acknowledged = self.told.into(),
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
                (self.consumed..=self.told).contains(&consumed),
                "a message was acknowledged before it was sent",
            )?;
            self.consumed = consumed;
            self.pass_if_done();
        } else {
            let produced = header.sequence.get();
            require(
                (self.produced..=self.room()).contains(&produced),
                "a frame has the wrong sequence number",
            )?;
            self.produced = produced;
        }
        Ok(())
    }
}

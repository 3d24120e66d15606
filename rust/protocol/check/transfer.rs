// SPDX-License-Identifier: GPL-2.0

//! The one-sided checks, `read` and `write`.
//!
//! Messages pass through the slots of memory regions on the secondary. The producer puts messages
//! into slots, and the consumer verifies them. The primary is the producer in `write` and the
//! consumer in `read`. Frames carry only two counts: messages produced in `sequence`, and messages
//! consumed in `acknowledged`.

use super::{pattern::Corruption, verdict::CorruptionReport, Verdict};
use crate::{
    flow::{Demand, Payload, Traffic},
    wire::{
        frame::{Header, Kind, Records, Writer, RECORD_HEADER},
        hello::{Hello, Mode},
        layout::Layout,
        require, Side, Violation,
    },
};
use core::borrow::BorrowMut;

/// A region's address, remote key and length, as the `rdma` crate encodes them.
pub type Grant = [u8; 16];

/// One end of a one-sided check. It only keeps count; the caller moves and verifies the bytes.
///
/// `G` stores a [`Grant`] for each region.
pub struct Transfer<G> {
    side: Side,
    produces: bool,
    count: u64,
    layout: Layout,
    regions: usize,
    produced: u64,
    consumed: u64,
    /// The value of [`Self::own_count`] that was last sent to the peer.
    reported: u64,
    grants: G,
    /// How many regions the secondary has exposed, or the primary has learnt of.
    granted: usize,
    /// How many of those the secondary has yet to send.
    grants_due: usize,
    verdict: Option<Verdict>,
    verdict_due: bool,
}

impl<G: BorrowMut<[Grant]>> Transfer<G> {
    /// Creates one side of the check that the primary's hello requests, with as many regions as
    /// `grants` has room for.
    pub fn new(side: Side, request: &Hello, grants: G) -> Self {
        Self {
            side,
            produces: (request.mode == Mode::Write) == (side == Side::Primary),
            count: if request.count == 0 {
                u64::MAX
            } else {
                request.count
            },
            layout: Layout::new(request.size),
            regions: grants.borrow().len(),
            produced: 0,
            consumed: 0,
            reported: 0,
            grants,
            granted: 0,
            grants_due: 0,
            verdict: None,
            verdict_due: false,
        }
    }

    /// Before the first frame: keeps only the regions for `depth`, the lower of the two hellos'.
    pub fn agree_on(&mut self, depth: u16) {
        self.regions = self.regions.min(self.layout.regions(self.count, depth));
    }

    /// Whether this end is the producer.
    pub fn produces(&self) -> bool {
        self.produces
    }

    /// The size of each message.
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The number of the region with `message`'s slot, and the slot's offset in it.
    #[inline]
    pub fn locate(&self, message: u64) -> (usize, usize) {
        self.layout.locate(message, self.regions)
    }

    /// The number of the first region that has no grant yet.
    #[inline]
    pub fn ungranted(&self) -> Option<usize> {
        (self.granted < self.regions).then_some(self.granted)
    }

    /// Records the grant of the region [`Self::ungranted`]. A secondary queues it for sending.
    pub fn add_grant(&mut self, grant: Grant) {
        if let Some(region) = self.ungranted() {
            self.grants.borrow_mut()[region] = grant;
            self.granted += 1;
            self.grants_due += usize::from(self.side == Side::Secondary);
        }
    }

    /// The grant of a region that [`Self::locate`] has named.
    #[inline]
    pub fn grant(&self, region: usize) -> Grant {
        let grant = self.grants.borrow().get(region);
        grant.copied().unwrap_or_default()
    }

    /// The messages that this end may now produce or verify. [`Self::finish`] removes the first.
    #[inline]
    pub fn pending(&self) -> core::ops::Range<u64> {
        match (self.ungranted(), self.verdict, self.produces) {
            (None, None, true) => self.produced..self.slot_limit(),
            (None, None, false) => self.consumed..self.produced,
            _ => 0..0,
        }
    }

    /// The number of slots in all regions.
    fn slots(&self) -> u64 {
        (self.layout.slots() * self.regions) as u64
    }

    /// Messages below this number have a slot.
    fn slot_limit(&self) -> u64 {
        self.count.min(self.consumed.saturating_add(self.slots()))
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
        *bytes += self.layout.size() as u64;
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
            match (
                record.kind,
                self.side,
                self.ungranted(),
                record.bytes.try_into(),
            ) {
                (Kind::Grant, Side::Primary, Some(_), Ok(grant)) => self.add_grant(grant),
                (Kind::Corrupt, ..) => {
                    self.verdict = Some(CorruptionReport::read(record.bytes, self.side)?)
                }
                _ => return Err(Violation("a record does not belong to this mode")),
            }
        }
        Ok(())
    }
}

impl<G: BorrowMut<[Grant]>> Payload for Transfer<G> {
    #[inline]
    fn demand(&self) -> Demand {
        let (unreported, must_wait) = (self.own_count() - self.reported, self.pending().is_empty());
        if self.grants_due != 0
            || self.verdict_due
            || 2 * unreported >= self.slots()
            // A report for each region keeps a deep check's work even.
            || unreported >= self.layout.slots() as u64
            || (unreported != 0 && must_wait)
        {
            Demand::Ready
        } else if self.produces
            && must_wait
            && self.ungranted().is_none()
            && self.produced < self.count
        {
            Demand::Blocked
        } else {
            Demand::Idle
        }
    }

    fn fill(&mut self, frame: &mut Writer<'_>, _traffic: &mut Traffic) {
        if let (true, Some(Verdict::Corrupt(_, wrong))) =
            (core::mem::take(&mut self.verdict_due), self.verdict)
        {
            CorruptionReport::write(frame, wrong);
        }
        while self.grants_due != 0 && frame.space().len() >= RECORD_HEADER + size_of::<Grant>() {
            frame.put(Kind::Grant, &self.grant(self.granted - self.grants_due));
            self.grants_due -= 1;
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

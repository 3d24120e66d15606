// SPDX-License-Identifier: GPL-2.0

//! One end's credits, and the choice of the next frame.

use super::{Demand, Payload, Traffic};
use crate::wire::{
    frame::{self, Header, Kind, Records, Writer, ALTERNATE, FREE},
    hello::Hello,
    require, Violation,
};
use zerocopy::{FromBytes, IntoBytes};

/// The number of receives to post in addition to the window, for [`FREE`] frames.
pub const FREE_FRAMES: usize = 2;

/// With a large window, credits go back only when the peer is down to this many. They keep it busy
/// meanwhile. A much larger window is for a long path, so about half of it goes back at a time.
const RESERVE: u16 = 9;

/// An alternate path: the primary's GID, and then the secondary's.
pub type Alternate = [[u8; 16]; 2];

/// The longest frame sent on a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LongestFrame {
    /// The frame's length.
    pub len: usize,
    /// The length of a shorter frame that is known to have arrived, or 0.
    pub longest_arrived: usize,
    /// Whether a frame has come from the peer since this frame was sent.
    pub is_peer_heard: bool,
    /// [`Link::credits_spent`] just after this frame was sent. Once that many credits have been
    /// returned, the frame has arrived.
    credit: u64,
}

/// The flow-control state of one end of a connection.
pub struct Link {
    window: u16,
    peer_window: u16,
    frame_size: usize,
    /// The credits that this end may still spend.
    credits: u16,
    /// The total of credits that the peer has returned.
    returned: u64,
    longest: LongestFrame,
    /// The credits to return in the next frame.
    owed: u16,
    /// Owing this many makes a frame due.
    most_owed: u16,
    heartbeat_due: bool,
    stalled: bool,
    /// The frame that [`Self::is_due`] has announced costs a credit.
    spends_credit: bool,
    offer_due: Option<Alternate>,
    peer_offer: Option<Alternate>,
    /// The connection's counters.
    pub traffic: Traffic,
}

impl Link {
    /// Creates the state for a new connection from the two hellos.
    pub fn new(ours: &Hello, theirs: &Hello) -> Self {
        let half = ours.window.div_ceil(2);
        Self {
            window: ours.window,
            peer_window: theirs.window,
            frame_size: ours.frame_size.min(theirs.frame_size) as usize,
            credits: theirs.window,
            returned: 0,
            longest: LongestFrame::default(),
            owed: 0,
            most_owed: (ours.window.saturating_sub(RESERVE)).clamp(half, half + RESERVE),
            heartbeat_due: false,
            stalled: false,
            spends_credit: false,
            offer_due: None,
            peer_offer: None,
            traffic: Traffic::default(),
        }
    }

    /// The largest frame that both ends can handle.
    pub fn frame_size(&self) -> usize {
        self.frame_size
    }

    /// Whether this end may send a frame that costs a credit.
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.credits != 0
    }

    /// How many of the frames sent so far cost a credit.
    pub fn credits_spent(&self) -> u64 {
        self.returned + u64::from(self.peer_window - self.credits)
    }

    /// How many credits have come back. The peer has received at least that many frames.
    pub fn credits_returned(&self) -> u64 {
        self.returned
    }

    /// The longest frame sent, unless it is known to have arrived. This helps to diagnose a path
    /// that drops only large packets.
    pub fn longest_in_doubt(&self) -> Option<LongestFrame> {
        (self.returned < self.longest.credit).then_some(self.longest)
    }

    #[cold]
    fn note_longest(&mut self, len: usize) {
        let before = self.longest_in_doubt();
        self.longest = LongestFrame {
            len,
            longest_arrived: before.map_or(self.longest.len, |it| it.longest_arrived),
            is_peer_heard: false,
            credit: self.credits_spent(),
        };
    }

    /// Requests a heartbeat: a frame becomes due even if the payload has nothing to send.
    pub fn beat(&mut self) {
        self.heartbeat_due = true;
    }

    /// Asks the peer to load `alternate`. The request goes in the next frame that costs a credit.
    pub fn offer(&mut self, alternate: Alternate) {
        self.offer_due = Some(alternate);
        self.beat();
    }

    /// Removes and returns the alternate path that the peer last offered.
    pub fn take_offer(&mut self) -> Option<Alternate> {
        self.peer_offer.take()
    }

    #[cold]
    fn read_offer(&mut self, records: &mut Records<'_>) -> Result<(), Violation> {
        let record = records
            .take()?
            .filter(|record| record.kind == Kind::Alternate);
        self.peer_offer = record.and_then(|record| Alternate::read_from_bytes(record.bytes).ok());
        require(
            self.peer_offer.is_some() && records.is_empty(),
            "an alternate path is malformed",
        )
    }

    /// Handles a received frame. The caller must repost the frame's receive before it sends the
    /// next frame, which returns the credit.
    #[inline(always)]
    pub fn receive(
        &mut self,
        frame: &[u8],
        payload: &mut impl Payload,
    ) -> Result<Header, Violation> {
        let (header, mut records) = frame::parse(frame)?;
        let returned = header.credits.get();
        require(
            returned <= self.peer_window - self.credits,
            "more credits came back than were spent",
        )?;
        if header.flags.get() & FREE != 0 {
            let justified = records.is_empty() && returned >= self.peer_window.div_ceil(2);
            require(justified, "a frame that needs a credit spent none")?;
        } else {
            require(
                self.owed < self.window,
                "the peer sent more frames than it had credits",
            )?;
            self.owed += 1;
        }
        self.credits += returned;
        self.returned += u64::from(returned);
        self.longest.is_peer_heard = true;
        if header.flags.get() & ALTERNATE != 0 {
            self.read_offer(&mut records)?;
        }
        payload.receive(&header, records, &mut self.traffic)?;
        Ok(header)
    }

    /// Whether a frame is due. After every event, call this and [`Self::write`] until it returns
    /// `false`.
    #[inline(always)]
    pub fn is_due(&mut self, payload: &impl Payload) -> bool {
        match payload.demand() {
            Demand::Ready if self.credits != 0 => {
                (self.stalled, self.spends_credit) = (false, true);
                return true;
            }
            Demand::Idle => self.stalled = false,
            _ => {
                self.traffic.credit_stalls +=
                    u64::from(!core::mem::replace(&mut self.stalled, true))
            }
        }
        self.spends_credit = self.heartbeat_due && self.credits != 0;
        self.spends_credit || self.owed >= self.most_owed
    }

    /// Builds the frame that [`Self::is_due`] has just announced in `buffer`, which must have room for a header and a control
    /// record. Returns the frame's header and length. The caller must then send the frame.
    #[inline(always)]
    pub fn write(
        &mut self,
        buffer: &mut [u8],
        payload: &mut impl Payload,
    ) -> Option<(Header, usize)> {
        let size = buffer.len().min(self.frame_size);
        let mut frame = Writer::new(&mut buffer[..size])?;
        if core::mem::take(&mut self.spends_credit) {
            self.credits -= 1;
            self.heartbeat_due = false;
            match &self.offer_due {
                None => payload.fill(&mut frame, &mut self.traffic),
                Some(alternate) => {
                    frame.header.flags = ALTERNATE.into();
                    frame.put(Kind::Alternate, alternate.as_bytes());
                    self.offer_due = None;
                }
            }
        } else {
            frame.header.flags = FREE.into();
            // This frame serves as a heartbeat, but cannot carry an offer.
            self.heartbeat_due = self.offer_due.is_some();
        }
        frame.header.credits = core::mem::take(&mut self.owed).into();
        payload.acknowledge(&mut frame.header);
        let (header, len) = frame.finish();
        if len > self.longest.len {
            self.note_longest(len);
        }
        Some((header, len))
    }
}

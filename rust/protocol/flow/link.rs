// SPDX-License-Identifier: GPL-2.0

//! Credits: what keeps a sender from outrunning the peer's posted receives.
//!
//! A frame spends one credit, and any frame can return some. A receiver deals with each frame at once,
//! so credits always come back. With nothing to say, or no credit to say it, it returns them in a
//! [`FREE`] frame once it owes half its window. So at most [`FREE_FRAMES`] of those are under way.

use crate::wire::{
    frame::{self, Header, Kind, Records, Writer, ALTERNATE, FREE},
    hello::Hello,
    require, Violation,
};
use zerocopy::{FromBytes, IntoBytes};

/// Receives to post beyond the window.
pub const FREE_FRAMES: usize = 2;

/// An alternate path: the primary's GID, and then the secondary's.
pub type Alternate = [[u8; 16]; 2];

/// What has crossed one connection. Bytes are payload only, and a replayed message counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Traffic {
    pub tx_messages: u64,
    pub tx_bytes: u64,
    pub rx_messages: u64,
    pub rx_bytes: u64,
    /// How often sending had to stop because the peer had no room.
    pub credit_stalls: u64,
}

/// Whether a payload has a frame to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// It has nothing to say.
    Idle,
    /// It has messages for which the peer has no room.
    Blocked,
    /// It wants a frame.
    Ready,
}

/// What uses a link.
pub trait Payload {
    /// Whether it wants a frame.
    fn demand(&self) -> Demand;

    /// Adds records to a frame that has spent a credit, and sets its sequence number.
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic);

    /// Puts what it has received into the header of any frame, after [`Self::fill`].
    fn acknowledge(&mut self, header: &mut Header);

    /// Takes in a frame.
    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation>;
}

/// The longest frame that an end has sent, while no returned credit shows that it has arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LongestFrame {
    /// Its length.
    pub len: usize,
    /// The length of an earlier frame that is known to have arrived, or 0.
    pub longest_arrived: usize,
    /// Whether the peer has sent a frame since.
    pub is_peer_heard: bool,
    /// [`Link::credits_spent`] with this frame's.
    credit: u64,
}

/// One end of one connection.
pub struct Link {
    window: u16,
    peer_window: u16,
    frame_size: usize,
    credits: u16,
    returned: u64,
    longest: LongestFrame,
    owed: u16,
    heartbeat_due: bool,
    stalled: bool,
    offer_due: Option<Alternate>,
    offered: Option<Alternate>,
    /// What has crossed so far.
    pub traffic: Traffic,
}

impl Link {
    /// Starts from our hello and the peer's.
    pub fn new(ours: &Hello, theirs: &Hello) -> Self {
        Self {
            window: ours.window,
            peer_window: theirs.window,
            frame_size: ours.frame_size.min(theirs.frame_size) as usize,
            credits: theirs.window,
            returned: 0,
            longest: LongestFrame::default(),
            owed: 0,
            heartbeat_due: false,
            stalled: false,
            offer_due: None,
            offered: None,
            traffic: Traffic::default(),
        }
    }

    /// The largest frame that both ends can handle.
    pub fn frame_size(&self) -> usize {
        self.frame_size
    }

    /// How many frames have spent a credit.
    pub fn credits_spent(&self) -> u64 {
        self.returned + u64::from(self.peer_window - self.credits)
    }

    /// How many of those the peer is known to have received.
    pub fn credits_returned(&self) -> u64 {
        self.returned
    }

    /// The longest frame so far, unless it is known to have arrived. A path that loses only large
    /// packets shows here.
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

    /// Makes a frame due even if there is nothing to say.
    pub fn beat(&mut self) {
        self.heartbeat_due = true;
    }

    /// Asks the peer to load `alternate`, in the next frame that has a credit.
    pub fn offer(&mut self, alternate: Alternate) {
        self.offer_due = Some(alternate);
        self.beat();
    }

    /// The peer's latest offer, once.
    pub fn take_offer(&mut self) -> Option<Alternate> {
        self.offered.take()
    }

    #[cold]
    fn read_offer(&mut self, records: &mut Records<'_>) -> Result<(), Violation> {
        let record = records
            .take()?
            .filter(|record| record.kind == Kind::Alternate);
        self.offered = record.and_then(|record| Alternate::read_from_bytes(record.bytes).ok());
        require(
            self.offered.is_some() && records.is_empty(),
            "an alternate path is malformed",
        )
    }

    /// Takes in a frame. Its receive must be reposted before the next frame is sent.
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

    /// Whether [`Self::write`] is to be called. Ask after every event, until it says no.
    #[inline]
    pub fn is_due(&mut self, payload: &impl Payload) -> bool {
        let demand = payload.demand();
        let stalled = demand == Demand::Blocked || (demand == Demand::Ready && self.credits == 0);
        self.traffic.credit_stalls += u64::from(stalled && !self.stalled);
        self.stalled = stalled;
        self.spends_credit(demand) || self.owed >= self.window.div_ceil(2)
    }

    #[inline]
    fn spends_credit(&self, demand: Demand) -> bool {
        self.credits != 0 && (demand == Demand::Ready || self.heartbeat_due)
    }

    /// Builds the frame that is due in `buffer`, which has room for a header and any short record. It
    /// gives the frame's header and length, and the frame must then be sent.
    #[inline(always)]
    pub fn write(
        &mut self,
        buffer: &mut [u8],
        payload: &mut impl Payload,
    ) -> Option<(Header, usize)> {
        let size = buffer.len().min(self.frame_size);
        let mut frame = Writer::new(&mut buffer[..size])?;
        if self.spends_credit(payload.demand()) {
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

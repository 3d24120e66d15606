// SPDX-License-Identifier: GPL-2.0

//! The sockets' connections: pairs of [`stream`](crate::stream)s that behave as TCP does.
//!
//! A client opens a stream with a *request*. The server's node opens one with the *answer*, or stops
//! the request to refuse it. A clean end is TCP's FIN, and an abort or a stop is its RST.
//!
//! [`Connections`] holds those of one channel. [`Claim`] has the rules for ports, which all channels
//! share. Nothing here waits: the caller does, and its [`Owner`] wakes it.

mod buffer;
mod calls;
mod claim;
mod connection;
mod inbox;
mod label;
mod outbox;
mod owner;
mod switch;
mod table;

pub use calls::ShortRead;
pub use claim::Claim;
pub use connection::{Connection, State};
pub use label::{address_of, name_of, Kind, Request};
pub use owner::{Error, Events, Owner, Urgency, LARGE_PAGE, PAGE};
pub use table::Id;

use crate::{
    flow::{Demand, Payload, Traffic},
    stream::{Carrier, Config, Gather, Memory, Streams},
    wire::{
        frame::{Header, Records, Writer},
        seal::Seals,
        Violation,
    },
};
use switch::Switch;

/// The most connections that a channel carries at once.
pub const MAX_PER_CHANNEL: usize = 16384;
/// The most connections of one node, including those that have ended but are not closed.
pub const MAX_PER_NODE: usize = 65536;
/// Each direction's buffer, until the [`Owner`] allows more.
pub const MIN_BUFFER: usize = 16 << 10;
/// The largest buffer that `SO_SNDBUF` or `SO_RCVBUF` can ask for.
pub const MAX_BUFFER: usize = 2 << 20;

const CONFIG: Config = Config {
    // A server's slot is free a little later than its client's, so there are some to spare.
    streams: (MAX_PER_CHANNEL + 1024) as u16,
    window: MIN_BUFFER as u64,
    quantum: 32 << 10,
    // Only the windows limit a sender. A shared limit would let stopped readers hold up the others.
    room: 1 << 30,
};

/// The connections of one end of a channel.
pub struct Connections<M: Memory, O: Owner> {
    /// `None` once the channel is closed.
    streams: Option<Streams<M>>,
    switch: Switch<M, O>,
}

impl<M: Memory, O: Owner> Connections<M, O> {
    /// Allocates the tables, or returns `None`.
    pub fn new() -> Option<Self> {
        Some(Self {
            streams: Some(Streams::new(CONFIG)?),
            switch: Switch::new()?,
        })
    }

    /// For the channel's connection. Only `self` may open, write, end or stop streams.
    #[inline]
    pub fn streams(&mut self) -> Option<&mut Streams<M>> {
        self.streams.as_mut()
    }

    /// The connection `id`, until it is [released](Self::release) and has ended.
    #[inline]
    pub fn get(&self, id: Id) -> Option<&Connection<O>> {
        self.switch.table.get(id)
    }

    /// Every ID that a connection may have now.
    pub fn ids(&self) -> impl Iterator<Item = Id> + 'static {
        self.switch.table.ids()
    }

    /// How many connections still need the channel.
    pub fn active(&self) -> usize {
        self.switch.counts.active
    }

    /// How many of those a program has closed.
    pub fn orphans(&self) -> usize {
        self.switch.counts.orphans
    }

    /// How many of those have data or an end that the peer has not acknowledged.
    pub fn undelivered(&self) -> usize {
        self.switch.counts.undelivered
    }

    /// Whether a connection has a `TCP_USER_TIMEOUT`, so that [`Self::tick`] is urgent.
    pub fn has_timeouts(&self) -> bool {
        self.switch.counts.timed != 0
    }

    /// Starts again without a peer. Connections fail with `error`, but what has arrived stays
    /// readable. After [`Error::Reset`], unanswered requests go to the next peer instead.
    pub fn reset(&mut self, error: Error) {
        self.streams.iter_mut().for_each(Streams::reset);
        self.switch.clear_routes();
        for id in self.ids() {
            let asks_again = self.change(id, |it| {
                if !(it.is_asking() && error == Error::Reset) {
                    it.fail(error);
                }
                it.lose_streams();
                it.is_asking()
            });
            if asks_again == Some(true) && self.send_request(id).is_none() {
                self.abort(id, Some(error));
            }
        }
    }

    /// Fails all connections with `error`, for good. Returns the large tables, so that the caller can
    /// free them outside its lock.
    pub fn close(&mut self, error: Error) -> impl Sized {
        let streams = self.streams.take();
        self.reset(error);
        (streams, self.switch.take_routes())
    }

    /// Calls `edit` on a connection, and then does what that has made due.
    #[inline(always)]
    fn change<R>(&mut self, id: Id, edit: impl FnOnce(&mut Connection<O>) -> R) -> Option<R> {
        let result = edit(self.switch.table.get_mut(id)?);
        self.switch.settle(id, self.streams.as_mut());
        Some(result)
    }
}

impl<M: Memory, O: Owner> Payload for Connections<M, O> {
    #[inline(always)]
    fn demand(&self) -> Demand {
        let streams = self.streams.as_ref();
        streams.map_or(Demand::Idle, |it| it.demand(&self.switch))
    }

    #[inline]
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        if let Some(streams) = &mut self.streams {
            streams.fill(&mut self.switch, frame, traffic);
        }
    }

    #[inline]
    fn acknowledge(&mut self, header: &mut Header) {
        if let Some(streams) = &mut self.streams {
            streams.acknowledge(&self.switch, header);
        }
    }

    /// After each frame, the caller must take all requests: see [`Connections::next_request`].
    #[inline(always)]
    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        let Some(streams) = &mut self.streams else {
            return Ok(());
        };
        let result = streams.receive(&mut self.switch, header, records, traffic);
        while let Some(id) = self.switch.next_changed() {
            self.switch.settle(id, Some(streams));
        }
        result
    }
}

impl<M: Memory, O: Owner> Carrier for Connections<M, O> {
    type Chunk = O::Page;
    type Frame = O::Frame;

    #[inline]
    fn take_signal(&mut self) -> bool {
        self.streams.as_mut().is_some_and(Streams::take_signal)
    }

    #[inline]
    fn has_gaps(&self) -> bool {
        self.streams.as_ref().is_some_and(Streams::has_gaps)
    }

    #[inline]
    fn fill_gaps(&mut self, seals: &Seals, out: &mut impl Gather<O::Page>) -> usize {
        let streams = self.streams.as_mut();
        streams.map_or(0, |it| it.fill_gaps(&mut self.switch, seals, out))
    }

    #[inline]
    fn lend(&mut self, frame: Option<O::Frame>) {
        self.switch.frame = frame;
    }
}

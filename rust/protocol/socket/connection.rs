// SPDX-License-Identifier: GPL-2.0

//! One connection's state, and its transitions.

use super::{inbox::Inbox, outbox::Outbox, Error, Events, Id, Kind, Owner, Request};
use crate::{
    stream::{End, Incoming, Memory, Outgoing, Streams},
    wire::MAX_MESSAGE,
};

/// How long a closed connection whose data has all arrived waits for the peer's end.
const FIN_TIMEOUT_MS: u64 = 60_000;
/// How long a closed connection waits for a peer that is there but takes no data.
const ORPHAN_TIMEOUT_MS: u64 = 15 * 60_000;

/// The state that a TCP connection would be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum State {
    Established = 1,
    SynSent = 2,
    SynReceived = 3,
    FinWait1 = 4,
    FinWait2 = 5,
    Closed = 7,
    CloseWait = 8,
    LastAck = 9,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// On a client, until the answer arrives.
    Asking,
    /// On a server, until it answers.
    Asked,
    Open,
    /// Both ends are acknowledged.
    Finished,
    /// Its streams may still be ending, but what arrives is dropped.
    Aborted,
}

/// The totals of a channel's connections, or one connection's part of them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Counts<T> {
    pub(super) active: T,
    pub(super) orphans: T,
    pub(super) undelivered: T,
    pub(super) timed: T,
    /// It waits for an acknowledgement, which the peer must then not delay.
    pub(super) waiting: T,
}

/// One end of a connection.
pub struct Connection<O: Owner> {
    /// Its memory and its program.
    pub owner: O,
    /// The type and the names of its sockets.
    pub request: Request,
    pub(super) phase: Phase,
    pub(super) was_answered: bool,
    pub(super) outgoing: Option<Outgoing>,
    pub(super) incoming: Option<Incoming>,
    /// On a client: the number of `outgoing`, which the answer repeats.
    pub(super) number: u64,
    pub(super) outbox: Outbox<O>,
    pub(super) inbox: Inbox<O>,

    pub(super) is_read_shut: bool,
    pub(super) is_write_shut: bool,
    /// The peer's clean end has arrived.
    is_peer_done: bool,
    /// No program has it, or will.
    pub(super) is_released: bool,
    /// Its `SO_SNDBUF`, while a program waits for room.
    pub(super) full_at: Option<usize>,
    /// A program waits until all is acknowledged.
    pub(super) is_lingering: bool,
    /// `TCP_USER_TIMEOUT`, or 0.
    pub(super) timeout_ms: u32,
    /// When it was first seen to be stuck, and how much was acknowledged then.
    stuck: Option<(u64, u64)>,

    /// What the program has not been told yet.
    error: Option<Error>,
    pub(super) events: Events,
    /// The streams have yet to learn of a shutdown or an abort.
    is_end_due: bool,
    pub(super) counted: Counts<bool>,
    /// While it is in the list of changed connections: the next one.
    pub(super) next_changed: Option<Option<Id>>,
}

/// What a program can observe.
impl<O: Owner> Connection<O> {
    /// Its state.
    #[inline]
    pub fn state(&self) -> State {
        match (self.phase, self.is_write_shut, self.is_peer_done) {
            (Phase::Asking, ..) => State::SynSent,
            (Phase::Asked, ..) => State::SynReceived,
            (Phase::Finished | Phase::Aborted, ..) => State::Closed,
            (Phase::Open, false, false) => State::Established,
            (Phase::Open, false, true) => State::CloseWait,
            (Phase::Open, true, true) => State::LastAck,
            (Phase::Open, true, false) if self.outgoing.is_some() => State::FinWait1,
            (Phase::Open, true, false) => State::FinWait2,
        }
    }

    /// Whether its request waits for the answer.
    #[inline]
    pub fn is_asking(&self) -> bool {
        self.phase == Phase::Asking
    }

    /// Whether its request was accepted, whatever has happened since.
    pub fn was_answered(&self) -> bool {
        self.was_answered
    }

    /// Whether a read returns at once when there is no data.
    #[inline]
    pub fn is_read_shut(&self) -> bool {
        self.is_read_shut
    }

    /// Whether a write fails.
    #[inline]
    pub fn is_write_shut(&self) -> bool {
        self.is_write_shut
    }

    /// Whether all that the peer meant to send has arrived.
    #[inline]
    pub fn is_peer_done(&self) -> bool {
        self.is_peer_done
    }

    /// Whether the peer has acknowledged this end's end, or never will.
    pub fn is_delivered(&self) -> bool {
        self.outgoing.is_none() || self.phase == Phase::Aborted
    }

    /// The bytes that can be read.
    #[inline]
    pub fn unread(&self) -> usize {
        self.inbox.bytes
    }

    /// The bytes that were written, and that the peer has not acknowledged.
    pub fn unacknowledged(&self) -> usize {
        usize::from(self.phase != Phase::Aborted) * self.outbox.bytes()
    }

    /// The length of the next message, or the number of bytes, if there is anything to read.
    #[inline]
    pub fn peek(&self) -> Option<usize> {
        self.inbox.peek()
    }

    /// Whether there is a message, or there are `least` bytes.
    #[inline]
    pub fn is_readable(&self, least: usize) -> bool {
        let has_messages = self.request.kind == Kind::SeqPacket;
        self.peek()
            .is_some_and(|len| has_messages || len >= least.min(MAX_MESSAGE))
    }

    /// Up to `len` of the bytes that [`Self::peek`] counted, from `offset` on.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        self.inbox.piece(offset, len)
    }
}

impl<O: Owner> Connection<O> {
    pub(super) fn new(owner: O, request: Request, phase: Phase) -> Self {
        Self {
            owner,
            request,
            phase,
            was_answered: false,
            outgoing: None,
            incoming: None,
            number: 0,
            outbox: Outbox::new(),
            inbox: Inbox::new(request.kind),
            is_read_shut: false,
            is_write_shut: false,
            is_peer_done: false,
            is_released: false,
            full_at: None,
            is_lingering: false,
            timeout_ms: 0,
            stuck: None,
            error: None,
            events: Events::default(),
            is_end_due: false,
            counted: Counts::default(),
            next_changed: None,
        }
    }

    pub(super) fn shut_write(&mut self) {
        self.is_end_due |= !core::mem::replace(&mut self.is_write_shut, true);
    }

    /// Ends it in both directions, and tells the peer so. What has arrived stays readable.
    pub(super) fn abort(&mut self) {
        if self.state() != State::Closed {
            (self.phase, self.is_end_due) = (Phase::Aborted, true);
            (self.is_read_shut, self.is_write_shut) = (true, true);
            self.events = Events::ALL;
        }
    }

    pub(super) fn close(&mut self, lingers: bool) {
        if self.phase != Phase::Open || !self.inbox.is_empty() {
            self.abort();
        }
        self.shut_write();
        self.inbox.clear(&mut self.owner);
        (self.is_read_shut, self.is_lingering, self.full_at) = (true, lingers, None);
    }

    /// Aborts it, and gives the program the error that TCP would.
    pub(super) fn fail(&mut self, error: Error) {
        self.error = match (self.state(), error) {
            (State::Closed, _) => return,
            (State::SynSent, Error::Reset) => Some(Error::Refused),
            (State::CloseWait, Error::Reset) => Some(Error::BrokenPipe),
            _ => Some(error),
        };
        self.abort();
    }

    /// The peer has ended its stream.
    pub(super) fn ended(&mut self, end: End) {
        self.incoming = None;
        if end != End::Clean || self.phase != Phase::Open || self.inbox.is_inside_record() {
            return self.fail(Error::Reset);
        }
        (self.is_peer_done, self.is_read_shut) = (true, true);
        self.events = Events::ALL;
    }

    /// The peer has acknowledged the end of this end's stream.
    pub(super) fn finished(&mut self) {
        self.outgoing = None;
        self.outbox.clear(&mut self.owner);
        if self.is_lingering {
            self.events = Events::ALL;
        }
    }

    /// The channel was reset.
    pub(super) fn lose_streams(&mut self) {
        self.incoming = None;
        self.finished();
    }

    /// Whether arriving data is kept. As in TCP, data for a socket that is shut both ways resets it.
    #[inline]
    pub(super) fn takes_data(&self) -> bool {
        self.phase == Phase::Open && !(self.is_read_shut && self.is_write_shut)
    }

    /// Fails it if it has been stuck for too long.
    pub(super) fn expire(&mut self, now_ms: u64, is_connected: bool) {
        let is_stuck = self.is_asking() || !self.outbox.is_empty() || !is_connected;
        let limit = match self.state() {
            State::Closed => return,
            State::FinWait2 if self.is_released => FIN_TIMEOUT_MS,
            _ if is_stuck && self.timeout_ms != 0 => self.timeout_ms.into(),
            _ if is_stuck && self.is_released && is_connected => ORPHAN_TIMEOUT_MS,
            _ => return self.stuck = None,
        };
        let acknowledged = self.outbox.acknowledged();
        self.stuck.take_if(|stuck| stuck.1 != acknowledged);
        let since = self.stuck.get_or_insert((now_ms, acknowledged)).0;
        if now_ms.saturating_sub(since) >= limit {
            self.fail(Error::TimedOut);
        }
    }

    /// Tells the streams and the program what has changed.
    #[inline(always)]
    pub(super) fn settle<M: Memory>(&mut self, streams: Option<&mut Streams<M>>) {
        if self.is_write_shut {
            self.settle_end(streams);
        } else if let Some(streams) = streams {
            self.grant(streams);
        }
        if self
            .full_at
            .take_if(|limit| self.outbox.is_writable(*limit))
            .is_some()
        {
            self.events |= Events::WRITABLE;
        }
        if self.events != Events::default() {
            self.owner.wake(core::mem::take(&mut self.events));
        }
    }

    #[inline(always)]
    fn grant<M: Memory>(&mut self, streams: &mut Streams<M>) {
        let Some(incoming) = self.incoming else {
            return;
        };
        if let Some(len) = self.inbox.take_grant(&mut self.owner) {
            streams.grant(incoming, len);
        }
    }

    #[inline(never)]
    fn settle_end<M: Memory>(&mut self, streams: Option<&mut Streams<M>>) {
        if let Some(streams) = streams {
            let is_end_due = core::mem::take(&mut self.is_end_due);
            match (self.outgoing, self.incoming, self.phase == Phase::Aborted) {
                (Some(outgoing), _, true) if is_end_due => streams.abort(outgoing),
                (Some(outgoing), _, false) if is_end_due => streams.end(outgoing, End::Clean),
                // A stop overtakes data, so it waits until the peer has all that it will get.
                (None, Some(incoming), true) => {
                    streams.stop(incoming, 0);
                    self.incoming = None;
                }
                _ => {}
            }
            // Also if it takes no data: a writer that waits for the window would never be reset.
            if self.phase == Phase::Open {
                self.grant(streams);
            }
        }
        if self.state() == State::LastAck && self.outgoing.is_none() {
            self.phase = Phase::Finished;
        }
        if let Some(error) = self.error.take_if(|_| self.owner.is_attached()) {
            self.owner.fail(error);
        }
    }

    #[inline(always)]
    pub(super) fn counts(&self) -> Counts<bool> {
        let active = self.outgoing.is_some() || self.incoming.is_some();
        let is_ending = self.is_write_shut && self.outgoing.is_some();
        let is_urgent = self.full_at.is_some() || self.timeout_ms != 0;
        Counts {
            active,
            orphans: active && self.is_released,
            undelivered: is_ending && self.is_released,
            timed: active && self.timeout_ms != 0,
            waiting: (is_urgent && self.outbox.is_in_flight())
                || (is_ending && (self.is_lingering || self.phase == Phase::Aborted)),
        }
    }
}

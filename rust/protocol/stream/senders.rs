// SPDX-License-Identifier: GPL-2.0

//! The streams that this end sends, and whose turn it is.

use super::{deque::Deque, log::Data, Config, End, Label, Memory, Outgoing, OPEN_COST};
use crate::wire::segment::{Segment, WORD};

#[inline]
fn whole_words(len: u64) -> u64 {
    len - len % WORD as u64
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Free,
    /// The peer does not know the stream yet.
    New,
    Open,
    /// The end is in the log.
    Over,
}

#[derive(Clone, Copy, Default)]
struct Sender {
    number: u64,
    label: Label,
    /// Offsets: `sent <= written`, and `sent <= limit`.
    written: u64,
    sent: u64,
    limit: u64,
    end: Option<End>,
    phase: Phase,
    is_ready: bool,
}

impl Sender {
    #[inline]
    fn sendable(&self) -> u64 {
        self.written.min(self.limit) - self.sent
    }

    #[inline]
    fn beyond_window(&self) -> u64 {
        self.written.saturating_sub(self.limit)
    }

    #[inline]
    fn has_work(&self) -> bool {
        match self.phase {
            Phase::Open => {
                self.sendable() != 0 || (self.end.is_some() && self.sent == self.written)
            }
            phase => phase == Phase::New,
        }
    }

    /// The least of the receiver's room that its next segment needs.
    #[inline]
    fn need(&self) -> u64 {
        match self.phase {
            Phase::New => OPEN_COST,
            _ => self.sendable().min(WORD as u64),
        }
    }
}

pub(super) struct Senders<M: Memory> {
    table: M::Array<Sender>,
    free: Deque<M, u16>,
    /// The streams that have work, each once. The first has its turn, for `turn` more bytes.
    ready: Deque<M, u16>,
    turn: u64,
    quantum: u64,
    window: u64,
    last_number: u64,
    /// The bytes of all streams that were written but not sent.
    unsent: u64,
    /// Those of them that wait for a window.
    held: u64,
    /// What all streams so far have taken of the receiver's room.
    charged: u64,
}

impl<M: Memory> Senders<M> {
    pub(super) fn new(config: &Config) -> Option<Self> {
        let streams = config.streams.into();
        let quantum = whole_words(config.quantum).max(WORD as u64);
        let mut senders = Self {
            table: M::array(streams, Sender::default())?,
            free: Deque::new(streams, 0)?,
            ready: Deque::new(streams, 0)?,
            turn: quantum,
            quantum,
            window: whole_words(config.window),
            last_number: 0,
            unsent: 0,
            held: 0,
            charged: 0,
        };
        senders.clear();
        Some(senders)
    }

    pub(super) fn clear(&mut self) {
        self.free.clear();
        self.ready.clear();
        (self.unsent, self.held, self.charged) = (0, 0, 0);
        (0..self.table.len()).for_each(|slot| self.release(slot as u16));
    }

    pub(super) fn release(&mut self, slot: u16) {
        self.table[usize::from(slot)] = Sender::default();
        self.free.push(slot);
    }

    #[inline]
    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub(super) fn unsent(&self) -> u64 {
        self.unsent
    }

    /// The unsent bytes that the streams' windows allow.
    #[inline]
    pub(super) fn sendable(&self) -> u64 {
        self.unsent - self.held
    }

    #[inline]
    pub(super) fn charged(&self) -> u64 {
        self.charged
    }

    /// Changes a stream, and queues it if that gives it work.
    #[inline(always)]
    fn update(&mut self, slot: u16, change: impl FnOnce(&mut Sender)) {
        let sender = &mut self.table[usize::from(slot)];
        self.held -= sender.beyond_window();
        change(sender);
        self.held += sender.beyond_window();
        if !sender.is_ready && sender.has_work() {
            sender.is_ready = true;
            self.ready.push(slot);
        }
    }

    pub(super) fn open(&mut self, label: Label) -> Option<Outgoing> {
        let slot = *self.free.pop()?;
        self.last_number += 1;
        let new = Sender {
            number: self.last_number,
            label,
            limit: self.window,
            phase: Phase::New,
            ..Sender::default()
        };
        self.update(slot, |sender| *sender = new);
        Some(Outgoing(slot))
    }

    #[inline(always)]
    pub(super) fn write(&mut self, stream: Outgoing, len: u64) {
        self.unsent += len;
        self.update(stream.0, |sender| sender.written += len);
    }

    pub(super) fn end(&mut self, stream: Outgoing, end: End) {
        self.update(stream.0, |sender| sender.end = sender.end.or(Some(end)));
    }

    pub(super) fn number(&self, stream: Outgoing) -> u64 {
        self.table[stream.slot()].number
    }

    pub(super) fn abort(&mut self, stream: Outgoing) {
        self.cut(stream.0, self.table[stream.slot()].beyond_window());
    }

    /// Drops the last `len` bytes, which are unsent, and ends the stream.
    fn cut(&mut self, slot: u16, len: u64) {
        self.unsent -= len;
        self.update(slot, |sender| {
            sender.written -= len;
            sender.end = sender.end.filter(|_| len == 0).or(Some(End::Abort));
        });
    }

    /// The stream that a receiver's segment names. The segment may have crossed the stream's end, and
    /// the slot may have another stream by now.
    fn find(&self, slot: u16, number: u64) -> Option<&Sender> {
        let sender = self.table.get(usize::from(slot));
        sender.filter(|it| it.number == number && matches!(it.phase, Phase::Open | Phase::Over))
    }

    pub(super) fn widen(&mut self, slot: u16, number: u64, limit: u64) {
        if self.find(slot, number).is_some() {
            let limit = whole_words(limit);
            self.update(slot, |sender| sender.limit = sender.limit.max(limit));
        }
    }

    /// Drops the stream's unsent bytes, and ends it. Returns whether the stream exists.
    pub(super) fn stop(&mut self, slot: u16, number: u64) -> bool {
        let Some(unsent) = self.find(slot, number).map(|it| it.written - it.sent) else {
            return false;
        };
        self.cut(slot, unsent);
        true
    }

    /// Whether there is a segment that fits in the receiver's room, which `credit` gives.
    #[inline(always)]
    pub(super) fn can_send(&self, credit: impl FnOnce() -> u64) -> bool {
        self.ready.len() != 0 && {
            let credit = credit();
            credit >= OPEN_COST || self.first_fits(credit)
        }
    }

    #[cold]
    fn first_fits(&self, credit: u64) -> bool {
        let first = self.ready.front();
        first.is_some_and(|&slot| self.table[usize::from(slot)].need() <= credit)
    }

    /// Ends the turn of the first stream, which is in `slot`, if it has no work or no turn left.
    #[inline(always)]
    fn rotate(&mut self, slot: u16, has_work: bool) {
        if !has_work || self.turn == 0 {
            self.ready.pop();
            self.turn = self.quantum;
            if has_work {
                self.ready.push(slot);
            }
        }
    }

    /// Takes data from the stream whose turn it is, if that has any to send. The receiver has room for
    /// `credit` bytes, and the frame for `room`.
    #[inline(always)]
    pub(super) fn next_data(&mut self, credit: u64, room: usize) -> Option<Data> {
        let slot = *self.ready.front()?;
        let sender = &mut self.table[usize::from(slot)];
        // A stream that is alone would otherwise have each frame cut in two.
        if self.ready.len() == 1 {
            self.turn = self.turn.max(room as u64);
        }
        let most = self.turn.min(credit).min(room as u64);
        let (offset, len) = (sender.sent, whole_words(sender.sendable().min(most)));
        if len == 0 || sender.phase != Phase::Open {
            return None;
        }
        (sender.sent, self.charged) = (offset + len, self.charged + len);
        (self.unsent, self.turn) = (self.unsent - len, self.turn - len);
        sender.is_ready = sender.has_work();
        let (has_work, len) = (sender.is_ready, len as usize);
        self.rotate(slot, has_work);
        Some(Data { slot, offset, len })
    }

    /// Takes the start or the end of the stream whose turn it is, if that comes next.
    pub(super) fn next_control(&mut self, credit: u64) -> Option<Segment> {
        let slot = *self.ready.front()?;
        let sender = &mut self.table[usize::from(slot)];
        let Sender { number, label, .. } = *sender;
        let segment = match (sender.phase, sender.end) {
            (Phase::New, _) if credit >= OPEN_COST => {
                (sender.phase, self.charged) = (Phase::Open, self.charged + OPEN_COST);
                Segment::Open {
                    slot,
                    number,
                    label,
                }
            }
            (Phase::Open, Some(end)) if sender.sent == sender.written => {
                sender.phase = Phase::Over;
                Segment::End { slot, end }
            }
            _ => return None,
        };
        sender.is_ready = sender.has_work();
        let has_work = sender.is_ready;
        self.rotate(slot, has_work);
        Some(segment)
    }
}

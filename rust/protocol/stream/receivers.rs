// SPDX-License-Identifier: GPL-2.0

//! The streams that this end receives, and the windows and stops that it owes their sender.

use super::{
    allowance::{Allowance, Steps},
    deque::Deque,
    Config, Incoming, Memory,
};
use crate::wire::{
    require,
    segment::{Segment, WORD},
    Violation,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    No,
    /// With the number of bytes that were used.
    Due(u64),
    Sent,
}

#[derive(Clone, Copy)]
struct Receiver {
    /// 0 while the slot has no stream.
    number: u64,
    allowance: Allowance,
    /// How many more bytes the application has room for.
    room: u64,
    stop: Stop,
    /// The slot is in `due`. That can outlast its stream.
    is_queued: bool,
}

impl Receiver {
    fn new(number: u64, window: u64) -> Self {
        Self {
            number,
            allowance: Allowance::new(window),
            room: window,
            stop: Stop::No,
            is_queued: false,
        }
    }

    #[inline]
    fn is_due(&self, steps: &Steps) -> bool {
        match self.stop {
            Stop::No => self.allowance.is_due(self.room, steps),
            stop => stop != Stop::Sent,
        }
    }
}

pub(super) struct Receivers<M: Memory> {
    table: M::Array<Receiver>,
    /// The slots that may have a segment to send, each once.
    due: Deque<M, u16>,
    window: u64,
    steps: Steps,
    last_number: u64,
}

const NOT_OPEN: Violation = Violation("a segment belongs to no open stream");

impl<M: Memory> Receivers<M> {
    pub(super) fn new(config: &Config) -> Option<Self> {
        Some(Self {
            table: M::array(config.streams.into(), Receiver::new(0, 0))?,
            due: Deque::new(config.streams.into(), 0)?,
            window: config.window,
            steps: Steps::new(config.window, WORD as u64),
            last_number: 0,
        })
    }

    pub(super) fn clear(&mut self) {
        self.table.fill(Receiver::new(0, 0));
        self.due.clear();
        self.last_number = 0;
    }

    pub(super) fn open(&mut self, slot: u16, number: u64) -> Result<Incoming, Violation> {
        let receiver = self.table.get_mut(usize::from(slot));
        let receiver = receiver.filter(|it| it.number == 0);
        let receiver =
            receiver.ok_or(Violation("a new stream's slot is taken or does not exist"))?;
        require(number > self.last_number, "a stream's number is used again")?;
        *receiver = Receiver {
            is_queued: receiver.is_queued,
            ..Receiver::new(number, self.window)
        };
        self.last_number = number;
        Ok(Incoming { slot, number })
    }

    #[inline]
    fn open_in(&mut self, slot: u16) -> Option<&mut Receiver> {
        let receiver = self.table.get_mut(usize::from(slot));
        receiver.filter(|it| it.number != 0)
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, slot: u16, len: u64) -> Result<Incoming, Violation> {
        let receiver = self.open_in(slot).ok_or(NOT_OPEN)?;
        require(
            receiver.allowance.spend(len),
            "the peer sent data beyond a stream's window",
        )?;
        receiver.room -= len;
        let number = receiver.number;
        // Data makes a window due only by using up the last one.
        if receiver.allowance.is_used_up() {
            self.queue_if_due(slot);
        }
        Ok(Incoming { slot, number })
    }

    pub(super) fn close(&mut self, slot: u16) -> Result<Incoming, Violation> {
        let receiver = self.open_in(slot).ok_or(NOT_OPEN)?;
        let number = core::mem::take(&mut receiver.number);
        Ok(Incoming { slot, number })
    }

    fn update(&mut self, stream: Incoming, change: impl FnOnce(&mut Receiver)) {
        let receiver = self.open_in(stream.slot);
        if let Some(receiver) = receiver.filter(|it| it.number == stream.number) {
            change(receiver);
            self.queue_if_due(stream.slot);
        }
    }

    fn queue_if_due(&mut self, slot: u16) {
        let receiver = &mut self.table[usize::from(slot)];
        if !receiver.is_queued && receiver.is_due(&self.steps) {
            receiver.is_queued = true;
            self.due.push(slot);
        }
    }

    pub(super) fn grant(&mut self, stream: Incoming, len: u64) {
        self.update(stream, |it| it.room = it.room.saturating_add(len));
    }

    pub(super) fn stop(&mut self, stream: Incoming, used: u64) {
        self.update(stream, |receiver| {
            if receiver.stop == Stop::No {
                receiver.stop = Stop::Due(used);
            }
        });
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.due.len() != 0
    }

    /// Takes the next window or stop.
    pub(super) fn next(&mut self) -> Option<Segment> {
        while let Some(&slot) = self.due.pop() {
            let receiver = &mut self.table[usize::from(slot)];
            receiver.is_queued = false;
            let number = receiver.number;
            if number == 0 || !receiver.is_due(&self.steps) {
                continue;
            }
            if let Stop::Due(used) = receiver.stop {
                receiver.stop = Stop::Sent;
                return Some(Segment::Stop { slot, number, used });
            }
            let limit = receiver.allowance.advertise(receiver.room);
            return Some(Segment::Window {
                slot,
                number,
                limit,
            });
        }
        None
    }
}

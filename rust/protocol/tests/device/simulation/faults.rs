// SPDX-License-Identifier: GPL-2.0

//! The faults, and the resets that follow some of them.

use super::{calls::Queue, Simulation};
use crate::common::Dice;
use tandem_protocol::stream::Goodbye;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Cut,
    /// Kills the process with this index, modulo their number.
    Kill(usize),
    /// Both ends are reset, each in its own time.
    Reset,
    /// This side loses everything. Its peer is reset when it learns of that.
    Reload(usize),
    /// Side 0 says goodbye, and is replaced once that has arrived.
    Goodbye,
}

impl Fault {
    pub fn any(dice: &mut impl Dice) -> Self {
        match dice.roll(16) {
            0..8 => Self::Cut,
            8..13 => Self::Kill(dice.roll(60)),
            13 => Self::Reset,
            14 => Self::Reload(dice.roll(2)),
            _ => Self::Goodbye,
        }
    }
}

impl Simulation {
    /// Injects and counts `fault`, unless it has nothing to hit.
    pub fn inject(&mut self, fault: Fault) {
        self.trace(format_args!("{fault:?}"));
        let is_connected = self.network.is_connected();
        match fault {
            Fault::Cut if is_connected => {
                self.network.cut();
                self.tally.cuts += 1;
            }
            Fault::Kill(index) if !self.processes.is_empty() => {
                self.kill(index % self.processes.len());
                self.tally.kills += 1;
            }
            Fault::Reset if is_connected => {
                self.network.cut();
                self.is_reset_due = [true; 2];
                self.tally.resets += 1;
            }
            Fault::Reload(side) => {
                self.reload(side);
                self.tally.resets += 1;
            }
            Fault::Goodbye if is_connected && !self.is_leaving() => {
                self.network.ends[0].channel.streams.say_goodbye();
                self.network.ends[0].kick();
                self.tally.goodbyes += 1;
            }
            _ => {}
        }
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.network.ends[0].channel.streams.goodbye() != Goodbye::None
    }

    pub(super) fn reload(&mut self, side: usize) {
        self.network.cut();
        while let Some(index) = self.processes.iter().position(|it| it.side == side) {
            self.kill(index);
        }
        self.forget(side, true);
        let channel = &self.network.ends[side].channel;
        self.totals.gone += channel.dropped().bytes + channel.unread().bytes;
        self.network.reload(side);
        self.is_reset_due[1 - side] = true;
    }

    pub(super) fn reset(&mut self, side: usize) {
        self.trace(format_args!("side {side} is reset"));
        self.forget(side, false);
        let end = &mut self.network.ends[side];
        if let Some(fifos) = &mut self.fifos {
            let mut files = self.processes.iter().filter(|it| it.side == side);
            if files.any(|it| end.channel.is_reader(it.id)) {
                fifos[side].read_after_reset();
            }
        }
        end.channel.reset();
        self.wake(side, Queue::Readable);
        self.wake(side, Queue::Writable);
    }

    /// Tells the checks that `side` is about to be reset or reloaded.
    fn forget(&mut self, side: usize, is_reload: bool) {
        self.is_reset_due[side] = false;
        self.write_off(side);
        self.ledger.reset(side, is_reload);
        if let Some(fifos) = &mut self.fifos {
            fifos[side].receiver_reset(is_reload);
            fifos[1 - side].sender_reset(&self.ledger);
        }
    }
}

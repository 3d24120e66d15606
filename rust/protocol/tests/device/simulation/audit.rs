// SPDX-License-Identifier: GPL-2.0

//! The end of a run: nothing hangs, nothing has leaked, and every byte is accounted for.

use super::{
    calls::State,
    ledger::Message,
    program::{Call, Program},
    tally::Tally,
    workload::{Workload, DRAIN},
    Simulation,
};
use crate::common::Dice;
use tandem_protocol::channel::{Access, Backlog, MAX_STREAMS};

#[derive(Default)]
pub struct Totals {
    /// What resets have destroyed, and what reloaded ends had dropped or still held.
    pub gone: u64,
    /// For each side: the messages and bytes that were sent at most in vain, because of resets.
    in_vain: [Backlog; 2],
}

impl Simulation {
    fn sum(&self, side: usize, is_counted: impl Fn(&Message) -> bool) -> Backlog {
        let ours = |it: &&Message| self.ledger.sender_of(it) == side && is_counted(it);
        let lengths = self
            .ledger
            .messages
            .iter()
            .filter(ours)
            .map(|it| it.len as u64);
        Backlog {
            messages: lengths.clone().count() as u64,
            bytes: lengths.sum(),
        }
    }

    /// Notes what a reset of `side` destroys: its unacknowledged messages, which are its newest, unless
    /// they have arrived.
    pub(super) fn write_off(&mut self, side: usize) {
        let unsent = self.network.ends[side].channel.unsent();
        let newest = self
            .ledger
            .messages
            .iter()
            .rev()
            .filter(|it| self.ledger.sender_of(it) == side);
        let newest = newest.take(unsent.messages as usize);
        assert_eq!(
            newest.clone().map(|it| it.len as u64).sum::<u64>(),
            unsent.bytes
        );
        for message in newest.filter(|it| !it.has_arrived) {
            self.totals.gone += message.len as u64;
            self.totals.in_vain[side].messages += 1;
            self.totals.in_vain[side].bytes += message.len as u64;
        }
    }

    /// Runs until no event is possible.
    fn come_to_rest(&mut self, dice: &mut impl Dice) {
        assert!(
            (0..1_000_000).any(|_| !self.step(dice)),
            "the ends never come to rest"
        );
        assert!(!self.is_leaving(), "a goodbye is stuck");
    }

    /// Lets the programs finish, reads what they have left, and checks the result.
    pub fn finish(mut self, dice: &mut impl Dice) -> Tally {
        self.come_to_rest(dice);
        for process in &self.processes {
            let may_wait = match process.program {
                // A supervisor may still read the answer of a client that has left.
                Program::Server { .. } if self.census(0).supervisors != 0 => true,
                Program::Reader { .. } | Program::Server { .. } => {
                    process.state == State::In(Call::Read)
                }
                Program::Supervisor | Program::Erratic { .. } => true,
                Program::Writer { .. } | Program::Client { .. } => false,
            };
            assert!(may_wait, "it hangs: {process:?}");
        }
        // Erratic programs can wait for each other. Killing one lets the others go on.
        while self.workload == Workload::Anything && !self.processes.is_empty() {
            self.kill(0);
            self.come_to_rest(dice);
        }
        while !self.processes.is_empty() {
            self.kill(0);
        }
        (0..2).for_each(|side| self.start(side, (Access::Read, DRAIN)));
        self.come_to_rest(dice);
        // The largest message still gets through.
        for side in 0..2 {
            self.start(side, (Access::Write, Program::Writer { calls: 0 }));
            let len = self.network.ends[side].channel.max_message();
            self.processes.last_mut().unwrap().state = State::In(Call::Write(len));
        }
        self.come_to_rest(dice);
        assert_eq!(self.processes.len(), 2, "it hangs: {:?}", self.processes);
        (0..2).for_each(|side| self.audit(side));

        let unread = self
            .ledger
            .messages
            .iter()
            .map(|it| (it.len - it.bytes_read) as u64);
        let dropped = self
            .network
            .ends
            .iter()
            .map(|it| it.channel.dropped().bytes);
        assert_eq!(
            unread.sum::<u64>(),
            dropped.sum::<u64>() + self.totals.gone,
            "bytes are unaccounted for"
        );
        for message in self.ledger.messages.iter().filter(|it| it.bytes_read == 0) {
            assert!(self.ledger.may_vanish(message), "never read: {message:?}");
        }
        self.tally
    }

    fn audit(&mut self, side: usize) {
        let channel = &self.network.ends[side].channel;
        assert_eq!(
            [channel.unsent(), channel.unread()],
            [Backlog::default(); 2]
        );
        assert_eq!(
            channel.streams.free(),
            MAX_STREAMS.into(),
            "a stream has leaked"
        );
        if let Some(fifos) = &mut self.fifos {
            fifos[side].judge_drained(&self.ledger);
        }
        let (arrived, in_vain) = (
            self.sum(side, |it| it.has_arrived),
            self.totals.in_vain[side],
        );
        let (ours, theirs) = (self.network.traffic(side), self.network.traffic(1 - side));
        assert_eq!(
            (theirs.rx_messages, theirs.rx_bytes),
            (arrived.messages, arrived.bytes)
        );
        assert!(
            (arrived.messages..=arrived.messages + in_vain.messages).contains(&ours.tx_messages)
        );
        assert!((arrived.bytes..=arrived.bytes + in_vain.bytes).contains(&ours.tx_bytes));
    }
}

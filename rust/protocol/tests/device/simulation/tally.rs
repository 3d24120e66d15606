// SPDX-License-Identifier: GPL-2.0

//! Counts what has happened, to show that the runs reach the cases that they are meant for.

use super::program::Outcome;
use tandem_protocol::channel::Error;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub cuts: u64,
    pub kills: u64,
    pub resets: u64,
    pub goodbyes: u64,
    pub messages: u64,
    pub clean_ends: u64,
    pub aborted_ends: u64,
    pub broken_pipes: u64,
}

impl Tally {
    pub fn count(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Message(_) => self.messages += 1,
            Outcome::End(Ok(())) => self.clean_ends += 1,
            Outcome::End(Err(Error::Aborted)) => self.aborted_ends += 1,
            Outcome::Failed(Error::BrokenPipe) => self.broken_pipes += 1,
            _ => {}
        }
    }

    pub fn faults(&self) -> u64 {
        self.cuts + self.kills + self.resets + self.goodbyes
    }

    pub fn rarest(&self) -> u64 {
        let faults = self
            .cuts
            .min(self.kills)
            .min(self.resets)
            .min(self.goodbyes);
        let ends = self.clean_ends.min(self.aborted_ends);
        faults.min(ends).min(self.messages).min(self.broken_pipes)
    }
}

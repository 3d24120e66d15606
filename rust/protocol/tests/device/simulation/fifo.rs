// SPDX-License-Identifier: GPL-2.0

//! An exact model of one direction, if its writers only write: readers get every transfer in order,
//! the empty ones too, each with the right end.

use super::ledger::Ledger;
use std::collections::VecDeque;
use tandem_protocol::channel::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Arriving,
    Whole,
    Cut,
    /// Cut while a file was open. If that file reads up to the cut, its own failure stands for the end.
    CutUnderReader,
}

#[derive(Default)]
pub struct Fifo {
    /// The transfers that have started to arrive, and whose end has not been read.
    waiting: VecDeque<(usize, State)>,
    /// No transfer before this one can start to arrive.
    next: usize,
    last_whole: Option<usize>,
}

impl Fifo {
    pub fn opened(&mut self, ledger: &Ledger, sender: usize) {
        let mut later = self.next..ledger.transfers.len();
        let transfer = later.find(|&it| ledger.transfers[it].side == sender);
        let transfer = transfer.expect("a transfer without a writer");
        self.waiting.push_back((transfer, State::Arriving));
        self.next = transfer + 1;
    }

    pub fn ended(&mut self) {
        let (transfer, state) = self.waiting.back_mut().unwrap();
        (*state, self.last_whole) = (State::Whole, Some(*transfer));
    }

    /// The close of `file` has succeeded.
    pub fn judge_close(&self, ledger: &Ledger, file: usize) {
        let (index, has_failed) = (ledger.files[file].transfer, ledger.files[file].has_failed);
        let transfer = &ledger.transfers[index.unwrap()];
        if transfer.closed_by == Some(file) && !transfer.is_abandoned && !has_failed {
            assert!(
                self.last_whole >= index || transfer.is_incomplete,
                "a close returned before its end arrived"
            );
        }
    }

    pub fn sender_reset(&mut self, ledger: &Ledger) {
        self.next = ledger.transfers.len();
    }

    pub fn receiver_reset(&mut self, is_reload: bool) {
        if is_reload {
            self.waiting.clear();
        } else if let Some((_, state @ State::Arriving)) = self.waiting.back_mut() {
            *state = State::Cut;
        }
    }

    /// A file that has seen a reset has called `read`, or was the reader at the reset.
    pub fn read_after_reset(&mut self) {
        for (_, state) in self.waiting.iter_mut().filter(|it| it.1 == State::Cut) {
            *state = State::CutUnderReader;
        }
    }

    /// Drops the transfers at the head that a reader need not see.
    fn skip(&mut self, ledger: &Ledger, may_skip_cut: bool) -> Option<(usize, State)> {
        loop {
            let &(index, state) = self.waiting.front()?;
            let transfer = &ledger.transfers[index];
            let is_read = |&it: &usize| {
                ledger.messages[it].bytes_read != 0 || !ledger.messages[it].has_arrived
            };
            let is_passed = may_skip_cut
                && state == State::CutUnderReader
                && transfer.messages.iter().all(is_read);
            if !is_passed && (!transfer.is_abandoned || state == State::Arriving) {
                return Some((index, state));
            }
            self.waiting.pop_front();
        }
    }

    pub fn judge_offer(&mut self, ledger: &Ledger, message: usize) {
        let transfer = ledger.messages[message].transfer;
        if self
            .skip(ledger, false)
            .is_some_and(|head| head.0 != transfer)
        {
            let head = self.skip(ledger, true).map(|head| head.0);
            assert_eq!(head, Some(transfer), "an end was skipped");
        }
    }

    pub fn judge_end(&mut self, ledger: &Ledger, result: Result<(), Error>) {
        let may_skip_cut = result != Err(Error::Reset);
        let (index, state) = self.skip(ledger, may_skip_cut).expect("a stale end");
        let transfer = &ledger.transfers[index];
        let expected = match state {
            State::Arriving => panic!("an end that has not arrived"),
            State::Whole if transfer.is_incomplete => Err(Error::Aborted),
            State::Whole => Ok(()),
            State::Cut | State::CutUnderReader => Err(Error::Reset),
        };
        assert_eq!(result, expected, "the end of {transfer:?}");
        self.waiting.pop_front();
        // The end may have been that of a later cut.
        if state == State::CutUnderReader {
            self.read_after_reset();
        }
    }

    pub fn judge_drained(&mut self, ledger: &Ledger) {
        assert!(self.skip(ledger, true).is_none(), "an end was never read");
    }
}

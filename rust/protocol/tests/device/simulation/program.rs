// SPDX-License-Identifier: GPL-2.0

//! The programs. Each has one file, and chooses its next call from the result of its last.

use super::ledger::{Ledger, SHORTEST};
use crate::common::Dice;
use tandem_protocol::channel::{Error, Exit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Write(usize),
    Read,
    Fsync,
    Close(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Wrote(usize),
    /// A read that left some of the message.
    Part(usize),
    /// A read that finished the message.
    Message(usize),
    End(Result<(), Error>),
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Writer {
        calls: usize,
    },
    /// It leaves after `reads` reads or `ends` ends.
    Reader {
        reads: usize,
        ends: usize,
    },
    /// It only holds the device open.
    Supervisor,
    /// `awaited` has its request, and how many messages of the answer are missing.
    Client {
        requests: usize,
        awaited: Option<(usize, usize)>,
    },
    /// It leaves after `reads` reads. It still `owes` that many messages of an answer.
    Server {
        reads: usize,
        owes: usize,
    },
    /// It makes any call that its file allows.
    Erratic {
        calls: usize,
        choices: &'static [Call],
    },
}

/// How many messages the answer to `request` has.
fn answer_length(request: usize) -> usize {
    1 + request % 3
}

fn write(dice: &mut impl Dice, max: usize) -> Call {
    Call::Write(match dice.roll(8) {
        7 => max - dice.roll(9),
        5 | 6 => SHORTEST + dice.roll(max - SHORTEST),
        _ => SHORTEST + dice.roll(40),
    })
}

/// Takes one from `count`, unless it is 0.
fn spend(count: &mut usize) -> bool {
    count.checked_sub(1).map(|less| *count = less).is_some()
}

impl Program {
    /// The next call. `max` is the size of the largest message.
    pub fn next(&mut self, last: Outcome, dice: &mut impl Dice, max: usize) -> Call {
        let call = match (&mut *self, last) {
            (Self::Erratic { calls, choices }, _) => {
                spend(calls).then(|| match dice.pick(choices) {
                    Call::Write(_) => write(dice, max),
                    call => call,
                })
            }
            (Self::Server { owes, .. }, Outcome::Failed(Error::BrokenPipe)) => {
                *owes = 0;
                Some(Call::Read)
            }
            (_, Outcome::Failed(_)) | (Self::Client { .. }, Outcome::End(_)) => {
                Some(Call::Close(Exit::Failed))
            }
            (Self::Writer { calls }, _) => spend(calls).then(|| match dice.roll(6) {
                5 => Call::Fsync,
                _ => write(dice, max),
            }),
            (Self::Reader { reads, ends }, _) => {
                *ends -= usize::from(matches!(last, Outcome::End(_)));
                (*ends != 0 && spend(reads)).then_some(Call::Read)
            }
            (Self::Supervisor, _) => None,
            (Self::Client { requests, awaited }, _) => {
                *awaited = match (last, *awaited) {
                    (Outcome::Wrote(request), _) => Some((request, answer_length(request))),
                    (Outcome::Message(_), Some((request, left))) => Some((request, left - 1)),
                    _ => *awaited,
                };
                match awaited {
                    Some((_, 1..)) => match dice.roll(24) {
                        23 => None,
                        21 | 22 => Some(Call::Fsync),
                        _ => Some(Call::Read),
                    },
                    _ => spend(requests).then(|| write(dice, max)),
                }
            }
            (Self::Server { reads, owes }, _) => {
                if let Outcome::Message(request) = last {
                    *owes = answer_length(request);
                }
                match spend(owes) {
                    true => Some(write(dice, max)),
                    false => spend(reads).then_some(Call::Read),
                }
            }
        };
        call.unwrap_or(Call::Close(Exit::Clean))
    }

    /// What a client and a server can expect beyond [`super::rules`].
    pub fn judge(&self, ledger: &Ledger, index: usize, outcome: Outcome) {
        let file = &ledger.files[index];
        let author = |message: Option<usize>| message.map(|it| ledger.messages[it].author);
        match (*self, outcome) {
            (_, Outcome::Failed(Error::Reset)) => assert!(file.is_reset, "a reset out of nowhere"),
            (Self::Client { awaited, .. }, Outcome::Part(answer) | Outcome::Message(answer)) => {
                let request = ledger.messages[answer].follows;
                assert_eq!(
                    request,
                    awaited.map(|it| it.0),
                    "a client got a wrong answer"
                );
            }
            (Self::Client { .. }, Outcome::End(_) | Outcome::Failed(_)) => {
                let mut gone = ledger.files.iter().filter(|it| it.closed.is_some());
                let has_lost_server = gone.any(|it| author(it.last_read) == Some(index));
                assert!(
                    has_lost_server || file.is_reset,
                    "a client of a live server got {outcome:?}"
                );
            }
            (Self::Server { .. }, Outcome::Failed(_)) => {
                let client = &ledger.files[author(file.last_read).unwrap()];
                assert!(
                    client.closed.is_some() || client.is_reset,
                    "a server lost a live client"
                );
            }
            _ => {}
        }
    }
}

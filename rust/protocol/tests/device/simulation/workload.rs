// SPDX-License-Identifier: GPL-2.0

//! Which programs run, and when the next can start.

use super::program::{Call, Program};
use crate::common::Dice;
use tandem_protocol::channel::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// Both sides have up to three writers at a time, one reader after another, and at times a
    /// supervisor.
    Transfers,
    /// One client after another on side 0, and one server after another on side 1.
    Service,
    /// Up to three files on each side, which make any calls.
    Anything,
}

pub const WORKLOADS: [Workload; 3] = [Workload::Transfers, Workload::Service, Workload::Anything];

/// A reader that never leaves.
pub const DRAIN: Program = Program::Reader {
    reads: usize::MAX,
    ends: usize::MAX,
};

/// How many programs are running on one side.
#[derive(Clone, Copy, Default)]
pub struct Census {
    /// The readers or servers.
    pub listeners: usize,
    pub supervisors: usize,
    pub others: usize,
}

impl Census {
    pub fn count(&mut self, program: &Program) {
        match program {
            Program::Reader { .. } | Program::Server { .. } => self.listeners += 1,
            Program::Supervisor => self.supervisors += 1,
            _ => self.others += 1,
        }
    }
}

impl Workload {
    /// Whether `side` lacks its reader or server.
    pub fn needs_listener(self, side: usize, census: Census) -> bool {
        census.listeners == 0 && (self == Self::Transfers || (self == Self::Service && side == 1))
    }

    pub fn has_place(self, side: usize, census: Census) -> bool {
        match self {
            Self::Service => side == 0 && census.others == 0,
            _ => census.others < 3,
        }
    }

    pub fn listener(self, dice: &mut impl Dice) -> (Access, Program) {
        let reads = [usize::MAX, 1 + dice.roll(12), dice.roll(4)][dice.roll(3)];
        match self {
            Self::Service => (Access::Both, Program::Server { reads, owes: 0 }),
            _ => {
                let ends = dice.pick(&[1, 1, 2, usize::MAX]);
                (
                    dice.pick(&[Access::Read, Access::Both]),
                    Program::Reader { reads, ends },
                )
            }
        }
    }

    pub fn other(self, dice: &mut impl Dice, census: Census) -> (Access, Program) {
        const WRITE: Call = Call::Write(0);
        match self {
            _ if census.supervisors == 0 && dice.roll(12) == 11 => (
                dice.pick(&[Access::Read, Access::Both]),
                Program::Supervisor,
            ),
            Self::Transfers => (
                Access::Write,
                Program::Writer {
                    calls: dice.roll(6),
                },
            ),
            Self::Service => {
                let requests = 1 + dice.roll(3);
                (
                    Access::Both,
                    Program::Client {
                        requests,
                        awaited: None,
                    },
                )
            }
            Self::Anything => {
                let (access, choices): (_, &[_]) = match dice.roll(5) {
                    0 => (Access::Read, &[Call::Read]),
                    1 => (Access::Write, &[WRITE, WRITE, Call::Fsync]),
                    2 => (Access::Both, &[WRITE, WRITE, WRITE, Call::Fsync]),
                    _ => (
                        Access::Both,
                        &[Call::Read, Call::Read, Call::Read, WRITE, WRITE],
                    ),
                };
                let calls = dice.roll(12);
                (access, Program::Erratic { calls, choices })
            }
        }
    }
}

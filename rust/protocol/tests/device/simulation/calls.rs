// SPDX-License-Identifier: GPL-2.0

//! The system calls. They use the channel as the kernel does: they sleep until they are woken, and send
//! only when the kernel would.

use super::{
    network::{commit, copy},
    program::{Call, Outcome, Program},
    Simulation,
};
use crate::common::Dice;
use tandem_protocol::channel::{Access, Error, Exit, FileId, Mark, Next};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Readable,
    Writable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Between two calls.
    After(Outcome),
    In(Call),
    /// A write waits for room. No other write may start.
    AwaitingRoom(usize),
    /// A read has pinned `message`, to take `len` bytes.
    Copying {
        message: usize,
        len: usize,
    },
    /// A close or an fsync waits for the peer.
    Draining(Mark),
}

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub side: usize,
    pub id: FileId,
    /// The file's index in the ledger.
    pub file: usize,
    pub program: Program,
    pub state: State,
    pub asleep_on: Option<Queue>,
}

/// What becomes of a process in one step.
enum Step {
    To(State),
    Sleep(State, Queue),
    Exit,
}

fn done(outcome: Outcome) -> Step {
    Step::To(State::After(outcome))
}

impl Simulation {
    pub(super) fn start(&mut self, side: usize, (access, program): (Access, Program)) {
        let id = self.network.ends[side].channel.open(access).unwrap();
        let file = self.ledger.open(side, access);
        let state = State::After(Outcome::Done);
        let process = Process {
            side,
            id,
            file,
            program,
            state,
            asleep_on: None,
        };
        self.trace(format_args!("open {access:?} {process:?}"));
        self.processes.push(process);
        self.network.ends[side].kick();
    }

    pub(super) fn wake(&mut self, side: usize, queue: Queue) {
        for process in self.processes.iter_mut().filter(|it| it.side == side) {
            process.asleep_on.take_if(|it| *it == queue);
        }
    }

    fn after_change(&mut self, side: usize) {
        if self.network.ends[side].channel.peek().is_some() {
            self.wake(side, Queue::Readable);
        }
        self.network.ends[side].kick();
    }

    /// Runs a process until its call returns, sleeps or drops the lock.
    pub(super) fn run(&mut self, index: usize, dice: &mut impl Dice) {
        let mut process = self.processes[index];
        if let State::After(last) = process.state {
            let max = self.network.ends[process.side].channel.max_message();
            process.state = State::In(process.program.next(last, dice, max));
        }
        self.trace(format_args!(
            "side {} file {} {:?}",
            process.side, process.file, process.state
        ));
        let step = match process.state {
            State::In(Call::Write(len)) | State::AwaitingRoom(len) => self.write(process, len),
            State::In(Call::Read) => self.read(process, dice),
            State::In(Call::Fsync) => self.fsync(process),
            State::In(Call::Close(exit)) => self
                .close(process, exit)
                .map_or(Step::Exit, |mark| Step::To(State::Draining(mark))),
            State::Copying { message, len } => self.unpin(process, message, len),
            State::Draining(mark) => self.drain(process, mark),
            State::After(_) => unreachable!(),
        };
        (process.state, process.asleep_on) = match step {
            Step::To(state) => (state, None),
            Step::Sleep(state, queue) => (state, Some(queue)),
            Step::Exit => return self.release(index),
        };
        self.trace(format_args!(
            "    {:?} {:?}",
            process.state, process.asleep_on
        ));
        if let State::After(outcome) = process.state {
            process.program.judge(&self.ledger, process.file, outcome);
            self.tally.count(outcome);
        }
        self.processes[index] = process;
    }

    pub(super) fn kill(&mut self, index: usize) {
        let process = self.processes[index];
        self.trace(format_args!("kill file {}", process.file));
        if let State::Copying { message, .. } = process.state {
            self.unpin(process, message, 0);
        }
        if self.ledger.files[process.file].closed.is_none() {
            self.close(process, Exit::Killed);
        }
        self.release(index);
    }

    fn release(&mut self, index: usize) {
        let Process {
            side, id, state, ..
        } = self.processes.remove(index);
        self.network.ends[side].channel.release(id, Exit::Clean);
        if let State::AwaitingRoom(_) = state {
            self.wake(side, Queue::Writable);
        }
        self.after_change(side);
    }

    fn write(&mut self, process: Process, len: usize) -> Step {
        let Process {
            side,
            id,
            file,
            state,
            ..
        } = process;
        let has_turn = |it: &Process| it.side == side && matches!(it.state, State::AwaitingRoom(_));
        let must_wait = !has_turn(&process) && self.processes.iter().any(has_turn);
        let end = &mut self.network.ends[side];
        // The ledger could not tell when such a file stops being a writer.
        let is_unclear = matches!(process.program, Program::Erratic { .. })
            && !self.ledger.files[file].has_written
            && self.ledger.files[file].last_read.is_some();
        if is_unclear && (must_wait || !end.channel.has_room(len)) {
            return done(Outcome::Done);
        }
        let outcome = match end.channel.prepare_write(id) {
            Err(error) => {
                self.ledger.judge_failure(file, error, false);
                Outcome::Failed(error)
            }
            Ok(()) => {
                self.ledger.join(file);
                if must_wait {
                    return Step::Sleep(state, Queue::Writable);
                }
                if !end.channel.has_room(len) {
                    if !has_turn(&process) {
                        end.channel.await_acknowledgement();
                        end.kick();
                    }
                    return Step::Sleep(State::AwaitingRoom(len), Queue::Writable);
                }
                commit(&mut end.channel, id, &self.ledger.write(file, len));
                Outcome::Wrote(self.ledger.messages.len() - 1)
            }
        };
        self.wake(side, Queue::Writable);
        self.after_change(side);
        done(outcome)
    }

    fn read(&mut self, process: Process, dice: &mut impl Dice) -> Step {
        let Process { side, id, file, .. } = process;
        let (end, mut fifo) = (
            &mut self.network.ends[side],
            self.fifos.as_mut().map(|it| &mut it[side]),
        );
        let was_reader = end.channel.is_reader(id);
        let next = end.channel.prepare_read(id);
        if !was_reader {
            end.kick();
        }
        if let (Some(fifo), true) = (&mut fifo, self.ledger.files[file].is_reset) {
            fifo.read_after_reset();
        }
        match next {
            Err(error) => {
                let is_other_reader =
                    |it: &Process| it.side == side && it.id != id && end.channel.is_reader(it.id);
                assert!(error == Error::Reset || self.processes.iter().any(is_other_reader));
                done(Outcome::Failed(error))
            }
            Ok(None) => Step::Sleep(process.state, Queue::Readable),
            Ok(Some(Next::End)) => {
                let result = end.channel.consume_end(id);
                if let Some(fifo) = fifo {
                    fifo.judge_end(&self.ledger, result);
                }
                self.ledger.judge_end(file, result);
                self.after_change(side);
                done(Outcome::End(result))
            }
            Ok(Some(Next::Bytes(rest))) => {
                let message = self.ledger.judge_offer(file, &copy(&end.channel, rest));
                if let Some(fifo) = fifo {
                    fifo.judge_offer(&self.ledger, message);
                }
                let len = rest.min([rest, rest, 1 + dice.roll(rest)][dice.roll(3)]);
                if dice.roll(4) == 3 {
                    end.channel.pin();
                    // Sometimes the copy faults.
                    let len = dice.pick(&[len, len, len, 0]);
                    return Step::To(State::Copying { message, len });
                }
                if end.channel.consume(id, len) {
                    end.kick();
                }
                self.note_read(file, message, len)
            }
        }
    }

    fn unpin(&mut self, process: Process, message: usize, len: usize) -> Step {
        let (end, entry) = (
            &mut self.network.ends[process.side],
            &self.ledger.messages[message],
        );
        let expected = &super::ledger::content(message, entry.len)[entry.bytes_read..][..len];
        assert!(
            copy(&end.channel, len) == expected,
            "pinned bytes have changed"
        );
        end.channel.unpin(process.id, len);
        end.kick();
        match len {
            0 => Step::To(State::In(Call::Read)),
            _ => self.note_read(process.file, message, len),
        }
    }

    fn note_read(&mut self, file: usize, message: usize, len: usize) -> Step {
        self.ledger.read(file, message, len);
        done(match self.ledger.files[file].is_inside_message {
            true => Outcome::Part(message),
            false => Outcome::Message(message),
        })
    }

    fn fsync(&mut self, process: Process) -> Step {
        let end = &mut self.network.ends[process.side];
        if end.channel.is_reset(process.id) {
            self.ledger.judge_failure(process.file, Error::Reset, true);
            return done(Outcome::Failed(Error::Reset));
        }
        let mark = end.channel.await_acknowledgement();
        end.kick();
        Step::To(State::Draining(mark))
    }

    fn close(&mut self, process: Process, exit: Exit) -> Option<Mark> {
        let mark = self.network.ends[process.side]
            .channel
            .close(process.id, exit);
        self.ledger.close(process.file, exit);
        if mark.is_none() && exit != Exit::Killed {
            self.ledger.judge_delivery(process.file);
        }
        self.after_change(process.side);
        mark
    }

    fn drain(&mut self, process: Process, mark: Mark) -> Step {
        let Process { side, id, file, .. } = process;
        let channel = &mut self.network.ends[side].channel;
        let is_close = self.ledger.files[file].closed.is_some();
        let result = match channel.is_delivered(id, mark) {
            Ok(false) => return Step::Sleep(process.state, Queue::Writable),
            Ok(true) if !is_close && channel.has_lost(id) => Err(Error::BrokenPipe),
            result => result.map(drop),
        };
        match result {
            Ok(()) => self.ledger.judge_delivery(file),
            Err(error) => self.ledger.judge_failure(file, error, true),
        }
        if !is_close {
            return done(result.map_or_else(Outcome::Failed, |()| Outcome::Done));
        }
        if let (Ok(()), Some(fifos)) = (result, &self.fifos) {
            fifos[1 - side].judge_close(&self.ledger, file);
        }
        Step::Exit
    }
}

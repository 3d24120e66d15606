// SPDX-License-Identifier: GPL-2.0

//! Two ends of a channel, programs that use them, and faults between any two events.
//!
//! There is no clock, so no heartbeat can hide a deadlock: when no event is possible, every program
//! must have finished. [`rules`], [`fifo`] and [`program`] judge each call, and [`audit`] the whole run.

mod audit;
mod calls;
pub mod faults;
mod fifo;
mod ledger;
pub mod network;
mod program;
mod rules;
pub mod tally;
mod tap;
pub mod workload;

use crate::common::Dice;
use audit::Totals;
use calls::{Process, Queue};
use fifo::Fifo;
use ledger::Ledger;
use network::Network;
use program::Program;
use tally::Tally;
use tandem_protocol::stream::Goodbye;
use tap::{Arrival, Tap};
use workload::{Census, Workload};

/// The smallest buffer. A few messages fill it and wrap around.
pub const SMALL_BUFFER: usize = 2304;

#[derive(Clone, Copy, Debug)]
enum Event {
    Connect,
    Reset(usize),
    Receive(usize),
    Complete(usize),
    StartListener(usize),
    StartOther(usize),
    Run(usize),
}

pub struct Simulation {
    pub network: Network,
    pub tally: Tally,
    /// Prints every event.
    pub is_traced: bool,
    workload: Workload,
    /// How many more programs will start, besides readers and servers.
    programs_left: usize,
    /// How often each side's network, and its programs, are chosen. So either can fall behind.
    speeds: [[usize; 2]; 2],
    processes: Vec<Process>,
    is_reset_due: [bool; 2],
    ledger: Ledger,
    totals: Totals,
    /// These are indexed by the receiving side.
    taps: [Tap; 2],
    fifos: Option<[Fifo; 2]>,
}

impl Simulation {
    pub fn new(dice: &mut impl Dice, workload: Workload, buffer: usize, programs: usize) -> Self {
        Self {
            network: Network::new(buffer),
            tally: Tally::default(),
            is_traced: false,
            workload,
            programs_left: programs,
            speeds: [(); 2].map(|()| [(); 2].map(|()| dice.pick(&[1, 3, 9]))),
            processes: Vec::new(),
            is_reset_due: [false; 2],
            ledger: Ledger::default(),
            totals: Totals::default(),
            taps: Default::default(),
            fifos: (workload == Workload::Transfers).then(Default::default),
        }
    }

    fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{line}");
        }
    }

    fn census(&self, side: usize) -> Census {
        let mut census = Census::default();
        let processes = self.processes.iter().filter(|it| it.side == side);
        processes.for_each(|it| census.count(&it.program));
        census
    }

    /// The possible events, each with its weight.
    fn events(&self) -> Vec<(Event, usize)> {
        let mut events = Vec::with_capacity(16);
        if !self.network.is_connected() && self.is_reset_due == [false; 2] {
            events.push((Event::Connect, 3));
        }
        for (side, [network, programs]) in self.speeds.into_iter().enumerate() {
            let census = self.census(side);
            let has_place = self.programs_left != 0 && self.workload.has_place(side, census);
            let all = [
                (self.is_reset_due[side], Event::Reset(side), 3),
                (
                    self.network.can_receive(side),
                    Event::Receive(side),
                    network,
                ),
                (
                    self.network.ends[side].can_complete(),
                    Event::Complete(side),
                    network,
                ),
                (
                    self.workload.needs_listener(side, census),
                    Event::StartListener(side),
                    programs,
                ),
                (has_place, Event::StartOther(side), 1),
            ];
            events.extend(all.iter().filter(|it| it.0).map(|it| (it.1, it.2)));
        }
        for (index, process) in self.processes.iter().enumerate() {
            if process.asleep_on.is_none() && process.program != Program::Supervisor {
                events.push((Event::Run(index), self.speeds[process.side][1]));
            }
        }
        events
    }

    pub fn is_at_rest(&self) -> bool {
        self.events().is_empty()
    }

    /// Runs one possible event, chosen at random. Returns whether any was possible.
    pub fn step(&mut self, dice: &mut impl Dice) -> bool {
        let events = self.events();
        if events.is_empty() {
            return false;
        }
        let (choice, mut sum) = (dice.roll(events.iter().map(|it| it.1).sum()), 0);
        let chosen = events.into_iter().find(|(_, weight)| {
            sum += weight;
            sum > choice
        });
        match chosen.unwrap().0 {
            Event::Connect => self.network.connect(dice),
            Event::Reset(side) => self.reset(side),
            Event::Receive(side) => self.receive(side, dice),
            Event::Complete(side) => self.network.ends[side].complete(),
            Event::StartListener(side) => self.start(side, self.workload.listener(dice)),
            Event::StartOther(side) => {
                self.programs_left -= 1;
                self.start(side, self.workload.other(dice, self.census(side)));
            }
            Event::Run(index) => self.run(index, dice),
        }
        true
    }

    fn receive(&mut self, side: usize, dice: &mut impl Dice) {
        let channel = &self.network.ends[side].channel;
        let (was_empty, acknowledged) = (channel.peek().is_none(), channel.streams.acknowledged());
        let frame = self.network.receive(side);
        for arrival in self.taps[side].decode(&frame) {
            self.note_arrival(side, arrival);
        }
        let end = &mut self.network.ends[side];
        if dice.roll(32) == 31 {
            end.link.beat();
            end.channel.streams.acknowledge_soon();
            end.pump();
        }
        let is_readable = was_empty && end.channel.peek().is_some();
        let is_stopped = end.channel.take_stop();
        let is_writable = is_stopped || end.channel.streams.acknowledged() != acknowledged;
        let is_left = end.channel.streams.goodbye() == Goodbye::Received;
        if is_stopped {
            self.note_stop(side);
        }
        if is_readable {
            self.wake(side, Queue::Readable);
        }
        if is_writable {
            self.wake(side, Queue::Writable);
        }
        if is_left {
            self.reload(1 - side);
        }
    }

    fn note_arrival(&mut self, side: usize, arrival: Arrival) {
        match (arrival, &mut self.fifos) {
            (Arrival::Message(bytes), _) => {
                let index = self.ledger.identify(&bytes);
                self.trace(format_args!("message {index} arrives"));
                let was_there =
                    std::mem::replace(&mut self.ledger.messages[index].has_arrived, true);
                assert!(!was_there, "message {index} has arrived twice");
            }
            (Arrival::Open, Some(fifos)) => fifos[side].opened(&self.ledger, 1 - side),
            (Arrival::End, Some(fifos)) => fifos[side].ended(),
            (_, None) => {}
        }
    }

    /// A writer whose reader has left holds its transfer open no longer.
    fn note_stop(&mut self, side: usize) {
        self.trace(format_args!("a stop arrives at side {side}"));
        let channel = &self.network.ends[side].channel;
        for Process { id, file, .. } in self.processes.iter().filter(|it| it.side == side) {
            let has_written = self.ledger.files[*file].has_written;
            if channel.is_broken(*id) || (has_written && !channel.is_writer(*id)) {
                self.ledger.break_pipe(*file);
            }
        }
    }
}

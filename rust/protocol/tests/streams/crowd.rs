// SPDX-License-Identifier: GPL-2.0

//! Seeded programs at both ends open, write, read, answer, stop and end streams, while connections
//! are cut. [`Sockets`](crate::sockets::Sockets) checks the windows and the room at each arrival.

use crate::{
    common::{Dice, Seed},
    node::Node,
    pair::{Pair, Path},
};
use std::{collections::VecDeque, mem::take};
use tandem_protocol::stream::{Config, End, OPEN_COST};

#[derive(Clone, Copy, Debug)]
struct Plan {
    config: Config,
    /// How many streams each end opens, not counting answers.
    requests: usize,
    /// No stream ends until each end has this many incoming streams open.
    at_once: usize,
    /// The most words in a stream.
    words: usize,
    /// A writer waits while this many of its bytes are not acknowledged.
    send_buffer: usize,
    /// About one in this many frames is followed by a cut.
    cut_every: usize,
}

/// The programs at one end.
#[derive(Default)]
struct Programs {
    requests: usize,
    /// Each writer's stream, and how many words it has yet to write.
    writers: Vec<(usize, usize)>,
    readers: Vec<usize>,
    accepted: usize,
    unanswered: VecDeque<usize>,
}

struct Crowd {
    plan: Plan,
    dice: Seed,
    pair: Pair,
    programs: [Programs; 2],
    may_end: bool,
    has_moved: bool,
    cuts: usize,
}

fn wants_answer(id: usize, node: &Node) -> bool {
    id % 3 == 0 && node.sockets.receiving[id].label[1] == 0
}

impl Crowd {
    /// Lets a few things happen on the connection.
    fn stir(&mut self) {
        for _ in 0..self.dice.pick(&[0, 0, 0, 0, 1, 2, 8]) {
            let side = self.dice.roll(2);
            self.has_moved |= match self.dice.roll(5) {
                0 | 1 => self.pair.send(side),
                2 => self.pair.complete(side),
                _ => self.deliver(side),
            };
        }
    }

    /// A cut only follows a frame, so it cannot end a deadlock.
    fn deliver(&mut self, side: usize) -> bool {
        let has_arrived = self.pair.deliver(side);
        if has_arrived && self.dice.roll(self.plan.cut_every) == 0 {
            self.pair.reconnect(Path::random(&mut self.dice));
            self.cuts += 1;
        }
        has_arrived
    }

    /// Opens streams. Returns whether a program waits for a slot.
    fn open(&mut self, side: usize) -> bool {
        let (node, programs) = (&mut self.pair.nodes[side], &mut self.programs[side]);
        while programs.requests < self.plan.requests || !programs.unanswered.is_empty() {
            if node.streams.free() == 0 {
                return true;
            }
            let answers = programs.unanswered.pop_front();
            programs.requests += usize::from(answers.is_none());
            let words = self.dice.between(0, self.plan.words);
            programs.writers.push((node.open(answers), words));
            self.has_moved = true;
        }
        false
    }

    /// Gives each writer a turn. Returns whether one waits for its buffer.
    fn write(&mut self, side: usize) -> bool {
        let (mut writers, mut is_waiting) = (take(&mut self.programs[side].writers), false);
        writers.retain_mut(|(id, words)| {
            self.stir();
            let node = &mut self.pair.nodes[side];
            let sender = &node.sockets.sending[*id];
            let space = (self.plan.send_buffer - sender.kept.len()) / 8;
            if sender.stopped.is_some() {
                return false;
            } else if *words == 0 && self.may_end {
                let ends = [End::Clean, End::Clean, End::Abort, End::Continued];
                node.end(*id, self.dice.pick(&ends));
                self.has_moved = true;
                return false;
            } else if *words != 0 && space == 0 {
                is_waiting = true;
            } else if *words != 0 {
                let len = self.dice.between(1, space.min(*words));
                node.write(*id, 8 * len);
                (*words, self.has_moved) = (*words - len, true);
            }
            true
        });
        self.programs[side].writers = writers;
        is_waiting
    }

    /// Gives each reader a turn.
    fn read(&mut self, side: usize) {
        let (node, programs) = (&self.pair.nodes[side], &mut self.programs[side]);
        let new = programs.accepted..node.sockets.receiving.len();
        let asked = new.clone().filter(|&id| wants_answer(id, node));
        programs.unanswered.extend(asked);
        self.has_moved |= !new.is_empty();
        programs.accepted = new.end;
        programs.readers.extend(new);
        let mut readers = take(&mut programs.readers);
        readers.retain(|&id| {
            self.stir();
            let node = &mut self.pair.nodes[side];
            let len = node.read(id, 8 * self.dice.between(1, self.plan.words));
            // A stop that follows no event could end a deadlock.
            if self.may_end && len != 0 && self.dice.roll(self.plan.words / 8 + 8) == 0 {
                node.stop(id);
            }
            let is_closed = node.close(id);
            self.has_moved |= len != 0 || is_closed;
            !is_closed
        });
        self.programs[side].readers = readers;
    }

    /// Runs until nothing has moved for two rounds.
    fn run(&mut self) {
        let mut idle_rounds = 0;
        let stopped = (0..1_000_000).any(|_| {
            for side in 0..2 {
                self.pair.nodes[side].sockets.is_waiting = self.open(side) | self.write(side);
                self.read(side);
                self.has_moved |= self.pair.send(side) | self.deliver(side);
                self.has_moved |= self.pair.complete(side);
            }
            let mut open = self.pair.nodes.iter().map(|node| node.sockets.open);
            self.may_end |= open.all(|open| open >= self.plan.at_once);
            idle_rounds = if take(&mut self.has_moved) {
                0
            } else {
                idle_rounds + 1
            };
            idle_rounds == 2
        });
        assert!(stopped, "the programs never finish");
    }

    /// Compares what `side` has sent with what its peer has read.
    fn verify(&self, side: usize) {
        let (node, peer) = (&self.pair.nodes[side], &self.pair.nodes[1 - side]);
        assert_eq!(node.sockets.sending.len(), peer.sockets.receiving.len());
        assert_eq!(node.streams.free(), self.plan.config.streams.into());
        assert_eq!(peer.sockets.held, 0);
        for (sender, receiver) in node.sockets.sending.iter().zip(&peer.sockets.receiving) {
            assert!(sender.is_finished && receiver.received == sender.sent);
            assert!(sender.stopped.is_none() || sender.stopped == receiver.stopped);
            let is_whole = receiver.received == sender.written && receiver.end == sender.end;
            assert!(is_whole || (sender.stopped.is_some() && receiver.end == Some(End::Abort)));
        }
        let asked = (0..peer.sockets.receiving.len()).filter(|&id| wants_answer(id, peer));
        let labels = node.sockets.receiving.iter().map(|it| it.label[1] as usize);
        assert!(asked.eq(labels.filter_map(|answers| answers.checked_sub(1))));
    }
}

fn simulate(mut dice: Seed, plan: Plan) -> Crowd {
    let mut crowd = Crowd {
        plan,
        pair: Pair::on(Path::random(&mut dice), plan.config),
        dice,
        programs: Default::default(),
        may_end: plan.at_once == 0,
        has_moved: false,
        cuts: 0,
    };
    crowd.run();
    for programs in &crowd.programs {
        let is_busy = !programs.writers.is_empty() || !programs.readers.is_empty();
        assert!(!is_busy && programs.requests == plan.requests, "deadlock");
    }
    crowd.pair.finish();
    (0..2).for_each(|side| crowd.verify(side));
    crowd
}

#[test]
fn ten_thousand_streams_in_each_direction_deliver_their_own_bytes() {
    let plan = Plan {
        config: Config {
            streams: 10_000,
            window: 512,
            quantum: 256,
            room: 1 << 20,
        },
        requests: 25_000,
        at_once: 10_000,
        words: 200,
        send_buffer: 1024,
        cut_every: 100,
    };
    let crowd = simulate(Seed(1), plan);
    let sockets = &crowd.pair.nodes[0].sockets;
    let stops = sockets.sending.iter().filter(|it| it.stopped.is_some());
    let (streams, stops, cuts) = (sockets.sending.len(), stops.count(), crowd.cuts);
    let held = sockets.most_held;
    println!("{streams} streams, {stops} stops, {cuts} cuts, at most {held} bytes held");
    assert!(stops > 500 && cuts > 100);
}

fn random_limits(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let mut dice = Seed(seed);
        let streams = dice.pick(&[1, 2, 5, 40, 300]);
        let config = Config {
            streams,
            window: dice.pick(&[8, 64, 1000, 1 << 16, u64::MAX]),
            quantum: dice.pick(&[8, 200, 4096, u64::MAX]),
            room: (u64::from(streams) + 1) * OPEN_COST * dice.pick(&[2, 10, 1000]),
        };
        let plan = Plan {
            config,
            requests: dice.between(1, 2 * usize::from(streams) + 4),
            at_once: 0,
            words: dice.pick(&[1, 20, 2000 / usize::from(streams)]),
            send_buffer: dice.pick(&[8, 512, 1 << 16]),
            cut_every: dice.pick(&[8, 50, usize::MAX]),
        };
        let result = std::panic::catch_unwind(|| simulate(dice, plan));
        assert!(result.is_ok(), "seed {seed}: {plan:?}");
    }
}

#[test]
fn streams_deliver_under_any_limits() {
    random_limits(0..500);
}

#[test]
#[ignore = "takes over 10 s"]
fn streams_deliver_under_any_limits_for_many_seeds() {
    random_limits(500..30_000);
}

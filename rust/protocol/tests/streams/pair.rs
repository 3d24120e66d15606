// SPDX-License-Identifier: GPL-2.0

//! Two nodes and the connection between them, with its credits and seals.

use crate::{
    common::{hello, sender::Sender, Dice, Heap},
    node::Node,
};
use tandem_protocol::{
    stream::{Config, Memory},
    wire::{
        hello::{Hello, Mode},
        seal::{Seals, SEAL},
    },
};

pub const MTUS: [usize; 5] = [256, 512, 1024, 2048, 4096];

/// What can differ from one connection to the next.
#[derive(Clone, Copy)]
pub struct Path {
    pub mtu: usize,
    pub frame_size: usize,
    pub credits: [u16; 2],
}

impl Path {
    pub const USUAL: Self = Self {
        mtu: 1024,
        frame_size: 4096,
        credits: [8; 2],
    };

    pub fn random(dice: &mut impl Dice) -> Self {
        let largest = dice.pick(&[300, 1100, 5000, 32 << 10]);
        Self {
            mtu: dice.pick(&MTUS),
            frame_size: dice.between(256, largest),
            credits: [(); 2].map(|()| dice.pick(&[1, 2, 3, 8, 64])),
        }
    }
}

/// One end of a connection.
struct Wire {
    sender: Sender,
    seals: Seals,
    /// While a signalled send is in flight: how many frames must arrive before it can complete.
    signal: Option<usize>,
}

fn wires(path: Path) -> [Wire; 2] {
    let hellos = path.credits.map(|window| Hello {
        window,
        frame_size: path.frame_size as u32,
        ..hello(Mode::Channel)
    });
    [0, 1].map(|side| Wire {
        sender: Sender::new(&hellos[side], &hellos[1 - side]),
        seals: Seals::for_each_packet(path.mtu),
        signal: None,
    })
}

pub struct Pair<M: Memory = Heap> {
    pub nodes: [Node<M>; 2],
    wires: [Wire; 2],
    /// How many frames each node has sent.
    pub frames: [usize; 2],
}

impl Pair {
    /// An idle pair on the usual path.
    pub fn new(config: Config) -> Self {
        Self::on(Path::USUAL, config)
    }
}

impl<M: Memory> Pair<M> {
    /// An idle pair.
    pub fn on(path: Path, config: Config) -> Self {
        let mut pair = Self {
            nodes: [0, 1].map(|side| Node::new(side, config)),
            wires: wires(path),
            frames: [0; 2],
        };
        pair.reconnect(path);
        pair.settle();
        pair.frames = [0; 2];
        pair
    }

    /// Loses the frames in flight, and starts a new connection.
    pub fn reconnect(&mut self, path: Path) {
        self.wires = wires(path);
        for node in &mut self.nodes {
            node.streams.connect(path.frame_size, path.mtu);
        }
    }

    /// Sends a frame from `side`, if one is due.
    pub fn send(&mut self, side: usize) -> bool {
        let (wire, node) = (&mut self.wires[side], &mut self.nodes[side]);
        if !wire.sender.send(node) {
            return false;
        }
        let frame = wire.sender.frames.back_mut().unwrap();
        let len = frame.len();
        frame.resize(len + SEAL, 0);
        wire.seals.close(frame, len).unwrap();
        if node.streams.take_signal() {
            assert_eq!(wire.signal.replace(wire.sender.frames.len()), None);
        }
        self.frames[side] += 1;
        true
    }

    /// Delivers the oldest frame that `side` has in flight, if any.
    pub fn deliver(&mut self, side: usize) -> bool {
        let wire = &mut self.wires[side];
        let Some(sealed) = wire.sender.frames.pop_front() else {
            return false;
        };
        wire.signal = wire.signal.map(|ahead| ahead.saturating_sub(1));
        let (wire, node) = (&mut self.wires[1 - side], &mut self.nodes[1 - side]);
        let frame = wire.seals.open(&sealed).unwrap();
        wire.sender.link.receive(frame, node).unwrap();
        true
    }

    /// Completes the signalled send of `side`, if it has arrived.
    pub fn complete(&mut self, side: usize) -> bool {
        let signal = self.wires[side].signal.take_if(|ahead| *ahead == 0);
        signal.inspect(|_| self.nodes[side].streams.send_completed());
        signal.is_some()
    }

    /// Sends all that `side` can send now, and delivers it. Returns whether anything happened.
    pub fn flush(&mut self, side: usize) -> bool {
        let mut is_busy = false;
        while self.send(side) {}
        while self.deliver(side) {
            is_busy = true;
        }
        self.complete(side) || is_busy
    }

    /// Runs until both nodes are silent. Returns the number of round trips.
    pub fn settle(&mut self) -> usize {
        let trips = (0..100_000).find(|_| !(self.flush(0) | self.flush(1)));
        trips.expect("the nodes never fall silent")
    }

    /// Settles, and then acknowledges all that has arrived, as the heartbeat does.
    pub fn finish(&mut self) {
        self.settle();
        for node in &mut self.nodes {
            node.streams.acknowledge_soon();
        }
        self.settle();
    }
}

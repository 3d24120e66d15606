// SPDX-License-Identifier: GPL-2.0

//! Two nodes and the connection between them, with its credits and seals.

use super::{
    adapter::{Abilities, Adapter, Frame},
    hello,
    sender::Sender,
    Dice,
};
use std::ops::Deref;
use tandem_protocol::{
    stream::{Carrier, Memory, Streams, NO_MEMORY},
    wire::hello::{Hello, Mode},
};

pub const MTUS: [usize; 5] = [256, 512, 1024, 2048, 4096];

/// What can differ from one connection to the next.
#[derive(Clone, Copy)]
pub struct Path {
    pub mtu: usize,
    pub frame_size: usize,
    pub credits: [u16; 2],
    pub abilities: Abilities,
}

impl Path {
    pub const USUAL: Self = Self {
        mtu: 1024,
        frame_size: 4096,
        credits: [8; 2],
        abilities: Abilities::NONE,
    };

    pub fn random(dice: &mut impl Dice) -> Self {
        let largest = dice.pick(&[300, 1100, 5000, 32 << 10]);
        Self {
            mtu: dice.pick(&MTUS),
            frame_size: dice.between(256, largest),
            credits: [(); 2].map(|()| dice.pick(&[1, 2, 3, 8, 64])),
            abilities: Abilities::random(dice),
        }
    }
}

/// One end of a connection.
struct Wire {
    sender: Sender,
    adapter: Adapter,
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
        adapter: Adapter::new(path.mtu, path.abilities),
        signal: None,
    })
}

/// What the connection needs from each of its nodes.
pub trait Peer: Carrier<Chunk: Deref<Target = [u8]>, Frame = Frame> {
    fn streams(&mut self) -> &mut Streams<impl Memory>;

    /// Called after each frame, even if the node took only part of it.
    fn after_frame(&mut self) {}
}

pub struct Pair<N> {
    pub nodes: [N; 2],
    path: Path,
    wires: [Wire; 2],
    /// How many frames each node has sent.
    pub frames: [usize; 2],
    /// How many connections have ended because a node had no memory for a frame.
    pub shortages: usize,
}

impl<N: Peer> Pair<N> {
    /// An idle pair.
    pub fn of(nodes: [N; 2], path: Path) -> Self {
        let mut pair = Self {
            nodes,
            path,
            wires: wires(path),
            frames: [0; 2],
            shortages: 0,
        };
        pair.reconnect(path);
        pair.settle();
        pair.frames = [0; 2];
        pair
    }

    /// Loses the frames in flight, and starts a new connection.
    pub fn reconnect(&mut self, path: Path) {
        (self.path, self.wires) = (path, wires(path));
        for node in &mut self.nodes {
            node.streams().connect(path.frame_size, path.abilities.gap);
        }
    }

    pub fn adapter(&mut self, side: usize) -> &mut Adapter {
        &mut self.wires[side].adapter
    }

    /// Sends a frame from `side`, if one is due.
    pub fn send(&mut self, side: usize) -> bool {
        let (wire, node) = (&mut self.wires[side], &mut self.nodes[side]);
        let room = wire.adapter.seals.room(self.path.frame_size);
        if !wire.sender.send_within(node, room) {
            return false;
        }
        let frame = wire.sender.frames.back_mut().unwrap();
        *frame = wire.adapter.send(node, std::mem::take(frame));
        assert!(frame.len() <= self.path.frame_size);
        if node.take_signal() {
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
        let result = wire.adapter.receive(&mut wire.sender.link, node, sealed);
        node.after_frame();
        if let Err(violation) = result {
            assert_eq!(violation, NO_MEMORY);
            self.shortages += 1;
            self.reconnect(self.path);
        }
        true
    }

    /// Completes the signalled send of `side`, if it has arrived.
    pub fn complete(&mut self, side: usize) -> bool {
        let signal = self.wires[side].signal.take_if(|ahead| *ahead == 0);
        signal.inspect(|_| self.nodes[side].streams().send_completed());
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
            node.streams().acknowledge_soon();
        }
        self.settle();
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Two ends of a channel, and a connection between them that can be cut at any time.

use crate::common::{
    adapter::{Abilities, Adapter, Frame},
    hello, Dice, Heap,
};
use std::collections::VecDeque;
use tandem_protocol::{
    channel::{Channel, FileId},
    flow::{Demand, Link, Payload, Traffic, FREE_FRAMES},
    stream::Goodbye,
    wire::hello::{Hello, Mode},
};

pub struct End {
    pub channel: Channel<Heap>,
    pub link: Link,
    pub adapter: Adapter,
    is_connected: bool,
    /// The frames that the peer has not received yet, and how many receives it has posted.
    frames: VecDeque<Vec<u8>>,
    peer_receives: usize,
    /// The limit on sends in flight, and for each send in flight whether it is signalled.
    depth: usize,
    sends: Vec<bool>,
}

impl End {
    /// Sends all frames that are due. Like the `rdma` crate, it signals one send in each half of the
    /// ring.
    pub fn pump(&mut self) {
        while self.is_connected
            && self.channel.streams.goodbye() != Goodbye::Sent
            && self.sends.len() < self.depth
            && self.link.is_due(&self.channel)
        {
            // A real send buffer holds old data.
            let mut buffer = vec![0xa5; self.adapter.seals.room(self.link.frame_size())];
            let (_, len) = self.link.write(&mut buffer, &mut self.channel).unwrap();
            buffer.truncate(len);
            let sealed = self.adapter.send(&mut self.channel, buffer);
            assert!(sealed.len() <= self.link.frame_size());
            self.frames.push_back(sealed);
            assert!(
                self.frames.len() <= self.peer_receives,
                "a frame would find no receive"
            );
            let unsignalled = self.sends.iter().rev().take_while(|&&is| !is).count();
            let signal = self.channel.streams.take_signal() || 2 * (unsignalled + 1) >= self.depth;
            self.sends.push(signal);
        }
    }

    /// What a user does after a call.
    pub fn kick(&mut self) {
        if self.channel.demand() == Demand::Ready {
            self.pump();
        }
    }

    pub fn can_complete(&self) -> bool {
        self.sends[..self.sends.len() - self.frames.len()].contains(&true)
    }

    /// The peer's adapter acknowledges the oldest sends.
    pub fn complete(&mut self) {
        self.sends
            .drain(..=self.sends.iter().position(|&is| is).unwrap());
        self.channel.streams.send_completed();
        self.pump();
    }
}

pub struct Network {
    pub ends: [End; 2],
    buffer: usize,
    lives: u64,
    earlier_traffic: [Traffic; 2],
}

impl Network {
    /// Two ends with buffers of `buffer` bytes, which are not connected yet.
    pub fn new(buffer: usize) -> Self {
        let hello = hello(Mode::Channel);
        // Both ends use the same numbers, so that mixing them up shows.
        let ends = [(); 2].map(|()| End {
            channel: Channel::new(buffer, 0).unwrap(),
            link: Link::new(&hello, &hello),
            adapter: Adapter::new(256, Abilities::NONE),
            is_connected: false,
            frames: VecDeque::new(),
            peer_receives: 0,
            depth: 0,
            sends: Vec::new(),
        });
        Self {
            ends,
            buffer,
            lives: 0,
            earlier_traffic: Default::default(),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.ends[0].is_connected
    }

    /// Drops every frame in flight.
    pub fn cut(&mut self) {
        for end in &mut self.ends {
            end.is_connected = false;
            end.frames.clear();
            end.sends.clear();
        }
    }

    /// Replaces one end with a new one. The connection must be cut.
    pub fn reload(&mut self, side: usize) {
        self.lives += 1;
        let random = self.lives.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.ends[side].channel = Channel::new(self.buffer, random).unwrap();
    }

    /// Starts a connection with new sizes.
    pub fn connect(&mut self, dice: &mut impl Dice) {
        self.cut();
        self.earlier_traffic = [0, 1].map(|side| self.traffic(side));
        let packet = 256 << dice.roll(5);
        let scale = if self.buffer > 1 << 16 { 16 } else { 1 };
        let hellos = [(); 2].map(|()| Hello {
            window: dice.pick(&[1, 2, 3, 5, 20]),
            frame_size: scale * dice.pick(&[256, 261, 504, 512, 520, 1024, 4096]),
            ..hello(Mode::Channel)
        });
        for (side, end) in self.ends.iter_mut().enumerate() {
            end.link = Link::new(&hellos[side], &hellos[1 - side]);
            end.adapter = Adapter::new(packet, Abilities::random(dice));
            end.peer_receives = usize::from(hellos[1 - side].window) + FREE_FRAMES;
            (end.depth, end.is_connected) = (dice.pick(&[1, 2, 64]), true);
            end.channel
                .streams
                .connect(end.link.frame_size(), end.adapter.abilities.gap);
            end.pump();
        }
    }

    pub fn can_receive(&self, side: usize) -> bool {
        !self.ends[1 - side].frames.is_empty()
    }

    /// Delivers the next frame to `side`, and returns it.
    pub fn receive(&mut self, side: usize) -> Frame {
        let sealed = self.ends[1 - side].frames.pop_front().unwrap();
        let end = &mut self.ends[side];
        let result = end.adapter.receive(&mut end.link, &mut end.channel, sealed);
        end.pump();
        result.expect("a valid frame was refused")
    }

    /// The counters of all connections so far.
    pub fn traffic(&self, side: usize) -> Traffic {
        let (earlier, now) = (self.earlier_traffic[side], self.ends[side].link.traffic);
        Traffic {
            tx_messages: earlier.tx_messages + now.tx_messages,
            tx_bytes: earlier.tx_bytes + now.tx_bytes,
            rx_messages: earlier.rx_messages + now.rx_messages,
            rx_bytes: earlier.rx_bytes + now.rx_bytes,
            credit_stalls: earlier.credit_stalls + now.credit_stalls,
        }
    }
}

/// Accepts `message`. The file must be prepared, and there must be room.
pub fn commit(channel: &mut Channel<Heap>, id: FileId, message: &[u8]) {
    let mut offset = 0;
    while offset < message.len() {
        let piece = channel.draft(offset, message.len() - offset);
        piece.copy_from_slice(&message[offset..][..piece.len()]);
        offset += piece.len();
    }
    channel.commit(id, message.len());
}

/// The next `len` bytes for the reader.
pub fn copy(channel: &Channel<Heap>, len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let piece = channel.bytes(bytes.len(), len - bytes.len());
        assert!(!piece.is_empty());
        bytes.extend(piece);
    }
    bytes
}

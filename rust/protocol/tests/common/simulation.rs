// SPDX-License-Identifier: GPL-2.0

//! Two ends of a channel, their users, and a connection that can be cut between any two events.
//!
//! There is no clock, so no heartbeat can hide a deadlock: when no event is possible, everything
//! must have been delivered.

use super::{hello, sender::Sender, Dice};
use tandem_protocol::{
    channel::{Channel, Next},
    flow::Traffic,
    wire::hello::{Hello, Mode},
};

#[derive(Clone, Copy, Debug)]
enum Event {
    Write,
    Read,
    Fsync,
    /// A frame arrives from the peer.
    Receive,
    /// The peer's adapter acknowledges our oldest sends.
    Complete,
}

pub struct End {
    pub channel: Channel<Vec<u8>>,
    pub sender: Sender,
    hello: Hello,
    /// The limit on sends in flight, and for each send in flight whether it is signalled.
    depth: usize,
    sends: Vec<bool>,
    /// The messages that the user will write; the first `written` are committed. An empty message
    /// is an end mark.
    script: Vec<Vec<u8>>,
    written: usize,
    /// Whether the user has called `await_acknowledgement`, as it does once before it sleeps.
    is_waiting: bool,
    /// How many of the peer's messages the user has read, and how much of the next.
    read: (usize, usize),
    earlier_connections: Vec<Traffic>,
}

impl End {
    fn new(dice: &mut impl Dice, buffer: usize, messages: usize) -> Self {
        let channel = Channel::new(vec![0; buffer], vec![0; buffer]);
        let (max, mut script) = (channel.outbox.max_message(), Vec::<Vec<u8>>::new());
        for _ in 0..dice.roll(messages + 1) {
            let len = match dice.roll(8) {
                0 if script.last().is_some_and(|last| !last.is_empty()) => 0,
                1 => max - dice.roll(9),
                2 | 3 => 1 + dice.roll(max),
                _ => 1 + dice.roll(40),
            };
            let number = script.len();
            script.push((0..len).map(|at| (number * 37 + at % 251) as u8).collect());
        }
        let hello = Hello {
            window: [1, 2, 3, 5, 20][dice.roll(5)],
            frame_size: [256, 261, 512][dice.roll(3)],
            ..hello(Mode::Channel)
        };
        Self {
            channel,
            sender: Sender::new(&hello, &hello),
            hello,
            depth: [1, 2, 64][dice.roll(3)],
            sends: Vec::new(),
            script,
            written: 0,
            is_waiting: false,
            read: (0, 0),
            earlier_connections: Vec::new(),
        }
    }

    /// Sends all frames that are due. Like the `rdma` crate, it signals one send in each half of
    /// the ring.
    pub fn pump(&mut self) {
        while self.sends.len() < self.depth && self.sender.send(&mut self.channel) {
            let unsignalled = self.sends.iter().rev().take_while(|&&is| !is).count();
            let signal = self.channel.take_signal() || 2 * (unsignalled + 1) >= self.depth;
            self.sends.push(signal);
        }
    }

    fn can_write(&self) -> bool {
        let next = self.script.get(self.written);
        next.is_some_and(|next| next.is_empty() || self.channel.outbox.has_room(next.len()))
    }

    fn write(&mut self) {
        let (message, mut offset) = (&self.script[self.written], 0);
        while offset < message.len() {
            let piece = self.channel.outbox.draft(offset, message.len() - offset);
            piece.copy_from_slice(&message[offset..][..piece.len()]);
            offset += piece.len();
        }
        self.channel.outbox.commit(message.len());
        (self.written, self.is_waiting) = (self.written + 1, false);
    }

    fn read(&mut self, written: &[Vec<u8>], dice: &mut impl Dice) {
        const BROKEN: &str = "a message was lost, repeated or reordered";
        let (inbox, (number, offset)) = (&mut self.channel.inbox, self.read);
        let rest = &written.get(number).expect(BROKEN)[offset..];
        let next = match rest.len() {
            0 => Next::End,
            len => Next::Bytes(len),
        };
        assert_eq!(inbox.peek(), Some(next), "{BROKEN}");
        let bytes = inbox.bytes(0, rest.len().min([usize::MAX, 5, 300][dice.roll(3)]));
        assert!(rest.starts_with(bytes), "{BROKEN}");
        let len = bytes.len();
        inbox.consume(len);
        self.read = match len == rest.len() {
            true => (number + 1, 0),
            false => (number, offset + len),
        };
    }

    fn total(&self, counter: fn(&Traffic) -> u64) -> u64 {
        counter(&self.sender.link.traffic)
            + self.earlier_connections.iter().map(counter).sum::<u64>()
    }
}

pub struct Simulation {
    pub ends: [End; 2],
}

impl Simulation {
    /// Each end gets buffers of `buffer` bytes, and up to `messages` messages to write.
    pub fn new(dice: &mut impl Dice, buffer: usize, messages: usize) -> Self {
        let ends = [(); 2].map(|()| End::new(dice, buffer, messages));
        let mut simulation = Self { ends };
        simulation.reconnect();
        simulation
    }

    /// Drops every frame in flight, and connects again.
    pub fn reconnect(&mut self) {
        let theirs = [self.ends[1].hello, self.ends[0].hello];
        for (end, theirs) in self.ends.iter_mut().zip(theirs) {
            end.earlier_connections.push(end.sender.link.traffic);
            (end.sender, end.sends) = (Sender::new(&end.hello, &theirs), Vec::new());
            end.channel.connect(end.sender.link.frame_size());
            end.pump();
        }
    }

    /// Runs one possible event, chosen at random. Returns whether any was possible.
    pub fn step(&mut self, dice: &mut impl Dice) -> bool {
        let mut possible = Vec::new();
        for (side, end) in self.ends.iter().enumerate() {
            let arrived = &end.sends[..end.sends.len() - end.sender.frames.len()];
            let events = [
                (Event::Write, end.can_write()),
                (Event::Read, end.channel.inbox.peek().is_some()),
                (Event::Fsync, !end.is_waiting && !end.can_write()),
                (
                    Event::Receive,
                    !self.ends[1 - side].sender.frames.is_empty(),
                ),
                (Event::Complete, arrived.contains(&true)),
            ];
            possible.extend(
                events
                    .iter()
                    .filter(|(_, can)| *can)
                    .map(|(event, _)| (side, *event)),
            );
        }
        if possible.is_empty() {
            return false;
        }
        let (side, event) = possible[dice.roll(possible.len())];
        let [first, second] = &mut self.ends;
        let (end, peer) = if side == 0 {
            (first, second)
        } else {
            (second, first)
        };
        match event {
            Event::Write => end.write(),
            Event::Read => end.read(&peer.script[..peer.written], dice),
            Event::Fsync => {
                end.channel.outbox.await_acknowledgement();
                end.is_waiting = true;
            }
            Event::Receive => {
                let frame = peer.sender.frames.pop_front().unwrap();
                let result = end.sender.link.receive(&frame, &mut end.channel);
                result.expect("a valid frame was refused");
                if dice.roll(16) == 0 {
                    end.sender.link.beat();
                    end.channel.inbox.acknowledge_soon();
                }
            }
            Event::Complete => {
                end.sends
                    .drain(..=end.sends.iter().position(|&is| is).unwrap());
                end.channel.send_completed();
            }
        }
        end.pump();
        let acknowledged = &end.script[..end.channel.outbox.acknowledged() as usize];
        let messages = acknowledged.iter().filter(|message| !message.is_empty());
        assert!(
            messages.count() as u64 <= peer.total(|traffic| traffic.rx_messages),
            "fsync would return too early"
        );
        true
    }

    /// Runs until no event is possible, and checks that everything has arrived. Returns the number
    /// of events.
    pub fn finish(mut self, dice: &mut impl Dice) -> usize {
        let steps = (0..1_000_000).find(|_| !self.step(dice));
        for (end, peer) in self.ends.iter().zip(self.ends.iter().rev()) {
            assert_eq!(peer.read, (end.script.len(), 0), "the channel is stuck");
            let outbox = &end.channel.outbox;
            assert_eq!(outbox.acknowledged(), outbox.accepted(), "fsync is stuck");
            assert_eq!(outbox.unacknowledged(), 0);
            let messages = end.script.iter().filter(|message| !message.is_empty());
            let expected = (
                messages.clone().count() as u64,
                messages.flatten().count() as u64,
            );
            assert_eq!(
                (end.total(|t| t.tx_messages), end.total(|t| t.tx_bytes)),
                expected
            );
            assert_eq!(
                (peer.total(|t| t.rx_messages), peer.total(|t| t.rx_bytes)),
                expected
            );
        }
        steps.expect("the ends never stop sending")
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Two ends of a channel, their users, and a connection that can be cut between any two events.
//!
//! There is no clock, so nothing is rescued by a heartbeat: if no event is possible, all must be done.

use super::{hello, wire::Wire, Dice};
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
    /// A frame of the peer's comes in.
    Receive,
    /// The peer's adapter acknowledges our oldest sends.
    Complete,
}

pub struct End {
    pub channel: Channel<Vec<u8>>,
    pub wire: Wire,
    hello: Hello,
    /// The most sends in flight, and whether each of those in flight is signalled.
    depth: usize,
    sends: Vec<bool>,
    /// What the user will write, of which `written` are accepted. An empty one is an end mark.
    script: Vec<Vec<u8>>,
    written: usize,
    /// Whether the user has asked for room or an acknowledgement, as it does once before it sleeps.
    hurried: bool,
    /// How many of the peer's messages the user has read, and how much of the next.
    read: (usize, usize),
    past: Vec<Traffic>,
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
            wire: Wire::new(&hello, &hello),
            hello,
            depth: [1, 2, 64][dice.roll(3)],
            sends: Vec::new(),
            script,
            written: 0,
            hurried: false,
            read: (0, 0),
            past: Vec::new(),
        }
    }

    /// Like the library, this signals a send in each half of the ring.
    pub fn pump(&mut self) {
        while self.sends.len() < self.depth && self.wire.send(&mut self.channel) {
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
        (self.written, self.hurried) = (self.written + 1, false);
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
        counter(&self.wire.link.traffic) + self.past.iter().map(counter).sum::<u64>()
    }
}

pub struct Simulation {
    pub ends: [End; 2],
}

impl Simulation {
    /// Each end gets buffers of that size, and up to that many messages to write.
    pub fn new(dice: &mut impl Dice, buffer: usize, messages: usize) -> Self {
        let ends = [(); 2].map(|()| End::new(dice, buffer, messages));
        let mut simulation = Self { ends };
        simulation.reconnect();
        simulation
    }

    /// Loses every frame that is under way, and connects again.
    pub fn reconnect(&mut self) {
        let theirs = [self.ends[1].hello, self.ends[0].hello];
        for (end, theirs) in self.ends.iter_mut().zip(theirs) {
            end.past.push(end.wire.link.traffic);
            (end.wire, end.sends) = (Wire::new(&end.hello, &theirs), Vec::new());
            end.channel.connect(end.wire.link.frame_size());
            end.pump();
        }
    }

    /// Makes one possible event happen, and says whether there was one.
    pub fn step(&mut self, dice: &mut impl Dice) -> bool {
        let mut possible = Vec::new();
        for (side, end) in self.ends.iter().enumerate() {
            let arrived = &end.sends[..end.sends.len() - end.wire.frames.len()];
            let events = [
                (Event::Write, end.can_write()),
                (Event::Read, end.channel.inbox.peek().is_some()),
                (Event::Fsync, !end.hurried && !end.can_write()),
                (Event::Receive, !self.ends[1 - side].wire.frames.is_empty()),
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
                end.hurried = true;
            }
            Event::Receive => {
                let frame = peer.wire.frames.pop_front().unwrap();
                let outcome = end.wire.link.receive(&frame, &mut end.channel);
                outcome.expect("a correct peer was accused");
                if dice.roll(16) == 0 {
                    end.wire.link.beat();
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

    /// Runs to the end, checks that all has arrived, and says how many events that took.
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
        steps.expect("the ends never fall silent")
    }
}

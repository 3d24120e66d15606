// SPDX-License-Identifier: GPL-2.0

//! One end against a peer whose frames are nearly right. The end may refuse them, but must not panic,
//! send without end, or give its reader an impossible message.

use super::{hello, wire::Wire, Dice};
use tandem_protocol::{
    channel::{Channel, Next},
    check::{pattern, Check},
    flow::Payload,
    wire::{
        frame::{self, Header, Kind, Writer},
        hello::{Hello, Mode},
        Side,
    },
};

const BUFFER: usize = 1152;

/// Mostly `right`, sometimes close to it, and rarely far off.
fn near(dice: &mut impl Dice, right: u64) -> u64 {
    match dice.roll(32) {
        31 => u64::MAX >> dice.roll(64),
        29 | 30 => right.wrapping_add(dice.roll(17) as u64).wrapping_sub(8),
        _ => right,
    }
}

/// The peer. It knows what the end last said, and how many credits it owes.
struct Peer {
    wire: Wire,
    heard: Header,
    owed: u64,
    limit: u64,
}

impl Peer {
    fn new(hello: &Hello) -> Self {
        Self {
            wire: Wire::new(hello, hello),
            heard: Header::default(),
            owed: 0,
            limit: BUFFER as u64,
        }
    }

    fn listen(&mut self, end: &mut impl Payload) {
        while self.wire.send(end) {}
        for frame in self.wire.frames.drain(..) {
            let (header, mut records) = frame::parse(&frame).unwrap();
            while records.take().unwrap().is_some() {}
            self.owed += u64::from(header.flags.get() & frame::FREE == 0);
            self.heard = header;
        }
    }

    /// Says whether the end took the frame.
    fn speak(&mut self, dice: &mut impl Dice, end: &mut impl Payload, size: Option<usize>) -> bool {
        let mut buffer = [0; 256];
        let mut writer = Writer::new(&mut buffer).unwrap();
        let sequence = near(dice, self.heard.acknowledged.get());
        self.limit += dice.roll(2) as u64 * dice.roll(200) as u64;
        writer.header = Header {
            credits: (near(dice, std::mem::take(&mut self.owed)) as u16).into(),
            flags: (near(dice, 2) as u16).into(),
            limit: (near(dice, self.limit) as u32).into(),
            sequence: sequence.into(),
            acknowledged: near(dice, self.heard.sequence.get()).into(),
        };
        for number in 0..dice.roll(4) as u64 {
            let (kind, len) = match dice.roll(16) {
                15 => (Kind::Corrupt, 14),
                14 => (Kind::End, 0),
                _ => (Kind::Data, size.unwrap_or(1 + dice.roll(250))),
            };
            if let Some(bytes) = writer.record(kind, near(dice, len as u64) as usize, usize::MAX) {
                pattern::fill(sequence.wrapping_add(number), 0, bytes);
            }
        }
        let len = (near(dice, writer.finish().1 as u64) as usize).min(256);
        if dice.roll(16) == 15 {
            buffer[dice.roll(len.max(1))] = dice.roll(256) as u8;
        }
        self.wire.link.receive(&buffer[..len], end).is_ok()
    }
}

/// A channel lives on after a violation. It gives the number of messages that its user read.
pub fn attack_channel(dice: &mut impl Dice, steps: usize) -> usize {
    let (hello, mut read) = (hello(Mode::Channel), 0);
    let (mut peer, mut channel) = (
        Peer::new(&hello),
        Channel::new(vec![0; BUFFER], vec![0; BUFFER]),
    );
    channel.connect(256);
    for _ in 0..steps {
        match (dice.roll(6), channel.inbox.peek()) {
            (0, _) => {
                let len = 1 + dice.roll(600);
                match channel.outbox.has_room(len) {
                    true => channel.outbox.commit(len),
                    false => channel.outbox.await_acknowledgement(),
                }
            }
            (1, Some(Next::End)) => channel.inbox.consume(0),
            (1 | 2, Some(Next::Bytes(len))) => {
                assert!((1..=channel.outbox.max_message()).contains(&len));
                channel.inbox.consume(channel.inbox.bytes(0, len).len());
                read += 1;
            }
            (3, _) => channel.send_completed(),
            _ if peer.speak(dice, &mut channel, None) => {}
            _ => {
                (peer.wire, peer.owed) = (Wire::new(&hello, &hello), 0);
                channel.connect(256);
            }
        }
        peer.listen(&mut channel);
        assert!(channel.outbox.acknowledged() <= channel.outbox.accepted());
        assert!(channel.outbox.unacknowledged() <= (BUFFER / 16) as u64);
    }
    read
}

/// A check ends at the first violation. It gives the number of messages that it verified.
pub fn attack_check(dice: &mut impl Dice, steps: usize) -> u64 {
    let request = Hello {
        count: dice.roll(20) as u64,
        size: [0, 1, 8, 100, 1000][dice.roll(5)],
        ..hello([Mode::Ping, Mode::Stream][dice.roll(2)])
    };
    let mut check = Check::new([Side::Primary, Side::Secondary][dice.roll(2)], &request);
    let mut peer = Peer::new(&request);
    for _ in 0..steps {
        peer.listen(&mut check);
        if !peer.speak(dice, &mut check, Some(request.size as usize)) {
            break;
        }
    }
    let verified = peer.wire.link.traffic.rx_messages;
    assert!(request.count == 0 || verified <= request.count);
    verified
}

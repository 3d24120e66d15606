// SPDX-License-Identifier: GPL-2.0

//! Feeds an end with frames that are almost valid. The end may refuse them, but it must not panic,
//! send forever, or give its reader an impossible message.

use super::{hello, sender::Sender, Dice};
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

/// Usually returns `right`, sometimes a value close to it, and rarely one that is far off.
fn near(dice: &mut impl Dice, right: u64) -> u64 {
    match dice.roll(32) {
        31 => u64::MAX >> dice.roll(64),
        29 | 30 => right.wrapping_add(dice.roll(17) as u64).wrapping_sub(8),
        _ => right,
    }
}

/// The faulty peer. It tracks the last header that the end under test sent, and the credits that it
/// owes.
struct FaultyPeer {
    sender: Sender,
    last_header: Header,
    owed: u64,
    limit: u64,
}

impl FaultyPeer {
    fn new(hello: &Hello) -> Self {
        Self {
            sender: Sender::new(hello, hello),
            last_header: Header::default(),
            owed: 0,
            limit: BUFFER as u64,
        }
    }

    fn drain(&mut self, end: &mut impl Payload) {
        while self.sender.send(end) {}
        for frame in self.sender.frames.drain(..) {
            let (header, mut records) = frame::parse(&frame).unwrap();
            while records.take().unwrap().is_some() {}
            self.owed += u64::from(header.flags.get() & frame::FREE == 0);
            self.last_header = header;
        }
    }

    /// Sends one almost valid frame. Returns whether the end accepted it.
    fn send_frame(
        &mut self,
        dice: &mut impl Dice,
        end: &mut impl Payload,
        size: Option<usize>,
    ) -> bool {
        let mut buffer = [0; 256];
        let mut writer = Writer::new(&mut buffer).unwrap();
        let sequence = near(dice, self.last_header.acknowledged.get());
        self.limit += dice.roll(2) as u64 * dice.roll(200) as u64;
        writer.header = Header {
            credits: (near(dice, std::mem::take(&mut self.owed)) as u16).into(),
            flags: (near(dice, 2) as u16).into(),
            limit: (near(dice, self.limit) as u32).into(),
            sequence: sequence.into(),
            acknowledged: near(dice, self.last_header.sequence.get()).into(),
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
        self.sender.link.receive(&buffer[..len], end).is_ok()
    }
}

/// Attacks a channel, and reconnects after each violation. Returns the number of messages that the
/// channel's user read.
pub fn attack_channel(dice: &mut impl Dice, steps: usize) -> usize {
    let (hello, mut read) = (hello(Mode::Channel), 0);
    let (mut peer, mut channel) = (
        FaultyPeer::new(&hello),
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
            _ if peer.send_frame(dice, &mut channel, None) => {}
            _ => {
                (peer.sender, peer.owed) = (Sender::new(&hello, &hello), 0);
                channel.connect(256);
            }
        }
        peer.drain(&mut channel);
        assert!(channel.outbox.acknowledged() <= channel.outbox.accepted());
        assert!(channel.outbox.unacknowledged() <= (BUFFER / 16) as u64);
    }
    read
}

/// Attacks a check until its first violation. Returns the number of messages that the check
/// verified.
pub fn attack_check(dice: &mut impl Dice, steps: usize) -> u64 {
    let request = Hello {
        count: dice.roll(20) as u64,
        size: [0, 1, 8, 100, 1000][dice.roll(5)],
        ..hello([Mode::Ping, Mode::Stream][dice.roll(2)])
    };
    let mut check = Check::new([Side::Primary, Side::Secondary][dice.roll(2)], &request);
    let mut peer = FaultyPeer::new(&request);
    for _ in 0..steps {
        peer.drain(&mut check);
        if !peer.send_frame(dice, &mut check, Some(request.size as usize)) {
            break;
        }
    }
    let verified = peer.sender.link.traffic.rx_messages;
    assert!(request.count == 0 || verified <= request.count);
    verified
}

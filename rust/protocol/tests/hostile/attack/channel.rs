// SPDX-License-Identifier: GPL-2.0

//! The attack on a channel, while its users go on with their calls.

use super::{near, opened_in, FaultyLink};
use crate::common::{hello, Dice, Heap};
use tandem_protocol::{
    channel::{Access, Channel, Exit, FileId, Next},
    stream::OPEN_COST,
    wire::{
        frame::padded,
        hello::{Hello, Mode},
        segment::{self, End, Segment, LONGEST, WORD},
    },
};

const BUFFER: usize = 2304;

/// What the faulty peer knows of the streams, so that most of its segments are valid.
#[derive(Default)]
struct Forger {
    /// The sequence number after the last segment that it has got, and the room that it offers.
    received: u64,
    limit: u64,
    /// The slot, the number and the asker of the stream that it last got.
    incoming: (u16, u64, u64),
    /// Its own stream: the number, the slot while it is open, and what is left of its message.
    number: u64,
    slot: Option<u16>,
    left: u64,
    /// How much of the receiver's room it has taken.
    charged: u64,
}

impl Forger {
    fn take(&mut self, frame: &[u8]) {
        for (slot, number, label) in opened_in(frame, &mut self.received) {
            self.incoming = (slot, number, label[1]);
        }
    }

    fn add_data(
        &mut self,
        dice: &mut impl Dice,
        out: &mut segment::Writer<'_>,
        slot: u16,
        room: u64,
    ) {
        let most = near(dice, room).min((out.room() - WORD) as u64);
        let mut words = Vec::new();
        // It mostly stops at the end of a message.
        while (words.len() + WORD) as u64 <= most && (self.left != 0 || dice.roll(3) != 0) {
            let mut word = dice.pick(&[0, 1, 1 << 32, 2 << 32, u64::MAX]);
            if self.left == 0 {
                let len = dice.pick(&[1, 8, 9, 30, 30, 30, 300, 2048]);
                (word, self.left) = (near(dice, len), (WORD + padded(len as usize)) as u64);
            }
            self.left -= WORD as u64;
            words.extend(word.to_le_bytes());
        }
        if !words.is_empty() {
            let len = near(dice, words.len() as u64) as usize;
            out.segment(Segment::Data { slot, len });
            out.data(words.len()).copy_from_slice(&words);
            self.charged += words.len() as u64;
        }
    }

    /// Adds a segment. `limit` is that of the last frame from the end under test.
    fn add_segment(&mut self, dice: &mut impl Dice, out: &mut segment::Writer<'_>, limit: u64) {
        let room = limit.saturating_sub(self.charged);
        let (slot, number, asker) = self.incoming;
        let (slot, number) = (near(dice, slot.into()) as u16, near(dice, number));
        let amount = dice.pick(&[0, 8, 100, u64::MAX]);
        // After a violation, it may be wrong about its own stream.
        let ours = match dice.roll(32) {
            31 => self.slot.xor(Some(0)),
            _ => self.slot.map(|slot| near(dice, slot.into()) as u16),
        };
        let segment = match (dice.roll(16), ours) {
            (15, _) if dice.roll(8) == 7 => Segment::Goodbye,
            (15, _) => Segment::Window {
                slot,
                number,
                limit: amount,
            },
            (14, _) => Segment::Stop {
                slot,
                number,
                used: amount,
            },
            (11..14, Some(slot)) => {
                let ends = [End::Abort, End::Clean, End::Continued];
                let is_cut = std::mem::take(&mut self.left) != 0 && dice.roll(4) != 3;
                self.slot = None;
                Segment::End {
                    slot,
                    end: if is_cut { End::Abort } else { dice.pick(&ends) },
                }
            }
            (_, Some(slot)) => return self.add_data(dice, out, slot, room),
            (_, None) if near(dice, room) < OPEN_COST => return,
            (_, None) => {
                let slot = near(dice, 0) as u16;
                (self.slot, self.number) = (Some(slot), self.number + 1);
                (self.left, self.charged) = (0, self.charged + OPEN_COST);
                let label = [
                    self.number / 2,
                    dice.pick(&[0, 1, u64::MAX]),
                    dice.pick(&[0, 0, asker, u64::MAX]),
                ];
                let label = label.map(|it| near(dice, it));
                Segment::Open {
                    slot,
                    number: near(dice, self.number),
                    label,
                }
            }
        };
        out.segment(segment);
    }

    fn send(
        &mut self,
        dice: &mut impl Dice,
        link: &mut FaultyLink,
        end: &mut Channel<Heap>,
    ) -> bool {
        self.limit += dice.roll(2) as u64 * dice.roll(600) as u64;
        let limit = link.last_header.limit.get().into();
        link.send(dice, end, (self.limit, self.received), |dice, frame| {
            let mut out = segment::Writer::new(frame.space());
            for _ in 0..dice.roll(4) {
                if out.room() >= LONGEST {
                    self.add_segment(dice, &mut out, limit);
                }
            }
            let unused = out.room();
            frame.leave(unused);
        })
    }
}

fn write(dice: &mut impl Dice, channel: &mut Channel<Heap>, id: FileId) {
    let len = 1 + dice.roll(600);
    match channel.prepare_write(id) {
        Ok(()) if channel.has_room(len) => channel.commit(id, len),
        _ => {
            let mark = channel.await_acknowledgement();
            _ = channel.is_delivered(id, mark);
        }
    }
}

/// Returns whether it got bytes.
fn read(dice: &mut impl Dice, channel: &mut Channel<Heap>, id: FileId) -> bool {
    match channel.prepare_read(id) {
        Ok(Some(Next::Bytes(len))) => {
            assert!((1..=channel.max_message()).contains(&len));
            let len = channel.bytes(0, len.min(dice.pick(&[len, len, 5]))).len();
            assert_ne!(len, 0);
            channel.consume(id, len);
            return true;
        }
        Ok(Some(Next::End)) => _ = channel.consume_end(id),
        _ => {}
    }
    false
}

/// Attacks a channel. After each violation it reconnects, and sometimes resets the channel first.
/// Returns how many reads got bytes.
pub fn channel(dice: &mut impl Dice, steps: usize) -> usize {
    const ACCESS: [Access; 3] = [Access::Both, Access::Write, Access::Both];
    let hello = Hello {
        frame_size: 600,
        ..hello(Mode::Channel)
    };
    let (mut link, mut forger, mut reads) = (FaultyLink::new(&hello), Forger::default(), 0);
    let mut channel = Channel::<Heap>::new(BUFFER, 0).unwrap();
    let mut files = ACCESS.map(|access| channel.open(access).ok());
    channel.streams.connect(600, None);
    for _ in 0..steps {
        link.drain(&mut channel)
            .iter()
            .for_each(|frame| forger.take(frame));
        let index = dice.roll(files.len());
        match (dice.roll(16), files[index]) {
            (0..8, _) if forger.send(dice, &mut link, &mut channel) => {}
            (0..8, _) => {
                if dice.roll(4) == 3 {
                    channel.reset();
                    forger = Forger::default();
                }
                link = FaultyLink::new(&hello);
                channel.streams.connect(600, None);
            }
            (_, None) => files[index] = channel.open(ACCESS[index]).ok(),
            (8..12, Some(_)) => {
                reads += files[0].map_or(0, |id| usize::from(read(dice, &mut channel, id)));
            }
            (12 | 13, Some(id)) if !channel.is_reset(id) => write(dice, &mut channel, id),
            (14, _) => channel.streams.send_completed(),
            (_, Some(id)) => {
                channel.release(id, dice.pick(&[Exit::Clean, Exit::Failed, Exit::Killed]));
                files[index] = None;
            }
        }
        channel.take_stop();
        for backlog in [channel.unsent(), channel.unread()] {
            assert!(backlog.bytes + backlog.messages * WORD as u64 <= BUFFER as u64);
        }
    }
    reads
}

// SPDX-License-Identifier: GPL-2.0

//! Feeds an end with frames that are almost valid. The end may refuse them, but it must not panic,
//! send forever, or give its reader an impossible message.

mod channel;
mod check;
mod sockets;

pub use channel::channel;
pub use check::check;
pub use sockets::sockets;

use crate::common::{sender::Sender, Dice};
use tandem_protocol::{
    flow::Payload,
    wire::{
        frame::{self, Header, Writer, ACKNOWLEDGE_NOW, FREE},
        hello::Hello,
        segment::{self, Label, Segment, WORD},
    },
};

/// Usually returns `right`, sometimes a value close to it, and rarely one that is far off.
fn near(dice: &mut impl Dice, right: u64) -> u64 {
    match dice.roll(64) {
        63 => u64::MAX >> dice.roll(64),
        61 | 62 => right.wrapping_add(dice.roll(17) as u64).wrapping_sub(8),
        _ => right,
    }
}

/// The slot, number and label of each stream that `frame` opens. Moves `received` past its segments.
fn opened_in(frame: &[u8], received: &mut u64) -> Vec<(u16, u64, Label)> {
    let (header, records) = frame::parse(frame).unwrap();
    let mut segments = segment::Reader::new(records.content()).unwrap();
    let (mut sequence, mut opened) = (header.sequence.get(), Vec::new());
    while let Some(segment) = segments.segment().unwrap() {
        sequence += 1;
        match segment {
            Segment::Open {
                slot,
                number,
                label,
            } => opened.push((slot, number, label)),
            Segment::Data { len, .. } => {
                segments.data(len);
                sequence += (len / WORD - 1) as u64;
            }
            _ => {}
        }
        *received = sequence;
    }
    opened
}

/// The faulty peer's side of a connection.
struct FaultyLink {
    /// The link of the end under test.
    sender: Sender,
    /// The last header that the end under test has sent.
    last_header: Header,
    owed: u64,
}

impl FaultyLink {
    fn new(hello: &Hello) -> Self {
        Self {
            sender: Sender::new(hello, hello),
            last_header: Header::default(),
            owed: 0,
        }
    }

    /// Takes all frames that `end` has to send. [`Sender`] panics if they do not stop.
    fn drain(&mut self, end: &mut impl Payload) -> Vec<Vec<u8>> {
        while self.sender.send(end) {}
        for frame in &self.sender.frames {
            self.last_header = frame::parse(frame).unwrap().0;
            self.owed += u64::from(self.last_header.flags.get() & FREE == 0);
        }
        self.sender.frames.drain(..).collect()
    }

    /// Sends one almost valid frame. Returns whether the end accepted it.
    fn send<D: Dice>(
        &mut self,
        dice: &mut D,
        end: &mut impl Payload,
        (limit, acknowledged): (u64, u64),
        fill: impl FnOnce(&mut D, &mut Writer<'_>),
    ) -> bool {
        let mut buffer = vec![0; self.sender.link.frame_size()];
        let mut writer = Writer::new(&mut buffer).unwrap();
        writer.header = Header {
            credits: (near(dice, std::mem::take(&mut self.owed)) as u16).into(),
            flags: (near(dice, ACKNOWLEDGE_NOW.into()) as u16).into(),
            limit: (near(dice, limit) as u32).into(),
            sequence: near(dice, self.last_header.acknowledged.get()).into(),
            acknowledged: near(dice, acknowledged).into(),
        };
        fill(dice, &mut writer);
        let len = (near(dice, writer.finish().1 as u64) as usize).min(buffer.len());
        if dice.roll(16) == 15 {
            buffer[dice.roll(len.max(1))] = dice.roll(256) as u8;
        }
        self.sender.link.receive(&buffer[..len], end).is_ok()
    }
}

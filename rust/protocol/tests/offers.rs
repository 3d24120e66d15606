// SPDX-License-Identifier: GPL-2.0

//! Offers of an alternate path. Each travels in its own frame, between the payload's frames.

mod common;

use common::{hello, sender::Sender, Dice, Seed};
use tandem_protocol::{
    check::{Check, Verdict},
    flow::{Alternate, Link},
    wire::{
        frame::{self, Kind, Writer, ALTERNATE, FREE},
        hello::{Hello, Mode},
        Side,
    },
};

fn alternate(number: u8) -> Alternate {
    [[number; 16], [!number; 16]]
}

/// The primary and the secondary of a check.
struct Pair([(Check, Sender); 2]);

impl Pair {
    fn new(request: Hello) -> Self {
        let end = |side| (Check::new(side, &request), Sender::new(&request, &request));
        Self([Side::Primary, Side::Secondary].map(end))
    }

    fn link(&mut self, end: usize) -> &mut Link {
        &mut self.0[end].1.link
    }

    fn send(&mut self, end: usize) -> bool {
        let (check, sender) = &mut self.0[end];
        sender.send(check)
    }

    fn receive(&mut self, end: usize) -> bool {
        let frame = self.0[1 - end].1.frames.pop_front();
        let (check, sender) = &mut self.0[end];
        let header = frame.map(|frame| sender.link.receive(&frame, check).unwrap());
        header.is_some()
    }

    /// Runs one possible event, chosen at random. Returns whether any was possible.
    fn step(&mut self, dice: &mut Seed) -> bool {
        let first = dice.roll(4);
        (first..first + 4).any(|event| [Self::send, Self::receive][event / 2 % 2](self, event % 2))
    }
}

/// A pair that has finished its check and has no more frames to send.
fn idle_pair(window: u16) -> Pair {
    let mut pair = Pair::new(Hello {
        count: 1,
        window,
        ..hello(Mode::Stream)
    });
    while pair.send(0) || pair.receive(1) || pair.send(1) || pair.receive(0) {}
    pair
}

#[test]
fn an_idle_link_sends_the_latest_offer_once_in_a_frame_of_its_own() {
    let mut pair = idle_pair(20);
    pair.link(0).offer(alternate(1));
    pair.link(0).offer(alternate(2));
    assert!(pair.send(0) && !pair.send(0));

    let (header, mut records) = frame::parse(&pair.0[0].1.frames[0]).unwrap();
    let record = records.take().unwrap().unwrap();
    assert_eq!(header.flags.get(), ALTERNATE);
    assert_eq!(record.kind, Kind::Alternate);
    assert_eq!(record.bytes, alternate(2).concat());
    assert!(records.is_empty());

    assert_eq!(pair.link(1).take_offer(), None);
    assert!(pair.receive(1));
    assert_eq!(pair.link(1).take_offer(), Some(alternate(2)));
    assert_eq!(pair.link(1).take_offer(), None);
}

#[test]
fn an_offer_that_waits_for_a_credit_is_still_sent_after_a_free_frame() {
    let mut pair = idle_pair(1);
    // Heartbeats cross, so each end has no credit and owes one.
    for end in 0..2 {
        pair.link(end).beat();
        assert!(pair.send(end));
    }
    assert!(pair.receive(0) && pair.receive(1));
    pair.link(0).offer(alternate(1));
    assert!(pair.send(0) && !pair.send(0));
    let (header, _) = frame::parse(&pair.0[0].1.frames[0]).unwrap();
    assert_eq!(header.flags.get(), FREE);

    let dice = &mut Seed(0);
    while pair.step(dice) {}
    assert_eq!(pair.link(1).take_offer(), Some(alternate(1)));
}

#[test]
fn offers_do_not_disturb_a_check_and_the_last_arrives() {
    for seed in 0..2000 {
        let dice = &mut Seed(seed);
        let mut pair = Pair::new(Hello {
            count: 1 + dice.roll(20) as u64,
            size: dice.roll(1000) as u32,
            window: 1 + dice.roll(4) as u16,
            ..hello([Mode::Ping, Mode::Stream][dice.roll(2)])
        });
        for number in 0..=9 {
            for _ in 0..dice.roll(20) {
                pair.step(dice);
            }
            pair.link(0).offer(alternate(number));
        }
        while pair.step(dice) {}
        assert_eq!(pair.link(1).take_offer(), Some(alternate(9)), "seed {seed}");
        assert_eq!(pair.link(0).take_offer(), None);
        let verdicts = pair.0.map(|(check, _)| check.verdict());
        assert_eq!(verdicts, [Some(Verdict::Pass); 2], "seed {seed}");
    }
}

#[test]
fn a_malformed_offer_is_named() {
    const MALFORMED: &str = "alternate path is malformed";
    let violation = |flags: u16, records: &[(Kind, usize)]| {
        let mut buffer = [0; 256];
        let mut writer = Writer::new(&mut buffer).unwrap();
        writer.header.flags = flags.into();
        for &(kind, len) in records {
            writer.record(kind, len, usize::MAX).unwrap();
        }
        let (_, len) = writer.finish();
        let Pair([_, (mut check, mut sender)]) = Pair::new(hello(Mode::Stream));
        sender
            .link
            .receive(&buffer[..len], &mut check)
            .unwrap_err()
            .0
    };
    let good = (Kind::Alternate, 32);
    for records in [
        &[][..],
        &[(Kind::Alternate, 31)],
        &[(Kind::Alternate, 33)],
        &[(Kind::Data, 32)],
        &[good, good],
        &[good, (Kind::Data, 0)],
    ] {
        assert!(violation(ALTERNATE, records).contains(MALFORMED));
    }
    assert!(violation(0, &[good]).contains("does not belong"));
    assert!(violation(ALTERNATE | FREE, &[good]).contains("needs a credit"));
}

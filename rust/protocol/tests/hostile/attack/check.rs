// SPDX-License-Identifier: GPL-2.0

//! The attack on a check.

use super::{near, FaultyLink};
use crate::common::{hello, Dice};
use tandem_protocol::{
    check::{pattern, Check},
    wire::{
        frame::{self, Kind, Writer},
        hello::{Hello, Mode},
        Side,
    },
};

fn add_records(dice: &mut impl Dice, writer: &mut Writer<'_>, size: u64) {
    let sequence = writer.header.sequence.get();
    for number in 0..dice.roll(4) as u64 {
        let (kind, len) = match dice.roll(16) {
            15 => (Kind::Corrupt, 14),
            14 => (Kind::Grant, 0),
            _ => (Kind::Data, size),
        };
        if let Some(bytes) = writer.record(kind, near(dice, len) as usize, usize::MAX) {
            pattern::fill(sequence.wrapping_add(number), 0, bytes);
        }
    }
}

/// Attacks a check until its first violation. Returns the number of messages that the check verified.
pub fn check(dice: &mut impl Dice, steps: usize) -> u64 {
    let request = Hello {
        count: dice.roll(20) as u64,
        size: dice.pick(&[0, 1, 8, 100, 1000]),
        ..hello(dice.pick(&[Mode::Ping, Mode::Stream]))
    };
    let mut check = Check::new(dice.pick(&[Side::Primary, Side::Secondary]), &request);
    let mut peer = FaultyLink::new(&request);
    for _ in 0..steps {
        for frame in peer.drain(&mut check) {
            let mut records = frame::parse(&frame).unwrap().1;
            while records.take().unwrap().is_some() {}
        }
        let progress = (0, peer.last_header.sequence.get());
        let size = request.size.into();
        if !peer.send(dice, &mut check, progress, |dice, it| {
            add_records(dice, it, size)
        }) {
            break;
        }
    }
    let verified = peer.sender.link.traffic.rx_messages;
    assert!(request.count == 0 || verified <= request.count);
    verified
}

// SPDX-License-Identifier: GPL-2.0

//! The checks `read` and `write`: two ends that share regions, and one end that receives forged
//! frames.

mod common;

use common::{hello, sender::Sender, Dice, Seed};
use std::collections::HashMap;
use tandem_protocol::{
    check::{
        pattern,
        transfer::{Grant, Transfer},
        Allowance, Verdict,
    },
    flow::{Link, Traffic},
    wire::{
        frame::{Kind, Writer, MAX_FRAME, MIN_FRAME},
        hello::{Hello, Mode},
        layout::{Layout, MAX_PIECE},
        Side, MAX_MESSAGE,
    },
};

const SIDES: [Side; 2] = [Side::Primary, Side::Secondary];
/// Only this many bytes of each message are written and verified, which keeps large messages cheap.
const SAMPLE: usize = 24;

fn grant_of(region: usize) -> Grant {
    (region as u128 + 1).to_le_bytes()
}

/// The primary and the secondary. There is no clock, so no heartbeat can hide a deadlock.
struct Pair {
    ends: [(Transfer<Vec<Grant>>, Sender); 2],
    /// The start of each slot, by region and offset.
    slots: HashMap<(usize, usize), [u8; SAMPLE]>,
    /// The message that is damaged in its slot.
    victim: Option<u64>,
}

impl Pair {
    fn new(dice: &mut Seed, request: Hello) -> Self {
        Self::granting(dice, request, request.depth)
    }

    /// The secondary has made room for `depth`.
    fn granting(dice: &mut Seed, request: Hello, depth: u16) -> Self {
        let hellos = [(); 2].map(|()| Hello {
            window: [1, 2, 3, 20][dice.roll(4)],
            frame_size: MIN_FRAME as u32,
            ..request
        });
        let ends = [0, 1].map(|end| {
            let sender = Sender::new(&hellos[end], &hellos[1 - end]);
            let own_depth = [request.depth, depth][end];
            let regions = Layout::new(request.size).regions(request.count, own_depth);
            let mut transfer = Transfer::new(SIDES[end], &request, vec![[0; 16]; regions]);
            transfer.agree_on(depth);
            (transfer, sender)
        });
        Self {
            slots: HashMap::new(),
            ends,
            victim: None,
        }
    }

    /// Exposes a region, or produces or verifies one message. Returns whether there was work to
    /// do.
    fn work(&mut self, end: usize) -> bool {
        let (transfer, sender) = &mut self.ends[end];
        if let (1, Some(region)) = (end, transfer.ungranted()) {
            transfer.add_grant(grant_of(region));
            return true;
        }
        let Some(message) = transfer.pending().next() else {
            return false;
        };
        let (region, offset) = transfer.locate(message);
        assert_eq!(transfer.grant(region), grant_of(region));
        let slot = self.slots.entry((region, offset)).or_default();
        let slot = &mut slot[..transfer.size().min(SAMPLE)];
        if transfer.produces() {
            pattern::fill(message, 0, slot);
            if self.victim == Some(message) {
                slot[3] ^= 0x10;
            }
        } else if let Err(corruption) = pattern::verify(message, 0, slot) {
            transfer.fail(corruption);
            return true;
        }
        transfer.finish(&mut sender.link.traffic);
        true
    }

    fn send(&mut self, end: usize) -> bool {
        let (transfer, sender) = &mut self.ends[end];
        sender.send(transfer)
    }

    fn receive(&mut self, end: usize) -> bool {
        let frame = self.ends[1 - end].1.frames.pop_front();
        let (transfer, sender) = &mut self.ends[end];
        let header = frame.map(|frame| sender.link.receive(&frame, transfer).unwrap());
        header.is_some()
    }

    /// Runs one possible event, chosen at random. Returns whether any was possible.
    fn step(&mut self, dice: &mut Seed) -> bool {
        let first = dice.roll(6);
        (first..first + 6)
            .any(|event| [Self::work, Self::send, Self::receive][event % 3](self, event % 2))
    }

    fn run(&mut self, dice: &mut Seed) {
        for _ in 0..100_000 {
            if !self.step(dice) {
                return;
            }
            if dice.roll(50) == 0 {
                self.ends[dice.roll(2)].1.link.beat();
            }
            if dice.roll(100) == 0 {
                self.ends[0].1.link.offer([[1; 16], [2; 16]]);
            }
        }
        panic!("the ends never stop sending");
    }

    fn verdicts(&self) -> [Option<Verdict>; 2] {
        [0, 1].map(|end| self.ends[end].0.verdict())
    }

    /// The producer's counters, and then the consumer's.
    fn traffic(&self) -> [Traffic; 2] {
        let producer = usize::from(self.ends[1].0.produces());
        [producer, 1 - producer].map(|end| self.ends[end].1.link.traffic)
    }
}

fn request(mode: Mode, count: u64, size: usize) -> Hello {
    Hello {
        count,
        size: size as u32,
        ..hello(mode)
    }
}

fn any_size(dice: &mut Seed) -> usize {
    let power = 1usize << dice.roll(21);
    (power - 1 + dice.roll(3)).min(MAX_MESSAGE)
}

#[test]
fn slots_are_aligned_apart_and_inside_the_region() {
    for size in (0..=20).flat_map(|power| (1 << power) - 1..=MAX_MESSAGE.min((1 << power) + 1)) {
        let layout = Layout::new(size as u32);
        assert!((1..=MAX_MESSAGE).contains(&layout.region_size()));
        let slots = (MAX_MESSAGE / size.next_power_of_two()).min(64) as u64;
        for message in (0..130).chain([u64::MAX]) {
            let (region, offset) = layout.locate(message, 3);
            assert_eq!(region as u64, message / slots % 3);
            assert_eq!(
                offset,
                (message % slots) as usize * size.next_multiple_of(8)
            );
            assert!(offset + size <= layout.region_size(), "size {size}");
        }
    }
}

#[test]
fn transfers_pass_at_any_size_window_and_order_of_events() {
    for seed in 0..2000 {
        let dice = &mut Seed(seed);
        let mode = [Mode::Read, Mode::Write][dice.roll(2)];
        let (count, size) = (1 + dice.roll(200) as u64, any_size(dice));
        let mut pair = Pair::new(dice, request(mode, count, size));
        assert_eq!(pair.ends[0].0.produces(), mode == Mode::Write);
        pair.run(dice);
        assert_eq!(pair.verdicts(), [Some(Verdict::Pass); 2], "seed {seed}");
        let ([produced, consumed], all) = (pair.traffic(), (count, count * size as u64));
        assert_eq!((produced.tx_messages, produced.tx_bytes), all);
        assert_eq!((consumed.rx_messages, consumed.rx_bytes), all);
        assert_eq!((produced.rx_messages, consumed.tx_messages), (0, 0));
    }
}

#[test]
fn deep_transfers_pass_whatever_the_secondary_makes_room_for() {
    for seed in 0..300 {
        let dice = &mut Seed(seed);
        let mode = [Mode::Read, Mode::Write][dice.roll(2)];
        let mut request = request(mode, 1 + dice.roll(3000) as u64, any_size(dice));
        request.depth = dice.between(1, 1024) as u16;
        let granted = dice.between(0, request.depth.into()) as u16;
        let granted = dice.pick(&[0, granted, request.depth]);
        let mut pair = Pair::granting(dice, request, granted);
        pair.run(dice);
        assert_eq!(pair.verdicts(), [Some(Verdict::Pass); 2], "seed {seed}");
    }
}

#[test]
fn a_producer_has_slots_for_its_whole_depth() {
    for size in [0, 64, 40_000, MAX_PIECE, MAX_PIECE + 1, MAX_MESSAGE] {
        for depth in [1, 21, 64, 65, 1000, 1024] {
            let mut request = request(Mode::Write, 0, size);
            request.depth = depth;
            let mut pair = Pair::new(&mut Seed(0), request);
            while pair.work(1) || pair.send(1) || pair.receive(0) {
                // Only the credits go back, since the primary has produced nothing.
                while pair.send(0) && pair.receive(1) {}
            }
            let messages = pair.ends[0].0.pending().count();
            let writes = messages * size.div_ceil(MAX_PIECE).max(1);
            assert!(writes >= depth.into(), "{writes} of {size} at {depth}");
        }
    }
}

#[test]
fn an_allowance_is_one_frame_and_stays_refused() {
    for (len, fit) in [(MAX_FRAME, 1), (4096, 8), (20_000, 1), (0, 512)] {
        let mut allowance = Allowance::default();
        assert!((0..fit).all(|_| allowance.take(len)) && !allowance.has_refused());
        assert!(!allowance.take(len) && !allowance.take(1) && allowance.has_refused());
    }
}

#[test]
fn a_count_of_zero_never_ends() {
    for mode in [Mode::Read, Mode::Write] {
        let dice = &mut Seed(0);
        let mut pair = Pair::new(dice, request(mode, 0, 64));
        assert!((0..10_000).all(|_| pair.step(dice)));
        assert_eq!(pair.verdicts(), [None; 2]);
        assert!(pair.traffic()[1].rx_messages > 1000);
    }
}

#[test]
fn the_primary_learns_of_a_wrong_byte_at_either_end() {
    let cases = [(Mode::Read, Side::Primary), (Mode::Write, Side::Secondary)];
    for seed in 0..1000 {
        let ((mode, finder), dice) = (cases[seed as usize % 2], &mut Seed(seed));
        let (size, victim) = (any_size(dice).max(4), dice.roll(100) as u64);
        let mut pair = Pair::new(dice, request(mode, 100, size));
        pair.victim = Some(victim);
        pair.run(dice);
        let [Some(Verdict::Corrupt(side, wrong)), theirs] = pair.verdicts() else {
            panic!("seed {seed}: {:?}", pair.verdicts());
        };
        assert_eq!((side, wrong.message, wrong.offset), (finder, victim, 3));
        assert_eq!(wrong.found ^ wrong.expected, 0x10);
        assert_ne!(theirs, Some(Verdict::Pass));
        assert_eq!(pair.traffic()[1].rx_messages, victim);
    }
}

#[test]
fn a_producer_waits_for_the_grant_then_stops_at_the_last_slot_and_counts_one_stall() {
    let mut pair = Pair::new(&mut Seed(0), request(Mode::Write, 0, MAX_MESSAGE / 4));
    assert!(!pair.work(0) && !pair.send(0));
    assert!(pair.work(1) && pair.send(1) && pair.receive(0));
    while pair.work(0) || pair.send(0) {}
    let [produced, _] = pair.traffic();
    assert_eq!((produced.tx_messages, produced.credit_stalls), (4, 1));
}

/// The kind and length of each record.
type Records = &'static [(Kind, usize)];
/// A frame's `sequence`, `acknowledged` and records.
type Forgery = (u64, u64, Records);

/// Sends `frames` to a new end of a check of 100 messages, and returns why it refuses the last.
fn violation(side: Side, mode: Mode, size: usize, frames: &[Forgery]) -> &'static str {
    let request = request(mode, 100, size);
    let mut link = Link::new(&request, &request);
    let mut end = Transfer::new(side, &request, [Grant::default()]);
    let mut result = Ok(());
    for &(sequence, acknowledged, records) in frames {
        result.unwrap();
        let mut buffer = [0; 256];
        let mut writer = Writer::new(&mut buffer).unwrap();
        writer.header.sequence = sequence.into();
        writer.header.acknowledged = acknowledged.into();
        for &(kind, len) in records {
            writer.record(kind, len, usize::MAX).unwrap();
        }
        let (_, len) = writer.finish();
        result = link.receive(&buffer[..len], &mut end).map(drop);
    }
    result.unwrap_err().0
}

#[test]
fn a_false_count_is_named() {
    for (side, consuming, producing) in [
        (Side::Primary, Mode::Read, Mode::Write),
        (Side::Secondary, Mode::Write, Mode::Read),
    ] {
        for (size, right, wrong) in [(64, 64, 65), (MAX_MESSAGE, 1, 2), (64, 2, 1), (0, 0, !0)] {
            let found = violation(side, consuming, size, &[(right, 0, &[]), (wrong, 0, &[])]);
            assert!(found.contains("sequence number"), "{found}");
        }
        assert!(violation(side, producing, 64, &[(0, 1, &[])]).contains("before it was sent"));
    }
}

#[test]
fn a_record_out_of_place_is_named() {
    const STRAY: &str = "does not belong";
    const REPORT: &str = "report of corruption";
    let cases: [(Side, Records, &str); 9] = [
        (Side::Secondary, &[(Kind::Grant, 16)], STRAY),
        (Side::Primary, &[(Kind::Grant, 15)], STRAY),
        (Side::Primary, &[(Kind::Grant, 17)], STRAY),
        (Side::Primary, &[(Kind::Grant, 16); 2], STRAY),
        (Side::Primary, &[(Kind::Data, 8)], STRAY),
        (Side::Secondary, &[(Kind::Data, 0)], STRAY),
        (Side::Secondary, &[(Kind::Alternate, 32)], STRAY),
        (Side::Secondary, &[(Kind::Corrupt, 14)], REPORT),
        (Side::Primary, &[(Kind::Corrupt, 13)], REPORT),
    ];
    for (side, records, expected) in cases {
        for mode in [Mode::Read, Mode::Write] {
            let found = violation(side, mode, 64, &[(0, 0, records)]);
            assert!(found.contains(expected), "{records:?}: {found}");
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Flow control, the two-sided checks, and the handling of a peer that breaks the protocol.

mod common;

use common::{hello, sender::Sender, Dice, Heap, Seed};
use tandem_protocol::{
    channel::Channel,
    check::{Check, Verdict},
    flow::{Link, Payload},
    wire::{
        frame::{self, Header, Kind, Writer, FREE},
        hello::{Hello, Mode},
        Side,
    },
};

/// Runs a check until neither end has anything to send, delivering frames in a random order.
/// `tamper` gets the index of each frame's sender, and may change the frame.
fn run_check(
    dice: &mut Seed,
    request: Hello,
    mut tamper: impl FnMut(usize, &mut [u8]),
) -> [(Check, Sender); 2] {
    let [primary, secondary] = [(); 2].map(|()| Hello {
        window: 1 + dice.roll(8) as u16,
        frame_size: 256 + dice.roll(1000) as u32,
        ..request
    });
    let mut ends = [
        (
            Check::new(Side::Primary, &request),
            Sender::new(&primary, &secondary),
        ),
        (
            Check::new(Side::Secondary, &request),
            Sender::new(&secondary, &primary),
        ),
    ];
    for _ in 0..100_000 {
        for (check, sender) in &mut ends {
            while sender.send(check) {}
        }
        let first = dice.roll(2);
        let Some(from) = [first, 1 - first]
            .into_iter()
            .find(|&from| !ends[from].1.frames.is_empty())
        else {
            return ends;
        };
        let mut frame = ends[from].1.frames.pop_front().unwrap();
        tamper(from, &mut frame);
        let (check, sender) = &mut ends[1 - from];
        sender.link.receive(&frame, check).unwrap();
        if dice.roll(10) == 0 {
            sender.link.beat();
        }
    }
    panic!("the ends never stop sending");
}

#[test]
fn checks_pass_at_any_size_window_and_order_of_events() {
    for seed in 0..2000 {
        let dice = &mut Seed(seed);
        let mode = [Mode::Ping, Mode::Stream][dice.roll(2)];
        let request = Hello {
            count: 1 + dice.roll(40) as u64,
            size: [0, dice.roll(20), dice.roll(4000)][dice.roll(3)] as u32,
            ..hello(mode)
        };
        let [primary, secondary] = run_check(dice, request, |_, _| {});
        let verdicts = [primary.0.verdict(), secondary.0.verdict()];
        assert_eq!(verdicts, [Some(Verdict::Pass); 2], "seed {seed}");
        let (ours, theirs) = (primary.1.link.traffic, secondary.1.link.traffic);
        let all = (request.count, request.count * u64::from(request.size));
        assert_eq!((ours.tx_messages, ours.tx_bytes), all);
        assert_eq!((theirs.rx_messages, theirs.rx_bytes), all);
        assert_eq!(ours.rx_messages, if mode == Mode::Ping { all.0 } else { 0 });
    }
}

#[test]
fn the_primary_learns_of_a_wrong_byte_at_either_end() {
    let cases = [
        (Mode::Ping, 0, Side::Secondary),
        (Mode::Ping, 1, Side::Primary),
        (Mode::Stream, 0, Side::Secondary),
    ];
    for seed in 0..600 {
        let ((mode, sender, finder), dice) = (cases[seed as usize % 3], &mut Seed(seed));
        let request = Hello {
            count: 30,
            size: 2000,
            ..hello(mode)
        };
        let (victim, mut done) = (dice.roll(29) as u64, false);
        let [primary, _] = run_check(dice, request, |from, bytes| {
            let (header, records) = frame::parse(bytes).unwrap();
            if from == sender && header.sequence.get() == victim && !records.is_empty() && !done {
                bytes[frame::HEADER + frame::RECORD_HEADER + 3] ^= 0x10;
                done = true;
            }
        });
        let Some(Verdict::Corrupt(side, wrong)) = primary.0.verdict() else {
            panic!("seed {seed}: {:?}", primary.0.verdict());
        };
        assert_eq!((side, wrong.message, wrong.offset % 8), (finder, victim, 3));
        assert_eq!(wrong.found ^ wrong.expected, 0x10);
    }
}

#[test]
fn a_sender_stops_at_the_window_and_counts_one_stall() {
    let request = Hello {
        size: 1000,
        ..hello(Mode::Stream)
    };
    let (mut check, mut sender) = (
        Check::new(Side::Primary, &request),
        Sender::new(&request, &request),
    );
    while sender.send(&mut check) {}
    sender.link.beat();
    assert!(!sender.send(&mut check));
    assert_eq!(
        (sender.frames.len(), sender.link.traffic.credit_stalls),
        (4, 1)
    );
}

/// A change to the header, the kind and length of each record, and part of the expected message.
type Forgery = (fn(&mut Header), &'static [(Kind, usize)], &'static str);

/// Sends each forged frame repeatedly to a new end, and checks the violation that the end reports.
fn assert_violations<P: Payload>(new: impl Fn() -> P, forgeries: &[Forgery]) {
    for (forge, records, expected) in forgeries {
        let ours = Hello {
            window: 20,
            ..hello(Mode::Ping)
        };
        let (mut link, mut end) = (Link::new(&ours, &ours), new());
        let violation = (0..30).find_map(|_| {
            let mut buffer = [0; 256];
            let mut writer = Writer::new(&mut buffer).unwrap();
            writer.header.limit = 1152.into();
            writer.header.sequence = link.traffic.rx_messages.into();
            forge(&mut writer.header);
            for &(kind, len) in *records {
                writer.record(kind, len, usize::MAX).unwrap();
            }
            let (_, len) = writer.finish();
            link.receive(&buffer[..len], &mut end).err()
        });
        assert!(
            violation.is_some_and(|found| found.0.contains(expected)),
            "{expected}: {violation:?}"
        );
    }
}

const FOR_ANY_PAYLOAD: &[Forgery] = &[
    (
        |header| header.credits = 1.into(),
        &[],
        "more credits came back",
    ),
    (|header| header.flags = FREE.into(), &[], "needs a credit"),
    (|_| {}, &[], "more frames than it had credits"),
    (
        |header| header.acknowledged = 1.into(),
        &[],
        "before it was sent",
    ),
];

#[test]
fn a_channel_names_each_violation_in_a_header() {
    let new = || {
        let mut channel = Channel::<Heap>::new(2304, 0).unwrap();
        channel.streams.connect(256, None);
        channel
    };
    assert_violations(new, FOR_ANY_PAYLOAD);
    assert_violations(
        new,
        &[(
            |header| header.limit = u32::MAX.into(),
            &[],
            "limit went down",
        )],
    );
}

#[test]
fn a_check_names_each_violation() {
    let new = || {
        Check::new(
            Side::Secondary,
            &Hello {
                count: 3,
                ..hello(Mode::Stream)
            },
        )
    };
    assert_violations(new, FOR_ANY_PAYLOAD);
    let forgeries: &[Forgery] = &[
        (
            |header| header.sequence = 1.into(),
            &[(Kind::Data, 8)],
            "sequence number",
        ),
        (|_| {}, &[(Kind::Data, 1)], "wrong length"),
        (
            |_| {},
            &[(Kind::Data, 0), (Kind::Data, 0)],
            "unexpected message",
        ),
        (|_| {}, &[(Kind::Grant, 0)], "does not belong"),
        (|_| {}, &[(Kind::Corrupt, 14)], "report of corruption"),
    ];
    assert_violations(new, forgeries);
}

#[test]
fn a_long_frame_is_in_doubt_until_its_credit_returns() {
    let request = Hello {
        size: 200,
        count: 1,
        ..hello(Mode::Ping)
    };
    let mut ends = [Side::Primary, Side::Secondary]
        .map(|side| (Check::new(side, &request), Sender::new(&request, &request)));
    let [(ping, primary), (echo, secondary)] = &mut ends;
    assert!(primary.send(ping));
    let frame = primary.frames.pop_front().unwrap();
    let doubt = primary.link.longest_in_doubt().unwrap();
    assert_eq!(
        (doubt.len, doubt.longest_arrived, doubt.is_peer_heard),
        (frame.len(), 0, false)
    );

    secondary.link.beat();
    assert!(secondary.send(echo));
    primary
        .link
        .receive(&secondary.frames.pop_front().unwrap(), ping)
        .unwrap();
    assert!(primary.link.longest_in_doubt().unwrap().is_peer_heard);
    assert_eq!(
        (
            primary.link.credits_spent(),
            primary.link.credits_returned()
        ),
        (1, 0)
    );

    secondary.link.receive(&frame, echo).unwrap();
    assert!(secondary.send(echo));
    primary
        .link
        .receive(&secondary.frames.pop_front().unwrap(), ping)
        .unwrap();
    assert_eq!(
        (
            primary.link.longest_in_doubt(),
            primary.link.credits_returned()
        ),
        (None, 1)
    );
}

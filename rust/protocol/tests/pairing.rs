// SPDX-License-Identifier: GPL-2.0

//! Only the same two incarnations can resume a channel.

mod common;

use tandem_protocol::{
    channel::{
        Admission::{Join, Refuse, Reset},
        Pairing,
    },
    wire::{
        hello::{Hello, Mode},
        refusal::Reason,
    },
};

const OURS: u64 = 100;

fn hello(node: u64, incarnation: u64, resumes: u64) -> Hello {
    let mut hello = common::hello(Mode::Channel);
    (hello.identity.node, hello.incarnation, hello.resumes) = (node, incarnation, resumes);
    hello
}

/// A channel that is paired with incarnation 10 of node 1.
fn paired() -> Pairing {
    let mut pairing = Pairing::new(OURS);
    pairing.pair(&hello(1, 10, 0));
    pairing
}

#[test]
fn a_secondary_joins_resets_or_refuses() {
    let (fresh, paired, reset) = (Pairing::new(OURS), paired(), paired().successor(101));
    for (case, secondary, request, expected) in [
        ("the first request", fresh, hello(1, 10, 0), Join),
        (
            "the secondary rebooted",
            fresh,
            hello(1, 10, 99),
            Refuse(Reason::Restarted),
        ),
        ("the primary resumes", paired, hello(1, 10, OURS), Join),
        ("the primary missed the REP", paired, hello(1, 10, 0), Join),
        (
            "the primary uses another adapter",
            paired,
            hello(2, 10, OURS),
            Join,
        ),
        ("the primary rebooted", paired, hello(1, 11, 0), Reset),
        (
            "a second primary",
            paired,
            hello(2, 20, 0),
            Refuse(Reason::InUse),
        ),
        (
            "a second primary resumes an old channel",
            paired,
            hello(2, 20, 99),
            Refuse(Reason::Restarted),
        ),
        (
            "the secondary was reset",
            reset,
            hello(1, 10, OURS),
            Refuse(Reason::Restarted),
        ),
        (
            "a delayed REQ",
            reset,
            hello(1, 10, 0),
            Refuse(Reason::Restarted),
        ),
        (
            "the primary restarts after the reset",
            reset,
            hello(1, 11, 0),
            Join,
        ),
    ] {
        assert_eq!(secondary.admit(&request), expected, "{case}");
    }
}

#[test]
fn a_primary_accepts_only_the_reply_of_its_own_secondary() {
    assert!(Pairing::new(OURS).is_answered_by(&hello(1, 10, OURS)));
    assert!(paired().is_answered_by(&hello(1, 10, OURS)));
    assert!(!paired().is_answered_by(&hello(1, 11, OURS)));
    assert!(!paired().is_answered_by(&hello(1, 10, 99)));
}

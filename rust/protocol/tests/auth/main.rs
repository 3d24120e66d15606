// SPDX-License-Identifier: GPL-2.0

//! Only two ends that hold the same key, on the same connection, prove that to each other.

#[path = "../common/mod.rs"]
mod common;
mod handshake;
mod malformed;
mod replays;

use handshake::{ends, run, Key, DECISION};
use tandem_protocol::{
    auth::{Mac, Outcome, Terms},
    wire::{
        hello::{Hello, Mode, Name},
        refusal::{Reason, Refusal},
    },
};

#[test]
fn the_key_is_an_hmac_sha_256() {
    // RFC 4231, test case 2.
    let digest = Key(b"Jefe").sign(b"what do ya want for nothing?");
    assert_eq!(digest[..8], 0x5bdc_c146_bf60_754e_u64.to_be_bytes());
}

#[test]
fn ends_with_the_same_key_agree_on_the_decision() {
    let refusals = [Reason::Restarted.into(), Refusal::new(Reason::Full, 256)];
    for decision in [Ok(1), Ok(u64::MAX), Err(refusals[0]), Err(refusals[1])] {
        let mut ends = ends(0);
        let messages = run(&mut ends, decision, |_, _| {});
        assert_eq!(messages.len(), 4);
        assert_eq!(ends[0].outcome, Outcome::Decided(decision));
        assert_eq!(ends[1].outcome, Outcome::Proven);
        assert!(ends.iter().all(|end| end.exchange.is_over()));
        assert!(!ends[1].decide(DECISION), "it decides twice");
    }
}

#[test]
fn a_wrong_key_fails_at_both_ends() {
    for side in 0..2 {
        let mut ends = ends(0);
        ends[side].key = Key(b"another secret");
        handshake::assert_both_fail(ends);
    }
}

/// A relay makes two connections, so each end sees the relay's GID in place of its peer's.
#[test]
fn a_relay_from_another_gid_fails() {
    let mut relayed = ends(0);
    (relayed[0].terms.gids[1], relayed[1].terms.gids[0]) = ([9; 16], [9; 16]);
    handshake::assert_both_fail(relayed);
}

#[test]
fn ends_that_saw_different_terms_fail() {
    let changes: [fn(&mut Hello); 11] = [
        |hello| hello.mode = Mode::Write,
        |hello| hello.count += 1,
        |hello| hello.size += 1,
        |hello| hello.identity.node += 1,
        |hello| hello.identity.name = Name::new(b"tandem1").unwrap(),
        |hello| hello.incarnation += 1,
        |hello| hello.resumes += 1,
        |hello| hello.frame_size += 1,
        |hello| hello.window += 1,
        |hello| hello.timeout_ms += 1,
        |hello| hello.has_key = false,
    ];
    let fails = |change: &dyn Fn(&mut Terms)| {
        let mut ends = ends(0);
        change(&mut ends[1].terms);
        handshake::assert_both_fail(ends);
    };
    for side in 0..2 {
        for change in changes {
            fails(&|terms| change(&mut terms.hellos[side]));
        }
        for bit in 0..128 {
            fails(&|terms| terms.gids[side][bit / 8] ^= 1 << (bit % 8));
        }
    }
    fails(&|terms| terms.hellos.reverse());
    fails(&|terms| terms.gids.reverse());
}

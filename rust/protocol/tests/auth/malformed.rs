// SPDX-License-Identifier: GPL-2.0

//! Messages that are changed, cut or out of order.

use crate::handshake::{assert_is_bare_refusal, ends, record, run, DECISION, VALUE};
use tandem_protocol::{auth::Outcome, wire::refusal::Reason};

#[test]
fn a_changed_bit_fails_unless_nothing_reads_it() {
    let len = record(0)[0].len();
    for decision in [DECISION, Err(Reason::Restarted.into())] {
        for (changed, bit) in (0..4).flat_map(|it| (0..8 * len).map(move |bit| (it, bit))) {
            let mut ends = ends(0);
            run(&mut ends, decision, |number, message| {
                message[bit / 8] ^= u8::from(number == changed) << (bit % 8);
            });
            // Only the kind and the value of a nonce's message have a meaning.
            let is_unused = changed < 2 && (1..VALUE).contains(&(bit / 8));
            let expected = match is_unused {
                true => Outcome::Decided(decision),
                false => Outcome::Failed,
            };
            assert_eq!(ends[0].outcome, expected, "message {changed}, bit {bit}");
            let is_proven = ends[1].outcome == Outcome::Proven;
            assert_eq!(is_proven, is_unused || changed == 3);
        }
    }
}

#[test]
fn a_proof_does_not_fit_another_decision() {
    let decisions = [Ok(1), Ok(2), Err(Reason::Restarted.into())];
    for (made, claimed) in [(0, 1), (0, 2), (2, 0)] {
        let other = run(&mut ends(0), decisions[claimed], |_, _| {});
        let mut ends = ends(0);
        run(&mut ends, decisions[made], |number, message| {
            message[..VALUE].copy_from_slice(&other[number][..VALUE]);
        });
        assert_eq!(ends[0].outcome, Outcome::Failed);
    }
}

#[test]
fn a_short_or_long_message_fails() {
    let right = record(0)[0].len();
    for changed in 0..4 {
        for len in (0..2 * right + 1).filter(|&len| len != right) {
            let mut ends = ends(0);
            run(&mut ends, DECISION, |number, message| {
                message.resize(if number == changed { len } else { right }, 0);
            });
            assert_eq!(ends[0].outcome, Outcome::Failed);
            assert_eq!(ends[1].outcome == Outcome::Proven, changed == 3);
        }
    }
}

/// Gives each end every sequence of four of the connection's own messages.
#[test]
fn only_the_right_order_succeeds_and_a_secondary_proves_nothing_before_it() {
    let messages = record(0);
    for (side, choice) in (0..2).flat_map(|side| (0..256).map(move |it| (side, it))) {
        let order = [0, 2, 4, 6].map(|shift| (choice >> shift) & 3);
        let (end, right) = (&mut ends(0)[side], [1 - side, 3 - side]);
        for (step, &number) in order.iter().enumerate() {
            assert!(end.outcome == Outcome::Proven || !end.decide(DECISION));
            let outcome = end.receive(&messages[number]);
            let is_success = matches!(outcome, Outcome::Proven | Outcome::Decided(_));
            assert_eq!(is_success, step == 1 && order[..2] == right, "{order:?}");
            assert!(step == 0 || is_success || outcome == Outcome::Failed);
            match end.send().filter(|_| side == 1) {
                Some(nonce) if outcome == Outcome::Pending => assert_eq!(nonce, messages[1]),
                Some(refusal) => assert_is_bare_refusal(&refusal),
                None => {}
            }
        }
    }
}

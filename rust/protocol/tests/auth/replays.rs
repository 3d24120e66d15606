// SPDX-License-Identifier: GPL-2.0

//! A genuine message is of no use on another connection, or in the other direction.

use crate::handshake::{assert_is_bare_refusal, ends, record, run, End, DECISION};
use tandem_protocol::{
    auth::{Exchange, Outcome},
    wire::Side,
};

#[test]
fn a_recorded_handshake_fails_at_either_end() {
    let old = record(0);
    let [mut primary, mut secondary] = ends(1);
    assert_eq!(secondary.receive(&old[0]), Outcome::Pending);
    assert_eq!(secondary.receive(&old[2]), Outcome::Failed);
    assert!(!secondary.decide(DECISION));
    assert_is_bare_refusal(&secondary.send().unwrap());
    assert_eq!(primary.receive(&old[1]), Outcome::Pending);
    assert_eq!(primary.receive(&old[3]), Outcome::Failed);
}

#[test]
fn any_recorded_message_spoils_a_live_handshake() {
    let old = record(0);
    // Each bit selects a message to replace.
    for replaced in 1..16 {
        let mut ends = ends(1);
        run(&mut ends, DECISION, |number, message| {
            if replaced & (1 << number) != 0 {
                message.clone_from(&old[number]);
            }
        });
        assert_eq!(ends[0].outcome, Outcome::Failed);
        assert_eq!(ends[1].outcome == Outcome::Proven, replaced == 1 << 3);
    }
}

/// Ends whose hellos, GIDs and nonces are all the same, so that only the role tells them apart.
fn twins() -> [End; 2] {
    let mut ends = ends(0);
    for (end, side) in ends.iter_mut().zip([Side::Primary, Side::Secondary]) {
        end.exchange = Exchange::new(side, [7; 32]);
        end.terms.hellos[1] = end.terms.hellos[0];
        end.terms.gids[1] = end.terms.gids[0];
    }
    ends
}

#[test]
fn a_reflected_challenge_or_proof_fails() {
    for [mut primary, mut secondary] in [ends(0), twins()] {
        let nonce = primary.send().unwrap();
        assert_eq!(primary.receive(&nonce), Outcome::Pending);
        let proof = primary.send().unwrap();
        assert_eq!(primary.receive(&proof), Outcome::Failed);

        secondary.receive(&nonce);
        let challenge = secondary.send().unwrap();
        assert_eq!(secondary.receive(&challenge), Outcome::Failed);
    }
}

#[test]
fn a_secondarys_proof_is_no_primarys() {
    // With this decision, the two proofs' messages differ in nothing but the proof.
    let messages = run(&mut twins(), Ok(0), |_, _| {});
    for (proof, expected) in [(2, Outcome::Proven), (3, Outcome::Failed)] {
        let [_, mut secondary] = twins();
        secondary.receive(&messages[0]);
        assert_eq!(secondary.receive(&messages[proof]), expected);
    }
}

/// A stranger gets a node's request, connects to the same node's secondary, and lets the two talk.
#[test]
fn a_node_cannot_be_made_to_answer_its_own_challenge() {
    let (node, stranger) = ([1; 16], [9; 16]);
    let mut ends = twins();
    (ends[0].terms.gids, ends[1].terms.gids) = ([node, stranger], [stranger, node]);
    crate::handshake::assert_both_fail(ends);
}

// SPDX-License-Identifier: GPL-2.0

//! Two ends, and a network between them that can change any message.

use crate::common::hello;
use tandem_protocol::{
    auth::{Decision, Digest, Exchange, Mac, Outcome, Terms},
    wire::{
        hello::{Hello, Mode},
        refusal::{Reason, Refusal},
        Side,
    },
};

pub const DECISION: Decision = Ok(77);
/// Where a message's refusal starts, and its nonce or proof.
pub const REFUSAL: usize = 4;
pub const VALUE: usize = 24;

pub struct Key(pub &'static [u8]);

impl Mac for Key {
    fn sign(&self, message: &[u8]) -> Digest {
        hmac_sha256::HMAC::mac(message, self.0)
    }
}

pub struct End {
    pub exchange: Exchange,
    pub key: Key,
    pub terms: Terms,
    /// What followed the last message.
    pub outcome: Outcome,
}

impl End {
    pub fn send(&mut self) -> Option<Vec<u8>> {
        self.exchange.take_due().map(|it| it.bytes().to_vec())
    }

    pub fn receive(&mut self, message: &[u8]) -> Outcome {
        self.outcome = self.exchange.receive(message, &self.key, &self.terms);
        self.outcome
    }

    pub fn decide(&mut self, decision: Decision) -> bool {
        self.exchange.decide(decision, &self.key, &self.terms)
    }
}

/// The primary and the secondary of a connection. Only their nonces depend on `connection`.
pub fn ends(connection: u8) -> [End; 2] {
    let hellos = [1, 2].map(|incarnation| Hello {
        incarnation,
        has_key: true,
        ..hello(Mode::Channel)
    });
    [Side::Primary, Side::Secondary].map(|side| End {
        exchange: Exchange::new(side, [1 + 2 * connection + side as u8; 32]),
        key: Key(b"the secret"),
        terms: Terms {
            hellos,
            gids: [[1; 16], [2; 16]],
        },
        outcome: Outcome::Pending,
    })
}

/// Runs the exchange. `change` gets each message on its way, with its number. Returns the messages as
/// they were sent.
pub fn run(
    ends: &mut [End; 2],
    decision: Decision,
    change: impl Fn(usize, &mut Vec<u8>),
) -> Vec<Vec<u8>> {
    let mut sent = Vec::new();
    while let Some(mut message) = ends[sent.len() % 2].send() {
        sent.push(message.clone());
        assert!(sent.len() <= 4);
        change(sent.len() - 1, &mut message);
        let receiver = &mut ends[sent.len() % 2];
        let is_proven = receiver.receive(&message) == Outcome::Proven;
        assert_eq!(receiver.decide(decision), is_proven);
    }
    sent
}

/// The four messages of a successful exchange.
pub fn record(connection: u8) -> Vec<Vec<u8>> {
    run(&mut ends(connection), DECISION, |_, _| {})
}

/// Checks that a secondary's message says why it failed, and has no proof.
pub fn assert_is_bare_refusal(message: &[u8]) {
    let refusal = Refusal::decode(&message[REFUSAL..]);
    assert_eq!(refusal, Some(Reason::WrongKey.into()));
    assert!(message[REFUSAL + Refusal::SIZE..].iter().all(|&it| it == 0));
}

pub fn assert_both_fail(mut ends: [End; 2]) {
    let messages = run(&mut ends, DECISION, |_, _| {});
    assert_eq!(ends.each_ref().map(|it| it.outcome), [Outcome::Failed; 2]);
    assert!(ends.iter().all(|end| end.exchange.is_over()));
    assert_is_bare_refusal(&messages[3]);
}

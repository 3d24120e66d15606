// SPDX-License-Identifier: GPL-2.0

//! A mutual challenge and response, which shows that both ends hold the same key.
//!
//! These four messages are a connection's first SENDs. They cost no credits.
//!
//! ```text
//! primary                          secondary
//!    | -- nonce ---------------------> |
//!    | <---------------------- nonce - |
//!    | -- proof ---------------------> |
//!    | <---------- decision and proof - |
//! ```
//!
//! A proof is an HMAC over its sender's role, both nonces, both hellos and both GIDs. So it is of no
//! use on another connection, or in the other direction. The secondary proves nothing to a primary
//! that has not proved itself, and decides on its channel only then. Its proof covers that decision,
//! because a refusal can reset the primary's channel.

use crate::wire::{
    hello::Hello,
    refusal::{Reason, Refusal},
    Side,
};
use zerocopy::{little_endian::U64, FromBytes, IntoBytes};

/// A random number that is used once.
pub type Nonce = [u8; 32];
/// An HMAC-SHA-256.
pub type Digest = [u8; 32];

/// The key, which this crate never sees.
pub trait Mac {
    /// The HMAC of `message`.
    fn sign(&self, message: &[u8]) -> Digest;
}

/// What the two ends must agree on.
#[derive(Clone, Copy)]
pub struct Terms {
    /// The primary's hello, and then the secondary's.
    pub hellos: [Hello; 2],
    /// Their GIDs, in the same order. A peer that only relays the messages has another.
    pub gids: [[u8; 16]; 2],
}

/// What a secondary answers to a primary that holds the key: its incarnation, or why it refuses.
pub type Decision = Result<u64, Refusal>;

const NONCE: u8 = 1;
const PROOF: u8 = 2;

/// One of the four messages.
#[derive(
    Clone,
    Copy,
    Default,
    zerocopy_derive::FromBytes,
    zerocopy_derive::IntoBytes,
    zerocopy_derive::Immutable,
)]
#[repr(C)]
pub struct Message {
    kind: u8,
    reserved: [u8; 3],
    /// These two are zero except in the last message, which has one of them.
    refusal: [u8; Refusal::SIZE],
    incarnation: U64,
    /// The nonce or the proof.
    value: [u8; 32],
}

impl Message {
    /// The bytes to send.
    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}

/// What a proof signs.
#[derive(zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct Transcript {
    role: [u8; 16],
    nonces: [Nonce; 2],
    hellos: [[u8; Hello::SIZE]; 2],
    gids: [[u8; 16]; 2],
    /// The proof's own message, with a `value` of zeros.
    message: Message,
}

/// What follows a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The exchange goes on.
    Pending,
    /// On a secondary: the primary holds the key, and waits for [`Exchange::decide`].
    Proven,
    /// Both ends hold the key, and the secondary has decided this.
    Decided(Decision),
    /// The peer has not shown that it holds the key.
    Failed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Nonce,
    Proof,
    Decision,
    Nothing,
}

/// One end of the exchange.
pub struct Exchange {
    side: Side,
    /// The primary's, and then the secondary's.
    nonces: [Nonce; 2],
    awaited: Awaited,
    due: Option<Message>,
}

/// Compares without stopping at the first difference.
fn is_same(a: &Digest, b: &Digest) -> bool {
    let differences = a.iter().zip(b).map(|(a, b)| core::hint::black_box(a ^ b));
    differences.fold(0, |all, bits| all | bits) == 0
}

impl Exchange {
    /// Starts an exchange with a fresh `nonce`.
    pub fn new(side: Side, nonce: Nonce) -> Self {
        let mut exchange = Self {
            side,
            nonces: [nonce; 2],
            awaited: Awaited::Nonce,
            due: None,
        };
        if side == Side::Primary {
            exchange.send_nonce();
        }
        exchange
    }

    /// Takes the message that this end must send next, if any.
    pub fn take_due(&mut self) -> Option<Message> {
        self.due.take()
    }

    /// Whether this end has neither a message to send nor one to wait for.
    pub fn is_over(&self) -> bool {
        self.awaited == Awaited::Nothing && self.due.is_none()
    }

    fn send_nonce(&mut self) {
        self.due = Some(Message {
            kind: NONCE,
            value: self.nonces[self.side as usize],
            ..Message::default()
        });
    }

    fn proof(&self, by: Side, message: &Message, key: &impl Mac, terms: &Terms) -> Digest {
        let transcript = Transcript {
            role: match by {
                Side::Primary => *b"tandem primary  ",
                Side::Secondary => *b"tandem secondary",
            },
            nonces: self.nonces,
            hellos: terms.hellos.map(|hello| hello.encode()),
            gids: terms.gids,
            message: Message {
                value: [0; 32],
                ..*message
            },
        };
        key.sign(transcript.as_bytes())
    }

    fn send_proof(&mut self, mut message: Message, key: &impl Mac, terms: &Terms) {
        message.kind = PROOF;
        message.value = self.proof(self.side, &message, key, terms);
        self.due = Some(message);
    }

    /// Handles a message from the peer.
    pub fn receive(&mut self, bytes: &[u8], key: &impl Mac, terms: &Terms) -> Outcome {
        let awaited = core::mem::replace(&mut self.awaited, Awaited::Nothing);
        let peer = match self.side {
            Side::Primary => Side::Secondary,
            Side::Secondary => Side::Primary,
        };
        match (awaited, Message::read_from_bytes(bytes).ok()) {
            (Awaited::Nonce, Some(message)) if message.kind == NONCE => {
                self.nonces[peer as usize] = message.value;
                match self.side {
                    Side::Primary => self.send_proof(Message::default(), key, terms),
                    Side::Secondary => self.send_nonce(),
                }
                self.awaited = Awaited::Proof;
                Outcome::Pending
            }
            (Awaited::Proof, Some(message))
                if is_same(&message.value, &self.proof(peer, &message, key, terms)) =>
            {
                if self.side == Side::Secondary {
                    self.awaited = Awaited::Decision;
                    return Outcome::Proven;
                }
                let refusal = Refusal::decode(&message.refusal);
                Outcome::Decided(refusal.map_or(Ok(message.incarnation.get()), Err))
            }
            _ => {
                // It carries no proof, so a stranger gets nothing to guess the key from.
                self.due = (self.side == Side::Secondary).then(|| Message {
                    kind: PROOF,
                    refusal: Refusal::from(Reason::WrongKey).encode(),
                    ..Message::default()
                });
                Outcome::Failed
            }
        }
    }

    /// On a secondary: answers [`Outcome::Proven`]. Returns whether the primary was waiting for that.
    pub fn decide(&mut self, decision: Decision, key: &impl Mac, terms: &Terms) -> bool {
        if self.awaited != Awaited::Decision {
            return false;
        }
        let mut message = Message::default();
        match decision {
            Ok(incarnation) => message.incarnation = incarnation.into(),
            Err(refusal) => message.refusal = refusal.encode(),
        }
        self.send_proof(message, key, terms);
        self.awaited = Awaited::Nothing;
        true
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Which two ends a channel belongs to.

use crate::wire::{
    hello::{Hello, Identity},
    refusal::Reason,
};

/// What a secondary does with a request for its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Connect it to the present channel.
    Join,
    /// The primary has lost its state: reset the channel, and connect it to the new one.
    Reset,
    /// Say no.
    Refuse(Reason),
}

/// One channel's incarnation, and its peer's once they have met.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    incarnation: u64,
    peer: Option<(Identity, u64)>,
    /// The peer's incarnation on the channel before this one.
    retired: u64,
}

impl Pairing {
    /// A channel that has met nobody.
    pub fn new(random: u64) -> Self {
        Self {
            incarnation: random.max(1),
            peer: None,
            retired: 0,
        }
    }

    /// The channel that replaces this one.
    pub fn successor(&self, random: u64) -> Self {
        Self {
            retired: self.resumes(),
            ..Self::new(random)
        }
    }

    /// For [`Hello::incarnation`].
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// For [`Hello::resumes`].
    pub fn resumes(&self) -> u64 {
        self.peer.map_or(0, |(_, incarnation)| incarnation)
    }

    /// Whether it has met its peer.
    #[inline]
    pub fn is_paired(&self) -> bool {
        self.peer.is_some()
    }

    /// Judges a primary's hello.
    pub fn admit(&self, hello: &Hello) -> Admission {
        // A primary that missed our first REP does not know us yet.
        let knows_another = hello.resumes != 0 && hello.resumes != self.incarnation;
        match self.peer {
            // Before `InUse`, or the users of a channel that is over would wait for ever.
            _ if knows_another => Admission::Refuse(Reason::Restarted),
            // It may come through another of its adapters, and so with another node GUID.
            Some((_, known)) if known == hello.incarnation => Admission::Join,
            Some((identity, _)) if identity != hello.identity => Admission::Refuse(Reason::InUse),
            // A delayed REQ of a dead incarnation must not reset its successor's channel.
            _ if hello.resumes != 0 || hello.incarnation == self.retired => {
                Admission::Refuse(Reason::Restarted)
            }
            Some(_) => Admission::Reset,
            None => Admission::Join,
        }
    }

    /// Whether a secondary's hello continues this channel, or starts it.
    pub fn is_answered_by(&self, hello: &Hello) -> bool {
        hello.resumes == self.incarnation
            && self
                .peer
                .is_none_or(|(_, known)| known == hello.incarnation)
    }

    /// Records the peer. The first one stays.
    pub fn pair(&mut self, hello: &Hello) {
        self.peer.get_or_insert((hello.identity, hello.incarnation));
    }
}

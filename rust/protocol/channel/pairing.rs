// SPDX-License-Identifier: GPL-2.0

//! Pairing ties a channel to one peer. Each end draws a random *incarnation* whenever it starts
//! with an empty channel, and only the same two incarnations can resume the channel.

use crate::wire::{
    hello::{Hello, Identity},
    refusal::Reason,
};

/// What a secondary does with a request for its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// Accept the request, and keep the current channel.
    Join,
    /// The primary has lost its state. Reset the channel, and then accept the request.
    Reset,
    /// Reject the request.
    Refuse(Reason),
}

/// A channel's own incarnation and, once it is paired, the peer's.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    incarnation: u64,
    peer: Option<(Identity, u64)>,
    /// The peer's incarnation on the channel that this channel replaced, or 0.
    retired: u64,
}

impl Pairing {
    /// The state of a new, unpaired channel.
    pub fn new(random: u64) -> Self {
        Self {
            incarnation: random.max(1),
            peer: None,
            retired: 0,
        }
    }

    /// The state of the channel that replaces this channel after a reset.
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

    /// Whether the channel has a peer.
    #[inline]
    pub fn is_paired(&self) -> bool {
        self.peer.is_some()
    }

    /// On a secondary: decides on a primary's hello.
    pub fn admit(&self, hello: &Hello) -> Admission {
        // `resumes` can be 0 on a paired channel, if the primary missed the first REP.
        let resumes_another = hello.resumes != 0 && hello.resumes != self.incarnation;
        match self.peer {
            // This comes before `InUse`. Otherwise the primary would not learn that its channel is
            // gone, and its users would wait forever.
            _ if resumes_another => Admission::Refuse(Reason::Restarted),
            // The primary may now use another adapter, so the node GUID is not compared.
            Some((_, known)) if known == hello.incarnation => Admission::Join,
            Some((identity, _)) if identity != hello.identity => Admission::Refuse(Reason::InUse),
            // A delayed REQ from the retired incarnation must not reset the new channel.
            _ if hello.resumes != 0 || hello.incarnation == self.retired => {
                Admission::Refuse(Reason::Restarted)
            }
            Some(_) => Admission::Reset,
            None => Admission::Join,
        }
    }

    /// On a primary: whether the secondary's hello starts or continues this channel.
    pub fn is_answered_by(&self, hello: &Hello) -> bool {
        hello.resumes == self.incarnation
            && self
                .peer
                .is_none_or(|(_, known)| known == hello.incarnation)
    }

    /// Records the peer, unless the channel is already paired.
    pub fn pair(&mut self, hello: &Hello) {
        self.peer.get_or_insert((hello.identity, hello.incarnation));
    }
}

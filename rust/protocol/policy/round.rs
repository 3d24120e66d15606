// SPDX-License-Identifier: GPL-2.0

//! The order in which a primary tries its candidates, and which failure it reports.

use super::{Candidate, List, OutOfMemory, Route};

/// How far a failed attempt got. The failure that got furthest says most about the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// No path to the peer was found.
    NoPath,
    /// The peer did not answer.
    NoAnswer,
    /// The peer answered, but a later attempt may get another answer.
    Answered,
    /// The peer will refuse until somebody changes a setting.
    RefusedPermanently,
}

/// One pass over the candidates. Each gets one turn before any gets a second, even if candidates
/// appear and disappear meanwhile.
pub(super) struct Round<C, L, F> {
    tried: L,
    /// The candidate that last carried a connection. It goes first in every round.
    preferred: Option<C>,
    /// The route whose candidates come next after that.
    first: Option<Route>,
    furthest: Option<(Stage, F)>,
}

fn is_same<C: Candidate>(a: &C, b: &C) -> bool {
    a.route() == b.route() && a.port() == b.port()
}

impl<C: Candidate, L: List<C>, F> Round<C, L, F> {
    pub(super) fn new() -> Self {
        Self {
            tried: L::default(),
            preferred: None,
            first: None,
            furthest: None,
        }
    }

    /// The candidate whose turn it is, or `None` if all of `candidates` have been tried.
    pub(super) fn next<'a>(&self, candidates: &'a [C]) -> Option<&'a C> {
        let is_preferred = |it: &C| self.preferred.iter().any(|other| is_same(it, other));
        let untried = candidates.iter().filter(|it| !self.is_tried(it));
        untried.min_by_key(|it| (!is_preferred(it), Some(it.route()) != self.first))
    }

    fn is_tried(&self, candidate: &C) -> bool {
        self.tried.iter().any(|tried| is_same(candidate, tried))
    }

    pub(super) fn mark_tried(&mut self, candidate: C) -> Result<(), OutOfMemory> {
        if self.is_tried(&candidate) {
            return Ok(());
        }
        self.tried.push(candidate)
    }

    /// Ends the turn of `tried`, and returns whether another of `candidates` follows in this round.
    /// If memory is short, none does.
    pub(super) fn pass_on(&mut self, tried: C, candidates: impl FnOnce() -> L) -> bool {
        self.mark_tried(tried).is_ok() && self.next(&candidates()).is_some()
    }

    pub(super) fn prefer(&mut self, candidate: C) {
        self.preferred = Some(candidate);
    }

    /// Starts a new round, in which `route` goes first.
    pub(super) fn start_with(&mut self, route: Route) {
        self.restart();
        (self.preferred, self.first) = (None, Some(route));
    }

    /// Keeps `fault`, unless an earlier attempt of this round got at least as far.
    pub(super) fn record(&mut self, stage: Stage, fault: F) {
        if self.furthest.as_ref().is_none_or(|(best, _)| stage > *best) {
            self.furthest = Some((stage, fault));
        }
    }

    /// Removes the failure that got furthest in this round.
    pub(super) fn take_furthest(&mut self) -> Option<(Stage, F)> {
        self.furthest.take()
    }

    pub(super) fn restart(&mut self) {
        self.tried.clear();
        self.furthest = None;
    }
}

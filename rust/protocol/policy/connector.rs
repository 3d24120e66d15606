// SPDX-License-Identifier: GPL-2.0

//! A primary's retry logic: which candidate to try, when, and when to give up.

use super::{round::Round, Backoff, Candidate, Instant, List, Route, Stage};
use crate::wire::refusal::{Reason, Refusal};
use core::time::Duration;

/// The caller's types that a [`Connector`] stores.
pub trait Platform {
    /// A way to reach the peer.
    type Candidate: Candidate;
    /// A list of candidates.
    type Candidates: List<Self::Candidate>;
    /// A failure as the user sees it.
    type Fault: Clone;
    /// A path MTU.
    type Mtu: Copy + PartialOrd;
    /// The reason in a REJ.
    type RejectReason: Copy;

    /// How far an attempt got before it ended with `fault`.
    fn stage(fault: &Self::Fault) -> Stage;
}

/// How an attempt or a connection ended.
pub enum Failure<P: Platform> {
    /// An established connection was lost.
    Lost {
        /// The peer closed it, so the path still worked.
        is_disconnect: bool,
        /// See [`Progress`](super::Progress).
        has_progressed: bool,
    },
    /// The secondary refused the REQ.
    Refused(Refusal),
    /// The primary refused the secondary's REP.
    BadReply(Refusal),
    /// The peer's CM rejected the REQ's MTU.
    MtuRejected {
        /// The MTU in the REQ.
        requested: P::Mtu,
        /// The MTU of the peer's port.
        supported: P::Mtu,
    },
    /// The REQ had an alternate path, and the peer's CM rejected that path.
    AlternateRejected(P::RejectReason),
    /// Any other failure before a connection was established, including that there is no candidate.
    Other,
}

/// What the primary does after a [`Failure`].
///
/// Except after `Fail`, it then waits until [`Connector::may_start`] allows the next attempt.
pub enum Next<P: Platform> {
    /// Another candidate follows at once. Show the fault only if no fault is shown yet, or
    /// `last_error` and the log would alternate between the candidates' faults.
    OtherCandidate(P::Fault),
    /// The attempt is repeated at once with this MTU.
    LowerMtu(P::Mtu),
    /// The attempt is repeated at once without an alternate path.
    OmitAlternate,
    /// Every candidate has failed, and a pause follows. Show the fault, which got furthest.
    BackOff(P::Fault),
    /// A channel has lost its connection, and a pause follows. Count the fault.
    Reconnect(P::Fault),
    /// The secondary no longer has this channel. Reset the channel; a pause follows.
    ResetChannel,
    /// The check has failed.
    Fail(P::Fault),
}

/// The attempts since the start, or since the last connection that made progress.
struct Attempts {
    since: Instant,
    backoff: Backoff,
    /// The steps of the current attempt.
    steps_taken: u32,
    /// The most steps that any attempt has taken.
    steps_logged: u32,
}

impl Attempts {
    fn new(now: Instant) -> Self {
        Self {
            since: now,
            backoff: Backoff::default(),
            steps_taken: 0,
            steps_logged: 0,
        }
    }
}

/// A primary's retry state machine.
///
/// The caller waits for [`may_start`](Self::may_start), tries the candidate that
/// [`choose`](Self::choose) returns, and reports any failure to [`failed`](Self::failed). While it has
/// no established connection, it also watches [`time_left`](Self::time_left).
pub struct Connector<P: Platform> {
    is_channel: bool,
    /// The check holds other connections meanwhile.
    holds_others: bool,
    timeout: Option<Duration>,
    attempts: Attempts,
    round: Round<P::Candidate, P::Candidates, P::Fault>,
    current: Option<P::Candidate>,
    /// The start and the length of the latest pause.
    pause: (Instant, Duration),
    max_mtu: Option<P::Mtu>,
    alternate_rejection: Option<P::RejectReason>,
}

impl<P: Platform> Connector<P> {
    /// Starts a check or a channel. `timeout` is `connect_timeout_ms`. The first attempt is due at once.
    pub fn new(now: Instant, is_channel: bool, timeout: Option<Duration>) -> Self {
        Self {
            is_channel,
            holds_others: false,
            timeout,
            attempts: Attempts::new(now),
            round: Round::new(),
            current: None,
            pause: (now, Duration::ZERO),
            max_mtu: None,
            alternate_rejection: None,
        }
    }

    /// Starts a further connection of a check.
    ///
    /// It does not wait for room at the secondary. Checks that each hold some of their connections
    /// could otherwise wait for each other for ever.
    pub fn for_another(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            holds_others: true,
            ..Self::new(now, false, timeout)
        }
    }

    /// Restarts the back-off and the timeout after the user has reset the channel. The next attempt is
    /// due at once.
    pub fn restart(&mut self, now: Instant) {
        self.attempts = Attempts::new(now);
        self.forget_rejections();
        self.pause = (now, Duration::ZERO);
    }

    /// As [`restart`](Self::restart), and the next attempt is on `route` if that has a candidate.
    pub fn turn_to(&mut self, now: Instant, route: Route) {
        self.restart(now);
        self.round.start_with(route);
    }

    /// The rest of the pause before the next attempt.
    pub fn pause_left(&self, now: Instant) -> Duration {
        let (start, length) = self.pause;
        length.saturating_sub(now.since(start))
    }

    /// Whether the next attempt may start.
    ///
    /// A change in the fabric ends the pause early. `has_old_qp` says that the last attempt's QP is
    /// not destroyed yet. The next attempt waits for the destruction, or QPs could pile up.
    pub fn may_start(&mut self, now: Instant, fabric_changed: bool, has_old_qp: bool) -> bool {
        if fabric_changed {
            self.pause = (now, Duration::ZERO);
        }
        self.pause_left(now).is_zero() && !has_old_qp
    }

    /// Starts an attempt, and returns the candidate whose turn it is. Returns `None` only if
    /// `candidates` is empty; the caller reports that to [`failed`](Self::failed) too.
    pub fn choose(&mut self, candidates: &[P::Candidate]) -> Option<&P::Candidate> {
        self.attempts.steps_taken = 0;
        if self.round.next(candidates).is_none() {
            self.round.restart();
        }
        self.current = self.round.next(candidates).cloned();
        self.current.as_ref()
    }

    /// The candidate that is being tried, or that carries the connection.
    pub fn candidate(&self) -> Option<&P::Candidate> {
        self.current.as_ref()
    }

    /// The MTU that the peer has asked for during this candidate's turn.
    pub fn max_mtu(&self) -> Option<P::Mtu> {
        self.max_mtu
    }

    /// Why the peer has rejected an alternate path during this candidate's turn.
    pub fn alternate_rejection(&self) -> Option<P::RejectReason> {
        self.alternate_rejection
    }

    /// Counts a step of the current attempt, and returns whether to log it. Only the first attempt
    /// that gets so far logs a step, so that retries do not fill the log.
    pub fn count_step(&mut self) -> bool {
        let attempts = &mut self.attempts;
        attempts.steps_taken += 1;
        let is_new = attempts.steps_taken > attempts.steps_logged;
        attempts.steps_logged = attempts.steps_logged.max(attempts.steps_taken);
        is_new
    }

    /// Records that the connection has migrated to `route` and `port`.
    pub fn migrated(&mut self, route: Route, port: <P::Candidate as Candidate>::Port) {
        if let Some(current) = &mut self.current {
            // If memory is short, the old path merely gets another turn.
            let _ = self.round.mark_tried(current.clone());
            current.move_to(route, port);
        }
    }

    /// Decides what follows `failure`, which `fault` describes to the user.
    ///
    /// `candidates` lists the candidates as they are now. It is called at most once.
    pub fn failed(
        &mut self,
        now: Instant,
        random: u64,
        failure: Failure<P>,
        fault: P::Fault,
        candidates: impl FnOnce() -> P::Candidates,
    ) -> Next<P> {
        let next = match failure {
            Failure::Lost { .. } if !self.is_channel => Next::Fail(fault),
            Failure::Lost {
                is_disconnect,
                has_progressed,
            } => {
                self.end_turn_after_loss(is_disconnect, has_progressed, candidates);
                if has_progressed {
                    self.attempts = Attempts::new(now);
                }
                Next::Reconnect(fault)
            }
            Failure::Refused(refusal) if self.is_channel && refusal.reason == Reason::Restarted => {
                Next::ResetChannel
            }
            Failure::Refused(refusal) | Failure::BadReply(refusal)
                if self.is_final(refusal.reason) =>
            {
                self.end_turn(Stage::RefusedPermanently, fault, candidates)
            }
            // These two need no pause: each takes something out of the REQ, so they cannot recur for ever.
            Failure::MtuRejected {
                requested,
                supported,
            } if supported < requested => {
                self.max_mtu = Some(supported);
                Next::LowerMtu(supported)
            }
            Failure::AlternateRejected(reason) => {
                self.alternate_rejection = Some(reason);
                Next::OmitAlternate
            }
            _ => self.end_turn(P::stage(&fault), fault, candidates),
        };
        let length = match next {
            Next::BackOff(_) | Next::Reconnect(_) | Next::ResetChannel => {
                self.attempts.backoff.next_pause(random)
            }
            _ => Duration::ZERO,
        };
        self.pause = (now, length);
        next
    }

    /// The time until `connect_timeout_ms` has passed, if that is set. At zero, the primary gives up
    /// unless it has an established connection.
    pub fn time_left(&self, now: Instant) -> Option<Duration> {
        Some(self.timeout?.saturating_sub(now.since(self.attempts.since)))
    }

    /// The fault to report on giving up: the one that got furthest in this round, or else `shown`.
    ///
    /// `has_path` says that the unfinished attempt has found a path, which makes an earlier "no path"
    /// out of date. On `None`, the caller describes the unfinished attempt instead.
    pub fn give_up(&mut self, shown: Option<P::Fault>, has_path: bool) -> Option<P::Fault> {
        let furthest = self.round.take_furthest().map(|(_, fault)| fault);
        furthest
            .or(shown)
            .filter(|fault| !(has_path && P::stage(fault) == Stage::NoPath))
    }

    /// Whether waiting cannot help after a refusal for `reason`.
    fn is_final(&self, reason: Reason) -> bool {
        let lacks_room = matches!(reason, Reason::Full | Reason::Resources);
        !self.is_channel && (!reason.is_temporary() || (self.holds_others && lacks_room))
    }

    fn forget_rejections(&mut self) {
        (self.max_mtu, self.alternate_rejection) = (None, None);
    }

    /// Ends the turn of the candidate whose connection was lost.
    ///
    /// Without progress the round goes on, or two paths that connect but carry no data would take
    /// turns for ever. Otherwise a new round starts. The candidate goes first in it if its path still
    /// works, and sits it out if not.
    fn end_turn_after_loss(
        &mut self,
        is_disconnect: bool,
        has_progressed: bool,
        candidates: impl FnOnce() -> P::Candidates,
    ) {
        self.forget_rejections();
        // Earlier failures are older than the loss, so they must not be reported in its place.
        self.round.take_furthest();
        let Some(lost) = self.current.take() else {
            return;
        };
        self.round.prefer(lost.clone());
        if !has_progressed && self.round.pass_on(lost.clone(), candidates) {
            return;
        }
        self.round.restart();
        if !(is_disconnect && has_progressed) {
            // If memory is short, the candidate merely gets another turn.
            let _ = self.round.mark_tried(lost);
        }
    }

    /// Moves on to the next candidate, or ends the round if each has had its turn.
    fn end_turn(
        &mut self,
        stage: Stage,
        fault: P::Fault,
        candidates: impl FnOnce() -> P::Candidates,
    ) -> Next<P> {
        self.forget_rejections();
        self.round.record(stage, fault.clone());
        let tried = self.current.take();
        if tried.is_some_and(|tried| self.round.pass_on(tried, candidates)) {
            return Next::OtherCandidate(fault);
        }
        let furthest = self.round.take_furthest().unwrap_or((stage, fault));
        self.round.restart();
        match furthest {
            (Stage::RefusedPermanently, fault) => Next::Fail(fault),
            (_, fault) => Next::BackOff(fault),
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What a primary does after each kind of failure.

use crate::{at, ms};
use tandem_protocol::{
    policy::{Candidate, Connector, Failure, List, Next, OutOfMemory, Platform, Route, Stage},
    wire::refusal::Reason,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Way(pub Route, pub u8);

const A: Way = Way(Route::Main, 1);
const B: Way = Way(Route::Main, 2);
const C: Way = Way(Route::Alternate, 1);
/// There is never memory to store this one.
const HUGE: Way = Way(Route::Main, 9);

impl Candidate for Way {
    type Port = u8;

    fn route(&self) -> Route {
        self.0
    }

    fn port(&self) -> &u8 {
        &self.1
    }

    fn move_to(&mut self, route: Route, port: u8) {
        *self = Self(route, port);
    }
}

impl List<Way> for Vec<Way> {
    fn push(&mut self, way: Way) -> Result<(), OutOfMemory> {
        (way != HUGE)
            .then(|| Vec::push(self, way))
            .ok_or(OutOfMemory)
    }

    fn clear(&mut self) {
        Vec::clear(self);
    }
}

enum Host {}

impl Platform for Host {
    type Candidate = Way;
    type Candidates = Vec<Way>;
    type Fault = &'static str;
    type Mtu = u32;
    type RejectReason = u16;

    fn stage(fault: &&str) -> Stage {
        match *fault {
            "no path" => Stage::NoPath,
            "no answer" => Stage::NoAnswer,
            _ => Stage::Answered,
        }
    }
}

/// A connector with a timeout of 1 s, whose pauses are always the shortest.
struct Primary {
    connector: Connector<Host>,
    candidates: Vec<Way>,
    now: u64,
}

impl Primary {
    fn new(is_channel: bool, candidates: &[Way]) -> Self {
        Self {
            connector: Connector::new(at(0), is_channel, Some(ms(1000))),
            candidates: candidates.to_vec(),
            now: 0,
        }
    }

    fn choose(&mut self) -> Option<Way> {
        self.connector.choose(&self.candidates).copied()
    }

    /// Returns the next action and the pause before it.
    fn fail(&mut self, failure: Failure<Host>, fault: &'static str) -> String {
        let (now, all) = (at(self.now), || self.candidates.clone());
        let next = match self.connector.failed(now, 0, failure, fault, all) {
            Next::OtherCandidate(fault) => format!("next ({fault})"),
            Next::LowerMtu(mtu) => format!("MTU {mtu}"),
            Next::OmitAlternate => "no alternate".into(),
            Next::BackOff(fault) => format!("back off ({fault})"),
            Next::Reconnect(fault) => format!("reconnect ({fault})"),
            Next::ResetChannel => "reset".into(),
            Next::Fail(fault) => format!("fail ({fault})"),
        };
        format!("{next} {}", self.connector.pause_left(now).as_millis())
    }

    #[track_caller]
    fn expect(&mut self, way: Way, failure: Failure<Host>, fault: &'static str, next: &str) {
        assert_eq!(self.choose(), Some(way));
        assert_eq!(self.fail(failure, fault), next);
    }
}

fn lost(is_disconnect: bool, has_progressed: bool) -> Failure<Host> {
    Failure::Lost {
        is_disconnect,
        has_progressed,
    }
}

fn refused(reason: Reason) -> Failure<Host> {
    Failure::Refused(reason.into())
}

fn mtu(requested: u32, supported: u32) -> Failure<Host> {
    Failure::MtuRejected {
        requested,
        supported,
    }
}

#[test]
fn a_round_tries_each_candidate_and_reports_the_first_failure_that_got_furthest() {
    let mut primary = Primary::new(false, &[A, B, C]);
    primary.expect(A, Failure::Other, "no path", "next (no path) 0");
    primary.expect(B, Failure::Other, "no listener", "next (no listener) 0");
    primary.expect(C, Failure::Other, "stale", "back off (no listener) 25");
    primary.expect(A, Failure::Other, "no answer", "next (no answer) 0");
    primary.expect(B, Failure::Other, "no path", "next (no path) 0");
    primary.expect(C, Failure::Other, "no path", "back off (no answer) 50");
}

#[test]
fn a_round_survives_changes_of_the_candidates() {
    let mut primary = Primary::new(false, &[B, C]);
    primary.expect(B, Failure::Other, "no path", "next (no path) 0");
    primary.candidates = vec![B, A, C];
    primary.expect(A, Failure::Other, "no answer", "next (no answer) 0");
    // The last untried candidate goes, so a new round starts.
    primary.candidates = vec![B];
    primary.expect(B, Failure::Other, "no path", "back off (no path) 25");
    primary.candidates.clear();
    assert_eq!(primary.choose(), None);
    assert_eq!(
        primary.fail(Failure::Other, "no device"),
        "back off (no device) 50"
    );
}

#[test]
fn without_memory_the_round_ends_early() {
    let mut primary = Primary::new(false, &[HUGE, A]);
    primary.expect(HUGE, Failure::Other, "no path", "back off (no path) 25");
}

#[test]
fn a_permanent_refusal_fails_a_check_after_the_round() {
    let bad_reply = Failure::BadReply(Reason::Version.into());
    for failure in [refused(Reason::NotAllowed), bad_reply] {
        let mut primary = Primary::new(false, &[A, B]);
        primary.expect(A, failure, "refused", "next (refused) 0");
        primary.expect(B, Failure::Other, "no listener", "fail (refused) 0");
    }
}

#[test]
fn other_refusals_are_retried() {
    let (mut check, mut channel) = (Primary::new(false, &[A]), Primary::new(true, &[A]));
    check.expect(A, refused(Reason::Full), "full", "back off (full) 25");
    check.expect(A, refused(Reason::Restarted), "gone", "back off (gone) 50");
    channel.expect(A, refused(Reason::NotAllowed), "no", "back off (no) 25");
    let bad_reply = Failure::BadReply(Reason::Restarted.into());
    channel.expect(A, bad_reply, "gone", "back off (gone) 50");
}

#[test]
fn a_restarted_secondary_resets_the_channel_and_keeps_the_turn() {
    let mut primary = Primary::new(true, &[A, B]);
    primary.expect(A, Failure::Other, "no path", "next (no path) 0");
    primary.expect(B, refused(Reason::Restarted), "gone", "reset 25");
    assert_eq!(primary.choose(), Some(B));
}

#[test]
fn the_cms_objections_hold_for_one_turn() {
    let objections = |it: &Primary| (it.connector.max_mtu(), it.connector.alternate_rejection());
    let mut primary = Primary::new(true, &[A, B]);
    primary.expect(A, mtu(4096, 1024), "rejected", "MTU 1024 0");
    primary.expect(
        A,
        Failure::AlternateRejected(20),
        "rejected",
        "no alternate 0",
    );
    assert_eq!(objections(&primary), (Some(1024), Some(20)));
    // An MTU that is no lower would repeat for ever.
    primary.expect(A, mtu(1024, 1024), "rejected", "next (rejected) 0");
    assert_eq!(objections(&primary), (None, None));
    primary.expect(B, mtu(4096, 256), "rejected", "MTU 256 0");
    primary.expect(B, lost(true, true), "lost", "reconnect (lost) 25");
    assert_eq!(objections(&primary), (None, None));
    primary.expect(B, mtu(4096, 256), "rejected", "MTU 256 0");
    primary.connector.restart(at(0));
    assert_eq!(objections(&primary), (None, None));
}

#[test]
fn a_lost_connection_fails_a_check() {
    Primary::new(false, &[A, B]).expect(A, lost(true, true), "lost", "fail (lost) 0");
}

#[test]
fn a_lost_path_goes_first_only_if_it_still_works() {
    for (is_disconnect, has_progressed, first) in [
        (true, true, B),
        (true, false, A),
        (false, true, A),
        (false, false, A),
    ] {
        let mut primary = Primary::new(true, &[A, B]);
        primary.expect(A, Failure::Other, "no path", "next (no path) 0");
        primary.expect(
            B,
            lost(is_disconnect, has_progressed),
            "lost",
            "reconnect (lost) 25",
        );
        assert_eq!(primary.choose(), Some(first));
        if first == A {
            assert_eq!(
                primary.fail(Failure::Other, "no path"),
                "back off (no path) 50"
            );
            assert_eq!(primary.choose(), Some(B));
        }
    }
}

#[test]
fn two_paths_that_carry_no_data_do_not_shut_out_a_third() {
    let mut primary = Primary::new(true, &[A, B, C]);
    primary.expect(A, lost(false, true), "lost", "reconnect (lost) 25");
    primary.expect(B, lost(false, false), "lost", "reconnect (lost) 50");
    assert_eq!(primary.choose(), Some(C));
}

#[test]
fn a_migration_uses_up_the_turn_of_both_paths() {
    let mut primary = Primary::new(true, &[A, B, C]);
    assert_eq!(primary.choose(), Some(A));
    primary.connector.migrated(Route::Alternate, 1);
    primary.fail(lost(false, false), "lost");
    assert_eq!(primary.choose(), Some(B));
}

#[test]
fn after_a_migration_the_new_path_counts() {
    let mut primary = Primary::new(true, &[A, B, C]);
    assert_eq!(primary.choose(), Some(A));
    primary.connector.migrated(Route::Alternate, 1);
    assert_eq!(
        primary.fail(lost(true, true), "lost"),
        "reconnect (lost) 25"
    );
    assert_eq!(primary.choose(), Some(C));
}

#[test]
fn only_progress_or_the_user_restarts_the_back_off_and_the_timeout() {
    let mut primary = Primary::new(true, &[A]);
    primary.now = 300;
    primary.expect(A, lost(true, false), "lost", "reconnect (lost) 25");
    primary.expect(A, lost(true, false), "lost", "reconnect (lost) 50");
    assert_eq!(primary.connector.time_left(at(400)), Some(ms(600)));
    primary.expect(A, lost(true, true), "lost", "reconnect (lost) 25");
    assert_eq!(primary.connector.time_left(at(400)), Some(ms(900)));
    assert_eq!(primary.connector.time_left(at(5000)), Some(ms(0)));
    primary.connector.restart(at(301));
    assert_eq!(primary.connector.pause_left(at(301)), ms(0));
    assert_eq!(primary.connector.time_left(at(301)), Some(ms(1000)));
    primary.expect(A, Failure::Other, "no path", "back off (no path) 25");
    assert_eq!(
        Connector::<Host>::new(at(0), true, None).time_left(at(1)),
        None
    );
}

#[test]
fn a_change_in_the_fabric_ends_a_pause_but_not_the_wait_for_the_old_qp() {
    let mut primary = Primary::new(true, &[A]);
    primary.expect(A, Failure::Other, "no path", "back off (no path) 25");
    assert!(!primary.connector.may_start(at(24), false, false));
    assert!(primary.connector.may_start(at(25), false, false));
    primary.expect(A, Failure::Other, "no path", "back off (no path) 50");
    assert!(!primary.connector.may_start(at(1), true, true));
    assert!(primary.connector.may_start(at(2), false, false));
}

#[test]
fn giving_up_reports_the_best_fault_that_is_not_out_of_date() {
    let give_up = |this_round: Option<&'static str>, shown, has_path| {
        let mut primary = Primary::new(true, &[A, B]);
        if let Some(fault) = this_round {
            primary.choose();
            primary.fail(Failure::Other, fault);
        }
        primary.connector.give_up(shown, has_path)
    };
    assert_eq!(give_up(None, None, false), None);
    assert_eq!(give_up(None, Some("no path"), false), Some("no path"));
    assert_eq!(give_up(None, Some("no path"), true), None);
    assert_eq!(
        give_up(Some("no answer"), Some("stale"), true),
        Some("no answer")
    );
    assert_eq!(give_up(Some("no path"), Some("stale"), true), None);
}

#[test]
fn a_step_is_logged_by_the_first_attempt_that_reaches_it() {
    let mut primary = Primary::new(true, &[A]);
    let attempt = |primary: &mut Primary, steps| -> Vec<bool> {
        primary.choose();
        (0..steps).map(|_| primary.connector.count_step()).collect()
    };
    assert_eq!(attempt(&mut primary, 2), [true, true]);
    assert_eq!(attempt(&mut primary, 1), [false]);
    assert_eq!(attempt(&mut primary, 3), [false, false, true]);
    primary.fail(lost(true, true), "lost");
    assert_eq!(attempt(&mut primary, 1), [true]);
}

#[test]
fn a_channel_that_is_turned_to_a_route_tries_it_first_and_at_once() {
    let mut primary = Primary::new(true, &[A, C]);
    primary.expect(A, lost(true, true), "closed", "reconnect (closed) 25");
    primary.connector.turn_to(at(5000), Route::Alternate);
    assert_eq!(primary.connector.pause_left(at(5000)), ms(0));
    assert_eq!(primary.connector.time_left(at(5000)), Some(ms(1000)));
    primary.expect(C, Failure::Other, "no path", "next (no path) 0");
    assert_eq!(primary.choose(), Some(A));
}

#[test]
fn a_further_connection_does_not_wait_for_room_at_the_secondary() {
    for (reason, is_final) in [
        (Reason::Full, true),
        (Reason::Resources, true),
        (Reason::Crowded, false),
    ] {
        for is_further in [false, true] {
            let mut connector = match is_further {
                true => Connector::<Host>::for_another(at(0), None),
                false => Connector::new(at(0), false, None),
            };
            connector.choose(&[A]);
            let refused = Failure::Refused(reason.into());
            let next = connector.failed(at(0), 0, refused, "refused", || vec![A]);
            assert_eq!(matches!(next, Next::Fail(_)), is_further && is_final);
        }
    }
}

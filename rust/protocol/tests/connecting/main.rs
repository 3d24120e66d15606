// SPDX-License-Identifier: GPL-2.0

//! Under any sequence of faults that ends, a primary connects.
//!
//! Each seed gives a fabric, settings and faults ([`scenario`]). A [`primary`] and a [`secondary`] then
//! run the real `policy` code in simulated time. Throughout every run, [`monitor`] checks the back-off
//! and the timeout, and the secondary checks its admissions and limits.
//!
//! A failure prints its seed and scenario. `SEED=n cargo test --test connecting` repeats only that run.

#[path = "../common/mod.rs"]
mod common;
mod connection;
mod fabric;
mod monitor;
mod old_rotation;
mod primary;
mod scenario;
mod secondary;
mod tally;

use common::{Dice, Seed};
use fabric::{between, Fabric, Fault, Ms, Port};
use old_rotation::OldRotation;
use primary::{Primary, Rotation, Unchanged};
use rdma_address::{Address, PKey};
use scenario::Scenario;
use secondary::Secondary;
use std::panic::{self, AssertUnwindSafe};
use tally::Tally;

const SEEDS: u64 = 5000;

/// The longest that the simulated fabric takes for a path query.
const LONGEST_QUERY: Ms = 200;
/// When the simulated CM gives up an unanswered REQ.
const CM_TIMEOUT: Ms = 2000;
/// The longest that the simulated adapters take to destroy a QP.
const LONGEST_TEARDOWN: Ms = 80;

/// How long after the last change in the faults the primary may be without a working connection.
///
/// It is the sum of:
///
/// - 15 s and one poll, to give up a stalled handshake or a dead connection;
/// - two rounds: the one under way, and one that reaches the secondary;
/// - a pause and an attempt, if the secondary's answer resets the channel;
/// - for a path that loses data for good, two connections that time out, each followed by a round.
///   The first of them may count as progress, since it pairs the two ends.
fn bound(scenario: &Scenario) -> Ms {
    const LONGEST_PAUSE: Ms = 2000;
    const POLL: Ms = 250;
    // An attempt may be repeated with a lower MTU, and again without its alternate path.
    let turn = 3 * (LONGEST_QUERY + 2 * LONGEST_TEARDOWN);
    let candidates = (scenario.routes.len() * scenario.fabric.local.len()) as Ms;
    let round = LONGEST_PAUSE + candidates * turn;
    let silence = Ms::from(scenario.peer_timeout_ms[1]) + 2 * POLL;
    let loses_data = |(fault, span): &(Fault, std::ops::Range<Ms>)| {
        matches!(fault, Fault::LargePacketsLost(_)) && span.end > scenario.last_change()
    };
    let useless_connections = 2 * Ms::from(scenario.fabric.faults.iter().any(loses_data));
    15_000 + POLL + 2 * round + LONGEST_PAUSE + turn + useless_connections * (silence + round)
}

/// Runs `scenario`. Returns how long after the last change in the faults the primary got a connection
/// that then stayed up, or `None` if that took longer than [`bound`].
fn run<R: Rotation>(scenario: &Scenario, dice: &mut Seed, tally: &Tally) -> Option<Ms> {
    let mut fork = || Seed(dice.roll(usize::MAX) as u64);
    let mut primary = Primary::<R>::new(scenario, fork(), tally);
    let mut secondary = Secondary::new(scenario, fork(), tally);
    let mut fabric = scenario.fabric.clone();
    let (calm, limit) = (scenario.last_change(), bound(scenario));
    // Long enough for either end to time out, if the heartbeats were too rare.
    let stable = 2 * Ms::from(scenario.peer_timeout_ms.into_iter().max().unwrap());

    let mut working_since = None;
    fabric.advance_to(0);
    let delay = loop {
        let now = fabric.now;
        let primary_wake = primary.run(&fabric, &mut secondary);
        let secondary_wake = secondary.run(&fabric);
        working_since = (primary.is_working(&fabric)).then(|| working_since.unwrap_or(now));
        match working_since.map(|since: Ms| since.max(calm)) {
            since if since.unwrap_or(now) > calm + limit => return None,
            Some(since) if now >= since + stable => break since - calm,
            _ => {}
        }
        let answer = primary.has_cm_event(&fabric).then_some(now);
        let wakes = [answer, secondary_wake, fabric.next_change()];
        let next = wakes.into_iter().flatten().fold(primary_wake, Ms::min);
        fabric.advance_to(next.max(now + 1));
    };

    let before = secondary.others_admitted;
    fabric.advance_to(fabric.now + 1);
    secondary.receive_other(&fabric, true, PKey::DEFAULT, Ms::MAX);
    secondary.run(&fabric);
    fabric.advance_to(fabric.now + LONGEST_TEARDOWN);
    secondary.run(&fabric);
    assert_eq!(
        secondary.others_admitted,
        before + 1,
        "the secondary is stuck"
    );
    Some(delay)
}

/// Calls `test` with the scenario of each of `count` seeds, and names the seed if `test` panics. Then
/// requires that each of `events` was common.
fn for_seeds(count: u64, events: &[&str], test: impl Fn(&mut Scenario, &mut Seed, &Tally)) {
    let only: Option<u64> = std::env::var("SEED").ok().map(|it| it.parse().unwrap());
    let tally = Tally::default();
    for seed in only.map_or(0..count, |seed| seed..seed + 1) {
        let dice = &mut Seed(seed);
        let mut scenario = Scenario::random(dice);
        let result = panic::catch_unwind(AssertUnwindSafe(|| test(&mut scenario, dice, &tally)));
        assert!(result.is_ok(), "seed {seed}: {scenario:?}");
    }
    if only.is_none() {
        tally.require(events);
    }
}

#[test]
fn a_primary_connects_once_the_faults_end() {
    let events = [
        "other candidate",
        "lower MTU",
        "omit alternate",
        "back off",
        "reconnect",
        "reset channel",
        "check lost",
        "check refused",
        "migration",
        "handshake overdue",
        "lost after progress",
        "lost without progress",
        "the secondary's timeout",
    ];
    for_seeds(SEEDS, &events, |scenario, dice, tally| {
        let (delay, limit) = (run::<Unchanged>(scenario, dice, tally), bound(scenario));
        assert!(
            delay.is_some(),
            "no connection {limit} ms after the last fault"
        );
    });
}

/// The monitor makes the assertions. A short timeout may keep the primary from ever connecting.
#[test]
fn connect_timeout_fires_exactly_when_it_is_due() {
    let events = [
        "connect timeout",
        "lost after progress",
        "lost without progress",
    ];
    for_seeds(2000, &events, |scenario, dice, tally| {
        scenario.connect_timeout = Some(between(dice, 1..15_000));
        run::<Unchanged>(scenario, dice, tally);
    });
}

#[test]
fn admission_keeps_its_limits_under_floods_and_recovers() {
    let events = [
        "admitted",
        "not allowed",
        "wrong partition",
        "full",
        "queue full",
    ];
    for_seeds(500, &events, |scenario, dice, tally| {
        for _ in 0..3 {
            let start = between(dice, 0..10_000);
            let span = start..start + between(dice, 1..10_000);
            scenario.fabric.faults.push((Fault::Flood, span));
        }
        assert!(
            run::<Unchanged>(scenario, dice, tally).is_some(),
            "no connection"
        );
    });
}

/// Both of the secondary's ports are named by GUID, and both cables are healthy throughout.
#[test]
fn one_refusal_or_disconnect_livelocks_only_the_old_rotation() {
    let tally = Tally::default();
    for fault in [
        (Fault::SecondaryDown, 0..1000),
        (Fault::SecondaryHangsUp, 3000..3001),
    ] {
        for has_device in [false, true] {
            let mut fabric = Fabric::two_cables();
            fabric.faults.push(fault.clone());
            let route = |port: usize| {
                let guid = Address::Guid(fabric.remote[port].gid.guid());
                (guid, has_device.then_some(port))
            };
            let scenario = Scenario::new(fabric.clone(), vec![route(0), route(1)]);
            let old = run::<OldRotation>(&scenario, &mut Seed(0), &tally);
            assert_eq!(old.is_some(), has_device, "{scenario:?}");
            let new = run::<Unchanged>(&scenario, &mut Seed(0), &tally);
            assert!(
                new.is_some_and(|delay| delay < 3000),
                "{new:?}, {scenario:?}"
            );
        }
    }
}

/// Three of the primary's ports reach the secondary, and two of them lose large packets for good.
#[test]
fn a_channel_finds_the_only_port_that_carries_data() {
    let port = |guid, lid| Port::infiniband(0, 0, 0xfe80 << 48, guid, lid);
    let local = vec![port(0x100, 1), port(0x101, 2), port(0x102, 3)];
    let remote = vec![port(0x200, 4), port(0x201, 5), port(0x202, 6)];
    for healthy in 0..3 {
        let mut fabric = Fabric::new(local.clone(), remote.clone());
        let broken = (0..3).filter(|&port| port != healthy);
        fabric.faults = (broken.map(|port| (Fault::LargePacketsLost(port), 0..Ms::MAX))).collect();
        let scenario = Scenario::new(fabric, vec![(Address::Guid(remote[0].gid.guid()), None)]);
        let delay = run::<Unchanged>(&scenario, &mut Seed(0), &Tally::default());
        assert!(delay.is_some(), "no connection through port {healthy}");
    }
}

/// The random scenarios find the livelock by themselves, even with every cable healthy in the end.
#[test]
fn the_simulation_catches_the_old_rotation() {
    for_seeds(SEEDS, &["livelock"], |scenario, dice, tally| {
        let calm = scenario.last_change();
        let all_faults_end = (scenario.fabric.faults.iter()).all(|(_, span)| span.end <= calm);
        if all_faults_end && run::<OldRotation>(scenario, dice, tally).is_none() {
            tally.count("livelock");
        }
    });
}

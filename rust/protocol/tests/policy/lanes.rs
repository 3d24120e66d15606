// SPDX-License-Identifier: GPL-2.0

//! Which channel a new socket gets, and when a channel returns to its own path.

use crate::at;
use tandem_protocol::policy::{
    lanes::{
        home,
        Choice::{Open, Use},
        Homing, Lanes,
        Link::{self, Down, New, Up},
    },
    Route::{Alternate, Main},
};
use tandem_protocol::settings::MAX_CONNECTIONS;

fn lanes(count: usize, channels: &[(usize, usize, Link)]) -> Lanes {
    let mut lanes = Lanes::new(count);
    for &(lane, sockets, link) in channels {
        lanes.set(lane, sockets, link);
    }
    lanes
}

#[test]
fn one_lane_has_one_channel_whatever_happens() {
    for may_add in [false, true] {
        assert_eq!(lanes(1, &[]).choose(may_add), Open(0, Main));
        for link in [New, Up(Main), Up(Alternate), Down] {
            assert_eq!(lanes(1, &[(0, 100_000, link)]).choose(may_add), Use(0));
        }
    }
}

#[test]
fn sockets_spread_evenly_over_lanes_and_paths() {
    for count in 1..=MAX_CONNECTIONS {
        let (mut lanes, mut sockets) = (Lanes::new(count), vec![0; count]);
        for _ in 0..3 * count {
            let (Use(lane) | Open(lane, _)) = lanes.choose(true);
            sockets[lane] += 1;
            lanes.set(lane, sockets[lane], Up(home(lane)));
            assert!(sockets.iter().max().unwrap() - sockets.iter().min().unwrap() <= 1);
            let on_path = |first| sockets.iter().skip(first).step_by(2).sum::<usize>();
            assert!(count % 2 == 1 || on_path(0).abs_diff(on_path(1)) <= 1);
        }
        assert_eq!(sockets, vec![3; count]);
    }
}

#[test]
fn an_idle_channel_is_used_again_unless_the_other_path_has_less_to_do() {
    assert_eq!(lanes(4, &[(2, 0, Up(Main))]).choose(true), Use(2));
    let main_only = [(0, 1, Up(Main)), (2, 0, Up(Main))];
    assert_eq!(lanes(4, &main_only).choose(true), Open(1, Main));
}

#[test]
fn at_a_limit_sockets_share_the_channels_that_exist() {
    let two = [(0, 5, Up(Main)), (1, 4, New)];
    assert_eq!(lanes(4, &two).choose(false), Use(1));
}

#[test]
fn a_channel_without_its_connection_comes_last() {
    let one_down = [(0, 0, Down), (1, 9, Up(Alternate))];
    assert_eq!(lanes(2, &one_down).choose(true), Use(1));
    // An outage of all paths makes no channel.
    assert_eq!(lanes(4, &[(0, 2, Down), (1, 1, Down)]).choose(true), Use(1));
}

#[test]
fn a_new_channel_starts_on_a_path_that_works() {
    assert_eq!(lanes(2, &[(0, 1, New)]).choose(true), Open(1, Main));
    let moved = [(1, 1, Up(Alternate))];
    assert_eq!(lanes(2, &moved).choose(true), Open(0, Alternate));
    let mut both = vec![(0, 1, Up(Main)), (1, 1, Up(Alternate))];
    assert_eq!(lanes(4, &both).choose(true), Open(2, Main));
    both.push((2, 1, New));
    assert_eq!(lanes(4, &both).choose(true), Open(3, Alternate));
}

#[test]
fn returns_that_do_not_last_become_rarer() {
    let (mut homing, mut now) = (Homing::default(), 0);
    let mut wait_after = |seconds_at_home: u64| {
        now += seconds_at_home;
        let wait = (0..).find(|wait| homing.is_due(at(1000 * (now + wait))));
        now += wait.unwrap();
        homing.returned(at(1000 * now));
        wait.unwrap()
    };
    let waits = [5; 13].map(&mut wait_after);
    assert_eq!(waits, [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]);
    assert_eq!([600, 5].map(wait_after), [0, 1]);
}

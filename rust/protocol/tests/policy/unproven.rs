// SPDX-License-Identifier: GPL-2.0

//! Requests that never prove the key do not keep out a primary that would.

use crate::ms;
use rdma_address::Gid;
use tandem_protocol::{
    policy::admission::{make_room, Unproven, MAX_UNPROVEN},
    wire::refusal::{Reason, Refusal},
};

const GOOD: u8 = 200;

fn gid(node: u8) -> Gid {
    std::net::IpAddr::from([192, 0, 2, node]).into()
}

/// Connections from `nodes`. Slot 3 is the oldest, with the age `oldest`.
fn table(nodes: impl IntoIterator<Item = u8>, oldest: u64) -> Vec<Unproven> {
    let entry = |(slot, node)| Unproven {
        slot,
        age: ms(if slot == 3 { oldest } else { 1 }),
        peer: gid(node),
    };
    nodes.into_iter().enumerate().map(entry).collect()
}

#[test]
fn a_connection_gives_way_only_for_a_reason() {
    let crowded = Err(Refusal::new(Reason::Crowded, 16));
    let holding = |places: u8| {
        (0..16).map(move |slot| {
            if (3..3 + places).contains(&slot) {
                100
            } else {
                slot
            }
        })
    };
    for (case, unproven, node, resumes, expected) in [
        ("empty", table([], 0), GOOD, false, Ok(None)),
        ("a free place", table(0..15, 5000), GOOD, true, Ok(None)),
        ("full", table(0..16, 999), GOOD, false, crowded),
        ("too slow", table(0..16, 1000), GOOD, false, Ok(Some(3))),
        ("a resume", table(0..16, 2), GOOD, true, Ok(Some(3))),
        ("one more", table(holding(2), 2), 0, false, crowded),
        ("two more", table(holding(2), 2), GOOD, false, Ok(Some(3))),
        ("its own", table(holding(13), 2), 100, false, crowded),
    ] {
        let found = make_room(unproven.into_iter(), gid(node), resumes);
        assert_eq!(found, expected, "{case}");
    }
    assert!(Reason::Crowded.is_temporary());
}

/// For 10 s, `nodes` strangers take turns to send a request each millisecond, and then stall. A good
/// primary asks every 100 ms, and needs 50 ms for its proof. Returns how often of 100 it gets in.
fn successes(nodes: u64, resumes: bool) -> usize {
    let (mut places, mut successes) = (Vec::<(u64, u8)>::new(), 0);
    for now in 0..10_050 {
        let stranger = Some(((now % nodes) as u8, false));
        let good = (now % 100 == 99).then_some((GOOD, resumes));
        for (node, resumes) in [stranger, good].into_iter().flatten() {
            let unproven = places.iter().enumerate().map(|(slot, it)| Unproven {
                slot,
                age: ms(now - it.0),
                peer: gid(it.1),
            });
            if let Ok(evicted) = make_room(unproven, gid(node), resumes) {
                assert!(evicted.is_none_or(|slot| places.remove(slot).1 != GOOD));
                places.push((now, node));
            }
            assert!(places.len() <= MAX_UNPROVEN);
        }
        let before = places.len();
        places.retain(|&(since, node)| node != GOOD || now - since < 50);
        successes += before - places.len();
    }
    successes
}

#[test]
fn a_flood_from_fewer_gids_than_places_keeps_out_no_other() {
    for gids in 1..MAX_UNPROVEN as u64 {
        assert_eq!(successes(gids, false), 100, "{gids} GIDs");
    }
}

#[test]
fn no_flood_keeps_a_channel_from_resuming() {
    for nodes in [1, 2, 3, 16, 100] {
        assert_eq!(successes(nodes, true), 100, "{nodes} nodes");
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A peer that breaks the protocol does no harm.

mod attack;
#[path = "../common/mod.rs"]
mod common;
mod violations;

use common::Seed;

// High totals show that many frames pass the first validation, and so reach the code behind it.

#[test]
fn almost_valid_segments_do_no_harm_to_a_channel() {
    let attack = |seed| attack::channel(&mut Seed(seed), 400);
    let read: usize = (0..1500).map(attack).sum();
    assert!(read > 10_000, "{read}");
}

#[test]
fn almost_valid_segments_do_no_harm_to_sockets() {
    let attack = |seed| attack::sockets(&mut Seed(seed), 3000);
    let read: usize = (0..100).map(attack).sum();
    assert!(read > 2000, "{read}");
}

#[test]
fn almost_valid_records_do_no_harm_to_a_check() {
    let verified: u64 = (0..3000)
        .map(|seed| attack::check(&mut Seed(seed), 50))
        .sum();
    assert!(verified > 500, "{verified}");
}

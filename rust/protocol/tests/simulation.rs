// SPDX-License-Identifier: GPL-2.0

//! A channel delivers once and in order, wherever its connection is cut.

mod common;

use common::{simulation::Simulation, Dice, Seed};
use tandem_protocol::channel::BUFFER;

/// Small enough for a few messages to fill the buffer and wrap around.
const SMALL_BUFFER: usize = 1152;

/// Cuts the connection after each number of events in `cuts`. Returns how many events followed the
/// last cut.
fn run(seed: u64, messages: usize, cuts: &[usize]) -> usize {
    // If the test fails, the last line of its output names the failing run.
    println!("seed {seed}, cuts {cuts:?}");
    let dice = &mut Seed(seed);
    let mut simulation = Simulation::new(dice, SMALL_BUFFER, messages);
    for &events in cuts {
        for _ in 0..events {
            simulation.step(dice);
        }
        simulation.reconnect();
    }
    simulation.finish(dice)
}

#[test]
fn one_cut_at_every_point() {
    for seed in 0..100 {
        for cut in 0..=run(seed, 20, &[]) {
            run(seed, 20, &[cut]);
        }
    }
}

#[test]
fn two_cuts_at_every_pair_of_points() {
    for seed in 0..20 {
        for first in 0..=run(seed, 5, &[]) {
            for second in 0..=run(seed, 5, &[first]) {
                run(seed, 5, &[first, second]);
            }
        }
    }
}

#[test]
fn many_cuts_in_quick_succession() {
    for seed in 0..500 {
        let dice = &mut Seed(!seed);
        run(seed, 60, &[(); 40].map(|()| dice.roll(30)));
    }
}

#[test]
fn the_real_buffers_carry_the_largest_messages() {
    for seed in 0..4 {
        let dice = &mut Seed(seed);
        let mut simulation = Simulation::new(dice, BUFFER, 10);
        assert_eq!(simulation.ends[0].channel.outbox.max_message(), 1 << 20);
        for _ in 0..3 {
            (0..dice.roll(20_000)).all(|_| simulation.step(dice));
            simulation.reconnect();
        }
        simulation.finish(dice);
    }
}

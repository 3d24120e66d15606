// SPDX-License-Identifier: GPL-2.0

//! The protocol's state machines, in the host tests' simulations, with the fuzzer making each choice.

#![no_main]

#[path = "../../rust/protocol/tests/hostile/attack/mod.rs"]
mod attack;
#[path = "../../rust/protocol/tests/common/mod.rs"]
mod common;
// Only the host tests use some of it.
#[allow(dead_code)]
#[path = "../../rust/protocol/tests/device/simulation/mod.rs"]
mod simulation;

use common::Dice;
use simulation::{faults::Fault, workload::WORKLOADS, Simulation, SMALL_BUFFER};

/// After the last byte, every choice is the first.
struct Choices<'a>(std::slice::Iter<'a, u8>);

impl Dice for Choices<'_> {
    fn roll(&mut self, bound: usize) -> usize {
        let bytes = self.0.by_ref().take(if bound > 256 { 2 } else { 1 });
        bytes.fold(0, |value, &byte| (value << 8) | usize::from(byte)) % bound
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (dice, steps) = (&mut Choices(bytes.iter()), bytes.len() / 4);
    match dice.roll(4) {
        0 => _ = attack::channel(dice, steps),
        1 => _ = attack::check(dice, steps),
        2 => _ = attack::sockets(dice, steps),
        _ => {
            let workload = dice.pick(&WORKLOADS);
            let mut simulation = Simulation::new(dice, workload, SMALL_BUFFER, 20);
            while dice.0.len() != 0 {
                if dice.roll(16) == 15 {
                    simulation.inject(Fault::any(dice));
                }
                simulation.step(dice);
            }
            simulation.finish(&mut common::Seed(0));
        }
    }
});

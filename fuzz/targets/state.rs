// SPDX-License-Identifier: GPL-2.0

//! The protocol's state machines, in the host tests' simulations, with the fuzzer making each choice.

#![no_main]

#[path = "../../rust/protocol/tests/common/mod.rs"]
mod common;

use common::{hostile, simulation::Simulation, Dice};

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
    match dice.roll(3) {
        0 => _ = hostile::attack_channel(dice, steps),
        1 => _ = hostile::attack_check(dice, steps),
        _ => {
            let mut simulation = Simulation::new(dice, 1152, 20);
            while dice.0.len() != 0 {
                if dice.roll(16) == 15 {
                    simulation.reconnect();
                }
                simulation.step(dice);
            }
            simulation.finish(&mut common::Seed(0));
        }
    }
});

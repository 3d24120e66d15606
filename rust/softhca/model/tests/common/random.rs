// SPDX-License-Identifier: GPL-2.0

//! Reproducible random choices.

use std::{env, panic};

/// A source of choices: a generator in the tests, and the input in the fuzz target.
pub trait Random {
    /// A number below `bound`.
    fn below(&mut self, bound: usize) -> usize;

    fn percent(&mut self, chance: usize) -> bool {
        self.below(100) >= 100 - chance
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn word(&mut self) -> u32 {
        self.below(1 << 32) as u32
    }
}

/// A linear congruential generator. Only its high bits are used, since the low bits have short
/// periods.
pub struct Generator(u128);

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut generator = Self(seed.into());
        generator.next();
        generator
    }

    fn next(&mut self) -> u64 {
        const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
        self.0 = self.0.wrapping_add(1).wrapping_mul(MULTIPLIER);
        (self.0 >> 64) as u64
    }

    /// Starts another generator, with a seed from this one.
    pub fn fork(&mut self) -> Self {
        Self::new(self.next())
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len + 8);
        while bytes.len() < len {
            bytes.extend(self.next().to_le_bytes());
        }
        bytes.truncate(len);
        bytes
    }
}

impl Random for Generator {
    fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.next()) * bound as u128) >> 64) as usize
    }
}

/// Runs `test` with the seeds below `count`, and names the seed of a run that fails.
///
/// In the environment, `SEED=n` selects one seed, and `SEEDS=n` replaces `count`.
pub fn for_each_seed(count: u64, mut test: impl FnMut(&mut Generator)) {
    let number = |name| Some(env::var(name).ok()?.parse::<u64>().expect(name));
    let seeds = match number("SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("SEEDS").unwrap_or(count),
    };
    for seed in seeds {
        let run = panic::AssertUnwindSafe(|| test(&mut Generator::new(seed)));
        assert!(panic::catch_unwind(run).is_ok(), "failed with SEED={seed}");
    }
}

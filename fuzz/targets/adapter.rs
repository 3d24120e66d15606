// SPDX-License-Identifier: GPL-2.0

//! Two connected software adapters, with the fuzzer choosing each packet, verb and clock tick.
//!
//! They must not panic, access memory without a grant, or complete a work request twice.

#![no_main]

#[path = "../../rust/softhca/model/tests/common/mod.rs"]
mod common;

use common::{junk::Junk, random::Random};

/// Takes each choice from as few bytes as it needs. Once they run out, every choice is 0.
struct Input<'a>(&'a [u8]);

impl Random for Input<'_> {
    fn below(&mut self, bound: usize) -> usize {
        let needed = (usize::BITS - (bound - 1).leading_zeros()).div_ceil(8) as usize;
        let (used, rest) = self.0.split_at(needed.min(self.0.len()));
        self.0 = rest;
        let number = used
            .iter()
            .fold(0, |number, &byte| (number << 8) | usize::from(byte));
        number % bound
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut junk = Junk::new(Input(bytes));
    while !junk.random.0.is_empty() {
        junk.act();
    }
    junk.finish();
});

// SPDX-License-Identifier: GPL-2.0

//! Helpers shared by the tests and the fuzz targets.

// Each test and fuzz target uses only some of the helpers.
#![allow(dead_code)]

pub mod adapter;
pub mod owner;
pub mod pair;
pub mod sender;
pub mod settings;

use tandem_protocol::{
    channel::Buffers,
    stream::Memory,
    wire::{
        frame::MIN_FRAME,
        hello::{Hello, Identity, Mode, Name},
    },
};

/// A valid hello, for tests to vary.
pub fn hello(mode: Mode) -> Hello {
    Hello {
        mode,
        count: 0,
        size: 0,
        identity: Identity {
            node: 1,
            name: Name::new(b"tandem0").unwrap(),
        },
        incarnation: 1,
        resumes: 0,
        frame_size: MIN_FRAME as u32,
        window: 4,
        timeout_ms: 5000,
        depth: 0,
        has_key: false,
    }
}

/// The host's allocator.
pub enum Heap {}

impl Memory for Heap {
    type Array<T> = Vec<T>;

    fn array<T: Clone>(len: usize, value: T) -> Option<Vec<T>> {
        Some(vec![value; len])
    }
}

impl Buffers for Heap {
    type Chunk = Vec<u8>;
    type Frame = adapter::Frame;

    /// It divides neither a buffer nor a packet.
    const CHUNK: usize = 1000;

    fn bytes(len: usize) -> Option<Vec<u8>> {
        Some(vec![0; len])
    }

    fn chunks(len: usize) -> Option<Vec<Vec<u8>>> {
        Some(vec![0; len].chunks(Self::CHUNK).map(Vec::from).collect())
    }
}

/// A source of choices: a seed in the tests, and the input bytes in a fuzz target.
pub trait Dice {
    /// A number below `bound`.
    fn roll(&mut self, bound: usize) -> usize;

    /// A number from `min` to `max`. Two times in three it is one of those limits.
    fn between(&mut self, min: usize, max: usize) -> usize {
        [min, max, min + self.roll(max - min + 1)][self.roll(3)]
    }

    /// One of `choices`.
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len())]
    }
}

/// A pseudo-random generator. The same seed gives the same choices.
#[derive(Clone)]
pub struct Seed(pub u64);

impl Dice for Seed {
    fn roll(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ (mixed >> 27)) >> 16) as usize % bound
    }
}

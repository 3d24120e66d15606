// SPDX-License-Identifier: GPL-2.0

//! What the queue pair does for a channel: it gathers frames from chunks, and lets frames be kept.

use super::Dice;
use std::{
    ops::{Deref, DerefMut, Range},
    rc::Rc,
};
use tandem_protocol::{
    flow::Link,
    stream::{Carrier, Gather},
    wire::{seal::Seals, Violation},
};

pub type Frame = Rc<[u8]>;

/// What an adapter can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    /// The least data that leaves a gap.
    pub gap: Option<usize>,
    /// How many chunks a frame can have attached, and how many of those can be mapped.
    pub chunks: usize,
    pub mappings: usize,
    pub spares: usize,
}

impl Abilities {
    pub const NONE: Self = Self {
        gap: None,
        chunks: 0,
        mappings: 0,
        spares: 0,
    };

    /// Those that `ib_tandem` asks for.
    pub const ALL: Self = Self {
        gap: Some(4096),
        chunks: 10,
        mappings: 10,
        spares: 40,
    };

    pub fn random(dice: &mut impl Dice) -> Self {
        Self {
            gap: dice.pick(&[None, Some(8), Some(8), Some(200), Some(4096)]),
            chunks: dice.pick(&[0, 1, 10, 1000]),
            mappings: dice.pick(&[1, 1000, 1000]),
            spares: dice.pick(&[0, 1, 40, 1000]),
        }
    }
}

struct Send {
    buffer: Vec<u8>,
    /// Each chunk as it was when it was attached, as in a bounce buffer.
    attached: Vec<(usize, Vec<u8>)>,
    abilities: Abilities,
}

impl Deref for Send {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Send {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

impl<C: Deref<Target = [u8]>> Gather<C> for Send {
    fn has_room(&mut self, _at: usize) -> bool {
        self.attached.len() < self.abilities.chunks
    }

    fn attach(&mut self, at: usize, chunk: &C, range: Range<usize>) -> bool {
        let is_mapped = self.attached.len() < self.abilities.mappings;
        match is_mapped {
            true => self.attached.push((at, chunk[range].to_vec())),
            false => self.buffer[at..][..range.len()].copy_from_slice(&chunk[range]),
        }
        is_mapped
    }
}

/// One end of a connection.
pub struct Adapter {
    pub seals: Seals,
    pub abilities: Abilities,
    kept: Vec<Frame>,
    /// The bytes that were sent without a copy.
    pub attached: usize,
}

impl Adapter {
    pub fn new(mtu: usize, abilities: Abilities) -> Self {
        Self {
            seals: Seals::for_each_packet(mtu),
            abilities,
            kept: Vec::new(),
            attached: 0,
        }
    }

    /// Makes the SEND for the `frame` that `carrier` has just written.
    pub fn send<C>(&mut self, carrier: &mut C, mut frame: Vec<u8>) -> Vec<u8>
    where
        C: Carrier<Chunk: Deref<Target = [u8]>>,
    {
        let len = frame.len();
        frame.resize(2 * len, 0xa5);
        let mut send = Send {
            buffer: frame,
            attached: Vec::new(),
            abilities: self.abilities,
        };
        if carrier.has_gaps() {
            self.attached += carrier.fill_gaps(&self.seals, &mut send);
        }
        let len = self.seals.close(&mut send, len).unwrap();
        for (at, bytes) in send.attached {
            send.buffer[at..][..bytes.len()].copy_from_slice(&bytes);
        }
        send.buffer.truncate(len);
        send.buffer
    }

    /// How many frames an inbox still holds.
    pub fn kept(&mut self) -> usize {
        self.kept.retain(|frame| Rc::strong_count(frame) > 1);
        self.kept.len()
    }

    /// Opens a SEND, passes its frame to `carrier`, and returns it.
    pub fn receive(
        &mut self,
        link: &mut Link,
        carrier: &mut impl Carrier<Frame = Frame>,
        mut sealed: Vec<u8>,
    ) -> Result<Frame, Violation> {
        let len = self.seals.open(&mut sealed);
        let frame = Frame::from(&sealed[..len.expect("a valid seal was refused")]);
        if self.kept() < self.abilities.spares {
            self.kept.push(frame.clone());
            carrier.lend(Some(frame.clone()));
        }
        let result = link.receive(&frame, carrier);
        carrier.lend(None);
        result.map(|_| frame)
    }
}

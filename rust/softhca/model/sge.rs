// SPDX-License-Identifier: GPL-2.0

//! Scatter/gather lists, and inline data.

use crate::bus::{Bus, DmaBuffer};
use crate::error::{Error, Result};
use crate::limits::{MAX_INLINE, MAX_SGES};

/// A scatter/gather entry (SGE).
pub struct Sge<B: Bus> {
    /// With the key of a fast-registered region, this gives only a range of that region.
    pub buffer: B::DmaBuffer,
    /// The L_Key.
    pub key: u32,
}

/// The SGEs of one work request.
pub struct SgeList<B: Bus> {
    entries: [Sge<B>; MAX_SGES],
    count: usize,
}

impl<B: Bus> Default for SgeList<B> {
    fn default() -> Self {
        let entries = core::array::from_fn(|_| Sge {
            buffer: B::DmaBuffer::default(),
            key: 0,
        });
        Self { entries, count: 0 }
    }
}

impl<B: Bus> SgeList<B> {
    /// Appends an entry. Fails if the list already has [`MAX_SGES`].
    pub fn push(&mut self, sge: Sge<B>) -> Result {
        let slot = self.entries.get_mut(self.count);
        *slot.ok_or(Error::Invalid("more SGEs than the adapter supports"))? = sge;
        self.count += 1;
        Ok(())
    }

    pub(crate) fn entries(&self) -> &[Sge<B>] {
        &self.entries[..self.count]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries().iter().map(|sge| sge.buffer.size()).sum()
    }
}

/// The local data of a send work request.
#[allow(clippy::large_enum_variant)] // A list is as large, which clippy cannot see for any `B`.
pub enum Payload<B: Bus> {
    /// The data is in the consumer's memory.
    Sges(SgeList<B>),
    /// The data was copied when it was posted: a buffer, and the length of the data in it.
    Inline([u8; MAX_INLINE], usize),
}

impl<B: Bus> Payload<B> {
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Sges(list) => list.bytes(),
            Self::Inline(_, len) => *len,
        }
    }
}

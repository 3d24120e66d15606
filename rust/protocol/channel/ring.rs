// SPDX-License-Identifier: GPL-2.0

//! A ring buffer of messages that is addressed by 64-bit positions.

use super::buffers::Store;
use crate::wire::{frame::padded, segment::WORD};

/// The size of the word before each message, which holds the message's length.
pub(super) const PREFIX: u64 = WORD as u64;

/// The space that a message of `len` bytes takes in a stream.
#[inline]
pub(super) fn footprint(len: usize) -> u64 {
    PREFIX + padded(len) as u64
}

/// Holds [`Self::capacity`] bytes, from the position last given to [`Self::start_at`].
pub(super) struct Ring<B> {
    pub(super) bytes: B,
    capacity: usize,
    /// The position of the first byte on the lap that contains the start. It saves a division on each
    /// access.
    lap: u64,
}

impl<B: Store> Ring<B> {
    pub(super) fn new(bytes: B, capacity: usize) -> Self {
        Self {
            bytes,
            capacity,
            lap: 0,
        }
    }

    /// Frees everything before `position`, which is at most one capacity after the previous start.
    #[inline]
    pub(super) fn start_at(&mut self, position: u64) {
        if position.wrapping_sub(self.lap) >= self.capacity() {
            self.lap += self.capacity();
        }
    }

    #[inline]
    pub(super) fn capacity(&self) -> u64 {
        self.capacity as u64
    }

    #[inline]
    pub(super) fn max_message(&self) -> usize {
        self.capacity / 9 * 8
    }

    #[inline]
    pub(super) fn index(&self, position: u64) -> usize {
        let index = position.wrapping_sub(self.lap) as usize;
        index.checked_sub(self.capacity).unwrap_or(index)
    }

    /// The bytes from `position` on, as far as they are contiguous.
    #[inline]
    fn tail(&self, position: u64) -> &[u8] {
        self.bytes.tail(self.index(position)).unwrap_or_default()
    }

    #[inline]
    fn tail_mut(&mut self, position: u64) -> &mut [u8] {
        let index = self.index(position);
        self.bytes.tail_mut(index).unwrap_or_default()
    }

    /// Up to `len` bytes from `position`; fewer where the ring wraps or a chunk ends.
    #[inline]
    pub(super) fn piece(&self, position: u64, len: usize) -> &[u8] {
        let tail = self.tail(position);
        &tail[..len.min(tail.len())]
    }

    #[inline(always)]
    pub(super) fn piece_mut(&mut self, position: u64, len: usize) -> &mut [u8] {
        let tail = self.tail_mut(position);
        let len = len.min(tail.len());
        &mut tail[..len]
    }

    /// The word at `position`. Words are aligned, so they are contiguous.
    #[inline(always)]
    pub(super) fn word(&self, position: u64) -> u64 {
        let word = self.tail(position).first_chunk();
        word.map_or(0, |word| u64::from_le_bytes(*word))
    }

    #[inline(always)]
    pub(super) fn set_word(&mut self, position: u64, value: u64) {
        if let Some(word) = self.tail_mut(position).first_chunk_mut() {
            *word = value.to_le_bytes();
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A ring buffer that is addressed by 64-bit stream positions.

use crate::wire::frame::{data_header, padded, record_len};
use core::ops::DerefMut;

/// The size of the prefix before each message. The prefix holds the message's length, or 0 for an
/// end mark, in the format of a data record's header. Whole messages can therefore be copied from
/// the ring into a frame in one piece.
pub(super) const PREFIX: u64 = 8;

/// The space that a message of `len` bytes takes in the stream.
#[inline]
pub(super) fn footprint(len: usize) -> u64 {
    PREFIX + padded(len) as u64
}

/// Holds [`Self::capacity`] bytes of the stream, from the position last given to
/// [`Self::start_at`].
pub(super) struct Ring<B> {
    bytes: B,
    /// The stream position of `bytes[0]` on the lap that contains the start. It saves a division on
    /// each access.
    lap: u64,
}

impl<B: DerefMut<Target = [u8]>> Ring<B> {
    pub(super) fn new(bytes: B) -> Self {
        Self { bytes, lap: 0 }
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
        self.bytes.len() as u64
    }

    #[inline]
    pub(super) fn max_message(&self) -> usize {
        self.bytes.len() / 9 * 8
    }

    #[inline]
    fn index(&self, position: u64) -> usize {
        let index = position.wrapping_sub(self.lap) as usize;
        index.checked_sub(self.bytes.len()).unwrap_or(index)
    }

    /// The bytes from `position` to the end of the buffer.
    #[inline]
    fn tail(&self, position: u64) -> &[u8] {
        self.bytes.get(self.index(position)..).unwrap_or_default()
    }

    #[inline]
    fn tail_mut(&mut self, position: u64) -> &mut [u8] {
        let index = self.index(position);
        self.bytes.get_mut(index..).unwrap_or_default()
    }

    /// Up to `len` bytes from `position`; fewer where the ring wraps.
    #[inline]
    pub(super) fn piece(&self, position: u64, len: usize) -> &[u8] {
        let tail = self.tail(position);
        &tail[..len.min(tail.len())]
    }

    #[inline]
    pub(super) fn piece_mut(&mut self, position: u64, len: usize) -> &mut [u8] {
        let tail = self.tail_mut(position);
        let len = len.min(tail.len());
        &mut tail[..len]
    }

    #[inline]
    pub(super) fn read(&self, position: u64, out: &mut [u8]) {
        let first = self.piece(position, out.len());
        let (start, rest) = out.split_at_mut(first.len());
        start.copy_from_slice(first);
        if !rest.is_empty() {
            rest.copy_from_slice(&self.bytes[..rest.len()]);
        }
    }

    #[inline]
    pub(super) fn write(&mut self, position: u64, bytes: &[u8]) {
        let first = self.piece_mut(position, bytes.len());
        let (start, rest) = bytes.split_at(first.len());
        first.copy_from_slice(start);
        if !rest.is_empty() {
            self.bytes[..rest.len()].copy_from_slice(rest);
        }
    }

    /// The length of the message at `position`. A prefix is aligned, so it never wraps.
    #[inline]
    pub(super) fn len_at(&self, position: u64) -> usize {
        let prefix = self.tail(position).first_chunk();
        prefix.map_or(0, record_len)
    }

    #[inline]
    pub(super) fn set_len_at(&mut self, position: u64, len: usize) {
        if let Some(prefix) = self.tail_mut(position).first_chunk_mut() {
            *prefix = data_header(len);
        }
    }
}

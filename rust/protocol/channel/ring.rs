// SPDX-License-Identifier: GPL-2.0

//! A window onto a stream of messages.

use crate::wire::frame::{data_header, padded, record_len};
use core::ops::DerefMut;

/// The bytes of stream before each message. They hold its length, which is 0 for an end mark, as the
/// header of a data record does. So whole messages lie in the ring as they do in a frame.
pub(super) const PREFIX: u64 = 8;

/// The bytes of stream that a message of `len` takes.
#[inline]
pub(super) fn footprint(len: usize) -> u64 {
    PREFIX + padded(len) as u64
}

/// It holds the stream from the last [`Self::start_at`] on, as far as its capacity goes.
pub(super) struct Ring<B> {
    bytes: B,
    /// The position at which the start's lap began. Knowing it saves a division at each access.
    lap: u64,
}

impl<B: DerefMut<Target = [u8]>> Ring<B> {
    pub(super) fn new(bytes: B) -> Self {
        Self { bytes, lap: 0 }
    }

    /// Gives up what precedes `position`, which is inside the window or at its end.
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

    /// From `position` to where the ring wraps.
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

// SPDX-License-Identifier: GPL-2.0

//! A window onto a stream of messages.

use crate::frame::padded;
use core::ops::DerefMut;

/// The bytes of stream before each message. They hold its length, which is 0 for an end mark.
pub(super) const PREFIX: u64 = 8;

/// The bytes of stream that a message of `len` takes.
#[inline]
pub(super) fn footprint(len: usize) -> u64 {
    PREFIX + padded(len) as u64
}

pub(super) struct Ring<B>(pub(super) B);

impl<B: DerefMut<Target = [u8]>> Ring<B> {
    #[inline]
    pub(super) fn capacity(&self) -> u64 {
        self.0.len() as u64
    }

    #[inline]
    pub(super) fn max_message(&self) -> usize {
        self.0.len() / 9 * 8
    }

    #[inline]
    fn range(&self, position: u64, len: usize) -> core::ops::Range<usize> {
        let start = position.checked_rem(self.capacity()).unwrap_or(0) as usize;
        start..self.0.len().min(start + len)
    }

    /// Up to `len` bytes from `position`; fewer where the ring wraps.
    #[inline]
    pub(super) fn piece(&self, position: u64, len: usize) -> &[u8] {
        &self.0[self.range(position, len)]
    }

    #[inline]
    pub(super) fn piece_mut(&mut self, position: u64, len: usize) -> &mut [u8] {
        let range = self.range(position, len);
        &mut self.0[range]
    }

    #[inline]
    pub(super) fn read(&self, position: u64, out: &mut [u8]) {
        let first = self.piece(position, out.len());
        let (start, rest) = out.split_at_mut(first.len());
        start.copy_from_slice(first);
        if !rest.is_empty() {
            rest.copy_from_slice(&self.0[..rest.len()]);
        }
    }

    #[inline]
    pub(super) fn write(&mut self, position: u64, bytes: &[u8]) {
        let first = self.piece_mut(position, bytes.len());
        let (start, rest) = bytes.split_at(first.len());
        first.copy_from_slice(start);
        if !rest.is_empty() {
            self.0[..rest.len()].copy_from_slice(rest);
        }
    }

    /// The length of the message at `position`. A prefix is aligned, so it never wraps.
    #[inline]
    pub(super) fn len_at(&self, position: u64) -> usize {
        let prefix = self.piece(position, 8).first_chunk();
        prefix.map_or(0, |prefix| u64::from_ne_bytes(*prefix) as usize)
    }

    #[inline]
    pub(super) fn set_len_at(&mut self, position: u64, len: usize) {
        if let Some(prefix) = self.piece_mut(position, 8).first_chunk_mut() {
            *prefix = (len as u64).to_ne_bytes();
        }
    }
}

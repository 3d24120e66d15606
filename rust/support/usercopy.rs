// SPDX-License-Identifier: GPL-2.0

//! Copying to and from a caller's memory while holding a spin lock.
//!
//! Page faults are disabled during a copy, so it stops at the first page that is not present. The
//! caller then releases its lock, calls `fault_in` and continues.

use kernel::{
    iov::{IovIterDest, IovIterSource},
    prelude::*,
};
use rdma_sys as sys;

/// A buffer that is read from start to end, in user or kernel memory.
pub trait Source {
    /// The number of bytes not yet read.
    fn remaining(&self) -> usize;

    /// Copies the next bytes into `out` without sleeping. Returns how many it copied.
    fn copy_to(&mut self, out: &mut [u8]) -> usize;

    /// The same, but unless it fills `out`, the bytes stay unread. Returns whether it did.
    fn copy_all_to(&mut self, out: &mut [u8]) -> bool;

    /// Faults in up to `len` bytes. Fails with `EFAULT` if not even the first is mapped. It may sleep.
    fn fault_in(&mut self, _len: usize) -> Result {
        Ok(())
    }
}

/// A buffer that is written from start to end, in user or kernel memory.
pub trait Destination {
    /// The number of bytes not yet written.
    fn remaining(&self) -> usize;

    /// Copies from the start of `bytes` without sleeping. Returns how many bytes it copied.
    fn copy_from(&mut self, bytes: &[u8]) -> usize;

    /// The same, but unless it copies all of `bytes`, it does not advance. Returns whether it did.
    fn copy_all_from(&mut self, bytes: &[u8]) -> bool;

    /// Faults in up to `len` bytes. Fails with `EFAULT` if not even the first is mapped. It may sleep.
    fn fault_in(&mut self, _len: usize) -> Result {
        Ok(())
    }
}

impl Source for IovIterSource<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn copy_to(&mut self, out: &mut [u8]) -> usize {
        // SAFETY: `out` is writable, and the iterator is a valid source.
        unsafe { sys::copy_from_iter_nofault(out.as_mut_ptr().cast(), out.len(), self.as_raw()) }
    }

    #[inline]
    fn copy_all_to(&mut self, out: &mut [u8]) -> bool {
        let copied = self.copy_to(out);
        if copied != out.len() {
            // SAFETY: The iterator has just advanced that far.
            unsafe { self.revert(copied) };
        }
        copied == out.len()
    }

    fn fault_in(&mut self, len: usize) -> Result {
        // SAFETY: The iterator is valid.
        let missing = unsafe { sys::fault_in_iov_iter_readable(self.as_raw(), len) };
        (missing < len).then_some(()).ok_or(EFAULT)
    }
}

impl Destination for IovIterDest<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn copy_from(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: `bytes` is readable, and the iterator is a valid destination.
        unsafe { sys::copy_to_iter_nofault(bytes.as_ptr().cast(), bytes.len(), self.as_raw()) }
    }

    #[inline]
    fn copy_all_from(&mut self, bytes: &[u8]) -> bool {
        let copied = self.copy_from(bytes);
        if copied != bytes.len() {
            // SAFETY: The iterator has just advanced that far.
            unsafe { self.revert(copied) };
        }
        copied == bytes.len()
    }

    fn fault_in(&mut self, len: usize) -> Result {
        // SAFETY: The iterator is valid.
        let missing = unsafe { sys::fault_in_iov_iter_writeable(self.as_raw(), len) };
        (missing < len).then_some(()).ok_or(EFAULT)
    }
}

impl Source for &[u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn copy_to(&mut self, out: &mut [u8]) -> usize {
        let (taken, rest) = self.split_at(out.len().min(self.len()));
        out[..taken.len()].copy_from_slice(taken);
        *self = rest;
        taken.len()
    }

    fn copy_all_to(&mut self, out: &mut [u8]) -> bool {
        out.len() <= self.len() && self.copy_to(out) == out.len()
    }
}

impl Destination for &mut [u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn copy_from(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len());
        let (filled, rest) = core::mem::take(self).split_at_mut(len);
        filled.copy_from_slice(&bytes[..len]);
        *self = rest;
        len
    }

    fn copy_all_from(&mut self, bytes: &[u8]) -> bool {
        bytes.len() <= self.len() && self.copy_from(bytes) == bytes.len()
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Copies from and to a caller's memory that work under a spin lock.
//!
//! A copy stops short at a page that is not present. The caller then drops its lock, has the page
//! faulted in, and goes on.

use kernel::{
    iov::{IovIterDest, IovIterSource},
    prelude::*,
};
use rdma_sys as sys;

/// Bytes to take, in order.
pub trait Source {
    /// How many are left.
    fn remaining(&self) -> usize;

    /// Fills the start of `out` without sleeping, and says how much of it.
    fn copy_to(&mut self, out: &mut [u8]) -> usize;

    /// Makes at least the next byte present, or fails with `EFAULT`. It sleeps.
    fn fault_in(&mut self, _len: usize) -> Result {
        Ok(())
    }
}

/// Room to fill, in order.
pub trait Destination {
    /// How much is left.
    fn remaining(&self) -> usize;

    /// Takes the start of `bytes` without sleeping, and says how much of it.
    fn copy_from(&mut self, bytes: &[u8]) -> usize;

    /// Makes at least the next byte present, or fails with `EFAULT`. It sleeps.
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
}

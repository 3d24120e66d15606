// SPDX-License-Identifier: GPL-2.0

//! Storage that the caller provides, since this crate does not allocate.

use core::ops::Deref;

/// A [`List`] could not grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory;

/// A vector whose allocations can fail. The default one is empty.
pub trait List<T>: Default + Deref<Target = [T]> {
    /// Appends `item`.
    fn push(&mut self, item: T) -> Result<(), OutOfMemory>;

    /// Removes all items.
    fn clear(&mut self);
}

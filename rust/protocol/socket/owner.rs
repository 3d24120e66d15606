// SPDX-License-Identifier: GPL-2.0

//! What a connection needs from the program that owns it.

use core::ops::{BitOrAssign, Deref, DerefMut};

/// The unit in which buffers are allocated.
pub const PAGE: usize = 4096;
/// The unit that a send buffer prefers when it is written in bulk. An adapter then gathers a frame from fewer pieces.
pub const LARGE_PAGE: usize = 32 << 10;

/// Why a connection has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// `ECONNREFUSED`.
    Refused,
    /// `ECONNRESET`.
    Reset,
    /// `EPIPE`: it was reset after the peer's clean end.
    BrokenPipe,
    /// `ETIMEDOUT`.
    TimedOut,
    /// `ENETUNREACH`.
    NoNetwork,
    /// `EHOSTUNREACH`.
    NoHost,
    /// `ENOBUFS`: a limit is reached, or memory is short.
    Exhausted,
}

/// What may have changed for a connection's program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(u8);

impl Events {
    /// Data has arrived.
    pub const READABLE: Self = Self(1);
    /// A full buffer has room again.
    pub const WRITABLE: Self = Self(2);
    /// Anything.
    pub const ALL: Self = Self(7);
}

impl BitOrAssign for Events {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// How hard to try for memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// The caller can wait for memory instead, or be refused.
    Low,
    /// It is for data that the peer has already written.
    High,
}

/// A connection's memory and its program. No method may sleep.
pub trait Owner: Sized {
    /// A value on the heap.
    type Boxed<T>: DerefMut<Target = T>;
    /// A slice on the heap.
    type Slice<T>: DerefMut<Target = [T]>;
    /// Part of a buffer. An adapter can send from it.
    type Page: DerefMut<Target = [u8]>;
    /// A received frame that can be kept.
    type Frame: Deref<Target = [u8]> + Clone + 'static;

    /// Allocates the value that `make` builds around `self`.
    fn boxed<T>(self, make: impl FnOnce(Self) -> T) -> Option<Self::Boxed<T>>;

    /// Allocates `len` default values.
    fn slice<T: Default>(&self, len: usize) -> Option<Self::Slice<T>>;

    /// Allocates a page of [`PAGE`] or [`LARGE_PAGE`] bytes, with any content.
    fn page(&self, len: usize, urgency: Urgency) -> Option<Self::Page>;

    /// Asks whether a buffer may grow by `len` bytes. What is granted stays so until
    /// [`Self::unreserve`], or until `self` is dropped.
    fn reserve(&mut self, len: usize) -> bool;

    /// As [`Self::reserve`], for memory that a connection cannot do without. It is refused only when
    /// the node's sockets are at their limit. The last of it must go only to [`Urgency::High`], or
    /// senders could hold all that their receivers need.
    fn insist(&mut self, len: usize, urgency: Urgency) -> bool;

    /// Gives back `len` reserved bytes.
    fn unreserve(&mut self, len: usize);

    /// Whether a program holds the connection. It does not before `accept` and after `close`.
    fn is_attached(&self) -> bool;

    /// Wakes the program, if there is one.
    fn wake(&self, events: Events);

    /// Gives the program the error that its next call returns. It is called at most once.
    fn fail(&self, error: Error);
}

// SPDX-License-Identifier: GPL-2.0

//! The kernel's half of a socket: its options, its pending error and its wait queue.
//!
//! C header: [`include/net/sock.h`](srctree/include/net/sock.h)

use core::{marker::PhantomData, ops::BitOr};
use kernel::{error::to_result, prelude::*};
use rdma_sys as sys;

/// The type, the owner and the options of a socket.
pub type Description = sys::rust_rdma_sock_description;

/// `SO_SNDBUF`, `SO_RCVBUF` and `SO_RCVLOWAT`.
pub type Buffers = sys::rust_rdma_sock_buffers;

/// A set of `poll` events.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Readiness(pub(super) u32);

impl Readiness {
    /// `EPOLLIN`.
    pub const READABLE: Self = Self(sys::POLLIN | sys::POLLRDNORM);
    /// `EPOLLOUT`.
    pub const WRITABLE: Self = Self(sys::POLLOUT | sys::POLLWRNORM);
    /// `EPOLLRDHUP`, with which a socket is also readable.
    pub const READ_SHUT: Self = Self(sys::POLLRDHUP | Self::READABLE.0);
    /// `EPOLLHUP`.
    pub const HANGUP: Self = Self(sys::POLLHUP);

    /// These events if `condition` holds, and otherwise none.
    #[inline]
    pub fn when(self, condition: bool) -> Self {
        Self(if condition { self.0 } else { 0 })
    }
}

impl BitOr for Readiness {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A reference to a `struct sock`. It can outlive the socket, and keeps the protocol's module loaded.
/// Its methods do not sleep, and also work in a softirq.
///
/// # Invariants
///
/// The pointer owns a reference to a sock of the registered [`Protocol`](super::Protocol).
pub struct Sock(*mut c_void);

// SAFETY: The shims use only atomic accesses, RCU and the wait queue's lock.
unsafe impl Send for Sock {}
// SAFETY: As above.
unsafe impl Sync for Sock {}

impl Sock {
    /// # Safety
    ///
    /// `sock` is a live sock of the registered protocol.
    pub(super) unsafe fn hold(sock: *mut c_void) -> Self {
        // SAFETY: By this function's requirements.
        unsafe { sys::sock_hold(sock) };
        // INVARIANT: The reference was taken above.
        Self(sock)
    }

    /// The type, the owner and the options, as they are now.
    pub fn describe(&self) -> Description {
        let mut description = Description::default();
        // SAFETY: The sock is valid, by the type invariant, and `description` is writable.
        unsafe { sys::sock_describe(self.0, &mut description) };
        description
    }

    /// The sizes of the buffers, as they are now.
    #[inline]
    pub fn buffers(&self) -> Buffers {
        let mut buffers = Buffers::default();
        // SAFETY: The sock is valid, by the type invariant, and `buffers` is writable.
        unsafe { sys::sock_buffers(self.0, &mut buffers) };
        buffers
    }

    /// Sets what `SO_ACCEPTCONN` reports.
    pub fn set_listening(&self, is_listening: bool) {
        // SAFETY: The sock is valid, by the type invariant.
        unsafe { sys::sock_set_listening(self.0, is_listening) };
    }

    /// Makes `error` the pending one, which `SO_ERROR` reports, and wakes every waiter.
    pub fn set_error(&self, error: Error) {
        // SAFETY: The sock is valid, by the type invariant.
        unsafe { sys::sock_set_error(self.0, error.to_errno()) };
    }

    /// Removes and returns the pending error.
    pub fn take_error(&self) -> Result {
        // SAFETY: The sock is valid, by the type invariant.
        to_result(unsafe { sys::sock_error(self.0) })
    }

    /// Wakes every [`Wait`], and those who poll for `events`. With no events, it wakes all pollers.
    #[inline]
    pub fn wake(&self, events: Readiness) {
        // SAFETY: The sock is valid, by the type invariant.
        unsafe { sys::sock_wake(self.0, events.0) };
    }
}

impl Clone for Sock {
    fn clone(&self) -> Self {
        // SAFETY: By the type invariant.
        unsafe { Self::hold(self.0) }
    }
}

impl Drop for Sock {
    fn drop(&mut self) {
        // SAFETY: `self` owns a reference, by the type invariant.
        unsafe { sys::sock_put(self.0) };
    }
}

/// How long a call may still wait. Check the condition, [`Self::sleep`], and check again: no wake-up
/// since the call began, or since the last sleep, is lost.
///
/// # Invariants
///
/// During `'a`, `sock` belongs to the registered protocol and is attached to its `struct socket`.
pub struct Wait<'a> {
    sock: *mut c_void,
    jiffies: c_long,
    seen: u32,
    _call: PhantomData<&'a ()>,
}

impl Wait<'_> {
    /// # Safety
    ///
    /// The type invariant holds for `sock`.
    #[inline]
    pub(super) unsafe fn new(sock: *mut c_void, jiffies: c_long) -> Self {
        // INVARIANT: By this function's requirements.
        Self {
            sock,
            jiffies,
            // SAFETY: `sock` is valid.
            seen: unsafe { sys::sock_events(sock) },
            _call: PhantomData,
        }
    }

    /// Whether any time is left.
    #[inline]
    pub fn may_sleep(&self) -> bool {
        self.jiffies != 0
    }

    /// Sleeps until [`Sock::wake`], a signal or the end of the time. If one of the last two has come
    /// already, it fails: with `EAGAIN` for the time.
    #[inline]
    pub fn sleep(&mut self) -> Result {
        // SAFETY: By the type invariant, the sock is valid and has a wait queue.
        unsafe {
            to_result(sys::sock_wait(self.sock, self.seen, &mut self.jiffies))?;
            self.seen = sys::sock_events(self.sock);
        }
        Ok(())
    }

    /// As [`Self::sleep`], but first spins for the time of `SO_BUSY_POLL`, while no other task wants
    /// the CPU. It is for a call that waits for data.
    #[inline]
    pub fn spin_or_sleep(&mut self) -> Result {
        // SAFETY: By the type invariant, the sock is valid and has a wait queue.
        unsafe {
            to_result(sys::sock_busy_wait(self.sock, self.seen, &mut self.jiffies))?;
            self.seen = sys::sock_events(self.sock);
        }
        Ok(())
    }
}

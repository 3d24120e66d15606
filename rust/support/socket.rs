// SPDX-License-Identifier: GPL-2.0

//! An IP protocol with `SOCK_STREAM` and `SOCK_SEQPACKET` sockets, on IPv4 and IPv6.
//!
//! A module implements [`Socket`], and keeps a [`Protocol`]. The kernel handles the options of
//! `SOL_SOCKET`, and the socket reads their values through its [`Sock`].
//!
//! C header: [`include/net/protocol.h`](srctree/include/net/protocol.h)

pub mod address;
pub mod ip;
pub mod options;
mod protocol;
mod sock;

pub use protocol::Protocol;
pub use sock::{Buffers, Description, Readiness, Sock, Wait};

use core::net::SocketAddr;
use kernel::{
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    seq_file::SeqFile,
};
use rdma_sys as sys;

/// The most bytes of an option's value.
pub const OPTION_SIZE: usize = sys::RUST_RDMA_OPTION_SIZE as usize;

/// The `MSG_` flags of a call.
#[derive(Clone, Copy)]
pub struct MessageFlags(u32);

#[allow(missing_docs)]
impl MessageFlags {
    pub const OOB: Self = Self(sys::MSG_OOB);
    pub const PEEK: Self = Self(sys::MSG_PEEK);
    pub const TRUNC: Self = Self(sys::MSG_TRUNC);
    pub const WAITALL: Self = Self(sys::MSG_WAITALL);
    pub const ERRQUEUE: Self = Self(sys::MSG_ERRQUEUE);
    pub const FASTOPEN: Self = Self(sys::MSG_FASTOPEN);

    /// Whether `flag` is set.
    #[inline]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

/// The result of [`Socket::receive`].
#[derive(Clone, Copy, Default)]
pub struct Received {
    /// What the call returns.
    pub len: usize,
    /// The end of a message did not fit.
    pub is_truncated: bool,
}

/// The queue whose length an `ioctl` asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// `FIONREAD`.
    Receive,
    /// `SIOCOUTQ`.
    Send,
}

/// One socket. Its methods run in process context, possibly several at once, and are named after the
/// system calls. An address is a `struct sockaddr` as the program gave it: see [`address`].
pub trait Socket: Send + Sync + Sized + 'static {
    /// The first value of `SO_SNDBUF` and `SO_RCVBUF`.
    const BUFFER: usize;

    /// `socket`, or the start of `accept`.
    fn create(sock: Sock) -> Result<Pin<KBox<Self>>>;
    /// `bind`.
    fn bind(&self, address: &[u8]) -> Result;
    /// `listen`. The kernel has limited `backlog` to `somaxconn`.
    fn listen(&self, backlog: usize) -> Result;
    /// `accept`, which connects `new`.
    fn accept(&self, new: &Self, wait: Wait<'_>) -> Result;
    /// `connect`.
    fn connect(&self, address: &[u8], wait: Wait<'_>) -> Result;
    /// `getsockname`.
    fn local_name(&self) -> SocketAddr;
    /// `getpeername`. `accept` asks `even_if_gone`, since the connection may have been reset.
    fn peer_name(&self, even_if_gone: bool) -> Result<SocketAddr>;
    /// `sendmsg`. For `EPIPE`, the caller returns the pending error instead, or raises `SIGPIPE`.
    fn send(
        &self,
        from: &mut IovIterSource<'_>,
        flags: MessageFlags,
        wait: Wait<'_>,
    ) -> Result<usize>;
    /// `recvmsg`.
    fn receive(
        &self,
        to: &mut IovIterDest<'_>,
        flags: MessageFlags,
        wait: Wait<'_>,
    ) -> Result<Received>;
    /// `poll`. The caller adds `EPOLLERR` if an error is pending.
    fn poll(&self) -> Readiness;
    /// `ioctl`.
    fn queued(&self, queue: Queue) -> Result<usize>;
    /// `setsockopt`.
    fn set_option(&self, level: i32, name: i32, value: &[u8]) -> Result;
    /// `getsockopt`. `value` starts as zeros. Returns the value's length.
    fn option(&self, level: i32, name: i32, value: &mut [u8; OPTION_SIZE]) -> Result<usize>;
    /// `shutdown`.
    fn shutdown(&self, read: bool, write: bool) -> Result;
    /// The last `close`, just before the drop. `linger` has the time of `SO_LINGER`.
    fn close(&self, linger: Wait<'_>);
    /// Writes the protocol's file in `/proc/net`.
    fn list(file: &SeqFile);
}

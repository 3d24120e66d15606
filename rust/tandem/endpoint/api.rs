// SPDX-License-Identifier: GPL-2.0

//! The channel's interface for other kernel modules.

use super::registry;
use crate::channel::{Access, User};
use kernel::prelude::*;

/// A module's handle to the channel of an endpoint with `mode=channel`.
///
/// It follows the rules of a `/dev/tandem/<endpoint>` that is open for reading and writing: messages
/// arrive once and in order, across any number of reconnects. If it is the channel's last writer,
/// dropping it ends the transfer, without waiting for the peer. What it sends after it has received a
/// request goes only to the sender of that request.
///
/// Every method needs process context.
///
/// # Errors
///
/// [`send`](Self::send), [`recv`](Self::recv) and [`flush`](Self::flush) can all fail with:
///
/// - `ECONNRESET` after the channel is reset, for example because the peer rebooted. `recv` first
///   returns the messages that had arrived. Drop this value and attach again.
/// - `ENODEV` after the endpoint is removed.
/// - `ESHUTDOWN` after [`shutdown`](Self::shutdown).
/// - `ERESTARTSYS` if the task gets a signal while it waits.
pub struct Channel(User);

impl Channel {
    /// Attaches to the channel of the endpoint with this name. It does not wait for the peer.
    ///
    /// # Errors
    ///
    /// - `ENOENT` if there is no such endpoint.
    /// - `EOPNOTSUPP` if the endpoint has no channel.
    /// - `ENODEV` if the endpoint is being removed.
    /// - `ECONNRESET`, once, if a reset lost messages while the channel had no user.
    /// - `ENFILE` if the channel has 1024 users.
    pub fn attach(endpoint: &CStr) -> Result<Self> {
        User::open(registry::find_channel(endpoint)?, Access::Both).map(Self)
    }

    /// Queues one message. It waits for the channel's first connection, and for room in the buffer.
    ///
    /// # Errors
    ///
    /// - `EMSGSIZE` if `message` is empty or longer than [`MAX_MESSAGE`](crate::MAX_MESSAGE).
    /// - `EPIPE` if the transfer's reader has left. That lasts until this value receives a new request.
    /// - The [common errors](Self#errors).
    pub fn send(&self, mut message: &[u8]) -> Result {
        if message.is_empty() {
            return Err(EMSGSIZE);
        }
        self.0.write(&mut message, false).map(drop)
    }

    /// Waits for a message, and copies it to the start of `buffer`. Returns its length, or 0 at the
    /// end of a transfer.
    ///
    /// # Errors
    ///
    /// - `EMSGSIZE` if the message does not fit. It stays in the channel.
    /// - `ECONNABORTED` at the end of a transfer whose writer has failed. The next call starts at the
    ///   next transfer.
    /// - `EBUSY` if the channel has another reader.
    /// - The [common errors](Self#errors).
    pub fn recv(&self, mut buffer: &mut [u8]) -> Result<usize> {
        self.0.read(&mut buffer, false, true)
    }

    /// Waits until every message sent so far is in the peer's memory. The peer's user may not have
    /// read them yet.
    ///
    /// # Errors
    ///
    /// `EPIPE` if the reader has left without some of the messages, and the
    /// [common errors](Self#errors).
    pub fn flush(&self) -> Result {
        self.0.sync()
    }

    /// Leaves in the middle of a transfer. The reader gets what was sent, and then `ECONNABORTED`
    /// instead of the transfer's end.
    pub fn abort(self) {
        self.0.mark_incomplete();
    }

    /// Makes all calls on this value fail from now on, including those that are waiting. Call it
    /// before you wait for a thread that uses the channel.
    pub fn shutdown(&self) {
        self.0.shut_down();
    }
}

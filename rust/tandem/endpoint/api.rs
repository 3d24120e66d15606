// SPDX-License-Identifier: GPL-2.0

//! The channel's interface for other kernel modules.

use super::registry;
use crate::channel::User;
use kernel::prelude::*;

/// A module's handle to the channel of an endpoint with `mode=channel`.
///
/// It follows the rules of an open `/dev/tandem/<endpoint>`: messages arrive once and in order, across
/// any number of reconnects. If it is the channel's last writer, dropping it queues an end mark,
/// without waiting for the peer.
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
    /// - `ENOMEM` if the channel's buffers cannot be allocated after a reset.
    pub fn attach(endpoint: &CStr) -> Result<Self> {
        registry::find_channel(endpoint)?.open().map(Self)
    }

    /// Queues one message. It waits for the channel's first connection, and for room in the buffer.
    ///
    /// # Errors
    ///
    /// `EMSGSIZE` if `message` is empty or longer than [`MAX_MESSAGE`](crate::MAX_MESSAGE), and the
    /// [common errors](Self#errors).
    pub fn send(&self, mut message: &[u8]) -> Result {
        if message.is_empty() {
            return Err(EMSGSIZE);
        }
        self.0.write(&mut message, false).map(drop)
    }

    /// Waits for a message, and copies it to the start of `buffer`. Returns its length, or 0 for an
    /// end mark.
    ///
    /// # Errors
    ///
    /// - `EMSGSIZE` if the message does not fit. It stays in the channel.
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
    /// The [common errors](Self#errors).
    pub fn flush(&self) -> Result {
        self.0.sync()
    }

    /// Makes all calls on this value fail from now on, including those that are waiting. Call it
    /// before you wait for a thread that uses the channel.
    pub fn shutdown(&self) {
        self.0.shut_down();
    }
}

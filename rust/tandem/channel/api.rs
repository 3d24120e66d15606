// SPDX-License-Identifier: GPL-2.0

//! The channel for other kernel modules.

use super::user::User;
use kernel::prelude::*;

/// A module's hold on the channel of an endpoint with `mode=channel`. It follows the rules of an open
/// `/dev/tandem/<endpoint>`: messages arrive once and in order, through any number of reconnects.
///
/// Every method needs process context. Those that wait fail with:
///
/// - `ECONNRESET` once the channel is reset, for example because the peer rebooted. Messages that had
///   arrived are received first. Drop this value and attach again.
/// - `ENODEV` once the endpoint is removed.
/// - `ESHUTDOWN` after [`Channel::shutdown`].
/// - `ERESTARTSYS` if the calling task gets a signal.
///
/// If it was the last to have sent, dropping it queues an end mark. That does not wait for the peer.
pub struct Channel(User);

impl Channel {
    /// Attaches to the endpoint's present channel, without waiting for the peer.
    ///
    /// It fails with `ENOENT` if there is no such endpoint, with `EOPNOTSUPP` if that has no channel,
    /// and once with `ECONNRESET` if a reset lost messages while nobody was attached.
    pub fn attach(endpoint: &CStr) -> Result<Self> {
        crate::endpoint::find_channel(endpoint)?.open().map(Self)
    }

    /// Takes a message of 1 to [`crate::MAX_MESSAGE`] bytes, or fails with `EMSGSIZE`. It waits for
    /// the first connection, and for room.
    pub fn send(&self, mut message: &[u8]) -> Result {
        if message.is_empty() {
            return Err(EMSGSIZE);
        }
        self.0.write(&mut message, false).map(drop)
    }

    /// Waits for a message, puts it at the start of `buffer` and gives its length, or 0 for an end mark.
    ///
    /// A message that does not fit gives `EMSGSIZE`, and stays. If somebody else reads this channel, it
    /// gives `EBUSY`.
    pub fn recv(&self, mut buffer: &mut [u8]) -> Result<usize> {
        self.0.read(&mut buffer, false, true)
    }

    /// Waits until all that was sent is in the peer's memory. The peer's user may not have it yet.
    pub fn flush(&self) -> Result {
        self.0.sync()
    }

    /// Makes calls on this value fail from now on, and wakes those that wait. Call it before you wait
    /// for a thread that uses the channel.
    pub fn shutdown(&self) {
        self.0.shut_down();
    }
}

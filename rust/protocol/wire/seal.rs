// SPDX-License-Identifier: GPL-2.0

//! A seal is a frame's trailer: the frame's number on the connection, and its length.
//!
//! RC should make this unnecessary. But after a late acknowledgement, Soft-RoCE can resend a
//! message under new PSNs. The peer then receives a frame twice, a frame with a duplicated packet,
//! or a frame that ends with packets of another frame. The seal detects all three.

/// The length of a seal.
pub const SEAL: usize = 8;

#[inline]
fn seal(number: u32, len: usize) -> [u8; SEAL] {
    (u64::from(number) | ((len as u64) << 32)).to_le_bytes()
}

/// Counts the frames that one end of a connection has sent and received.
#[derive(Default)]
pub struct Seals {
    sent: u32,
    received: u32,
}

impl Seals {
    /// Appends a seal to the frame in the first `len` bytes of `buffer`. Returns the length to
    /// send, or `None` if the seal does not fit.
    #[inline(always)]
    pub fn close(&mut self, buffer: &mut [u8], len: usize) -> Option<usize> {
        *buffer.get_mut(len..)?.first_chunk_mut()? = seal(self.sent, len);
        self.sent = self.sent.wrapping_add(1);
        Some(len + SEAL)
    }

    /// Checks and removes the seal. Returns `None` if the frame is out of order or has the wrong
    /// length.
    #[inline(always)]
    pub fn open<'a>(&mut self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (frame, found) = sealed.split_last_chunk()?;
        let expected = seal(self.received, frame.len());
        self.received = self.received.wrapping_add(1);
        (*found == expected).then_some(frame)
    }
}

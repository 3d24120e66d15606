// SPDX-License-Identifier: GPL-2.0

//! What follows each frame: its number on the connection, and its length.
//!
//! RC should make this needless. But after a late acknowledgement, Soft-RoCE can send a message again
//! under new PSNs. The peer then gets a frame twice, with a packet twice, or with another's end.

/// The length of a seal.
pub const SEAL: usize = 8;

#[inline]
fn seal(number: u32, len: usize) -> [u8; SEAL] {
    (u64::from(number) | ((len as u64) << 32)).to_le_bytes()
}

/// One end's count of one connection's frames.
#[derive(Default)]
pub struct Seals {
    sent: u32,
    received: u32,
}

impl Seals {
    /// Seals the frame in the first `len` bytes of `buffer`, if there is room, and gives the length
    /// to send.
    #[inline(always)]
    pub fn close(&mut self, buffer: &mut [u8], len: usize) -> Option<usize> {
        *buffer.get_mut(len..)?.first_chunk_mut()? = seal(self.sent, len);
        self.sent = self.sent.wrapping_add(1);
        Some(len + SEAL)
    }

    /// The frame in `sealed`, if it is the next one and whole.
    #[inline(always)]
    pub fn open<'a>(&mut self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (frame, found) = sealed.split_last_chunk()?;
        let expected = seal(self.received, frame.len());
        self.received = self.received.wrapping_add(1);
        (*found == expected).then_some(frame)
    }
}

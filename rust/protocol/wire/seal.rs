// SPDX-License-Identifier: GPL-2.0

//! A seal is a frame's trailer: the frame's number on the connection, and its length.
//!
//! RC should make this unnecessary. But after a late acknowledgement, Soft-RoCE can resend a
//! message under new PSNs. The peer then receives a frame twice, a frame with a duplicated packet,
//! or a frame that is made of packets of two frames.
//!
//! A trailer vouches only for the last packet. That is enough for a check, which verifies every
//! byte. On a channel, every packet ends with a seal that names the frame and the packet's place in
//! it. No two packets of a connection then have the same seal, so only one sequence of them passes.
//!
//! Those seals overwrite a word of the frame, and the *displaced* words follow the frame. So the frame's
//! data lies in one piece in the sender's memory, and again in the receiver's once the words are back.

use core::num::NonZeroUsize;

/// The length of a seal.
pub const SEAL: usize = 8;

/// In a seal's length: the frame continues in the next packet.
const MORE: usize = 1 << 31;

#[inline]
fn seal(number: u32, len: usize) -> [u8; SEAL] {
    (u64::from(number) | ((len as u64) << 32)).to_le_bytes()
}

/// Counts the frames that one end of a connection has sent and received.
pub struct Seals {
    sent: u32,
    received: u32,
    /// The distance between seals, and the longest frame that needs only one.
    packet: NonZeroUsize,
    short: usize,
}

impl Default for Seals {
    /// Seals only the end of each frame.
    fn default() -> Self {
        Self::for_each_packet(usize::MAX)
    }
}

impl Seals {
    /// Seals every packet of a path whose MTU is `packet` bytes.
    pub fn for_each_packet(packet: usize) -> Self {
        Self {
            sent: 0,
            received: 0,
            packet: NonZeroUsize::new(packet).unwrap_or(NonZeroUsize::MAX),
            short: packet.wrapping_sub(SEAL),
        }
    }

    /// The longest frame that fits in a SEND of `size` bytes.
    #[inline]
    pub fn room(&self, size: usize) -> usize {
        size.saturating_sub(SEAL + size.saturating_sub(1) / self.packet * SEAL)
    }

    /// The distance between seals.
    #[inline]
    pub fn packet(&self) -> usize {
        self.packet.get()
    }

    /// The offset of a frame's first seal at or after `offset`, which is that of a word.
    #[inline]
    pub fn first_from(&self, offset: usize) -> usize {
        offset - offset % self.packet + self.short
    }

    /// The seal that overwrites the word at the offset `at` of the next frame.
    #[inline(always)]
    pub fn inner(&self, at: usize) -> [u8; SEAL] {
        seal(self.sent, MORE | at)
    }

    /// Seals the frame in the first `len` bytes of `buffer`. Returns the length to send, or `None` if
    /// the seals do not fit.
    #[inline(always)]
    pub fn close(&mut self, buffer: &mut [u8], len: usize) -> Option<usize> {
        let end = match len > self.short {
            true => self.displace(buffer, len)?,
            false => len,
        };
        *buffer.get_mut(end..)?.first_chunk_mut()? = seal(self.sent, end);
        self.sent = self.sent.wrapping_add(1);
        Some(end + SEAL)
    }

    /// Seals the packets before the last, and returns where the displaced words end. If these reach into
    /// a further packet, one of them is displaced in turn.
    #[inline(never)]
    fn displace(&self, buffer: &mut [u8], len: usize) -> Option<usize> {
        let (mut at, mut end) = (self.short, len);
        while at < end {
            let word = replace(buffer, at, self.inner(at))?;
            replace(buffer, end, word)?;
            (at, end) = (at.wrapping_add(self.packet.get()), end + SEAL);
        }
        Some(end)
    }

    /// Checks the seals, and returns the length of the frame, which is then at the start of `sealed`.
    /// Returns `None` if the frame is not the next one, or is not whole.
    #[inline(always)]
    pub fn open(&mut self, sealed: &mut [u8]) -> Option<usize> {
        let (rest, last) = sealed.split_last_chunk_mut()?;
        let number = self.received;
        self.received = number.wrapping_add(1);
        (*last == seal(number, rest.len())).then_some(())?;
        match rest.len() > self.short {
            true => self.restore(rest, number),
            false => Some(rest.len()),
        }
    }

    /// Undoes [`Self::displace`], from the last packet to the first.
    #[inline(never)]
    fn restore(&self, bytes: &mut [u8], number: u32) -> Option<usize> {
        let mut end = bytes.len();
        let count = (end + SEAL - 1) / self.packet;
        let mut at = count * self.packet.get();
        for _ in 0..count {
            end = end.wrapping_sub(SEAL);
            let word = *bytes.get(end..)?.first_chunk()?;
            let place = at.wrapping_sub(SEAL);
            (replace(bytes, place, word)? == seal(number, MORE | place)).then_some(())?;
            at = at.wrapping_sub(self.packet.get());
        }
        Some(end)
    }
}

/// Puts `word` at the offset `at`, and returns what was there.
#[inline(always)]
pub fn replace(bytes: &mut [u8], at: usize, word: [u8; SEAL]) -> Option<[u8; SEAL]> {
    let place = bytes.get_mut(at..)?.first_chunk_mut()?;
    Some(core::mem::replace(place, word))
}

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
    /// The distance between seals.
    packet: usize,
}

impl Default for Seals {
    /// Seals only the end of each frame.
    fn default() -> Self {
        Self::for_each_packet(usize::MAX)
    }
}

impl Seals {
    /// Seals every packet of a path whose MTU is `packet` bytes. The frames must leave room for that,
    /// as those with [`segment`](super::segment)s do.
    pub fn for_each_packet(packet: usize) -> Self {
        Self {
            sent: 0,
            received: 0,
            packet,
        }
    }

    /// The seals of a frame's packets, if none of them is the last.
    #[inline(always)]
    fn inner_seals(&self, number: u32) -> impl Iterator<Item = [u8; SEAL]> {
        let step = (self.packet as u64) << 32;
        let mut next = u64::from_le_bytes(seal(number, MORE - SEAL));
        core::iter::repeat_with(move || {
            next = next.wrapping_add(step);
            next.to_le_bytes()
        })
    }

    /// Seals the frame in the first `len` bytes of `buffer`. Returns the length to send, or `None` if
    /// the last seal does not fit.
    #[inline(always)]
    pub fn close(&mut self, buffer: &mut [u8], len: usize) -> Option<usize> {
        let (frame, rest) = buffer.split_at_mut_checked(len)?;
        *rest.first_chunk_mut()? = seal(self.sent, len);
        if len >= self.packet {
            let seals = self.inner_seals(self.sent);
            for (packet, seal) in frame.chunks_exact_mut(self.packet).zip(seals) {
                *packet.last_chunk_mut()? = seal;
            }
        }
        self.sent = self.sent.wrapping_add(1);
        Some(len + SEAL)
    }

    /// Checks the seals, and removes the last. Returns `None` if the frame is not the next one, or is
    /// not whole.
    #[inline(always)]
    pub fn open<'a>(&mut self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (frame, last) = sealed.split_last_chunk()?;
        let number = self.received;
        self.received = number.wrapping_add(1);
        if frame.len() >= self.packet {
            let mut packets = frame
                .chunks_exact(self.packet)
                .zip(self.inner_seals(number));
            if !packets.all(|(packet, seal)| packet.last_chunk() == Some(&seal)) {
                return None;
            }
        }
        (*last == seal(number, frame.len())).then_some(frame)
    }
}

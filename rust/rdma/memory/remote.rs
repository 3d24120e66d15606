// SPDX-License-Identifier: GPL-2.0

//! Memory as a peer names it.

use crate::runtime::{Cause, During, Result};

/// Address, length and key of exposed memory. It only names that memory: its owner's adapter checks
/// every access, and ends the connection at a wrong one.
#[doc(alias = "rkey")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
}

impl Remote {
    /// The length of [`Self::to_bytes`].
    pub const SIZE: usize = 16;

    /// What to send to the peer: address (8 bytes), key (4) and length (4), each big-endian.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let (address, key, len): (u128, u128, u128) =
            (self.address.into(), self.key.into(), self.len.into());
        (address << 64 | key << 32 | len).to_be_bytes()
    }

    /// Reads what a peer sent.
    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Self {
        let all = u128::from_be_bytes(bytes);
        Self {
            address: (all >> 64) as u64,
            key: (all >> 32) as u32,
            len: all as u32,
        }
    }

    /// Its size in bytes.
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The `len` bytes from `offset`, if they lie inside.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Result<Self> {
        let end = offset.saturating_add(len);
        Cause::limit(phrase!("bytes of remote memory"), end, 0..=self.size())
            .during(phrase!("choosing a part"))?;
        Ok(Self {
            address: self.address.wrapping_add(offset as u64),
            len: len as u32,
            ..self
        })
    }
}

display!(for Remote, |remote, f| {
    write!(f, "{} bytes at {:#x}, rkey {:#x}", remote.len, remote.address, remote.key)
});

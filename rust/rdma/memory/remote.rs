// SPDX-License-Identifier: GPL-2.0

//! The description of an exposed region that is sent to a peer.

use crate::runtime::{Cause, During, Result};

/// The address, length and remote key of exposed memory.
///
/// The value is only a description, and proves nothing. The adapter that owns the memory checks
/// every access, and ends the connection if an access is not allowed.
///
/// # Examples
///
/// ```
/// use rdma::memory::Remote;
///
/// /// The second 4 KiB of the region that a peer has announced.
/// fn second_block(message: [u8; Remote::SIZE]) -> rdma::Result<Remote> {
///     Remote::from_bytes(message).part(4096, 4096)
/// }
/// ```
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

    /// The `size` bytes at `address` under `key`, as a peer's own message format describes them.
    #[inline]
    pub const fn new(address: u64, key: u32, size: u32) -> Self {
        Self {
            address,
            key,
            len: size,
        }
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    /// The remote key.
    #[inline]
    pub fn key(self) -> u32 {
        self.key
    }

    /// Encodes the value for the peer: address (8 bytes), key (4) and length (4), each big-endian.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let (address, key, len): (u128, u128, u128) =
            (self.address.into(), self.key.into(), self.len.into());
        (address << 64 | key << 32 | len).to_be_bytes()
    }

    /// Decodes the result of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Self {
        let all = u128::from_be_bytes(bytes);
        Self {
            address: (all >> 64) as u64,
            key: (all >> 32) as u32,
            len: all as u32,
        }
    }

    /// The size of the memory in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.len as usize
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Errors
    ///
    /// [`Cause::Limit`] if the range extends beyond [`Self::size`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Result<Self> {
        let end = offset.saturating_add(len);
        Cause::limit(phrase!("bytes of remote memory"), end, 0..=self.size())
            .during(phrase!("selecting part of a remote region"))?;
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

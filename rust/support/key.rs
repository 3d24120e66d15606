// SPDX-License-Identifier: GPL-2.0

//! HMAC-SHA-256 with a secret from the kernel's keyrings.
//!
//! C headers: [`include/linux/key.h`](srctree/include/linux/key.h) and
//! [`include/crypto/sha2.h`](srctree/include/crypto/sha2.h)

use kernel::{error::from_err_ptr, prelude::*};
use rdma_sys as sys;

/// A copy of a secret, which can sign but cannot be read. Dropping it wipes the copy.
///
/// # Invariants
///
/// The pointer came from `hmac_key_request`, and the memory behind it does not change.
pub struct Key(*mut c_void);

// SAFETY: The memory may be freed from any thread.
unsafe impl Send for Key {}
// SAFETY: The memory is only read, by the type invariant.
unsafe impl Sync for Key {}

impl Key {
    /// Copies the `logon` or `user` key with this description from the calling task's keyrings.
    /// White space around the secret does not count. It may sleep.
    ///
    /// It fails with `ENOKEY` if the key is missing or has expired, with `ENODATA` if the secret is blank,
    /// with `EOPNOTSUPP` on a kernel without keyrings, and with the other errors of `request_key`.
    pub fn request(description: &CStr) -> Result<Self> {
        // SAFETY: `description` is a C string.
        let key = from_err_ptr(unsafe { sys::hmac_key_request(description.as_char_ptr()) })?;
        // INVARIANT: Nobody else has the pointer.
        Ok(Self(key))
    }

    /// The HMAC of `message`. It works in any context.
    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        let mut digest = [0; 32];
        // SAFETY: The key is valid by the type invariant, `message` is readable, and `digest` has the
        // size of a SHA-256.
        unsafe { sys::hmac_sign(self.0, message.as_ptr(), message.len(), digest.as_mut_ptr()) };
        digest
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, the pointer came from `kmalloc`, and is not used again.
        unsafe { sys::kfree_sensitive(self.0) };
    }
}

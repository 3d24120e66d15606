// SPDX-License-Identifier: GPL-2.0

//! Random numbers.

/// A random number from the kernel's generator. It works in any context and never waits.
pub fn next_u64() -> u64 {
    // SAFETY: The function has no requirements.
    unsafe { rdma_sys::get_random_u64() }
}

/// Random bytes from the same generator.
pub fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: `bytes` is writable for `N` bytes.
    unsafe { rdma_sys::get_random_bytes(bytes.as_mut_ptr().cast(), N) };
    bytes
}

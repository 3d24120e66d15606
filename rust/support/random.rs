// SPDX-License-Identifier: GPL-2.0

//! Random numbers.

/// A random number from the kernel's generator. It works in any context and never waits.
pub fn next_u64() -> u64 {
    // SAFETY: The function has no requirements.
    unsafe { rdma_sys::get_random_u64() }
}

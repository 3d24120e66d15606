// SPDX-License-Identifier: GPL-2.0

//! Tandem's tracepoints. They are here because the `tandem` crate forbids `unsafe`, and so cannot
//! call C.

use kernel::prelude::*;
use rdma_sys as sys;

/// Emits `tandem:tandem_frame_sent` if `sent`, and otherwise `tandem:tandem_frame_received`.
#[inline]
pub fn frame(
    sent: bool,
    qpn: u32,
    len: u32,
    credits: u16,
    flags: u16,
    sequence: u64,
    acknowledged: u64,
) {
    // SAFETY: The function has no requirements.
    unsafe { sys::trace_frame(sent, qpn, len, credits, flags, sequence, acknowledged) }
}

/// Emits `tandem:tandem_state`.
pub fn state(endpoint: &CStr, state: &CStr) {
    // SAFETY: Both are C strings, which the call copies.
    unsafe { sys::trace_state(endpoint.as_char_ptr(), state.as_char_ptr()) }
}

// SPDX-License-Identifier: GPL-2.0

//! Tandem's tracepoints. They are here because the `tandem` crate forbids `unsafe`, and so cannot
//! call C.

use kernel::prelude::*;
use rdma_sys as sys;

/// Whether [`frame`] would emit anything. It costs one instruction, which the kernel patches.
#[inline(always)]
pub fn wants_frame(sent: bool) -> bool {
    #[cfg(CONFIG_TRACEPOINTS)]
    // SAFETY: Both are tracepoints of this module, and `key` is their `static_key_false`.
    let is_wanted = unsafe {
        use kernel::{bindings::tracepoint, jump_label::static_branch_unlikely};
        match sent {
            true => static_branch_unlikely!(sys::__tracepoint_tandem_frame_sent, tracepoint, key),
            false => {
                static_branch_unlikely!(sys::__tracepoint_tandem_frame_received, tracepoint, key)
            }
        }
    };
    #[cfg(not(CONFIG_TRACEPOINTS))]
    let (_, is_wanted) = (sent, false);
    is_wanted
}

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

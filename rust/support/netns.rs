// SPDX-License-Identifier: GPL-2.0

//! Network namespaces.

/// Whether the calling task is in the initial network namespace.
pub fn is_initial() -> bool {
    // SAFETY: The function only reads the current task.
    unsafe { rdma_sys::in_initial_netns() }
}

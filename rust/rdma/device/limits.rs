// SPDX-License-Identifier: GPL-2.0

//! A device's limits and optional features.

use kernel::page::PAGE_SIZE;
use rdma_sys as sys;

/// The limits and optional features of a [`crate::Device`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum depth of a queue pair's send queue, and of its receive queue.
    pub queue_depth: usize,
    /// The maximum number of segments in a [`crate::memory::Buffer`].
    pub segments: usize,
    /// The maximum number of outstanding RDMA READs of one queue pair, in each direction.
    pub reads: u8,
    /// The maximum size of a [`crate::memory::Region`], or 0 if the device lacks fast registration.
    pub region_size: usize,
    /// Whether the device supports automatic path migration.
    pub migrates: bool,
}

impl Limits {
    pub(super) fn from_raw(attrs: &sys::ib_device_attr) -> Self {
        let has_fast_reg = attrs.device_cap_flags & sys::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        let pages = if has_fast_reg {
            attrs.max_fast_reg_page_list_len as usize
        } else {
            0
        };
        let reads = attrs.max_qp_rd_atom.min(attrs.max_qp_init_rd_atom);
        Self {
            // Both queues share one completion queue.
            queue_depth: attrs.max_qp_wr.min(attrs.max_cqe / 2) as usize,
            // The cap keeps a transfer's length within 32 bits.
            segments: attrs.max_send_sge.min(attrs.max_sge_rd).clamp(1, 1024) as usize,
            reads: reads.try_into().unwrap_or(u8::MAX),
            region_size: pages.saturating_mul(PAGE_SIZE).min(1 << 30),
            migrates: attrs.device_cap_flags & sys::IB_DEVICE_AUTO_PATH_MIG as u64 != 0,
        }
    }
}

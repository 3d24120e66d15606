// SPDX-License-Identifier: GPL-2.0

//! A device's limits and optional features.

use super::Driver;
use crate::runtime::AckTimeout;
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
    /// How many work requests each RDMA READ takes, out of `queue_depth` and `reads`: 2 on Soft-RoCE, and
    /// otherwise 1.
    pub requests_per_read: usize,
    /// The maximum size of a [`crate::memory::Region`], or 0 if the device lacks fast registration.
    pub region_size: usize,
    /// The size of the pages in which a region is registered, or 0 if `region_size` is.
    pub region_page_size: usize,
    /// Whether the device supports automatic path migration.
    pub migrates: bool,
    /// The longest that the adapter may take to acknowledge a packet. A timeout should be longer.
    #[doc(alias = "local_ca_ack_delay")]
    pub ack_delay: AckTimeout,
    /// The number of completion vectors, which are the adapter's interrupts.
    pub completion_vectors: u32,
    /// The most segments of a SEND or an RDMA WRITE, which can be more than those of a READ.
    pub(crate) send_segments: usize,
}

impl Limits {
    pub(super) fn from_raw(
        attrs: &sys::ib_device_attr,
        driver: &Driver,
        completion_vectors: u32,
    ) -> Self {
        let has_fast_reg = attrs.device_cap_flags & sys::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        // Memory is aligned only to the CPU's pages. irdma takes 4 KiB and 2 MiB but not 16 or 64 KiB,
        // and treats a size that it lacks as 4 KiB without an error.
        let usable_sizes = attrs.page_size_cap & (2 * PAGE_SIZE as u64 - 1);
        let page_size = match usable_sizes.checked_ilog2() {
            Some(log) if has_fast_reg => 1 << log,
            _ => 0,
        };
        let pages = attrs.max_fast_reg_page_list_len as usize;
        let reads = attrs.max_qp_rd_atom.min(attrs.max_qp_init_rd_atom);
        Self {
            // Both queues share one completion queue.
            queue_depth: attrs.max_qp_wr.min(attrs.max_cqe / 2) as usize - driver.nudges(),
            // The cap keeps a transfer's length within 32 bits.
            segments: attrs.max_send_sge.min(attrs.max_sge_rd).clamp(1, 1024) as usize,
            reads: reads.try_into().unwrap_or(u8::MAX),
            requests_per_read: driver.requests_per_read(),
            region_size: pages.saturating_mul(page_size).min(1 << 30),
            region_page_size: page_size,
            migrates: attrs.device_cap_flags & sys::IB_DEVICE_AUTO_PATH_MIG as u64 != 0,
            ack_delay: AckTimeout::masked(attrs.local_ca_ack_delay),
            completion_vectors,
            // Each makes every entry of the send queue larger.
            send_segments: attrs.max_send_sge.clamp(1, 32) as usize,
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The adapter's limits, as `ib_query_device` reports them.
//!
//! A limit per adapter holds once for the kernel, and once for all programs together.

/// Ports per adapter.
pub const MAX_PORTS: usize = 2;
/// QPs per adapter.
pub const MAX_QPS: u32 = 1024;
/// CQs per adapter.
pub const MAX_CQS: u32 = 2048;
/// SRQs per adapter.
pub const MAX_SRQS: u32 = 256;
/// PDs per adapter. Each of the kernel's also takes a region, for its local DMA key.
pub const MAX_PDS: u32 = MAX_REGIONS;
/// Address handles per adapter.
pub const MAX_AHS: u32 = 65536;
/// Memory regions per adapter.
pub const MAX_REGIONS: u32 = 16384;
/// Pages per fast-registered region.
pub const MAX_REGION_PAGES: u32 = 512;
/// Attachments of QPs to multicast groups, per adapter.
pub const MAX_MCAST_ATTACHMENTS: u32 = 256;
/// Bytes per message.
pub const MAX_MESSAGE: u32 = 1 << 30;
/// Outstanding RDMA READs and atomics per QP, in each direction, unless a profile says otherwise.
pub const MAX_READS: u8 = 16;
/// SGEs per work request.
pub const MAX_SGES: usize = 16;
/// Inline bytes per work request.
pub const MAX_INLINE: usize = 256;
/// Entries in a port's GID table. Only the first has a GUID.
pub const GIDS: u8 = 8;
/// Entries in a port's P_Key table.
pub const PKEYS: usize = 32;

/// The limits that the module parameters `limits` and `profile` select.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Work requests per queue.
    pub work_requests: u32,
    /// SGEs per send work request.
    pub send_sges: u32,
    /// SGEs per receive work request.
    pub receive_sges: u32,
    /// Inline bytes per work request.
    pub inline_bytes: u32,
    /// Entries per CQ.
    pub completions: u32,
}

impl Limits {
    /// The default. QP0 and QP1 always have these limits.
    pub const NORMAL: Self = Self {
        work_requests: 8192,
        send_sges: MAX_SGES as u32,
        receive_sges: MAX_SGES as u32,
        inline_bytes: MAX_INLINE as u32,
        completions: (1 << 20) - 1,
    };

    /// Tests a consumer on a small adapter. CQs stay large, because `ib_mad` needs 1280 entries.
    pub const SMALL: Self = Self {
        work_requests: 32,
        send_sges: 1,
        receive_sges: 1,
        inline_bytes: 0,
        completions: 2048,
    };

    /// The lower of each limit.
    pub fn and(self, other: Self) -> Self {
        Self {
            work_requests: self.work_requests.min(other.work_requests),
            send_sges: self.send_sges.min(other.send_sges),
            receive_sges: self.receive_sges.min(other.receive_sges),
            inline_bytes: self.inline_bytes.min(other.inline_bytes),
            completions: self.completions.min(other.completions),
        }
    }
}

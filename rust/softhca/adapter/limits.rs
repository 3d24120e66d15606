// SPDX-License-Identifier: GPL-2.0

//! What the adapter can hold, as `ib_query_device` reports it.

pub(crate) const MAX_PORTS: usize = 2;
pub(crate) const MAX_QPS: u32 = 1024;
pub(crate) const MAX_CQS: u32 = 2048;
pub(crate) const MAX_REGIONS: u32 = 16384;
pub(crate) const MAX_REGION_PAGES: u32 = 512;
pub(crate) const MAX_MULTICAST_MEMBERS: u32 = 256;
pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const MAX_READS: u8 = 16;
pub(crate) const MAX_SGES: usize = 16;
pub(crate) const MAX_INLINE: usize = 256;
pub(crate) const PKEYS: usize = 32;

/// The limits that the `limits` parameter chooses.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) work_requests: u32,
    pub(crate) sges: u32,
    pub(crate) inline_bytes: u32,
    pub(crate) completions: u32,
}

impl Limits {
    pub(crate) const NORMAL: Self = Self {
        work_requests: 8192,
        sges: MAX_SGES as u32,
        inline_bytes: MAX_INLINE as u32,
        completions: 65535,
    };

    /// `ib_mad` needs 1280 completions. Its QP0 and QP1 always get the normal limits.
    pub(crate) const SMALL: Self = Self {
        work_requests: 32,
        sges: 1,
        inline_bytes: 0,
        completions: 2048,
    };
}

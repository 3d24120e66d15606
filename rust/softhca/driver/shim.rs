// SPDX-License-Identifier: GPL-2.0

//! The declarations of `shim.c`.

use kernel::prelude::*;

/// `struct softhca_cable_ops`.
#[repr(C)]
pub(super) struct CableOps {
    /// Called in softirq context, with a frame's EtherType and payload.
    pub(super) receive: unsafe extern "C" fn(*const c_void, u16, *const u8, usize),
    /// Called at every event of the netdev, with its carrier and its MTU.
    pub(super) link_changed: unsafe extern "C" fn(*const c_void, bool, c_uint),
}

/// `struct softhca_bounce_pool`: swiotlb's memory, which is never freed under `swiotlb=force`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct BouncePool {
    /// The DMA address of `memory`.
    pub(super) address: u64,
    pub(super) memory: *mut u8,
    pub(super) len: usize,
}

#[allow(improper_ctypes)] // Some configurations leave empty structures in `struct device`.
extern "C" {
    pub(super) static mut softhca_fail_verb: u32;
    pub(super) static mut softhca_fail_post: u32;

    /// Returns an Ethernet device's index and stores its MAC address, or returns a negative errno.
    pub(super) fn softhca_find_netdev(name: *const c_char, mac: *mut [u8; 6]) -> c_int;
    /// Opens a cable, which calls `ops` with `context` until it is closed. It receives frames of
    /// the two EtherTypes. Returns an `ERR_PTR` on failure.
    pub(super) fn softhca_cable_open(
        ifindex: c_int,
        type0: u16,
        type1: u16,
        ops: *const CableOps,
        context: *const c_void,
    ) -> *mut c_void;
    /// Closes a cable, and waits for callbacks that are running.
    pub(super) fn softhca_cable_close(cable: *mut c_void);
    /// Broadcasts a copy of `data`, and returns whether the netdev accepted it.
    pub(super) fn softhca_cable_send(
        ifindex: c_int,
        ether_type: u16,
        data: *const u8,
        len: usize,
    ) -> bool;
    pub(super) fn softhca_crc32(crc: u32, data: *const u8, len: usize) -> u32;
    /// Sets a bound device up for DMA. Returns `-ENODEV` unless all its mappings will bounce.
    pub(super) fn softhca_enable_dma(device: *mut rdma_sys::device, pool: *mut BouncePool)
        -> c_int;
    /// `virt_addr_valid`.
    pub(super) fn softhca_is_memory(address: u64) -> bool;
    /// Counts `pages` as pinned by the calling process, and returns a reference to its `mm_struct`.
    /// Returns null if that would exceed its `RLIMIT_MEMLOCK`.
    pub(super) fn softhca_charge(pages: usize) -> *mut c_void;
    /// Undoes [`softhca_charge`], in any process.
    pub(super) fn softhca_uncharge(mm: *mut c_void, pages: usize);
    /// Pins up to `count` pages of the calling process, and stores their addresses in the linear
    /// map. Returns how many it pinned, or a negative errno.
    pub(super) fn softhca_pin_pages(
        start: usize,
        count: c_int,
        writable: bool,
        addresses: *mut *mut u8,
    ) -> c_int;
    /// Undoes [`softhca_pin_pages`] for one page. It may sleep.
    pub(super) fn softhca_unpin_page(address: *mut u8, writable: bool);
    pub(super) fn softhca_bh_disable();
    pub(super) fn softhca_bh_enable();
    /// `WARN_ON(1)`. `kernel::warn_on!` includes generated files, which a distribution's Rust metadata
    /// may lack.
    pub(super) fn softhca_warn();
}

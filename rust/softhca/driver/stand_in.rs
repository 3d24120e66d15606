// SPDX-License-Identifier: GPL-2.0

//! What a program's completions point to in place of their QP.
//!
//! `ib_uverbs_poll_cq()` reads `wc.qp->qp_num` after the driver has returned. It locks only the CQ,
//! so another thread of the program can free the QP in between.

use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};
use rdma_sys as c;
use softhca_model::adapter::QP_SLOTS;

/// An `ib_qp` for each slot of the QP table, which has nothing but a number.
pub(super) struct StandIns(KVVec<Opaque<c::ib_qp>>);

// SAFETY: The structures are zeros, and own nothing.
unsafe impl Send for StandIns {}
// SAFETY: The only write through a shared reference is atomic.
unsafe impl Sync for StandIns {}

impl StandIns {
    pub(super) fn new() -> Result<Self> {
        let mut all = KVVec::with_capacity(QP_SLOTS, GFP_KERNEL)?;
        (0..QP_SLOTS).try_for_each(|_| all.push_within_capacity(Opaque::zeroed()))?;
        Ok(Self(all))
    }

    /// A structure that lives as long as `self`. It has this number for as long as the QP exists.
    pub(super) fn of(&self, number: u32) -> *mut c::ib_qp {
        let qp = self.0[number as usize % QP_SLOTS].get();
        // SAFETY: The field is a live and aligned integer. `ib_uverbs` only reads it.
        unsafe { Atomic::from_ptr(&raw mut (*qp).qp_num) }.store(number, Relaxed);
        qp
    }
}

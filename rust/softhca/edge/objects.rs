// SPDX-License-Identifier: GPL-2.0

//! The driver's part of each `ib_core` object.

use super::engine::Hca;
use crate::adapter::{memory::Pd, path::Address};
use rdma_sys as c;

/// A core structure, followed by what the driver keeps for it.
#[repr(C)]
pub(super) struct Extended<Core: Object> {
    pub(super) core: Core,
    pub(super) own: Core::Own,
}

/// A core structure that is always allocated as an [`Extended`].
pub(super) trait Object: Sized {
    type Own: Copy;
    const SIZE: usize = size_of::<Extended<Self>>();
}

impl Object for c::ib_device {
    type Own = *const Hca;
}

impl Object for c::ib_ah {
    type Own = Address;
}

/// These three keep their number in the adapter's table.
impl Object for c::ib_cq {
    type Own = u32;
}

impl Object for c::ib_qp {
    type Own = u32;
}

impl Object for c::ib_mr {
    type Own = u32;
}

/// # Safety
///
/// `object` must be a new object of this driver, which nothing else uses yet.
pub(super) unsafe fn set_own<Core: Object>(object: *mut Core, own: Core::Own) {
    // SAFETY: It was allocated with `Core::SIZE`.
    unsafe { (&raw mut (*object.cast::<Extended<Core>>()).own).write(own) }
}

/// # Safety
///
/// `object` must be a live object of this driver.
pub(super) unsafe fn own<Core: Object>(object: *mut Core) -> Core::Own {
    // SAFETY: `set_own` was called when it was made.
    unsafe { (*object.cast::<Extended<Core>>()).own }
}

/// # Safety
///
/// `device` must be a device of this driver, and `'a` must end before `ib_unregister_device`
/// returns for it.
pub(super) unsafe fn hca<'a>(device: *mut c::ib_device) -> &'a Hca {
    // SAFETY: Its `Device` holds a reference to the `Hca` until after unregistering.
    unsafe { &*own(device) }
}

/// A domain outlives its QPs and regions, so its address identifies it.
pub(super) fn pd(pd: *mut c::ib_pd) -> Pd {
    Pd(pd as usize)
}

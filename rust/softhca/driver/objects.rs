// SPDX-License-Identifier: GPL-2.0

//! The driver's data in each `ib_core` object.

use super::engine::Hca;
use rdma_sys as c;
use softhca_model::{memory::Pd, owner::Owner, path::Address};

/// An `ib_core` structure, followed by the driver's data.
#[repr(C)]
pub(super) struct WithDriverData<Core: Object> {
    pub(super) core: Core,
    pub(super) owner: Owner,
    pub(super) data: Core::DriverData,
}

/// An `ib_core` structure that is always allocated as a [`WithDriverData`].
pub(super) trait Object: Sized {
    type DriverData: Copy;
    const SIZE: usize = size_of::<WithDriverData<Self>>();
}

impl Object for c::ib_device {
    type DriverData = *const Hca;
}

impl Object for c::ib_pd {
    type DriverData = Pd;
}

impl Object for c::ib_ah {
    type DriverData = Address;
}

// The data of a CQ, an SRQ, a QP or an MR is its ID in the adapter's table.
impl Object for c::ib_cq {
    type DriverData = u32;
}

impl Object for c::ib_srq {
    type DriverData = u32;
}

impl Object for c::ib_qp {
    type DriverData = u32;
}

impl Object for c::ib_mr {
    type DriverData = u32;
}

/// # Safety
///
/// `object` must be a new object of this driver, which nothing else uses yet.
pub(super) unsafe fn set_driver_data<Core: Object>(
    object: *mut Core,
    owner: Owner,
    data: Core::DriverData,
) {
    let object = object.cast::<WithDriverData<Core>>();
    // SAFETY: The object was allocated with `Core::SIZE`, so it has room for both fields.
    unsafe {
        (&raw mut (*object).owner).write(owner);
        (&raw mut (*object).data).write(data);
    }
}

/// # Safety
///
/// `object` must be a live object of this driver.
pub(super) unsafe fn owner<Core: Object>(object: *mut Core) -> Owner {
    // SAFETY: `set_driver_data` was called when the object was created.
    unsafe { (*object.cast::<WithDriverData<Core>>()).owner }
}

/// # Safety
///
/// `object` must be a live object of this driver.
pub(super) unsafe fn driver_data<Core: Object>(object: *mut Core) -> Core::DriverData {
    // SAFETY: `set_driver_data` was called when the object was created.
    unsafe { (*object.cast::<WithDriverData<Core>>()).data }
}

/// # Safety
///
/// `device` must be a device of this driver, and `'a` must end before `ib_unregister_device`
/// returns for it.
pub(super) unsafe fn hca<'a>(device: *mut c::ib_device) -> &'a Hca {
    // SAFETY: The `Device` holds a reference to the `Hca` until after it has unregistered `device`.
    unsafe { &*driver_data(device) }
}

/// Who calls a verb that creates an object. Only `ib_uverbs` passes `udata`.
pub(super) fn caller<T>(udata: *mut T) -> Owner {
    match udata.is_null() {
        true => Owner::Kernel,
        false => Owner::Program,
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The verbs that create, modify and destroy shared receive queues.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with objects of this driver and pointers that are valid as `struct
//! ib_device_ops` describes.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::bus::{boxed, SrqHandle};
use super::faults;
use super::objects::{caller, driver_data, hca, owner, set_driver_data};
use kernel::ffi::c_int;
use rdma_sys as c;
use softhca_model::error::{require, Error};
use softhca_model::srq::{Srq, SrqAttributes, SrqBuffer};

pub(super) unsafe extern "C" fn create_srq(
    srq: *mut c::ib_srq,
    init: *mut c::ib_srq_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `srq` has its device, and the attributes are readable.
    let (hca, kind, attr) = unsafe { (hca((*srq).device), (*init).srq_type, &(*init).attr) };
    let owner = caller(udata);
    hca.verb(owner, "create_srq", || {
        if kind != c::IB_SRQT_BASIC {
            return Err(Error::Unsupported);
        }
        faults::verb("create_srq")?;
        let buffer = SrqBuffer::new(owner, attr.max_wr, &hca.limits)?;
        let new = boxed(Srq::new(SrqHandle(srq), buffer, attr.max_sge, &hca.limits)?)?;
        let added = hca.lock().shared.srqs.add(owner, new);
        let id = added.or(Err(Error::Exhausted("max_srq")))?;
        // SAFETY: `srq` is new.
        unsafe { set_driver_data(srq, owner, id) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify_srq(
    srq: *mut c::ib_srq,
    attr: *mut c::ib_srq_attr,
    mask: c::ib_srq_attr_mask,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `srq` belongs to this driver. The caller has set the fields that the mask names.
    let (hca, owner, id, max_wr, limit) = unsafe {
        (
            hca((*srq).device),
            owner(srq),
            driver_data(srq),
            (mask & c::IB_SRQ_MAX_WR != 0).then(|| (*attr).max_wr),
            (mask & c::IB_SRQ_LIMIT != 0).then(|| (*attr).srq_limit),
        )
    };
    hca.verb(owner, "modify_srq", || {
        require(
            mask & !(c::IB_SRQ_MAX_WR | c::IB_SRQ_LIMIT) == 0,
            "no such attribute",
        )?;
        faults::verb("modify_srq")?;
        let mut buffer = max_wr
            .map(|size| SrqBuffer::new(owner, size, &hca.limits))
            .transpose()?;
        hca.update(|adapter| adapter.shared.srqs.modify(id, buffer.as_mut(), limit))
    })
}

pub(super) unsafe extern "C" fn query_srq(srq: *mut c::ib_srq, attr: *mut c::ib_srq_attr) -> c_int {
    // SAFETY: `srq` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*srq).device), owner(srq), driver_data(srq)) };
    hca.verb(owner, "query_srq", || {
        let SrqAttributes {
            max_wr,
            max_sge,
            limit,
        } = hca.lock().shared.srqs.attributes(id)?;
        // SAFETY: `attr` is writable.
        unsafe {
            attr.write(c::ib_srq_attr {
                max_wr,
                max_sge,
                srq_limit: limit,
            })
        };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn destroy_srq(srq: *mut c::ib_srq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `srq` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*srq).device), owner(srq), driver_data(srq)) };
    hca.verb(owner, "destroy_srq", || {
        faults::destroy(hca.profile, owner, "destroy_srq", false)?;
        hca.remove_handle(|adapter| adapter.shared.srqs.remove(id));
        Ok(())
    })
}

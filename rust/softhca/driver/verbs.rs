// SPDX-License-Identifier: GPL-2.0

//! The verbs that create, modify and destroy PDs, address handles, CQs and QPs.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with objects of this driver and pointers that are valid as `struct
//! ib_device_ops` describes.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::bus::{boxed, Adapter, CqHandle, Qp, QpHandle};
use super::engine::Hca;
use super::objects::{caller, driver_data, hca, owner, set_driver_data};
use super::shim::softhca_warn;
use super::{attributes, faults};
use kernel::prelude::*;
use rdma_sys as c;
use softhca_model::cq::{Cq, CqBuffer};
use softhca_model::error::{require, Error, Result};
use softhca_model::qp::attributes::{InitAttributes, QpState, SharedReceives};
use softhca_model::{adapter::McastAttachment, owner::Owner, qp::Undrained};
use softhca_wire::Lid;

pub(super) unsafe extern "C" fn alloc_pd(pd: *mut c::ib_pd, udata: *mut c::ib_udata) -> c_int {
    // SAFETY: `pd` has its device.
    let (hca, owner) = (unsafe { hca((*pd).device) }, caller(udata));
    hca.verb(owner, "alloc_pd", || {
        faults::verb("alloc_pd")?;
        if !hca.lock().pds.take(owner) {
            return Err(Error::Exhausted("max_pd"));
        }
        // SAFETY: `pd` is new.
        unsafe { set_driver_data(pd, owner, hca.new_pd()) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `pd` belongs to this driver.
    let (hca, owner) = unsafe { (hca((*pd).device), owner(pd)) };
    hca.verb(owner, "dealloc_pd", || {
        faults::destroy(hca.profile, owner, "dealloc_pd", false)?;
        hca.lock().pds.give_back(owner);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_ah(
    ah: *mut c::ib_ah,
    init: *mut c::rdma_ah_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `ah` has its device, and the attributes are readable.
    let (hca, attr) = unsafe { (hca((*ah).device), &*(*init).ah_attr) };
    let owner = caller(udata);
    hca.verb(owner, "create_ah", || {
        let mut adapter = hca.lock();
        let address = attributes::address(attr, &adapter.shared.ports)?;
        if !adapter.ahs.take(owner) {
            return Err(Error::Exhausted("max_ah"));
        }
        // SAFETY: `ah` is new.
        unsafe { set_driver_data(ah, owner, address) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_ah(ah: *mut c::ib_ah, attr: *mut c::rdma_ah_attr) -> c_int {
    // SAFETY: `ah` belongs to this driver, and `attr` is writable.
    unsafe { attr.write(attributes::ah_attr(&driver_data(ah))) };
    0
}

pub(super) unsafe extern "C" fn destroy_ah(ah: *mut c::ib_ah, _flags: u32) -> c_int {
    // SAFETY: `ah` and its PD belong to this driver.
    let (hca, owner, pd) = unsafe { (hca((*ah).device), owner(ah), driver_data((*ah).pd)) };
    hca.verb(owner, "destroy_ah", || {
        // `ib_mad` destroys an AH for each MAD. Counting those would make `fail_verb` unpredictable.
        if !hca.lock().has_special_qp(pd) {
            faults::destroy(hca.profile, owner, "destroy_ah", false)?;
        }
        hca.lock().ahs.give_back(owner);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_cq(
    cq: *mut c::ib_cq,
    attr: *const c::ib_cq_init_attr,
    bundle: *mut c::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: `cq` has its device, and the attributes are readable.
    let (hca, attr) = unsafe { (hca((*cq).device), &*attr) };
    let owner = caller(bundle);
    hca.verb(owner, "create_cq", || {
        if attr.flags != 0 {
            return Err(Error::Unsupported);
        }
        faults::verb("create_cq")?;
        let new = boxed(Cq::new(
            CqHandle(cq),
            CqBuffer::new(owner, attr.cqe, &hca.limits)?,
        ))?;
        let added = hca.lock().shared.cqs.add(owner, new);
        let id = added.or(Err(Error::Exhausted("max_cq")))?;
        // SAFETY: `cq` is new.
        unsafe {
            set_driver_data(cq, owner, id);
            (*cq).cqe = attr.cqe as c_int;
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn resize_user_cq(
    cq: *mut c::ib_cq,
    entries: c_uint,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `cq` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*cq).device), owner(cq), driver_data(cq)) };
    hca.verb(owner, "resize_cq", || {
        faults::verb("resize_cq")?;
        if !hca.lock().shared.cqs.must_grow(id, entries)? {
            return Ok(());
        }
        let mut buffer = CqBuffer::new(owner, entries, &hca.limits)?;
        hca.update(|adapter| {
            let size = adapter.shared.cqs.resize(id, &mut buffer)?;
            // SAFETY: `cq` is alive, and the adapter's lock serialises writers of its size.
            unsafe { (*cq).cqe = size as c_int };
            Ok(())
        })
    })
}

pub(super) unsafe extern "C" fn pre_destroy_cq(cq: *mut c::ib_cq) -> c_int {
    // SAFETY: `cq` belongs to this driver.
    let (hca, id) = unsafe { (hca((*cq).device), driver_data(cq)) };
    hca.remove_handle(|adapter| adapter.shared.cqs.disable_upcalls(id));
    0
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut c::ib_cq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `cq` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*cq).device), owner(cq), driver_data(cq)) };
    hca.verb(owner, "destroy_cq", || {
        faults::destroy(hca.profile, owner, "destroy_cq", true)?;
        hca.remove_handle(|adapter| adapter.shared.cqs.remove(id));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `qp` has its device, and the attributes are this call's to change.
    let (device, hca, attr) = unsafe { ((*qp).device, hca((*qp).device), &mut *attr) };
    let cq = |cq: *mut c::ib_cq| {
        // SAFETY: A CQ that the attributes name is alive. On `device`, it belongs to this driver.
        let id = unsafe { (!cq.is_null() && (*cq).device == device).then(|| driver_data(cq)) };
        id.ok_or(Error::Invalid("the QP needs two CQs of its own device"))
    };
    // SAFETY: An SRQ that the attributes name is alive. On `device`, it and its PD belong to this
    // driver.
    let srq = |srq: *mut c::ib_srq| unsafe {
        require((*srq).device == device, "the SRQ is on another device")?;
        Ok(SharedReceives {
            srq: driver_data(srq),
            pd: driver_data((*srq).pd),
        })
    };
    let owner = caller(udata);
    hca.verb(owner, "create_qp", || {
        let qp_type = attributes::qp_type(attr, &hca.lock().shared.ports)?;
        let init = InitAttributes {
            owner,
            qp_type,
            // SAFETY: A QP of any type that the adapter supports has a PD of its device.
            pd: unsafe { driver_data((*qp).pd) },
            send_cq: cq(attr.send_cq)?,
            receive_cq: cq(attr.recv_cq)?,
            srq: (!attr.srq.is_null()).then(|| srq(attr.srq)).transpose()?,
            signal_all: attr.sq_sig_type == c::IB_SIGNAL_ALL_WR,
            max_send_wr: attr.cap.max_send_wr,
            max_recv_wr: attr.cap.max_recv_wr,
            max_send_sge: attr.cap.max_send_sge,
            max_recv_sge: attr.cap.max_recv_sge,
            max_inline_data: attr.cap.max_inline_data,
        };
        faults::verb("create_qp")?;
        let new = boxed(Qp::new(QpHandle(qp), init, &hca.limits, hca.profile)?)?;
        attr.cap = c::ib_qp_cap {
            max_rdma_ctxs: attr.cap.max_rdma_ctxs,
            ..attributes::capacities(&new)
        };
        let added = hca.lock().add_qp(new);
        let id = added.or(Err(Error::Exhausted("max_qp")))?;
        // SAFETY: `qp` is new.
        unsafe {
            set_driver_data(qp, owner, id);
            (*qp).qp_num = qp_type.special().map_or(id, |(_, number)| number as u32);
        }
        Ok(())
    })
}

/// Finishes a reset of the QP, if there was one. Interrupts come back between the steps.
fn discard_completions(hca: &Hca, id: u32) {
    while hca.lock().discard_completions(id) {
        kernel::task::might_sleep();
    }
}

pub(super) unsafe extern "C" fn modify_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    mask: c_int,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `qp` belongs to this driver, and the attributes are readable.
    let (hca, owner, id, asked) =
        unsafe { (hca((*qp).device), owner(qp), driver_data(qp), &*attr) };
    let modify = |adapter: &mut Adapter| {
        let changes =
            attributes::changes(adapter.qp(id)?, asked, mask as u32, &adapter.shared.ports)?;
        // On hardware, these two transitions do not fail either.
        if !matches!(changes.state, QpState::Error | QpState::Reset) {
            faults::verb("modify_qp")?;
        }
        adapter.modify_qp(id, &changes)
    };
    let status = hca.verb(owner, "modify_qp", || hca.update(modify));
    discard_completions(hca, id);
    if owner == Owner::Program {
        // For a path with a GRH, `_ib_modify_qp()` next stores a reference to the GID in the QP and
        // drops the old one, without a lock. Two threads of a program could drop it twice. On
        // InfiniBand nothing needs that reference.
        // SAFETY: The attributes are writable, as `_ib_modify_qp()` writes to them too. `asked` is
        // no longer used.
        unsafe { ((*attr).ah_attr.ah_flags, (*attr).alt_ah_attr.ah_flags) = (0, 0) };
    }
    status
}

pub(super) unsafe extern "C" fn query_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    _mask: c_int,
    init: *mut c::ib_qp_init_attr,
) -> c_int {
    // SAFETY: `qp` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*qp).device), owner(qp), driver_data(qp)) };
    hca.verb(owner, "query_qp", || {
        let adapter = hca.lock();
        let state = adapter.qp(id)?;
        // SAFETY: `qp` is alive, and both structures are writable.
        unsafe {
            attr.write(attributes::qp_attr(state, &adapter.shared.ports));
            init.write(c::ib_qp_init_attr {
                qp_context: (*qp).qp_context,
                send_cq: (*qp).send_cq,
                recv_cq: (*qp).recv_cq,
                srq: (*qp).srq,
                ..attributes::qp_init_attr(state)
            });
        }
        Ok(())
    })
}

/// Some drivers, such as qedr, leave a destroyed QP's completions in its CQ, where they point to
/// freed memory. The warning's stack trace names the consumer.
fn warn_if_undrained(hca: &Hca, id: u32) {
    let left = hca.lock().qp(id).ok().and_then(Qp::undrained);
    if let Some(Undrained {
        unflushed,
        unpolled,
    }) = left
    {
        pr_warn!("QP {id:#x} is destroyed with {unflushed} request(s) not flushed and {unpolled} completion(s) not polled\n");
        // SAFETY: The function has no preconditions.
        unsafe { softhca_warn() };
    }
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut c::ib_qp, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `qp` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*qp).device), owner(qp), driver_data(qp)) };
    hca.verb(owner, "destroy_qp", || {
        faults::destroy(hca.profile, owner, "destroy_qp", true)?;
        // A program need not drain its QPs, and one that is killed cannot.
        if owner == Owner::Kernel {
            warn_if_undrained(hca, id);
        }
        hca.update(|adapter| adapter.reset_qp(id));
        discard_completions(hca, id);
        hca.remove_handle(|adapter| adapter.remove_qp(id));
        Ok(())
    })
}

/// # Safety
///
/// `qp` must be a live QP of this driver, and `gid` must be readable.
unsafe fn change_attachment(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
    verb: &str,
    change: fn(&mut Adapter, McastAttachment) -> Result,
) -> c_int {
    // SAFETY: The caller guarantees that `qp` is a live QP of this driver, and `gid` readable.
    let (hca, owner, qp, gid) = unsafe {
        (
            hca((*qp).device),
            owner(qp),
            driver_data(qp),
            *(*gid).raw.as_ref(),
        )
    };
    let lid = Lid(lid);
    hca.verb(owner, verb, || {
        change(&mut hca.lock(), McastAttachment { qp, gid, lid })
    })
}

pub(super) unsafe extern "C" fn attach_mcast(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `qp` belongs to this driver, and `gid` is readable.
    unsafe { change_attachment(qp, gid, lid, "attach_mcast", Adapter::attach) }
}

pub(super) unsafe extern "C" fn detach_mcast(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `qp` belongs to this driver, and `gid` is readable.
    unsafe { change_attachment(qp, gid, lid, "detach_mcast", Adapter::detach) }
}

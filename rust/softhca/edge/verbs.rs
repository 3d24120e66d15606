// SPDX-License-Identifier: GPL-2.0

//! The verbs that make, change and destroy objects.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with objects of this driver and pointers that are valid as
//! `struct ib_device_ops` describes. It allocates and frees every object but a memory region.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::consumer::{CqHandle, QpHandle};
use super::objects::{self, hca, own, set_own, Extended};
use super::queries::status;
use super::{attributes, faults, DmaBuffer};
use crate::adapter::attributes::{QpSetup, QpState};
use crate::adapter::memory::{Access, Memory, Region};
use crate::adapter::{cq::Cq, qp::Qp, Adapter, Membership};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_sys as c;
use softhca_wire::Lid;

pub(super) unsafe extern "C" fn alloc_pd(_: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    status(|| faults::verb("alloc_pd"))
}

pub(super) unsafe extern "C" fn dealloc_pd(_: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    status(|| faults::verb("dealloc_pd"))
}

pub(super) unsafe extern "C" fn create_ah(
    ah: *mut c::ib_ah,
    init: *mut c::rdma_ah_init_attr,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `ah` is new and has its device, and the attributes are readable.
    status(|| unsafe {
        let adapter = hca((*ah).device).lock();
        set_own(
            ah,
            attributes::address(&*(*init).ah_attr, &adapter.shared.ports)?,
        );
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_ah(ah: *mut c::ib_ah, attr: *mut c::rdma_ah_attr) -> c_int {
    // SAFETY: `ah` is ours, and `attr` is ours to fill in.
    unsafe { attr.write(attributes::ah_attr(&own(ah))) };
    0
}

pub(super) unsafe extern "C" fn destroy_ah(ah: *mut c::ib_ah, _flags: u32) -> c_int {
    // SAFETY: `ah` is ours.
    let (hca, pd) = unsafe { (hca((*ah).device), objects::pd((*ah).pd)) };
    // Each management datagram has one, so those would use up the count at random.
    if hca.lock().is_management_pd(pd) {
        return 0;
    }
    status(|| faults::verb("destroy_ah"))
}

pub(super) unsafe extern "C" fn create_cq(
    cq: *mut c::ib_cq,
    attr: *const c::ib_cq_init_attr,
    _: *mut c::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: `cq` has its device, and the attributes are readable.
    let (hca, attr) = unsafe { (hca((*cq).device), &*attr) };
    status(|| {
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        faults::verb("create_cq")?;
        let new = KBox::new(Cq::new(CqHandle(cq), attr.cqe, &hca.limits)?, GFP_KERNEL)?;
        let added = hca.lock().shared.cqs.add(new);
        // SAFETY: `cq` is new.
        unsafe {
            set_own(cq, added.or(Err(ENOMEM))?);
            (*cq).cqe = attr.cqe as c_int;
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn pre_destroy_cq(cq: *mut c::ib_cq) -> c_int {
    // SAFETY: `cq` is ours.
    let (hca, id) = unsafe { (hca((*cq).device), own(cq)) };
    hca.retire(|adapter| adapter.shared.cqs.silence(id));
    0
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut c::ib_cq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `cq` is ours.
    let (hca, id) = unsafe { (hca((*cq).device), own(cq)) };
    status(|| {
        faults::verb("destroy_cq")?;
        hca.retire(|adapter| adapter.shared.cqs.remove(id));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_init_attr,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `qp` has its device and its domain, and the attributes are readable.
    let (device, hca, pd, attr) = unsafe { ((*qp).device, hca((*qp).device), (*qp).pd, &*attr) };
    let cq = |cq: *mut c::ib_cq| {
        // SAFETY: A CQ that the attributes name is alive, and it is ours if its device is.
        unsafe { (!cq.is_null() && (*cq).device == device).then(|| own(cq)) }
    };
    status(|| {
        let kind = attributes::qp_kind(attr, &hca.lock().shared.ports)?;
        let setup = QpSetup {
            kind,
            pd: objects::pd(pd),
            send_cq: cq(attr.send_cq).ok_or(EINVAL)?,
            receive_cq: cq(attr.recv_cq).ok_or(EINVAL)?,
            signal_all: attr.sq_sig_type == c::IB_SIGNAL_ALL_WR,
            sends: attr.cap.max_send_wr,
            receives: attr.cap.max_recv_wr,
            send_sges: attr.cap.max_send_sge,
            receive_sges: attr.cap.max_recv_sge,
            inline_bytes: attr.cap.max_inline_data,
        };
        faults::verb("create_qp")?;
        let new = KBox::new(Qp::new(QpHandle(qp), setup, &hca.limits)?, GFP_KERNEL)?;
        let added = hca.lock().add_qp(new);
        let id = added.or(Err(ENOMEM))?;
        // SAFETY: `qp` is new.
        unsafe {
            set_own(qp, id);
            (*qp).qp_num = kind.management().map_or(id, |(_, number)| number as u32);
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    mask: c_int,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `qp` is ours, and the attributes are readable.
    let (hca, id, attr) = unsafe { (hca((*qp).device), own(qp), &*attr) };
    let modify = |adapter: &mut Adapter| {
        let changes =
            attributes::changes(adapter.qp(id)?, attr, mask as u32, &adapter.shared.ports)?;
        // Tearing down cannot fail on hardware either.
        if !matches!(changes.state, QpState::Error | QpState::Reset) {
            faults::verb("modify_qp")?;
        }
        adapter.modify_qp(id, &changes)
    };
    status(|| hca.change(modify))
}

pub(super) unsafe extern "C" fn query_qp(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    _mask: c_int,
    init: *mut c::ib_qp_init_attr,
) -> c_int {
    // SAFETY: `qp` is ours, and both structures are ours to fill in.
    status(|| unsafe {
        let adapter = hca((*qp).device).lock();
        let state = adapter.qp(own(qp))?;
        attr.write(attributes::qp_attr(state));
        init.write(c::ib_qp_init_attr {
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            ..attributes::qp_init_attr(state)
        });
        Ok(())
    })
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut c::ib_qp, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `qp` is ours.
    let (hca, id) = unsafe { (hca((*qp).device), own(qp)) };
    status(|| {
        faults::verb("destroy_qp")?;
        hca.retire(|adapter| adapter.remove_qp(id));
        Ok(())
    })
}

/// # Safety
///
/// `qp` must be a live QP of this driver, and `gid` must be readable.
unsafe fn change_membership(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
    change: fn(&mut Adapter, Membership) -> Result,
) -> c_int {
    // SAFETY: As the caller promises.
    let (hca, qp, gid) = unsafe { (hca((*qp).device), own(qp), *(*gid).raw.as_ref()) };
    let lid = Lid(lid);
    status(|| change(&mut hca.lock(), Membership { qp, gid, lid }))
}

pub(super) unsafe extern "C" fn attach_mcast(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `qp` is ours, and `gid` is readable.
    unsafe { change_membership(qp, gid, lid, Adapter::attach) }
}

pub(super) unsafe extern "C" fn detach_mcast(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `qp` is ours, and `gid` is readable.
    unsafe { change_membership(qp, gid, lid, Adapter::detach) }
}

/// Returns an `ib_mr` for [`dereg_mr`] to free, or an `ERR_PTR`.
///
/// # Safety
///
/// `pd` must be a live domain of this driver.
unsafe fn new_mr(pd: *mut c::ib_pd, verb: &str, region: Result<Region>) -> *mut c::ib_mr {
    // SAFETY: As the caller promises.
    let hca = unsafe { hca((*pd).device) };
    let make = || {
        faults::verb(verb)?;
        let (mr, region) = (
            KBox::new_uninit(GFP_KERNEL)?,
            KBox::new(region?, GFP_KERNEL)?,
        );
        let added = hca.lock().shared.memory.add(region);
        let own = added.or(Err(ENOMEM))?;
        let core = c::ib_mr {
            lkey: Memory::first_key(own),
            rkey: Memory::first_key(own),
            ..Default::default()
        };
        Ok(KBox::into_raw(KBox::write(mr, Extended { core, own })).cast())
    };
    make().unwrap_or_else(Error::to_ptr)
}

pub(super) unsafe extern "C" fn get_dma_mr(pd: *mut c::ib_pd, access: c_int) -> *mut c::ib_mr {
    let region = Region::dma(objects::pd(pd), Access(access as u32));
    // SAFETY: `pd` is ours.
    unsafe { new_mr(pd, "get_dma_mr", region) }
}

pub(super) unsafe extern "C" fn alloc_mr(
    pd: *mut c::ib_pd,
    kind: c::ib_mr_type,
    max_pages: u32,
) -> *mut c::ib_mr {
    if kind != c::IB_MR_TYPE_MEM_REG {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: `pd` is ours.
    unsafe { new_mr(pd, "alloc_mr", Region::fast(objects::pd(pd), max_pages)) }
}

/// Kernel consumers pass over a device that lacks this, though only user space calls it.
pub(super) unsafe extern "C" fn reg_user_mr(
    _: *mut c::ib_pd,
    _start: u64,
    _len: u64,
    _address: u64,
    _access: c_int,
    _: *mut c::ib_dmah,
    _: *mut c::ib_udata,
) -> *mut c::ib_mr {
    EOPNOTSUPP.to_ptr()
}

unsafe extern "C" fn stage_page(mr: *mut c::ib_mr, address: u64) -> c_int {
    // SAFETY: `mr` is ours, and its consumer is mapping this page into it.
    let (hca, id, page) = unsafe {
        (
            hca((*mr).device),
            own(mr),
            DmaBuffer::new(address, PAGE_SIZE as u32),
        )
    };
    status(|| hca.lock().shared.memory.stage(id, page))
}

pub(super) unsafe extern "C" fn map_mr_sg(
    mr: *mut c::ib_mr,
    list: *mut c::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: `mr` is ours.
    let (hca, id, page_size) = unsafe { (hca((*mr).device), own(mr), (*mr).page_size) };
    if page_size as usize != PAGE_SIZE {
        return EINVAL.to_errno();
    }
    match faults::verb("map_mr_sg").and_then(|()| hca.lock().shared.memory.unstage(id)) {
        // SAFETY: These are our caller's arguments, and `stage_page` gets `mr` back.
        Ok(()) => unsafe { c::ib_sg_to_pages(mr, list, entries, offset, Some(stage_page)) },
        Err(error) => error.to_errno(),
    }
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut c::ib_mr, _: *mut c::ib_udata) -> c_int {
    if let Err(error) = faults::verb("dereg_mr") {
        return error.to_errno();
    }
    // SAFETY: `new_mr` made it from such a box, and nothing uses it after this call.
    let mr = unsafe { KBox::from_raw(mr.cast::<Extended<c::ib_mr>>()) };
    // SAFETY: A region's device outlives it.
    let region = unsafe { hca(mr.core.device) }
        .lock()
        .shared
        .memory
        .remove(mr.own);
    drop(region);
    0
}

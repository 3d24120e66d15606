// SPDX-License-Identifier: GPL-2.0

//! The operations on the device and its ports.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with a device of this driver and pointers that are valid as
//! `struct ib_device_ops` describes.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::codes;
use super::objects::hca;
use kernel::{error::from_result, page::PAGE_SIZE, prelude::*};
use rdma_support::compat::{device_limit, errno::EOPNOTSUPP};
use rdma_sys as c;
use softhca_model::limits::*;
use softhca_model::management::{Mad, MadResult, LINK_SPEED, LINK_WIDTH, MAD_LEN, VENDOR_ID};
use softhca_model::port::Port;

/// Calls `visit` for the port with this number, under the adapter's lock.
///
/// # Safety
///
/// `device` must be a live device of this driver.
unsafe fn with_port(
    device: *mut c::ib_device,
    number: u32,
    visit: impl FnOnce(&mut Port) -> Result,
) -> c_int {
    // SAFETY: The caller guarantees that `device` is a live device of this driver.
    let mut adapter = unsafe { hca(device) }.lock();
    let ports = &mut adapter.shared.ports;
    from_result(|| {
        let id = ports.id(number).ok_or(EINVAL)?;
        visit(&mut ports[id]).map(|()| 0)
    })
}

pub(super) unsafe extern "C" fn query_device(
    device: *mut c::ib_device,
    attr: *mut c::ib_device_attr,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: `device` belongs to this driver, and `attr` is writable.
    let (hca, attr) = unsafe { (hca(device), &mut *attr) };
    let (limits, profile) = (hca.limits, hca.profile);
    let migration = if profile.migrates {
        c::IB_DEVICE_AUTO_PATH_MIG
    } else {
        0
    };
    let read_sges = match profile.reads_need_one_sge {
        true => 1,
        false => limits.send_sges,
    };
    *attr = c::ib_device_attr {
        sys_image_guid: hca.lock().node.system_guid.to_be(),
        device_cap_flags: (migration
            | c::IB_DEVICE_BAD_PKEY_CNTR
            | c::IB_DEVICE_BAD_QKEY_CNTR
            | c::IB_DEVICE_MEM_MGT_EXTENSIONS
            | c::IB_DEVICE_PORT_ACTIVE_EVENT
            | c::IB_DEVICE_RC_RNR_NAK_GEN
            | c::IB_DEVICE_SRQ_RESIZE
            | c::IB_DEVICE_SYS_IMAGE_GUID) as u64,
        vendor_id: VENDOR_ID,
        max_mr_size: u64::MAX,
        page_size_cap: profile.page_size_cap(PAGE_SIZE),
        max_qp: device_limit(MAX_QPS),
        max_qp_wr: device_limit(limits.work_requests),
        max_send_sge: device_limit(limits.send_sges),
        max_recv_sge: device_limit(limits.receive_sges),
        max_sge_rd: device_limit(read_sges),
        max_cq: device_limit(MAX_CQS),
        max_cqe: device_limit(limits.completions),
        max_mr: device_limit(MAX_REGIONS),
        max_pd: device_limit(MAX_PDS),
        max_ah: device_limit(MAX_AHS),
        max_srq: device_limit(MAX_SRQS),
        max_srq_wr: device_limit(limits.work_requests),
        max_srq_sge: device_limit(limits.receive_sges),
        atomic_cap: c::IB_ATOMIC_HCA,
        max_qp_rd_atom: profile.responder_resources.into(),
        max_qp_init_rd_atom: profile.initiator_depth.into(),
        max_res_rd_atom: device_limit(MAX_QPS * u32::from(profile.responder_resources)),
        max_mcast_grp: device_limit(MAX_MCAST_ATTACHMENTS),
        max_mcast_qp_attach: device_limit(MAX_MCAST_ATTACHMENTS),
        max_total_mcast_qp_attach: device_limit(MAX_MCAST_ATTACHMENTS),
        max_fast_reg_page_list_len: MAX_REGION_PAGES,
        max_pkeys: PKEYS as u16,
        local_ca_ack_delay: profile.ack_delay,
        ..Default::default()
    };
    0
}

pub(super) unsafe extern "C" fn modify_device(
    device: *mut c::ib_device,
    mask: c_int,
    changes: *mut c::ib_device_modify,
) -> c_int {
    if mask as u32 != c::IB_DEVICE_MODIFY_NODE_DESC {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: `device` belongs to this driver, and `changes` is readable. The lock serialises
    // writers of `node_desc`.
    unsafe {
        let mut adapter = hca(device).lock();
        adapter.node.description = (*changes).node_desc;
        (*device).node_desc = adapter.node.description;
    }
    0
}

pub(super) unsafe extern "C" fn get_port_immutable(
    device: *mut c::ib_device,
    _port: u32,
    immutable: *mut c::ib_port_immutable,
) -> c_int {
    // SAFETY: `device` belongs to this driver.
    let grh = match unsafe { hca(device) }.lock().quirks.require_grh {
        // `ib_core` then refuses every address without a GRH.
        true => c::RDMA_CORE_CAP_IB_GRH_REQUIRED,
        false => 0,
    };
    let attributes = c::ib_port_immutable {
        pkey_tbl_len: PKEYS as c_int,
        gid_tbl_len: GIDS.into(),
        core_cap_flags: c::RDMA_CORE_PORT_IBA_IB | grh,
        max_mad_size: MAD_LEN as u32,
    };
    // SAFETY: `immutable` is writable.
    unsafe { immutable.write(attributes) };
    0
}

fn port_attributes(port: &Port) -> c::ib_port_attr {
    c::ib_port_attr {
        subnet_prefix: port.subnet_prefix,
        state: codes::port_state(port.state),
        phys_state: codes::phys_state(port.physical_state()),
        max_mtu: port.max_mtu.code().into(),
        active_mtu: port.mtu.code().into(),
        gid_tbl_len: GIDS.into(),
        pkey_tbl_len: PKEYS as u16,
        port_cap_flags: port.capabilities,
        max_msg_sz: MAX_MESSAGE,
        bad_pkey_cntr: port.counters.pkey_violations.into(),
        qkey_viol_cntr: port.counters.qkey_violations.into(),
        lid: port.lid.0.into(),
        lmc: port.lmc,
        sm_lid: port.sm_lid.0.into(),
        sm_sl: port.sm_service_level,
        subnet_timeout: port.subnet_timeout,
        max_vl_num: 1,
        active_width: LINK_WIDTH,
        active_speed: LINK_SPEED.into(),
        ..Default::default()
    }
}

pub(super) unsafe extern "C" fn query_port(
    device: *mut c::ib_device,
    port: u32,
    attr: *mut c::ib_port_attr,
) -> c_int {
    // SAFETY: `device` belongs to this driver, and `attr` is writable.
    unsafe {
        with_port(device, port, |port| {
            attr.write(port_attributes(port));
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn modify_port(
    device: *mut c::ib_device,
    port: u32,
    mask: c_int,
    changes: *mut c::ib_port_modify,
) -> c_int {
    if mask != 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: `device` belongs to this driver, and `changes` is readable.
    unsafe {
        with_port(device, port, |port| {
            port.capabilities |= (*changes).set_port_cap_mask;
            port.capabilities &= !(*changes).clr_port_cap_mask;
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn query_gid(
    device: *mut c::ib_device,
    port: u32,
    index: c_int,
    gid: *mut c::ib_gid,
) -> c_int {
    let Ok(index) = u8::try_from(index) else {
        return EINVAL.to_errno();
    };
    // SAFETY: `device` belongs to this driver, and `gid` is writable.
    unsafe {
        with_port(device, port, |port| {
            *(*gid).raw.as_mut() = port.gid_at(index).ok_or(EINVAL)?;
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn query_pkey(
    device: *mut c::ib_device,
    port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: `device` belongs to this driver, and `pkey` is writable.
    unsafe {
        with_port(device, port, |port| {
            pkey.write(port.pkey(index).ok_or(EINVAL)?.0);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn process_mad(
    device: *mut c::ib_device,
    _flags: c_int,
    port: u32,
    _: *const c::ib_wc,
    _: *const c::ib_grh,
    request: *const c::ib_mad,
    reply: *mut c::ib_mad,
    _reply_size: *mut usize,
    _reply_pkey_index: *mut u16,
) -> c_int {
    // SAFETY: `device` belongs to this driver, and a MAD is `MAD_LEN` bytes.
    let (hca, mut mad) = unsafe { (hca(device), request.cast::<Mad>().read()) };
    let result =
        hca.update(|adapter| Some(adapter.process_mad(adapter.shared.ports.id(port)?, &mut mad)));
    (match result {
        None => c::IB_MAD_RESULT_FAILURE,
        Some(MadResult::Unhandled) => c::IB_MAD_RESULT_SUCCESS,
        Some(MadResult::Consumed) => c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_CONSUMED,
        Some(MadResult::Reply) => {
            // SAFETY: `reply` is a writable MAD.
            unsafe { reply.cast::<Mad>().write(mad) };
            c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_REPLY
        }
    }) as c_int
}

// SPDX-License-Identifier: GPL-2.0

//! The operations on the device and its ports.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with a device of this driver and pointers that are valid as
//! `struct ib_device_ops` describes.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::objects::hca;
use crate::adapter::limits::*;
use crate::adapter::management::{Mad, Verdict, LINK_SPEED, LINK_WIDTH, MAD_LEN};
use crate::adapter::port::Port;
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_sys as c;

/// What `ib_core` gets for `result`.
pub(super) fn status(result: impl FnOnce() -> Result) -> c_int {
    result().map_or_else(Error::to_errno, |()| 0)
}

/// # Safety
///
/// `device` must be a live device of this driver.
unsafe fn with_port(
    device: *mut c::ib_device,
    number: u32,
    visit: impl FnOnce(&mut Port) -> Result,
) -> c_int {
    // SAFETY: As the caller promises.
    let mut adapter = unsafe { hca(device) }.lock();
    let ports = &mut adapter.shared.ports;
    status(|| {
        let id = ports.id(number).ok_or(EINVAL)?;
        visit(&mut ports[id])
    })
}

pub(super) unsafe extern "C" fn query_device(
    device: *mut c::ib_device,
    attr: *mut c::ib_device_attr,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: The device is ours, and `attr` is ours to fill in.
    let (hca, attr) = unsafe { (hca(device), &mut *attr) };
    let limits = hca.limits;
    *attr = c::ib_device_attr {
        sys_image_guid: hca.lock().node.guid.to_be(),
        device_cap_flags: (c::IB_DEVICE_AUTO_PATH_MIG
            | c::IB_DEVICE_BAD_PKEY_CNTR
            | c::IB_DEVICE_BAD_QKEY_CNTR
            | c::IB_DEVICE_MEM_MGT_EXTENSIONS
            | c::IB_DEVICE_PORT_ACTIVE_EVENT
            | c::IB_DEVICE_RC_RNR_NAK_GEN
            | c::IB_DEVICE_SYS_IMAGE_GUID) as u64,
        max_mr_size: u64::MAX,
        page_size_cap: PAGE_SIZE as u64,
        max_qp: MAX_QPS,
        max_qp_wr: limits.work_requests,
        max_send_sge: limits.sges,
        max_recv_sge: limits.sges,
        max_sge_rd: limits.sges,
        max_cq: MAX_CQS,
        max_cqe: limits.completions,
        max_mr: MAX_REGIONS,
        // Each domain takes a region, for its local DMA key.
        max_pd: MAX_REGIONS,
        max_ah: i32::MAX as u32,
        max_qp_rd_atom: MAX_READS.into(),
        max_qp_init_rd_atom: MAX_READS.into(),
        max_res_rd_atom: MAX_QPS * u32::from(MAX_READS),
        max_mcast_grp: MAX_MULTICAST_MEMBERS,
        max_mcast_qp_attach: MAX_MULTICAST_MEMBERS,
        max_total_mcast_qp_attach: MAX_MULTICAST_MEMBERS,
        max_fast_reg_page_list_len: MAX_REGION_PAGES,
        max_pkeys: PKEYS as u16,
        // 4.096 µs times 2^14 is 67 ms: acknowledgements wait for a worker.
        local_ca_ack_delay: 14,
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
    // SAFETY: The device is ours and `changes` is readable. The lock orders writers of `node_desc`.
    unsafe {
        let mut adapter = hca(device).lock();
        adapter.node.description = (*changes).node_desc;
        (*device).node_desc = adapter.node.description;
    }
    0
}

pub(super) unsafe extern "C" fn get_port_immutable(
    _: *mut c::ib_device,
    _port: u32,
    immutable: *mut c::ib_port_immutable,
) -> c_int {
    let facts = c::ib_port_immutable {
        pkey_tbl_len: PKEYS as c_int,
        gid_tbl_len: 1,
        core_cap_flags: c::RDMA_CORE_PORT_IBA_IB,
        max_mad_size: MAD_LEN as u32,
    };
    // SAFETY: `immutable` is ours to fill in.
    unsafe { immutable.write(facts) };
    0
}

fn port_attributes(port: &Port) -> c::ib_port_attr {
    c::ib_port_attr {
        subnet_prefix: port.subnet_prefix,
        state: port.state as c::ib_port_state,
        phys_state: port.physical_state(),
        max_mtu: port.max_mtu.code().into(),
        active_mtu: port.mtu.code().into(),
        gid_tbl_len: 1,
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
    // SAFETY: The device is ours, and `attr` is ours to fill in.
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
    // SAFETY: The device is ours, and `changes` is readable.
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
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: The device is ours, and `gid` is ours to fill in.
    unsafe {
        with_port(device, port, |port| {
            *(*gid).raw.as_mut() = port.gid();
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
    // SAFETY: The device is ours, and `pkey` is ours to fill in.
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
    // SAFETY: The device is ours, and a MAD is `MAD_LEN` bytes.
    let (hca, mut mad) = unsafe { (hca(device), request.cast::<Mad>().read()) };
    let verdict =
        hca.change(|adapter| Some(adapter.process_mad(adapter.shared.ports.id(port)?, &mut mad)));
    (match verdict {
        None => c::IB_MAD_RESULT_FAILURE,
        Some(Verdict::Pass) => c::IB_MAD_RESULT_SUCCESS,
        Some(Verdict::Consumed) => c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_CONSUMED,
        Some(Verdict::Reply) => {
            // SAFETY: `reply` is a MAD for us to fill in.
            unsafe { reply.cast::<Mad>().write(mad) };
            c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_REPLY
        }
    }) as c_int
}

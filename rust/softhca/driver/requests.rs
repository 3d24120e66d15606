// SPDX-License-Identifier: GPL-2.0

//! The verbs that post work requests and poll their completions. They work in any context.
//!
//! # Safety
//!
//! Only consumers call the verbs, with objects of this driver and pointers that are valid as
//! `ib_post_send`, `ib_post_recv` and `ib_poll_cq` describe.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::bus::{Adapter, KernelBus, Qp, QpHandle};
use super::codes::{self, errno};
use super::dma::DmaBuffer;
use super::faults;
use super::objects::{driver_data, hca};
use core::slice;
use kernel::{error::from_result, prelude::*};
use rdma_sys as c;
use softhca_model::memory::{Access, Registration};
use softhca_model::qp::attributes::{QpState, QpType};
use softhca_model::sge::{Payload, Sge, SgeList};
use softhca_model::work::{Destination, ReceiveRequest, RemoteAddress, SendOp, SendRequest};
use softhca_model::{completion::Completion, cq::Arming, limits::MAX_INLINE};
use softhca_wire::SendExtension;

/// # Safety
///
/// Unless `count` is zero or less, `list` must hold that many entries during `'a`.
unsafe fn entries<'a>(list: *const c::ib_sge, count: c_int) -> Result<&'a [c::ib_sge]> {
    match usize::try_from(count).or(Err(EINVAL))? {
        0 => Ok(&[]),
        // SAFETY: The caller guarantees that `list` holds `count` entries.
        count => Ok(unsafe { slice::from_raw_parts(list, count) }),
    }
}

/// # Safety
///
/// A consumer must be posting `entries`.
unsafe fn sge_list(entries: &[c::ib_sge]) -> Result<SgeList<KernelBus>> {
    let mut list = SgeList::default();
    for entry in entries {
        list.push(Sge {
            // SAFETY: The caller guarantees that a consumer is posting this entry.
            buffer: unsafe { DmaBuffer::new(entry.addr, entry.length) },
            key: entry.lkey,
        })
        .map_err(errno)?;
    }
    Ok(list)
}

/// Copies inline data, whose addresses are CPU addresses. A DMA address gives `EFAULT`, not an
/// oops.
///
/// # Safety
///
/// A consumer must be posting `entries` inline.
unsafe fn inline(entries: &[c::ib_sge]) -> Result<Payload<KernelBus>> {
    let (mut bytes, mut len) = ([0; MAX_INLINE], 0);
    for entry in entries.iter().filter(|entry| entry.length != 0) {
        let room = bytes[len..]
            .get_mut(..entry.length as usize)
            .ok_or(EINVAL)?;
        let (to, from) = (room.as_mut_ptr().cast(), entry.addr as *const c_void);
        // SAFETY: `room` is writable, and the function handles a fault on `from`.
        if unsafe { c::copy_from_kernel_nofault(to, from, room.len()) } != 0 {
            return Err(EFAULT);
        }
        len += room.len();
    }
    Ok(Payload::Inline(bytes, len))
}

/// # Safety
///
/// A consumer must be posting `wr` to a QP of type `qp_type`. So `wr` is the start of the structure
/// that its opcode implies, and names live objects of this driver.
unsafe fn send_op(wr: *const c::ib_send_wr, qp_type: QpType) -> Result<SendOp> {
    // SAFETY: The caller guarantees that `wr` has the type that its opcode implies, and that its
    // objects are live. Both members of `ex` are integers.
    unsafe {
        let immediate = || u32::from_be(*(*wr).ex.imm_data.as_ref());
        let remote = || {
            let wr = wr.cast::<c::ib_rdma_wr>();
            RemoteAddress {
                address: (*wr).remote_addr,
                key: (*wr).rkey,
            }
        };
        let destination = || {
            let wr = wr.cast::<c::ib_ud_wr>();
            (!(*wr).ah.is_null()).then(|| Destination {
                address: driver_data((*wr).ah),
                qp: (*wr).remote_qpn,
                qkey: (*wr).remote_qkey,
                pkey_index: qp_type.special().map_or(0, |_| (*wr).pkey_index),
            })
        };
        let registration = || {
            let wr = wr.cast::<c::ib_reg_wr>();
            (!(*wr).mr.is_null()).then(|| Registration {
                region: driver_data((*wr).mr),
                key: (*wr).key,
                access: Access((*wr).access as u32),
                address: (*(*wr).mr).iova,
                len: (*(*wr).mr).length,
            })
        };
        Ok(match ((*wr).opcode, qp_type == QpType::Rc) {
            (c::IB_WR_SEND, false) => SendOp::Datagram(destination().ok_or(EINVAL)?, None),
            (c::IB_WR_SEND_WITH_IMM, false) => {
                SendOp::Datagram(destination().ok_or(EINVAL)?, Some(immediate()))
            }
            (c::IB_WR_SEND, _) => SendOp::Send(SendExtension::None),
            (c::IB_WR_SEND_WITH_IMM, _) => SendOp::Send(SendExtension::Immediate(immediate())),
            (c::IB_WR_SEND_WITH_INV, _) => SendOp::Send(SendExtension::Invalidate(
                *(*wr).ex.invalidate_rkey.as_ref(),
            )),
            (c::IB_WR_RDMA_WRITE, _) => SendOp::Write(remote(), None),
            (c::IB_WR_RDMA_WRITE_WITH_IMM, _) => SendOp::Write(remote(), Some(immediate())),
            (c::IB_WR_RDMA_READ, _) => SendOp::Read(remote()),
            (c::IB_WR_REG_MR, _) => SendOp::Register(registration().ok_or(EINVAL)?),
            (c::IB_WR_LOCAL_INV, _) => SendOp::Invalidate(*(*wr).ex.invalidate_rkey.as_ref()),
            _ => return Err(EINVAL),
        })
    }
}

/// # Safety
///
/// As for [`send_op`].
unsafe fn send_request(
    wr: *const c::ib_send_wr,
    qp_type: QpType,
) -> Result<SendRequest<KernelBus>> {
    // SAFETY: The caller guarantees that a consumer is posting `wr`. `wr_id` covers the whole of
    // its union.
    unsafe {
        let flag = |flag| (*wr).send_flags & flag != 0;
        let op = send_op(wr, qp_type)?;
        let payload = match op {
            // Consumers leave `sg_list` undefined for these opcodes.
            SendOp::Register(_) | SendOp::Invalidate(_) => Payload::Sges(SgeList::default()),
            _ if flag(c::IB_SEND_INLINE) => inline(entries((*wr).sg_list, (*wr).num_sge)?)?,
            _ => Payload::Sges(sge_list(entries((*wr).sg_list, (*wr).num_sge)?)?),
        };
        Ok(SendRequest {
            id: *(*wr).__bindgen_anon_1.wr_id.as_ref(),
            op,
            payload,
            signaled: flag(c::IB_SEND_SIGNALED),
            solicited: flag(c::IB_SEND_SOLICITED),
            fenced: flag(c::IB_SEND_FENCE),
        })
    }
}

/// Applies `fail_post`. QP0 and QP1 are exempt, because their traffic would make the count
/// unpredictable. So is a QP in the error state, because `ib_drain_qp` cannot handle a failure.
fn inject_fault(qp: &Qp, call: &str) -> Result {
    match qp.init.qp_type.special().is_some() || qp.attributes.state == QpState::Error {
        true => Ok(()),
        false => faults::post(call),
    }
}

/// Posts a chain of work requests. `post` posts one request and returns the next.
///
/// # Safety
///
/// `qp` must be a live QP of this driver, and `bad_wr` must be writable or null.
unsafe fn post_chain<Wr>(
    qp: *mut c::ib_qp,
    mut wr: *const Wr,
    bad_wr: *mut *const Wr,
    post: impl Fn(&mut Adapter, u32, *const Wr) -> Result<*const Wr>,
) -> c_int {
    // SAFETY: The caller guarantees that `qp` is live, and `bad_wr` writable or null.
    let (hca, id, bad_wr) = unsafe { (hca((*qp).device), driver_data(qp), bad_wr.as_mut()) };
    let post_all = |adapter: &mut Adapter| {
        while !wr.is_null() {
            wr = post(adapter, id, wr)?;
        }
        Ok(0)
    };
    let status = from_result(|| hca.update(post_all));
    if let Some(bad_wr) = bad_wr.filter(|_| status != 0) {
        *bad_wr = wr;
    }
    status
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut c::ib_qp,
    wr: *const c::ib_send_wr,
    bad_wr: *mut *const c::ib_send_wr,
) -> c_int {
    // SAFETY: `qp` belongs to this driver, and the consumer is posting every request of the chain
    // to it. No request can complete, and so be freed, while the adapter is locked.
    unsafe {
        post_chain(qp, wr, bad_wr, |adapter, id, wr| {
            let qp = adapter.qp(id).map_err(errno)?;
            inject_fault(qp, "post_send")?;
            adapter
                .post_send(id, send_request(wr, qp.init.qp_type)?)
                .map_err(errno)?;
            Ok((*wr).next)
        })
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut c::ib_qp,
    wr: *const c::ib_recv_wr,
    bad_wr: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: As in `post_send`. `wr_id` covers the whole of its union.
    unsafe {
        post_chain(qp, wr, bad_wr, |adapter, id, wr| {
            inject_fault(adapter.qp(id).map_err(errno)?, "post_recv")?;
            let request = ReceiveRequest {
                id: *(*wr).__bindgen_anon_1.wr_id.as_ref(),
                buffers: sge_list(entries((*wr).sg_list, (*wr).num_sge)?)?,
            };
            adapter.post_receive(id, request).map_err(errno)?;
            Ok((*wr).next)
        })
    }
}

fn ib_wc(completion: Completion, QpHandle(qp): QpHandle) -> c::ib_wc {
    let mut wc = c::ib_wc {
        qp,
        ..Default::default()
    };
    // SAFETY: Any integer may be stored in the union.
    *unsafe { wc.__bindgen_anon_1.wr_id.as_mut() } = completion.id;
    let success = match completion.result {
        Ok(success) => success,
        Err(error) => {
            // These fields are undefined on failure. Poison them, to expose a consumer that uses
            // them.
            (wc.opcode, wc.byte_len) = (0x7f, 0xdead_beef);
            wc.status = codes::wc_status(error);
            return wc;
        }
    };
    let source = success.source;
    wc.opcode = codes::wc_opcode(success.opcode);
    wc.byte_len = success.len as u32;
    wc.src_qp = source.qp;
    wc.slid = source.lid.0.into();
    wc.sl = source.service_level;
    wc.dlid_path_bits = source.path_bits;
    wc.pkey_index = source.pkey_index;
    wc.port_num = source.port.into();
    let (flag, word) = match success.extension {
        SendExtension::None => (0, 0),
        SendExtension::Immediate(data) => (c::IB_WC_WITH_IMM, data.to_be()),
        SendExtension::Invalidate(key) => (c::IB_WC_WITH_INVALIDATE, key),
    };
    // SAFETY: Both members of the union are 32-bit integers.
    *unsafe { wc.ex.imm_data.as_mut() } = word;
    wc.wc_flags = (flag | if source.global { c::IB_WC_GRH } else { 0 }) as c_int;
    wc
}

pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut c::ib_cq,
    num_entries: c_int,
    wcs: *mut c::ib_wc,
) -> c_int {
    // SAFETY: `cq` belongs to this driver.
    let (mut adapter, id) = unsafe { (hca((*cq).device).lock(), driver_data(cq)) };
    for index in 0..num_entries {
        let Some((completion, qp)) = adapter.poll(id) else {
            return index;
        };
        // SAFETY: `wcs` has `num_entries` entries.
        unsafe { wcs.add(index as usize).write(ib_wc(completion, qp)) };
    }
    num_entries.max(0)
}

pub(super) unsafe extern "C" fn req_notify_cq(
    cq: *mut c::ib_cq,
    flags: c::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: `cq` belongs to this driver.
    let (hca, id) = unsafe { (hca((*cq).device), driver_data(cq)) };
    let arming = match flags & c::IB_CQ_SOLICITED_MASK {
        c::IB_CQ_SOLICITED => Arming::Solicited,
        _ => Arming::Next,
    };
    match hca.lock().shared.cqs.arm(id, arming) {
        Ok(waiting) => (waiting && flags & c::IB_CQ_REPORT_MISSED_EVENTS != 0).into(),
        Err(error) => errno(error).to_errno(),
    }
}

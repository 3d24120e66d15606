// SPDX-License-Identifier: GPL-2.0

//! The verbs that post work requests and poll their completions. They work in any context.
//!
//! # Safety
//!
//! Only consumers call the verbs, with objects of this driver and pointers that are valid as
//! `ib_post_send`, `ib_post_recv` and `ib_poll_cq` describe.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::consumer::QpHandle;
use super::objects::{hca, own};
use super::queries::status;
use super::{faults, DmaBuffer};
use crate::adapter::attributes::{QpKind, QpState};
use crate::adapter::limits::MAX_INLINE;
use crate::adapter::memory::{Access, Registration};
use crate::adapter::work::*;
use crate::adapter::{cq::Arming, qp::Qp, Adapter};
use core::slice;
use kernel::prelude::*;
use rdma_sys as c;
use softhca_wire::Notice;

/// # Safety
///
/// Unless `count` is zero or less, `list` must hold that many entries during `'a`.
unsafe fn entries<'a>(list: *const c::ib_sge, count: c_int) -> Result<&'a [c::ib_sge]> {
    match usize::try_from(count).or(Err(EINVAL))? {
        0 => Ok(&[]),
        // SAFETY: As the caller promises.
        count => Ok(unsafe { slice::from_raw_parts(list, count) }),
    }
}

/// # Safety
///
/// A consumer must be posting `entries`.
unsafe fn listed(entries: &[c::ib_sge]) -> Result<SgeList> {
    let mut list = SgeList::default();
    for entry in entries {
        list.push(Sge {
            // SAFETY: As the caller promises.
            buffer: unsafe { DmaBuffer::new(entry.addr, entry.length) },
            key: entry.lkey,
        })?;
    }
    Ok(list)
}

/// Inline addresses are the CPU's. A DMA address in their place gives `EFAULT`, and no oops.
///
/// # Safety
///
/// A consumer must be posting `entries` inline.
unsafe fn inline(entries: &[c::ib_sge]) -> Result<Payload> {
    let (mut bytes, mut len) = ([0; MAX_INLINE], 0);
    for entry in entries.iter().filter(|entry| entry.length != 0) {
        let room = bytes[len..]
            .get_mut(..entry.length as usize)
            .ok_or(EINVAL)?;
        let (to, from) = (room.as_mut_ptr().cast(), entry.addr as *const c_void);
        // SAFETY: `room` is writable. The consumer asks us to read `from`, which may fault.
        if unsafe { c::copy_from_kernel_nofault(to, from, room.len()) } != 0 {
            return Err(EFAULT);
        }
        len += room.len();
    }
    Ok(Payload::Inline(bytes, len))
}

/// # Safety
///
/// A consumer must be posting `wr` to a QP of this `kind`, so that it starts the structure which
/// its opcode calls for, and names live objects of this driver.
unsafe fn action(wr: *const c::ib_send_wr, kind: QpKind) -> Result<Action> {
    // SAFETY: As the caller promises. Both members of `ex` are integers.
    unsafe {
        let immediate = || u32::from_be(*(*wr).ex.imm_data.as_ref());
        let remote = || {
            let wr = wr.cast::<c::ib_rdma_wr>();
            Remote {
                address: (*wr).remote_addr,
                key: (*wr).rkey,
            }
        };
        let destination = || {
            let wr = wr.cast::<c::ib_ud_wr>();
            (!(*wr).ah.is_null()).then(|| Destination {
                address: own((*wr).ah),
                qp: (*wr).remote_qpn,
                qkey: (*wr).remote_qkey,
                pkey_index: kind.management().map_or(0, |_| (*wr).pkey_index),
            })
        };
        let registration = || {
            let wr = wr.cast::<c::ib_reg_wr>();
            (!(*wr).mr.is_null()).then(|| Registration {
                region: own((*wr).mr),
                key: (*wr).key,
                access: Access((*wr).access as u32),
                address: (*(*wr).mr).iova,
                len: (*(*wr).mr).length,
            })
        };
        Ok(match ((*wr).opcode, kind == QpKind::Reliable) {
            (c::IB_WR_SEND, false) => Action::Datagram(destination().ok_or(EINVAL)?, None),
            (c::IB_WR_SEND_WITH_IMM, false) => {
                Action::Datagram(destination().ok_or(EINVAL)?, Some(immediate()))
            }
            (c::IB_WR_SEND, _) => Action::Send(Notice::None),
            (c::IB_WR_SEND_WITH_IMM, _) => Action::Send(Notice::Immediate(immediate())),
            (c::IB_WR_SEND_WITH_INV, _) => {
                Action::Send(Notice::Invalidate(*(*wr).ex.invalidate_rkey.as_ref()))
            }
            (c::IB_WR_RDMA_WRITE, _) => Action::Write(remote(), None),
            (c::IB_WR_RDMA_WRITE_WITH_IMM, _) => Action::Write(remote(), Some(immediate())),
            (c::IB_WR_RDMA_READ, _) => Action::Read(remote()),
            (c::IB_WR_REG_MR, _) => Action::Register(registration().ok_or(EINVAL)?),
            (c::IB_WR_LOCAL_INV, _) => Action::Invalidate(*(*wr).ex.invalidate_rkey.as_ref()),
            _ => return Err(EINVAL),
        })
    }
}

/// # Safety
///
/// As for [`action`].
unsafe fn send_request(wr: *const c::ib_send_wr, kind: QpKind) -> Result<SendRequest> {
    // SAFETY: As the caller promises. `wr_id` covers the whole of its union.
    unsafe {
        let flag = |flag| (*wr).send_flags & flag != 0;
        let action = action(wr, kind)?;
        let payload = match action {
            // Consumers leave the list of these undefined.
            Action::Register(_) | Action::Invalidate(_) => Payload::Listed(SgeList::default()),
            _ if flag(c::IB_SEND_INLINE) => inline(entries((*wr).sg_list, (*wr).num_sge)?)?,
            _ => Payload::Listed(listed(entries((*wr).sg_list, (*wr).num_sge)?)?),
        };
        Ok(SendRequest {
            id: *(*wr).__bindgen_anon_1.wr_id.as_ref(),
            action,
            payload,
            signaled: flag(c::IB_SEND_SIGNALED),
            solicited: flag(c::IB_SEND_SOLICITED),
            fenced: flag(c::IB_SEND_FENCE),
        })
    }
}

/// Management traffic would make the count unpredictable, and draining cannot cope with failure.
fn inject_fault(qp: &Qp, call: &str) -> Result {
    match qp.setup.kind.management().is_some() || qp.attributes.state == QpState::Error {
        true => Ok(()),
        false => faults::post(call),
    }
}

/// Posts a chain. `post` takes one request and returns the next.
///
/// # Safety
///
/// `qp` must be a live QP of this driver, and `refused` must be writable or null.
unsafe fn post_chain<Wr>(
    qp: *mut c::ib_qp,
    mut wr: *const Wr,
    refused: *mut *const Wr,
    post: impl Fn(&mut Adapter, u32, *const Wr) -> Result<*const Wr>,
) -> c_int {
    // SAFETY: As the caller promises.
    let (hca, id, refused) = unsafe { (hca((*qp).device), own(qp), refused.as_mut()) };
    let post_all = |adapter: &mut Adapter| {
        while !wr.is_null() {
            wr = post(adapter, id, wr)?;
        }
        Ok(())
    };
    let status = status(|| hca.change(post_all));
    if let Some(refused) = refused.filter(|_| status != 0) {
        *refused = wr;
    }
    status
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut c::ib_qp,
    wr: *const c::ib_send_wr,
    refused: *mut *const c::ib_send_wr,
) -> c_int {
    // SAFETY: `qp` is ours, and the consumer is posting every request of the chain to it. None can
    // complete, and so be freed, while the adapter is locked.
    unsafe {
        post_chain(qp, wr, refused, |adapter, id, wr| {
            let qp = adapter.qp(id)?;
            inject_fault(qp, "post_send")?;
            adapter.post_send(id, send_request(wr, qp.setup.kind)?)?;
            Ok((*wr).next)
        })
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut c::ib_qp,
    wr: *const c::ib_recv_wr,
    refused: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: As in `post_send`. `wr_id` covers the whole of its union.
    unsafe {
        post_chain(qp, wr, refused, |adapter, id, wr| {
            inject_fault(adapter.qp(id)?, "post_recv")?;
            let request = ReceiveRequest {
                id: *(*wr).__bindgen_anon_1.wr_id.as_ref(),
                buffers: listed(entries((*wr).sg_list, (*wr).num_sge)?)?,
            };
            adapter.post_receive(id, request)?;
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
    let success = match completion.outcome {
        Ok(success) => success,
        Err(failure) => {
            // These two are undefined on failure. A consumer that trusts them should find out.
            (wc.opcode, wc.byte_len) = (0x7f, 0xdead_beef);
            wc.status = failure as c::ib_wc_status;
            return wc;
        }
    };
    let origin = success.origin;
    wc.opcode = success.opcode as c::ib_wc_opcode;
    wc.byte_len = success.len as u32;
    wc.src_qp = origin.qp;
    wc.slid = origin.lid.0.into();
    wc.sl = origin.service_level;
    wc.dlid_path_bits = origin.path_bits;
    wc.pkey_index = origin.pkey_index;
    wc.port_num = origin.port.into();
    let (notice, word) = match success.notice {
        Notice::None => (0, 0),
        Notice::Immediate(data) => (c::IB_WC_WITH_IMM, data.to_be()),
        Notice::Invalidate(key) => (c::IB_WC_WITH_INVALIDATE, key),
    };
    // SAFETY: Both members of the union are 32-bit integers.
    *unsafe { wc.ex.imm_data.as_mut() } = word;
    wc.wc_flags = (notice | if origin.global { c::IB_WC_GRH } else { 0 }) as c_int;
    wc
}

pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut c::ib_cq,
    room: c_int,
    wcs: *mut c::ib_wc,
) -> c_int {
    // SAFETY: `cq` is ours.
    let (mut adapter, id) = unsafe { (hca((*cq).device).lock(), own(cq)) };
    for index in 0..room {
        let Some((completion, qp)) = adapter.poll(id) else {
            return index;
        };
        // SAFETY: `wcs` has `room` entries.
        unsafe { wcs.add(index as usize).write(ib_wc(completion, qp)) };
    }
    room.max(0)
}

pub(super) unsafe extern "C" fn req_notify_cq(
    cq: *mut c::ib_cq,
    flags: c::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: `cq` is ours.
    let (hca, id) = unsafe { (hca((*cq).device), own(cq)) };
    let arming = match flags & c::IB_CQ_SOLICITED_MASK {
        c::IB_CQ_SOLICITED => Arming::Solicited,
        _ => Arming::Next,
    };
    match hca.lock().shared.cqs.arm(id, arming) {
        Ok(waiting) => (waiting && flags & c::IB_CQ_REPORT_MISSED_EVENTS != 0).into(),
        Err(error) => error.to_errno(),
    }
}

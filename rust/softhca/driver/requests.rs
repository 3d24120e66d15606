// SPDX-License-Identifier: GPL-2.0

//! The verbs that post work requests and poll their completions. The kernel's consumers may call
//! them in any context.
//!
//! # Safety
//!
//! Only consumers call the verbs, with objects of this driver and pointers that are valid as
//! `ib_post_send`, `ib_post_recv` and `ib_poll_cq` describe. `ib_uverbs` calls them for a program, in
//! its process. It passes copies of the work requests, whose fields are still the program's own.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::bus::{Adapter, KernelBus, Qp, QpHandle};
use super::dma::DmaBuffer;
use super::engine::Hca;
use super::objects::{driver_data, hca, owner};
use super::{codes, faults};
use core::slice;
use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};
use rdma_sys as c;
use softhca_model::error::{require, Error, Result};
use softhca_model::memory::{Access, Registration};
use softhca_model::qp::attributes::QpState;
use softhca_model::sge::{Payload, Sge, SgeList};
use softhca_model::work::{Destination, ReceiveRequest, RemoteAddress, SendOp, SendRequest};
use softhca_model::{completion::Completion, cq::Arming, limits::MAX_INLINE, owner::Owner};
use softhca_wire::{Atomic, AtomicOp, SendExtension};

/// # Safety
///
/// Unless `count` is zero or less, `list` must hold that many entries during `'a`.
unsafe fn entries<'a>(list: *const c::ib_sge, count: c_int) -> Result<&'a [c::ib_sge]> {
    match usize::try_from(count).or(Err(Error::Invalid("num_sge is negative")))? {
        0 => Ok(&[]),
        // SAFETY: The caller guarantees that `list` holds `count` entries.
        count => Ok(unsafe { slice::from_raw_parts(list, count) }),
    }
}

/// # Safety
///
/// `owner` must be posting `entries`.
unsafe fn sge_list(owner: Owner, entries: &[c::ib_sge]) -> Result<SgeList<KernelBus>> {
    let mut list = SgeList::default();
    for entry in entries {
        let buffer = match owner {
            // SAFETY: The caller guarantees that a consumer in the kernel is posting this entry.
            Owner::Kernel => unsafe { DmaBuffer::new(entry.addr, entry.length) },
            Owner::Program => DmaBuffer::user(entry.addr, entry.length),
        };
        list.push(Sge {
            buffer,
            key: entry.lkey,
        })?;
    }
    Ok(list)
}

/// Copies inline data, whose addresses are CPU addresses. A DMA address gives `EFAULT`, not an
/// oops. For a program it may sleep.
fn inline(owner: Owner, entries: &[c::ib_sge]) -> Result<Payload<KernelBus>> {
    let (mut bytes, mut len) = ([0; MAX_INLINE], 0);
    for entry in entries.iter().filter(|entry| entry.length != 0) {
        let room = bytes[len..].get_mut(..entry.length as usize);
        let room = room.ok_or(Error::Invalid("more inline data than the adapter supports"))?;
        let copied = match owner {
            Owner::Kernel => {
                let (to, from) = (room.as_mut_ptr().cast(), entry.addr as *const c_void);
                // SAFETY: `room` is writable, and the function handles a fault on `from`.
                unsafe { c::copy_from_kernel_nofault(to, from, room.len()) == 0 }
            }
            Owner::Program => {
                let from = UserSlice::new(UserPtr::from_addr(entry.addr as usize), room.len());
                from.reader().read_slice(room).is_ok()
            }
        };
        if !copied {
            return Err(Error::BadAddress(
                "the inline data is not in the caller's memory",
            ));
        }
        len += room.len();
    }
    Ok(Payload::Inline(bytes, len))
}

/// # Safety
///
/// A consumer must be posting `wr` to a QP of type `qp_type`. So `wr` is the start of the structure
/// that its opcode implies, and names live objects of this driver.
unsafe fn send_op(wr: *const c::ib_send_wr, qp_type: c::ib_qp_type) -> Result<SendOp> {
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
        let atomic = || {
            let wr = wr.cast::<c::ib_atomic_wr>();
            Atomic {
                address: (*wr).remote_addr,
                key: (*wr).rkey,
                op: match (*wr).wr.opcode {
                    c::IB_WR_ATOMIC_FETCH_AND_ADD => AtomicOp::FetchAdd((*wr).compare_add),
                    _ => AtomicOp::CompareSwap {
                        compare: (*wr).compare_add,
                        swap: (*wr).swap,
                    },
                },
            }
        };
        let destination = || {
            let wr = wr.cast::<c::ib_ud_wr>();
            require(!(*wr).ah.is_null(), "a datagram needs an address handle")?;
            Ok(Destination {
                address: driver_data((*wr).ah),
                qp: (*wr).remote_qpn,
                qkey: (*wr).remote_qkey,
                pkey_index: if qp_type == c::IB_QPT_UD {
                    0
                } else {
                    (*wr).pkey_index
                },
            })
        };
        let registration = || {
            let wr = wr.cast::<c::ib_reg_wr>();
            require(!(*wr).mr.is_null(), "a registration needs a region")?;
            Ok(Registration {
                region: driver_data((*wr).mr),
                key: (*wr).key,
                access: Access((*wr).access as u32),
                address: (*(*wr).mr).iova,
                len: (*(*wr).mr).length,
            })
        };
        Ok(match ((*wr).opcode, qp_type == c::IB_QPT_RC) {
            (c::IB_WR_SEND, false) => SendOp::Datagram(destination()?, None),
            (c::IB_WR_SEND_WITH_IMM, false) => SendOp::Datagram(destination()?, Some(immediate())),
            (c::IB_WR_SEND, _) => SendOp::Send(SendExtension::None),
            (c::IB_WR_SEND_WITH_IMM, _) => SendOp::Send(SendExtension::Immediate(immediate())),
            (c::IB_WR_SEND_WITH_INV, _) => SendOp::Send(SendExtension::Invalidate(
                *(*wr).ex.invalidate_rkey.as_ref(),
            )),
            (c::IB_WR_RDMA_WRITE, _) => SendOp::Write(remote(), None),
            (c::IB_WR_RDMA_WRITE_WITH_IMM, _) => SendOp::Write(remote(), Some(immediate())),
            (c::IB_WR_RDMA_READ, _) => SendOp::Read(remote()),
            (c::IB_WR_ATOMIC_CMP_AND_SWP | c::IB_WR_ATOMIC_FETCH_AND_ADD, _) => {
                SendOp::Atomic(atomic())
            }
            (c::IB_WR_REG_MR, _) => SendOp::Register(registration()?),
            (c::IB_WR_LOCAL_INV, _) => SendOp::Invalidate(*(*wr).ex.invalidate_rkey.as_ref()),
            _ => return Err(Error::Invalid("no such opcode")),
        })
    }
}

/// # Safety
///
/// As for [`send_op`]. The consumer must be `owner`.
unsafe fn send_request(
    owner: Owner,
    wr: *const c::ib_send_wr,
    qp_type: c::ib_qp_type,
) -> Result<SendRequest<KernelBus>> {
    // SAFETY: The caller guarantees that a consumer is posting `wr`. `wr_id` covers the whole of
    // its union.
    unsafe {
        let flag = |flag| (*wr).send_flags & flag != 0;
        let op = send_op(wr, qp_type)?;
        let payload = match op {
            // Consumers leave `sg_list` undefined for these opcodes.
            SendOp::Register(_) | SendOp::Invalidate(_) => Payload::Sges(SgeList::default()),
            _ if flag(c::IB_SEND_INLINE) => inline(owner, entries((*wr).sg_list, (*wr).num_sge)?)?,
            _ => Payload::Sges(sge_list(owner, entries((*wr).sg_list, (*wr).num_sge)?)?),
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

/// # Safety
///
/// `owner` must be posting `wr`.
unsafe fn receive_request(
    owner: Owner,
    wr: *const c::ib_recv_wr,
) -> Result<ReceiveRequest<KernelBus>> {
    // SAFETY: The caller guarantees that `owner` is posting `wr`. `wr_id` covers the whole of its
    // union.
    unsafe {
        Ok(ReceiveRequest {
            id: *(*wr).__bindgen_anon_1.wr_id.as_ref(),
            buffers: sge_list(owner, entries((*wr).sg_list, (*wr).num_sge)?)?,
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

/// Posts a chain of work requests. `parse` converts one and finds the next, and `post` posts it.
///
/// A consumer in the kernel may free a request once it completes, so its chain takes the lock once.
/// A program's chain can be long, and reading its inline data may sleep, so each request takes the
/// lock for itself.
///
/// # Safety
///
/// `bad_wr` must be writable or null.
unsafe fn post_chain<Wr, Request>(
    (hca, owner, verb): (&Hca, Owner, &str),
    mut wr: *const Wr,
    bad_wr: *mut *const Wr,
    parse: impl Fn(*const Wr) -> Result<(Request, *const Wr)>,
    post: impl Fn(&mut Adapter, Request) -> Result,
) -> c_int {
    let mut post_all = |mut locked: Option<&mut Adapter>| {
        while !wr.is_null() {
            let (request, next) = parse(wr)?;
            match &mut locked {
                Some(adapter) => post(adapter, request),
                None => hca.update(|adapter| post(adapter, request)),
            }?;
            wr = next;
        }
        Ok(())
    };
    let status = hca.verb(owner, verb, || match owner {
        Owner::Kernel => hca.update(|adapter| post_all(Some(adapter))),
        Owner::Program => post_all(None),
    });
    if status != 0 && !bad_wr.is_null() {
        // SAFETY: The caller guarantees that `bad_wr` is writable.
        unsafe { bad_wr.write(wr) };
    }
    status
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut c::ib_qp,
    wr: *const c::ib_send_wr,
    bad_wr: *mut *const c::ib_send_wr,
) -> c_int {
    // SAFETY: `qp` belongs to this driver.
    let (hca, owner, id, qp_type) =
        unsafe { (hca((*qp).device), owner(qp), driver_data(qp), (*qp).qp_type) };
    // SAFETY: The QP's owner is posting every request of the chain to it, and `post_chain` keeps
    // them from being freed meanwhile.
    let parse = |wr| unsafe { Ok((send_request(owner, wr, qp_type)?, (*wr).next.cast_const())) };
    let post = |adapter: &mut Adapter, request| {
        inject_fault(adapter.qp(id)?, "post_send")?;
        adapter.post_send(id, request)
    };
    // SAFETY: `bad_wr` is writable or null.
    unsafe { post_chain((hca, owner, "post_send"), wr, bad_wr, parse, post) }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut c::ib_qp,
    wr: *const c::ib_recv_wr,
    bad_wr: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: `qp` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*qp).device), owner(qp), driver_data(qp)) };
    // SAFETY: As in `post_send`.
    let parse = |wr| unsafe { Ok((receive_request(owner, wr)?, (*wr).next.cast_const())) };
    let post = |adapter: &mut Adapter, request| {
        inject_fault(adapter.qp(id)?, "post_recv")?;
        adapter.post_receive(id, request)
    };
    // SAFETY: `bad_wr` is writable or null.
    unsafe { post_chain((hca, owner, "post_recv"), wr, bad_wr, parse, post) }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut c::ib_srq,
    wr: *const c::ib_recv_wr,
    bad_wr: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: `srq` belongs to this driver.
    let (hca, owner, id) = unsafe { (hca((*srq).device), owner(srq), driver_data(srq)) };
    // SAFETY: As in `post_send`.
    let parse = |wr| unsafe { Ok((receive_request(owner, wr)?, (*wr).next.cast_const())) };
    let post = |adapter: &mut Adapter, request| {
        faults::post("post_srq_recv")?;
        adapter.shared.srqs.post(id, request)
    };
    // SAFETY: `bad_wr` is writable or null.
    unsafe { post_chain((hca, owner, "post_srq_recv"), wr, bad_wr, parse, post) }
}

fn ib_wc(completion: Completion, qp: *mut c::ib_qp) -> c::ib_wc {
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
    let (hca, owner, id) = unsafe { (hca((*cq).device), owner(cq), driver_data(cq)) };
    let mut adapter = hca.lock();
    for index in 0..num_entries {
        let Some((completion, QpHandle(qp))) = adapter.poll(id) else {
            return index;
        };
        let qp = match owner {
            Owner::Kernel => qp,
            Owner::Program => hca.stand_ins.of(completion.qp),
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
        Err(error) => codes::errno(error).to_errno(),
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Between C's attribute structures and the adapter's types.

use crate::adapter::attributes::{require, Changes, Migration, QpKind, QpState};
use crate::adapter::memory::Access;
use crate::adapter::path::{Address, GlobalAddress, Path};
use crate::adapter::port::{Mtu, Ports};
use crate::adapter::qp::Qp;
use kernel::prelude::*;
use rdma_sys as c;
use softhca_wire::{Lid, Psn};

pub(super) fn address(attr: &c::rdma_ah_attr, ports: &Ports) -> Result<Address> {
    require(
        attr.type_ == c::RDMA_AH_ATTR_TYPE_IB,
        "not an InfiniBand address",
    )?;
    require(attr.sl < 16, "the service level is above 15")?;
    // SAFETY: The type says which member of the union is set.
    let local = unsafe { attr.__bindgen_anon_1.ib.as_ref() };
    Ok(Address {
        port: ports.id(attr.port_num).ok_or(EINVAL)?,
        lid: Lid(local.dlid),
        service_level: attr.sl,
        path_bits: local.src_path_bits,
        static_rate: attr.static_rate,
        global: (u32::from(attr.ah_flags) & c::IB_AH_GRH != 0).then(|| GlobalAddress {
            // SAFETY: The flag says that the GRH is set, and any GID is 16 bytes.
            gid: *unsafe { attr.grh.dgid.raw.as_ref() },
            flow_label: attr.grh.flow_label,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
        }),
    })
}

pub(super) fn ah_attr(address: &Address) -> c::rdma_ah_attr {
    let mut attr = c::rdma_ah_attr {
        type_: c::RDMA_AH_ATTR_TYPE_IB,
        port_num: address.port.number().into(),
        sl: address.service_level,
        static_rate: address.static_rate,
        ..Default::default()
    };
    // SAFETY: Every member of the union is plain integers.
    *unsafe { attr.__bindgen_anon_1.ib.as_mut() } = c::ib_ah_attr {
        dlid: address.lid.0,
        src_path_bits: address.path_bits,
    };
    if let Some(global) = address.global {
        attr.ah_flags = c::IB_AH_GRH as u8;
        // SAFETY: As above.
        *unsafe { attr.grh.dgid.raw.as_mut() } = global.gid;
        attr.grh.flow_label = global.flow_label;
        attr.grh.hop_limit = global.hop_limit;
        attr.grh.traffic_class = global.traffic_class;
    }
    attr
}

pub(super) fn qp_kind(attr: &c::ib_qp_init_attr, ports: &Ports) -> Result<QpKind> {
    let port = ports.id(attr.port_num).ok_or(EINVAL);
    match attr.qp_type {
        _ if attr.create_flags != 0 || !attr.srq.is_null() => Err(EOPNOTSUPP),
        c::IB_QPT_SMI => port.map(QpKind::SubnetManagement),
        c::IB_QPT_GSI => port.map(QpKind::GeneralServices),
        c::IB_QPT_UD => Ok(QpKind::Datagram),
        c::IB_QPT_RC => Ok(QpKind::Reliable),
        _ => Err(EOPNOTSUPP),
    }
}

fn qp_type(kind: QpKind) -> c::ib_qp_type {
    match kind {
        QpKind::SubnetManagement(_) => c::IB_QPT_SMI,
        QpKind::GeneralServices(_) => c::IB_QPT_GSI,
        QpKind::Datagram => c::IB_QPT_UD,
        QpKind::Reliable => c::IB_QPT_RC,
    }
}

/// The state that `attr` takes `qp` to, if the transition exists and `mask` suits it.
fn next_state(qp: &Qp, attr: &c::ib_qp_attr, mask: u32) -> Result<QpState> {
    let current = qp.attributes.state;
    let next = match attr.qp_state {
        _ if mask & c::IB_QP_STATE == 0 => current,
        c::IB_QPS_RESET => QpState::Reset,
        c::IB_QPS_INIT => QpState::Init,
        c::IB_QPS_RTR => QpState::ReadyToReceive,
        c::IB_QPS_RTS => QpState::ReadyToSend,
        c::IB_QPS_ERR => QpState::Error,
        c::IB_QPS_SQD => return Err(EOPNOTSUPP),
        _ => return Err(EINVAL),
    };
    let believed = mask & c::IB_QP_CUR_STATE == 0 || attr.cur_qp_state == current as u32;
    require(
        believed,
        "the QP is not in the state that the caller thinks",
    )?;
    // SAFETY: It only looks up a table, and the states and the type are in range.
    let allowed =
        unsafe { c::ib_modify_qp_is_ok(current as u32, next as u32, qp_type(qp.setup.kind), mask) };
    require(
        allowed,
        "no such transition, or the wrong attributes for it",
    )?;
    Ok(next)
}

fn alternate_path(attr: &c::ib_qp_attr, ports: &Ports) -> Result<Path> {
    let same_port = attr.alt_port_num == attr.alt_ah_attr.port_num;
    require(
        same_port,
        "the alternate address is not on the alternate port",
    )?;
    Ok(Path {
        address: address(&attr.alt_ah_attr, ports)?,
        pkey_index: attr.alt_pkey_index,
        timeout: attr.alt_timeout,
    })
}

fn migration(state: c::ib_mig_state) -> Result<Migration> {
    let all = [Migration::Migrated, Migration::Rearm, Migration::Armed];
    all.into_iter()
        .find(|&known| known as u32 == state)
        .ok_or(EINVAL)
}

pub(super) fn changes(qp: &Qp, attr: &c::ib_qp_attr, mask: u32, ports: &Ports) -> Result<Changes> {
    if mask & !c::IB_QP_ATTR_STANDARD_BITS != 0 {
        return Err(EOPNOTSUPP);
    }
    // Callers need not initialise what the mask leaves out, so each field is read only on demand.
    macro_rules! given {
        ($bit:ident, $value:expr) => {
            match mask & c::$bit {
                0 => None,
                _ => Some($value),
            }
        };
    }
    Ok(Changes {
        state: next_state(qp, attr, mask)?,
        access: given!(IB_QP_ACCESS_FLAGS, Access(attr.qp_access_flags as u32)),
        qkey: given!(IB_QP_QKEY, attr.qkey),
        port: given!(IB_QP_PORT, ports.id(attr.port_num).ok_or(EINVAL)?),
        address: given!(IB_QP_AV, address(&attr.ah_attr, ports)?),
        pkey_index: given!(IB_QP_PKEY_INDEX, attr.pkey_index),
        timeout: given!(IB_QP_TIMEOUT, attr.timeout),
        alternate: given!(IB_QP_ALT_PATH, alternate_path(attr, ports)?),
        migration: given!(IB_QP_PATH_MIG_STATE, migration(attr.path_mig_state)?),
        mtu: given!(IB_QP_PATH_MTU, Mtu::from_code(attr.path_mtu).ok_or(EINVAL)?),
        peer_qp: given!(IB_QP_DEST_QPN, attr.dest_qp_num),
        retry_count: given!(IB_QP_RETRY_CNT, attr.retry_cnt),
        rnr_retry: given!(IB_QP_RNR_RETRY, attr.rnr_retry),
        min_rnr_timer: given!(IB_QP_MIN_RNR_TIMER, attr.min_rnr_timer),
        initiator_depth: given!(IB_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic),
        responder_resources: given!(IB_QP_MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic),
        send_psn: given!(IB_QP_SQ_PSN, Psn::new(attr.sq_psn)),
        receive_psn: given!(IB_QP_RQ_PSN, Psn::new(attr.rq_psn)),
    })
}

fn capacities(qp: &Qp) -> c::ib_qp_cap {
    c::ib_qp_cap {
        max_send_wr: qp.setup.sends,
        max_recv_wr: qp.setup.receives,
        max_send_sge: qp.setup.send_sges,
        max_recv_sge: qp.setup.receive_sges,
        max_inline_data: qp.setup.inline_bytes,
        max_rdma_ctxs: 0,
    }
}

pub(super) fn qp_init_attr(qp: &Qp) -> c::ib_qp_init_attr {
    c::ib_qp_init_attr {
        cap: capacities(qp),
        qp_type: qp_type(qp.setup.kind),
        sq_sig_type: match qp.setup.signal_all {
            true => c::IB_SIGNAL_ALL_WR,
            false => c::IB_SIGNAL_REQ_WR,
        },
        ..Default::default()
    }
}

pub(super) fn qp_attr(qp: &Qp) -> c::ib_qp_attr {
    let (own, (send_psn, receive_psn)) = (&qp.attributes, qp.psns());
    let mut attr = c::ib_qp_attr {
        qp_state: own.state as u32,
        cur_qp_state: own.state as u32,
        cap: capacities(qp),
        qp_access_flags: own.access.0 as c_int,
        qkey: own.qkey,
        port_num: own.path.address.port.number().into(),
        ah_attr: ah_attr(&own.path.address),
        pkey_index: own.path.pkey_index,
        timeout: own.path.timeout,
        path_mig_state: own.migration as u32,
        path_mtu: own.mtu.map_or(0, |mtu| mtu.code().into()),
        dest_qp_num: own.peer_qp,
        retry_cnt: own.retry_count,
        rnr_retry: own.rnr_retry,
        min_rnr_timer: own.min_rnr_timer,
        max_rd_atomic: own.initiator_depth,
        max_dest_rd_atomic: own.responder_resources,
        sq_psn: send_psn.get(),
        rq_psn: receive_psn.get(),
        ..Default::default()
    };
    if let Some(path) = &own.alternate {
        attr.alt_port_num = path.address.port.number().into();
        attr.alt_ah_attr = ah_attr(&path.address);
        attr.alt_pkey_index = path.pkey_index;
        attr.alt_timeout = path.timeout;
    }
    attr
}

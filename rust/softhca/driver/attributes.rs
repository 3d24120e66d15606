// SPDX-License-Identifier: GPL-2.0

//! Converts the verbs' attribute structures to and from the model's types.

use super::bus::Qp;
use super::codes;
use kernel::ffi::c_int;
use rdma_sys as c;
use softhca_model::error::{require, Error, Result};
use softhca_model::memory::Access;
use softhca_model::path::{Address, GlobalAddress, Path};
use softhca_model::port::{Mtu, PortId, Ports};
use softhca_model::qp::attributes::{Changes, Migration, QpState, QpType};
use softhca_wire::{Lid, Psn};

fn port(ports: &Ports, number: u32) -> Result<PortId> {
    ports.id(number).ok_or(Error::Invalid("no such port"))
}

fn mtu(code: c::ib_mtu) -> Result<Mtu> {
    Mtu::from_code(code).ok_or(Error::Invalid("no such MTU"))
}

pub(super) fn address(attr: &c::rdma_ah_attr, ports: &Ports) -> Result<Address> {
    require(
        attr.type_ == c::RDMA_AH_ATTR_TYPE_IB,
        "not an InfiniBand address",
    )?;
    require(attr.sl < 16, "the service level is above 15")?;
    // SAFETY: The type says which member of the union is set.
    let local = unsafe { attr.__bindgen_anon_1.ib.as_ref() };
    Ok(Address {
        port: port(ports, attr.port_num)?,
        lid: Lid(local.dlid),
        service_level: attr.sl,
        path_bits: local.src_path_bits,
        static_rate: attr.static_rate,
        global: (u32::from(attr.ah_flags) & c::IB_AH_GRH != 0).then(|| GlobalAddress {
            // SAFETY: The flag says that the GRH is set, and any GID is 16 bytes.
            gid: *unsafe { attr.grh.dgid.raw.as_ref() },
            source_index: attr.grh.sgid_index,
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
        // SAFETY: Any 16 bytes are a valid GID.
        *unsafe { attr.grh.dgid.raw.as_mut() } = global.gid;
        attr.grh.sgid_index = global.source_index;
        attr.grh.flow_label = global.flow_label;
        attr.grh.hop_limit = global.hop_limit;
        attr.grh.traffic_class = global.traffic_class;
    }
    attr
}

pub(super) fn qp_type(attr: &c::ib_qp_init_attr, ports: &Ports) -> Result<QpType> {
    let port = port(ports, attr.port_num);
    match attr.qp_type {
        _ if attr.create_flags != 0 => Err(Error::Unsupported),
        c::IB_QPT_SMI => port.map(QpType::Smi),
        c::IB_QPT_GSI => port.map(QpType::Gsi),
        c::IB_QPT_UD => Ok(QpType::Ud),
        c::IB_QPT_RC => Ok(QpType::Rc),
        _ => Err(Error::Unsupported),
    }
}

/// The QP's state after `attr`. Fails unless the transition exists and allows the attributes in
/// `mask`.
fn next_state(qp: &Qp, attr: &c::ib_qp_attr, mask: u32) -> Result<QpState> {
    let current = codes::qp_state(qp.attributes.state);
    let next = match attr.qp_state {
        _ if mask & c::IB_QP_STATE == 0 => qp.attributes.state,
        c::IB_QPS_RESET => QpState::Reset,
        c::IB_QPS_INIT => QpState::Init,
        c::IB_QPS_RTR => QpState::ReadyToReceive,
        c::IB_QPS_RTS => QpState::ReadyToSend,
        c::IB_QPS_ERR => QpState::Error,
        c::IB_QPS_SQD => return Err(Error::Unsupported),
        _ => return Err(Error::Invalid("a QP cannot be put in that state")),
    };
    let as_expected = mask & c::IB_QP_CUR_STATE == 0 || attr.cur_qp_state == current;
    require(as_expected, "cur_qp_state is not the QP's state")?;
    // SAFETY: The function only indexes a table, and the states and the type are in range.
    let allowed = unsafe {
        c::ib_modify_qp_is_ok(
            current,
            codes::qp_state(next),
            codes::qp_type(qp.init.qp_type),
            mask,
        )
    };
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
        .find(|&known| codes::mig_state(known) == state)
        .ok_or(Error::Invalid("no such migration state"))
}

pub(super) fn changes(qp: &Qp, attr: &c::ib_qp_attr, mask: u32, ports: &Ports) -> Result<Changes> {
    if mask & !c::IB_QP_ATTR_STANDARD_BITS != 0 {
        return Err(Error::Unsupported);
    }
    // Callers need not initialise the fields that the mask omits, so those must not be read.
    macro_rules! if_masked {
        ($bit:ident, $value:expr) => {
            match mask & c::$bit {
                0 => None,
                _ => Some($value),
            }
        };
    }
    Ok(Changes {
        state: next_state(qp, attr, mask)?,
        access: if_masked!(IB_QP_ACCESS_FLAGS, Access(attr.qp_access_flags as u32)),
        qkey: if_masked!(IB_QP_QKEY, attr.qkey),
        port: if_masked!(IB_QP_PORT, port(ports, attr.port_num)?),
        address: if_masked!(IB_QP_AV, address(&attr.ah_attr, ports)?),
        pkey_index: if_masked!(IB_QP_PKEY_INDEX, attr.pkey_index),
        timeout: if_masked!(IB_QP_TIMEOUT, attr.timeout),
        alternate: if_masked!(IB_QP_ALT_PATH, alternate_path(attr, ports)?),
        migration: if_masked!(IB_QP_PATH_MIG_STATE, migration(attr.path_mig_state)?),
        mtu: if_masked!(IB_QP_PATH_MTU, mtu(attr.path_mtu)?),
        peer_qp: if_masked!(IB_QP_DEST_QPN, attr.dest_qp_num),
        retry_count: if_masked!(IB_QP_RETRY_CNT, attr.retry_cnt),
        rnr_retry: if_masked!(IB_QP_RNR_RETRY, attr.rnr_retry),
        min_rnr_timer: if_masked!(IB_QP_MIN_RNR_TIMER, attr.min_rnr_timer),
        initiator_depth: if_masked!(IB_QP_MAX_QP_RD_ATOMIC, attr.max_rd_atomic),
        responder_resources: if_masked!(IB_QP_MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic),
        send_psn: if_masked!(IB_QP_SQ_PSN, Psn::new(attr.sq_psn)),
        receive_psn: if_masked!(IB_QP_RQ_PSN, Psn::new(attr.rq_psn)),
    })
}

pub(super) fn capacities(qp: &Qp) -> c::ib_qp_cap {
    c::ib_qp_cap {
        max_send_wr: qp.init.max_send_wr,
        max_recv_wr: qp.init.max_recv_wr,
        max_send_sge: qp.init.max_send_sge,
        max_recv_sge: qp.init.max_recv_sge,
        max_inline_data: qp.init.max_inline_data,
        max_rdma_ctxs: 0,
    }
}

pub(super) fn qp_init_attr(qp: &Qp) -> c::ib_qp_init_attr {
    c::ib_qp_init_attr {
        cap: capacities(qp),
        qp_type: codes::qp_type(qp.init.qp_type),
        sq_sig_type: match qp.init.signal_all {
            true => c::IB_SIGNAL_ALL_WR,
            false => c::IB_SIGNAL_REQ_WR,
        },
        ..Default::default()
    }
}

pub(super) fn qp_attr(qp: &Qp, ports: &Ports) -> c::ib_qp_attr {
    let report = qp.report(ports);
    let (current, (send_psn, receive_psn)) = (&report.attributes, report.psns);
    let mut attr = c::ib_qp_attr {
        qp_state: codes::qp_state(current.state),
        cur_qp_state: codes::qp_state(current.state),
        cap: capacities(qp),
        qp_access_flags: current.access.0 as c_int,
        qkey: current.qkey,
        port_num: report.port.into(),
        ah_attr: report.address.as_ref().map(ah_attr).unwrap_or_default(),
        pkey_index: current.path.pkey_index,
        timeout: current.path.timeout,
        path_mig_state: codes::mig_state(current.migration),
        path_mtu: current.mtu.map_or(0, |mtu| mtu.code().into()),
        dest_qp_num: current.peer_qp,
        retry_cnt: current.retry_count,
        rnr_retry: current.rnr_retry,
        min_rnr_timer: current.min_rnr_timer,
        max_rd_atomic: current.initiator_depth,
        max_dest_rd_atomic: current.responder_resources,
        sq_psn: send_psn.get(),
        rq_psn: receive_psn.get(),
        ..Default::default()
    };
    if let Some(path) = &current.alternate {
        attr.alt_port_num = path.address.port.number().into();
        attr.alt_ah_attr = ah_attr(&path.address);
        attr.alt_pkey_index = path.pkey_index;
        attr.alt_timeout = path.timeout;
    }
    attr
}

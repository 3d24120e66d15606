// SPDX-License-Identifier: GPL-2.0

//! Translates the model's errors and enumerations to the kernel's constants.

#![forbid(unsafe_code)]

use kernel::prelude::*;
use rdma_support::compat::errno::EOPNOTSUPP;
use rdma_sys as c;
use softhca_model::completion::{WcError, WcOpcode};
use softhca_model::port::{PhysicalState, PortState, DEFAULT_CAPABILITIES};
use softhca_model::profile::Driver;
use softhca_model::qp::attributes::{Migration, QpState, QpType};
use softhca_model::{error, event::Event, memory::Access};

// These bit masks pass between the model and `ib_core` untranslated.
static_assert!(Access::LOCAL_WRITE.0 == c::IB_ACCESS_LOCAL_WRITE);
static_assert!(Access::REMOTE_WRITE.0 == c::IB_ACCESS_REMOTE_WRITE);
static_assert!(Access::REMOTE_READ.0 == c::IB_ACCESS_REMOTE_READ);
static_assert!(Access::REMOTE_ATOMIC.0 == c::IB_ACCESS_REMOTE_ATOMIC);
static_assert!(
    DEFAULT_CAPABILITIES
        == c::IB_PORT_SYS_IMAGE_GUID_SUP | c::IB_PORT_AUTO_MIGR_SUP | c::IB_PORT_CLIENT_REG_SUP
);

pub(super) fn errno(error: error::Error) -> Error {
    match error {
        error::Error::Invalid(_) => EINVAL,
        error::Error::NoMemory | error::Error::Exhausted(_) => ENOMEM,
        error::Error::BadAddress(_) => EFAULT,
        error::Error::Unsupported => EOPNOTSUPP,
    }
}

pub(super) fn driver_id(driver: Option<Driver>) -> c::rdma_driver_id {
    match driver {
        // rdma-core chooses its provider by this ID. Linux no longer has the driver.
        None => c::RDMA_DRIVER_QIB,
        Some(Driver::Mlx5) => c::RDMA_DRIVER_MLX5,
        Some(Driver::BnxtRe) => c::RDMA_DRIVER_BNXT_RE,
        Some(Driver::Irdma) => c::RDMA_DRIVER_IRDMA,
        Some(Driver::Ionic) => c::RDMA_DRIVER_IONIC,
        Some(Driver::Hns) => c::RDMA_DRIVER_HNS,
        Some(Driver::Erdma) => c::RDMA_DRIVER_ERDMA,
    }
}

pub(super) fn event_type(event: Event) -> c::ib_event_type {
    match event {
        Event::CqOverrun => c::IB_EVENT_CQ_ERR,
        Event::CommEstablished => c::IB_EVENT_COMM_EST,
        Event::PathMigrated => c::IB_EVENT_PATH_MIG,
        Event::PathMigrationError => c::IB_EVENT_PATH_MIG_ERR,
        Event::InvalidRequest => c::IB_EVENT_QP_REQ_ERR,
        Event::AccessViolation => c::IB_EVENT_QP_ACCESS_ERR,
        Event::QpFatal => c::IB_EVENT_QP_FATAL,
        Event::LastWqeReached => c::IB_EVENT_QP_LAST_WQE_REACHED,
        Event::SrqLimitReached => c::IB_EVENT_SRQ_LIMIT_REACHED,
        Event::PortError => c::IB_EVENT_PORT_ERR,
        Event::LidChange => c::IB_EVENT_LID_CHANGE,
        Event::GidChange => c::IB_EVENT_GID_CHANGE,
        Event::PKeyChange => c::IB_EVENT_PKEY_CHANGE,
        Event::SmChange => c::IB_EVENT_SM_CHANGE,
        Event::ClientReregister => c::IB_EVENT_CLIENT_REREGISTER,
        Event::PortActive => c::IB_EVENT_PORT_ACTIVE,
    }
}

pub(super) fn wc_status(error: WcError) -> c::ib_wc_status {
    match error {
        WcError::LocalLength => c::IB_WC_LOC_LEN_ERR,
        WcError::LocalOperation => c::IB_WC_LOC_QP_OP_ERR,
        WcError::LocalProtection => c::IB_WC_LOC_PROT_ERR,
        WcError::Flushed => c::IB_WC_WR_FLUSH_ERR,
        WcError::MemoryManagement => c::IB_WC_MW_BIND_ERR,
        WcError::BadResponse => c::IB_WC_BAD_RESP_ERR,
        WcError::RemoteInvalidRequest => c::IB_WC_REM_INV_REQ_ERR,
        WcError::RemoteAccess => c::IB_WC_REM_ACCESS_ERR,
        WcError::RemoteOperation => c::IB_WC_REM_OP_ERR,
        WcError::RetriesExceeded => c::IB_WC_RETRY_EXC_ERR,
        WcError::RnrRetriesExceeded => c::IB_WC_RNR_RETRY_EXC_ERR,
    }
}

pub(super) fn wc_opcode(opcode: WcOpcode) -> c::ib_wc_opcode {
    match opcode {
        WcOpcode::Send => c::IB_WC_SEND,
        WcOpcode::Write => c::IB_WC_RDMA_WRITE,
        WcOpcode::Read => c::IB_WC_RDMA_READ,
        WcOpcode::CompareSwap => c::IB_WC_COMP_SWAP,
        WcOpcode::FetchAdd => c::IB_WC_FETCH_ADD,
        WcOpcode::Register => c::IB_WC_REG_MR,
        WcOpcode::Invalidate => c::IB_WC_LOCAL_INV,
        WcOpcode::Receive => c::IB_WC_RECV,
        WcOpcode::ReceiveWrite => c::IB_WC_RECV_RDMA_WITH_IMM,
    }
}

pub(super) fn qp_type(qp_type: QpType) -> c::ib_qp_type {
    match qp_type {
        QpType::Smi(_) => c::IB_QPT_SMI,
        QpType::Gsi(_) => c::IB_QPT_GSI,
        QpType::Ud => c::IB_QPT_UD,
        QpType::Rc => c::IB_QPT_RC,
    }
}

pub(super) fn qp_state(state: QpState) -> c::ib_qp_state {
    match state {
        QpState::Reset => c::IB_QPS_RESET,
        QpState::Init => c::IB_QPS_INIT,
        QpState::ReadyToReceive => c::IB_QPS_RTR,
        QpState::ReadyToSend => c::IB_QPS_RTS,
        QpState::SendError => c::IB_QPS_SQE,
        QpState::Error => c::IB_QPS_ERR,
    }
}

pub(super) fn mig_state(state: Migration) -> c::ib_mig_state {
    match state {
        Migration::Migrated => c::IB_MIG_MIGRATED,
        Migration::Rearm => c::IB_MIG_REARM,
        Migration::Armed => c::IB_MIG_ARMED,
    }
}

pub(super) fn port_state(state: PortState) -> c::ib_port_state {
    match state {
        PortState::Down => c::IB_PORT_DOWN,
        PortState::Init => c::IB_PORT_INIT,
        PortState::Armed => c::IB_PORT_ARMED,
        PortState::Active => c::IB_PORT_ACTIVE,
    }
}

pub(super) fn phys_state(state: PhysicalState) -> u8 {
    (match state {
        PhysicalState::Polling => c::IB_PORT_PHYS_STATE_POLLING,
        PhysicalState::Disabled => c::IB_PORT_PHYS_STATE_DISABLED,
        PhysicalState::LinkUp => c::IB_PORT_PHYS_STATE_LINK_UP,
    }) as u8
}

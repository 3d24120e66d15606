// SPDX-License-Identifier: GPL-2.0

//! What a QP is made with, and what `ib_modify_qp` can change.

use super::limits::{Limits, MAX_READS, PKEYS};
use super::memory::{Access, Pd};
use super::path::{Address, Path};
use super::port::{Mtu, PortId, Ports};
use kernel::prelude::*;
use rdma_sys as c;
use softhca_wire::Psn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QpKind {
    /// A port's QP0.
    SubnetManagement(PortId),
    /// A port's QP1.
    GeneralServices(PortId),
    Datagram,
    Reliable,
}

impl QpKind {
    /// The port and the number of QP0 or QP1.
    pub(crate) fn management(self) -> Option<(PortId, usize)> {
        match self {
            Self::SubnetManagement(port) => Some((port, 0)),
            Self::GeneralServices(port) => Some((port, 1)),
            Self::Datagram | Self::Reliable => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct QpSetup {
    pub(crate) kind: QpKind,
    pub(crate) pd: Pd,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    pub(crate) signal_all: bool,
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    pub(crate) send_sges: u32,
    pub(crate) receive_sges: u32,
    pub(crate) inline_bytes: u32,
}

impl QpSetup {
    pub(super) fn fits(&self, limits: &Limits) -> bool {
        let limits = self.kind.management().map_or(limits, |_| &Limits::NORMAL);
        self.sends.max(self.receives) <= limits.work_requests
            && self.send_sges.max(self.receive_sges) <= limits.sges
            && self.inline_bytes <= limits.inline_bytes
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum QpState {
    #[default]
    Reset = c::IB_QPS_RESET,
    Init = c::IB_QPS_INIT,
    ReadyToReceive = c::IB_QPS_RTR,
    ReadyToSend = c::IB_QPS_RTS,
    /// A datagram QP whose send failed. It still receives.
    SendError = c::IB_QPS_SQE,
    Error = c::IB_QPS_ERR,
}

impl QpState {
    pub(super) fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Migration {
    #[default]
    Migrated = c::IB_MIG_MIGRATED,
    /// An alternate path is loaded, but the peer has not shown that it has one.
    Rearm = c::IB_MIG_REARM,
    Armed = c::IB_MIG_ARMED,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    pub(crate) state: QpState,
    pub(crate) access: Access,
    pub(crate) qkey: u32,
    pub(crate) path: Path,
    pub(crate) alternate: Option<Path>,
    pub(crate) migration: Migration,
    pub(crate) mtu: Option<Mtu>,
    pub(crate) peer_qp: u32,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) min_rnr_timer: u8,
    /// How many reads this QP may have outstanding.
    pub(crate) initiator_depth: u8,
    /// How many reads the peer may have outstanding.
    pub(crate) responder_resources: u8,
}

/// The attributes that one `ib_modify_qp` names.
pub(crate) struct Changes {
    pub(crate) state: QpState,
    pub(crate) access: Option<Access>,
    pub(crate) qkey: Option<u32>,
    pub(crate) port: Option<PortId>,
    pub(crate) address: Option<Address>,
    pub(crate) pkey_index: Option<u16>,
    pub(crate) timeout: Option<u8>,
    pub(crate) alternate: Option<Path>,
    pub(crate) migration: Option<Migration>,
    pub(crate) mtu: Option<Mtu>,
    pub(crate) peer_qp: Option<u32>,
    pub(crate) retry_count: Option<u8>,
    pub(crate) rnr_retry: Option<u8>,
    pub(crate) min_rnr_timer: Option<u8>,
    pub(crate) initiator_depth: Option<u8>,
    pub(crate) responder_resources: Option<u8>,
    pub(crate) send_psn: Option<Psn>,
    pub(crate) receive_psn: Option<Psn>,
}

/// Refuses a request, and says why to those who turn on dynamic debug.
pub(crate) fn require(condition: bool, refusal: &str) -> Result {
    if !condition {
        pr_debug!("refused: {refusal}\n");
        return Err(EINVAL);
    }
    Ok(())
}

impl Attributes {
    pub(super) fn mtu_bytes(&self) -> usize {
        self.mtu.unwrap_or(Mtu::MIN).bytes()
    }

    /// The attributes after `changes`, if they are all valid. Forcing a migration is left to the
    /// caller.
    pub(super) fn with(&self, changes: &Changes, ports: &Ports) -> Result<Self> {
        let port = changes.port.unwrap_or(self.path.address.port);
        let address = changes.address.unwrap_or(Address {
            port,
            ..self.path.address
        });
        let new = Self {
            state: changes.state,
            access: changes.access.unwrap_or(self.access),
            qkey: changes.qkey.unwrap_or(self.qkey),
            path: Path {
                address,
                pkey_index: changes.pkey_index.unwrap_or(self.path.pkey_index),
                timeout: changes.timeout.unwrap_or(self.path.timeout),
            },
            alternate: changes.alternate.or(self.alternate),
            migration: changes.migration.unwrap_or(self.migration),
            mtu: changes.mtu.or(self.mtu),
            peer_qp: changes.peer_qp.unwrap_or(self.peer_qp),
            retry_count: changes.retry_count.unwrap_or(self.retry_count),
            rnr_retry: changes.rnr_retry.unwrap_or(self.rnr_retry),
            min_rnr_timer: changes.min_rnr_timer.unwrap_or(self.min_rnr_timer),
            initiator_depth: changes.initiator_depth.unwrap_or(self.initiator_depth),
            responder_resources: (changes.responder_resources).unwrap_or(self.responder_resources),
        };

        require(address.port == port, "the address is not on the QP's port")?;
        let alternate = changes.alternate.map(|path| path.address);
        for address in [changes.address, alternate].iter().flatten() {
            require(address.lid.is_unicast(), "the DLID is not unicast")?;
            let fits = new.mtu <= Some(ports[address.port].max_mtu);
            require(fits, "the path MTU is above the port's")?;
        }
        for path in [Some(new.path), new.alternate].iter().flatten() {
            require(usize::from(path.pkey_index) < PKEYS, "no such P_Key index")?;
            require(path.timeout < 32, "the timeout is above 31")?;
        }
        require(new.peer_qp >> 24 == 0, "the QP number is above 24 bits")?;
        let retries = new.retry_count.max(new.rnr_retry);
        require(retries < 8, "a retry count is above 7")?;
        require(new.min_rnr_timer < 32, "the RNR timer is above 31")?;
        let reads = new.initiator_depth.max(new.responder_resources);
        require(reads <= MAX_READS, "too many outstanding reads")?;
        match changes.migration {
            Some(Migration::Rearm) => {
                require(new.alternate.is_some(), "no alternate path to arm")?;
                require(self.migration != Migration::Armed, "already armed")?;
            }
            Some(Migration::Migrated) => {
                require(self.migration != Migration::Rearm, "not armed yet")?;
            }
            Some(Migration::Armed) => require(false, "only the adapter arms a QP")?,
            None => {}
        }
        Ok(new)
    }
}

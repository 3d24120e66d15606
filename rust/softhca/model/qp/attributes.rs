// SPDX-License-Identifier: GPL-2.0

//! The attributes that a QP is created with, and those that `ib_modify_qp` can change.

use crate::error::{require, Error, Result};
use crate::limits::{Limits, PKEYS};
use crate::memory::{Access, Pd};
use crate::owner::Owner;
use crate::path::{Address, Path};
use crate::port::{Mtu, PortId, Ports};
use softhca_wire::Psn;

/// A QP's transport, or its role as one of a port's two special QPs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QpType {
    /// A port's QP0, the subnet management interface.
    Smi(PortId),
    /// A port's QP1, the general services interface.
    Gsi(PortId),
    /// Unreliable datagram.
    Ud,
    /// Reliable connection.
    Rc,
}

impl QpType {
    /// The port and the QP number, if this is QP0 or QP1.
    pub fn special(self) -> Option<(PortId, usize)> {
        match self {
            Self::Smi(port) => Some((port, 0)),
            Self::Gsi(port) => Some((port, 1)),
            Self::Ud | Self::Rc => None,
        }
    }
}

/// The SRQ from which a QP takes its receives.
#[derive(Clone, Copy)]
pub struct SharedReceives {
    /// The ID of the SRQ.
    pub srq: u32,
    /// The SRQ's PD, which its requests' keys must be in.
    pub pd: Pd,
}

/// The attributes that are fixed when a QP is created.
#[derive(Clone, Copy)]
pub struct InitAttributes {
    /// Who created the QP.
    pub owner: Owner,
    /// The transport.
    pub qp_type: QpType,
    /// The QP can access only the memory regions of this PD.
    pub pd: Pd,
    /// The ID of the send queue's CQ.
    pub send_cq: u32,
    /// The ID of the receive queue's CQ.
    pub receive_cq: u32,
    /// With this, the QP has no receive queue of its own.
    pub srq: Option<SharedReceives>,
    /// Treat every send work request as signalled.
    pub signal_all: bool,
    /// The size of the send queue.
    pub max_send_wr: u32,
    /// The size of the receive queue.
    pub max_recv_wr: u32,
    /// The most SGEs in a send work request.
    pub max_send_sge: u32,
    /// The most SGEs in a receive work request.
    pub max_recv_sge: u32,
    /// The most bytes in an inline send.
    pub max_inline_data: u32,
}

impl InitAttributes {
    /// The PD of the keys in receive requests.
    pub(super) fn receive_pd(&self) -> Pd {
        self.srq.map_or(self.pd, |shared| shared.pd)
    }

    pub(super) fn fits(&self, limits: &Limits) -> bool {
        let limits = self.qp_type.special().map_or(limits, |_| &Limits::NORMAL);
        self.max_send_wr.max(self.max_recv_wr) <= limits.work_requests
            && self.max_send_sge <= limits.send_sges
            && self.max_recv_sge <= limits.receive_sges
            && self.max_inline_data <= limits.inline_bytes
    }
}

/// The state of a QP. The model has no SQD state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    /// Nothing can be posted.
    #[default]
    Reset,
    /// Receives can be posted, but packets are dropped.
    Init,
    /// The QP receives and responds.
    ReadyToReceive,
    /// The QP also sends.
    ReadyToSend,
    /// A send failed on a datagram QP. The QP still receives.
    SendError,
    /// Every work request is flushed.
    Error,
}

impl QpState {
    pub(super) fn can_receive(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

/// The state of automatic path migration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Migration {
    /// No alternate path is ready.
    #[default]
    Migrated,
    /// An alternate path is loaded, but no packet has shown yet that the peer has loaded one.
    Rearm,
    /// Both ends have an alternate path, so the QP can migrate.
    Armed,
}

/// The attributes that `ib_modify_qp` sets.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// The QP's state.
    pub state: QpState,
    /// The RDMA operations that the peer may request.
    pub access: Access,
    /// The Q_Key that received datagrams must carry.
    pub qkey: u32,
    /// The path in use.
    pub path: Path,
    /// The path to migrate to.
    pub alternate: Option<Path>,
    /// The state of path migration.
    pub migration: Migration,
    /// The path MTU.
    pub mtu: Option<Mtu>,
    /// The peer's QP number.
    pub peer_qp: u32,
    /// How often to retransmit after a timeout or a sequence error.
    pub retry_count: u8,
    /// How often to retransmit after an RNR NAK. Seven means without limit.
    pub rnr_retry: u8,
    /// The encoded delay that this QP's RNR NAKs ask for.
    pub min_rnr_timer: u8,
    /// How many READs and atomics this QP may have outstanding.
    pub initiator_depth: u8,
    /// How many READs and atomics the peer may have outstanding.
    pub responder_resources: u8,
}

/// The arguments of one `ib_modify_qp`. `None` leaves an attribute unchanged.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs)] // `Attributes` and `Path` describe the fields of the same names.
pub struct Changes {
    pub state: QpState,
    pub access: Option<Access>,
    pub qkey: Option<u32>,
    pub port: Option<PortId>,
    pub address: Option<Address>,
    pub pkey_index: Option<u16>,
    pub timeout: Option<u8>,
    pub alternate: Option<Path>,
    pub migration: Option<Migration>,
    pub mtu: Option<Mtu>,
    pub peer_qp: Option<u32>,
    pub retry_count: Option<u8>,
    pub rnr_retry: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub initiator_depth: Option<u8>,
    pub responder_resources: Option<u8>,
    /// The PSN of the first request to send.
    pub send_psn: Option<Psn>,
    /// The PSN of the first request to receive.
    pub receive_psn: Option<Psn>,
}

impl Attributes {
    pub(super) fn mtu_bytes(&self) -> usize {
        self.mtu.unwrap_or(Mtu::MIN).bytes()
    }

    /// The attributes after `changes`, if they are all valid. If the changes force a migration, the
    /// caller must switch the paths.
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
        require(new.peer_qp >> 24 == 0, "the QP number exceeds 24 bits")?;
        let retries = new.retry_count.max(new.rnr_retry);
        require(retries < 8, "a retry count is above 7")?;
        require(new.min_rnr_timer < 32, "the RNR timer is above 31")?;
        match changes.migration {
            Some(Migration::Rearm) => {
                require(new.alternate.is_some(), "no alternate path to arm")?;
                require(
                    self.migration != Migration::Armed,
                    "the QP is already armed",
                )?;
            }
            Some(Migration::Migrated) => {
                require(
                    self.migration != Migration::Rearm,
                    "the QP is not armed yet",
                )?;
            }
            Some(Migration::Armed) => return Err(Error::Invalid("only the adapter arms a QP")),
            None => {}
        }
        Ok(new)
    }
}

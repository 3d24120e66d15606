// SPDX-License-Identifier: GPL-2.0

//! `connect=manual`: a queue pair waits while the user copies each end's `local_info` to the other
//! end's `remote_info`.

use super::Shared;
use crate::{
    config::Settings,
    connection::{
        prepare::{Prepared, Siblings},
        supervisor::Supervisor,
    },
    fabric::{
        self,
        fault::{Code, Fault},
        OwnAddress,
    },
};
use kernel::prelude::*;
use rdma::{Lid, Netdev, Path, Port, Psn, Qpn};
use tandem_protocol::wire::info_line::InfoLine;

/// The two lines of one manual connection.
#[derive(Clone)]
pub(super) struct Exchange {
    /// `local_info`.
    pub(super) ours: InfoLine,
    pub(super) port: Port,
    /// The netdev to which `device` confines the path.
    pub(super) netdev: Option<Netdev>,
    /// `remote_info`, once it is written.
    pub(super) theirs: Option<InfoLine>,
    /// The path to the other end, until the worker takes it.
    pub(super) path: Option<Path>,
}

/// A line that was written to `remote_info`, and the path to its sender.
pub(super) struct Answer {
    pub(super) theirs: InfoLine,
    pub(super) path: Path,
}

/// The queue pair that `local_info` describes.
pub(super) struct ManualQp(Prepared);

impl ManualQp {
    /// Makes a queue pair on one of `ports` for the connection in `slot`, and sets `local_info`.
    #[inline(never)]
    pub(super) fn new(
        shared: &Shared,
        settings: &Settings,
        ports: KVec<Port>,
        slot: usize,
    ) -> Result<Self, Fault> {
        let OwnAddress {
            port,
            entry,
            netdev,
        } = fabric::choose_own_address(ports, settings.device)?;
        let (status, pkeys) = (port.status()?, port.pkeys()?);
        let pkey = settings
            .path
            .pkey
            .or(netdev.and_then(|it| it.pkey()))
            .or(pkeys.first().copied());
        let pkey = pkey.ok_or(Code::NoPkey.because("the port has no P_Key").at(&port))?;
        let (log, alone) = (shared.log(), Siblings::default());
        let prepared = shared.prepare(settings, &port, None, slot, alone, &mut |line| {
            log.step(line)
        })?;
        let ours = InfoLine {
            side: prepared.side,
            qpn: prepared.qpn.get(),
            psn: prepared.psn.get(),
            gid: entry.gid.0.into(),
            lid: status.lid.map_or(0, Lid::get),
            pkey: pkey.get(),
            mtu: status.mtu.min(entry.mtu.unwrap_or(status.mtu)).bytes(),
            grh: status.needs_grh,
            hello: prepared.hello,
        };
        log.step(format_args!(
            "on {port}: write local_info to the other end's remote_info, the secondary's first"
        ));
        shared.status.set_exchange(Some(Exchange {
            ours,
            port,
            netdev,
            theirs: None,
            path: None,
        }));
        Ok(Self(prepared))
    }

    /// Whether its device still exists.
    pub(super) fn is_alive(&self) -> bool {
        self.0.is_alive()
    }

    #[inline(never)]
    pub(super) fn connect(self, shared: &Shared, answer: &Answer) -> Result<Supervisor, Fault> {
        let Answer { theirs, path } = answer;
        let (qpn, psn) = Qpn::new(theirs.qpn)
            .zip(Psn::new(theirs.psn))
            .ok_or(EINVAL)?;
        let supervisor = self.0.connect_manually(path, qpn, psn, &theirs.hello)?;
        shared.log().step(format_args!(
            "remote_info from {}, QP {qpn}, PSN {psn}: {path}; QP in RTR, then RTS",
            theirs.hello.identity
        ));
        Ok(supervisor)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! `connect=manual`: a queue pair that waits while the user swaps two lines of text.

use crate::{
    config::{refuse, Settings},
    connection::{
        prepare::{self, Prepared, Purpose},
        supervisor::{Supervisor, Transport},
    },
    endpoint::status::Shared,
    fabric::{
        self,
        fault::{Code, Fault},
        OwnAddress,
    },
};
use core::fmt::Display;
use kernel::prelude::*;
use rdma::{Address, Gid, Lid, Mtu, Netdev, PKey, Path, Port, Psn, Qpn};
use tandem_protocol::wire::{hello::Mode, info_line::InfoLine, Side};

/// What `local_info` shows, and how far `remote_info` has got.
pub(crate) struct Exchange {
    pub(crate) ours: InfoLine,
    port: Port,
    netdev: Option<Netdev>,
    pub(crate) theirs: Option<InfoLine>,
    /// The way to them, until the worker takes it.
    path: Option<Path>,
}

/// The queue pair that `local_info` describes.
pub(crate) struct Offer(Prepared);

impl Offer {
    pub(crate) fn new(
        shared: &Shared,
        settings: &Settings,
        ports: KVec<Port>,
        purpose: Purpose,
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
        let trace = |line: &dyn Display| shared.log.step(line);
        let prepared = prepare::prepare(shared, settings, &port, None, purpose, trace)?;
        let ours = InfoLine {
            side: prepared.side,
            qpn: prepared.qp.number().get(),
            psn: prepared.qp.psn().get(),
            gid: entry.gid.0.into(),
            lid: status.lid.map_or(0, Lid::get),
            pkey: pkey.get(),
            mtu: status.mtu.min(entry.mtu.unwrap_or(status.mtu)).bytes(),
            grh: status.needs_grh,
            hello: prepared.hello,
        };
        trace(&format_args!(
            "on {port}: write local_info to the other end's remote_info, the secondary's first"
        ));
        shared.status.lock().exchange = Some(Exchange {
            ours,
            port,
            netdev,
            theirs: None,
            path: None,
        });
        Ok(Self(prepared))
    }

    /// Whether its device is still there.
    pub(crate) fn is_alive(&self) -> bool {
        self.0.qp.with_handler(|_| ()).is_ok()
    }

    /// What was written to `remote_info`, once.
    pub(crate) fn answer(&self, shared: &Shared) -> Option<(InfoLine, Path)> {
        let mut status = shared.status.lock();
        let exchange = status.exchange.as_mut()?;
        exchange.theirs.zip(exchange.path.take())
    }

    pub(crate) fn connect(
        self,
        shared: &Shared,
        (theirs, path): (InfoLine, Path),
    ) -> Result<Supervisor, Fault> {
        let (qpn, psn) = Qpn::new(theirs.qpn)
            .zip(Psn::new(theirs.psn))
            .ok_or(EINVAL)?;
        self.0.introduce(theirs.hello)?;
        let qp = self.0.qp.ready_to_receive(&path, qpn)?.ready_to_send(psn)?;
        shared.log.step(format_args!(
            "remote_info from {}, QP {qpn}, PSN {psn}: {path}; QP in RTR, then RTS",
            theirs.hello.identity
        ));
        Supervisor::new(Transport::Manual(qp), &path, self.0.parts)
    }
}

/// Finds the way to `theirs`, or names the field that does not go with `ours`.
fn resolve(
    settings: &Settings,
    port: &Port,
    ours: &InfoLine,
    theirs: &InfoLine,
) -> Result<Path, Fault> {
    let differs = |field: &str, why: &dyn Display| Err(Code::Rejected.because(why).at(field));
    if theirs.side == ours.side {
        return differs(
            "role",
            &format_args!("this end is a {} too", ours.side.name()),
        );
    }
    if theirs.side == Side::Primary && theirs.hello.mode == Mode::Channel {
        return differs("hello", &"a channel needs connect=cm");
    }
    if (theirs.lid == 0) != (ours.lid == 0) {
        return differs("lid", &"one end is on InfiniBand, and the other on RoCE");
    }
    if theirs.grh != ours.grh {
        return differs(
            "grh",
            &"only one end uses a GRH, so each would drop the other's packets",
        );
    }
    if (theirs.pkey ^ ours.pkey) & 0x7fff != 0 {
        return differs(
            "pkey",
            &format_args!("this end is in partition {:#x}", ours.pkey),
        );
    }
    let (mut options, mtu) = (settings.path, theirs.mtu.min(ours.mtu));
    options.pkey = PKey::new(ours.pkey);
    options.max_mtu = Mtu::from_bytes(mtu);
    let path = Path::resolve(port, Address::Gid(Gid(theirs.gid.octets())), options);
    let path = path.map_err(|error| Fault::from(error).at("gid"))?;
    // The other end cannot see this, and would send larger packets than this end takes.
    if path.mtu().bytes() < mtu {
        let carried = path.mtu();
        return differs(
            "mtu",
            &format_args!("the route carries only {carried}; put mtu={carried} in both lines"),
        );
    }
    let source = path.source().gid;
    if source.0 != ours.gid.octets() {
        return differs(
            "gid",
            &format_args!("it is reached from {source}, which is not in local_info"),
        );
    }
    if let Some(lid) = path.dlid().filter(|lid| lid.get() != theirs.lid) {
        return differs(
            "lid",
            &format_args!("the subnet administrator has that GID at LID {lid}"),
        );
    }
    if !settings.allows(&path) {
        return differs("gid", &"not in the allow list");
    }
    Ok(path)
}

/// Takes a write to `remote_info`. The path is resolved here, so that no connection waits for it.
pub(crate) fn take_remote_info(shared: &Shared, line: &[u8]) -> Result {
    let complain = |why: &dyn Display| refuse(&shared.log.name, format_args!("remote_info: {why}"));
    let line = core::str::from_utf8(line).map_err(|_| complain(&"expected UTF-8 text"))?;
    let status = shared.status.lock();
    if !status.settings.is_manual {
        return Err(complain(&"only for connect=manual"));
    }
    let Some(exchange) = status.exchange.as_ref().filter(|it| it.theirs.is_none()) else {
        complain(&"no QP awaits a line; see state, or start afresh with run");
        return Err(EBUSY);
    };
    let (mut settings, port, ours) = (
        status.settings.clone(),
        exchange.port.clone(),
        exchange.ours,
    );
    settings.path.netdev = exchange.netdev;
    drop(status);

    let theirs = line.parse().map_err(|error| Code::Rejected.because(error));
    let found = theirs.and_then(|theirs| Ok((theirs, resolve(&settings, &port, &ours, &theirs)?)));
    let (theirs, path) = found.map_err(|fault| {
        shared.count_fault(fault.at("remote_info"));
        EINVAL
    })?;
    let mut status = shared.status.lock();
    let is_same = |it: &&mut Exchange| it.ours == ours && it.theirs.is_none();
    let exchange = status.exchange.as_mut().filter(is_same).ok_or(EBUSY)?;
    (exchange.theirs, exchange.path) = (Some(theirs), Some(path));
    status.fault = None;
    drop(status);
    shared.waker.wake_and_wait();
    Ok(())
}

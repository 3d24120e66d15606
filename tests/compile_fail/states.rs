// SPDX-License-Identifier: GPL-2.0

//! A queue pair can send only in the ready-to-send state, and cannot skip a state on the way there.

use rdma::{
    cm::{self, Connection, ServiceId},
    qp::{Config, Handler, Init, QueuePair, ReadyToReceive},
    Path, ProtectionDomain, Psn, Qpn, Result,
};

pub fn send(qp: QueuePair<impl Handler, Init>, path: &Path, qpn: Qpn, psn: Psn) -> Result {
    #[cfg(mistake = "send_in_init")]
    qp.send_with(|_, send| send.send(b"early"))??;
    //~^ send_in_init E0599 no method named `send_with`
    let qp = qp.ready_to_receive(path, qpn)?;
    #[cfg(mistake = "send_in_rtr")]
    qp.send_with(|_, send| send.send(b"early"))??;
    //~^ send_in_rtr E0599 no method named `send_with`
    let qp = qp.ready_to_send(psn)?;
    qp.send_with(|_, send| send.send(b"in time"))?
}

pub fn send_after_the_handshake(connection: &Connection<impl cm::Handler>) -> Result {
    #[cfg(mistake = "send_during_the_handshake")]
    let qp = connection.queue_pair()?;
    #[cfg(not(mistake = "send_during_the_handshake"))]
    let qp = connection.wait()?;
    qp.send_with(|_, send| send.send(b"hello"))?
    //~^ send_during_the_handshake E0599 no method named `send_with` found for enum `Option`
}

pub fn step<H: Handler>(
    qp: QueuePair<H, Init>,
    path: &Path,
    qpn: Qpn,
    psn: Psn,
) -> Result<QueuePair<H>> {
    #[cfg(not(mistake = "skip_rtr"))]
    let qp = qp.ready_to_receive(path, qpn)?;
    qp.ready_to_send(psn)
    //~^ skip_rtr E0599 no method named `ready_to_send`
}

pub fn create<H: Handler>(pd: &ProtectionDomain, path: &Path, handler: H) -> Result<Psn> {
    #[cfg(mistake = "skip_init")]
    type State = ReadyToReceive;
    #[cfg(not(mistake = "skip_init"))]
    type State = Init;
    QueuePair::<H, State>::new(pd, path.port(), Config::new(1, 1, 8), handler).map(|qp| qp.psn())
    //~^ skip_init E0599 no function or associated item named `new`
}

pub fn step_once<H: Handler>(
    qp: QueuePair<H, Init>,
    path: &Path,
    qpn: Qpn,
) -> Result<QueuePair<H, ReadyToReceive>> {
    #[cfg(mistake = "repeat_rtr")]
    qp.ready_to_receive(path, qpn)?;
    qp.ready_to_receive(path, qpn)
    //~^ repeat_rtr E0382 use of moved value: `qp`
}

pub fn connect<H: cm::Handler>(qp: QueuePair<H, Init>, path: &Path) -> Result<Connection<H>> {
    #[cfg(mistake = "connect_a_qp_that_has_a_peer")]
    let qp = qp.ready_to_receive(path, Qpn::MAX)?;
    Connection::connect(qp, path, ServiceId::from_port(7), &[])
    //~^ connect_a_qp_that_has_a_peer E0308 mismatched types
}

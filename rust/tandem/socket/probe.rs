// SPDX-License-Identifier: GPL-2.0

//! A server's node asks whether a client's node still has their channel.
//!
//! Only a primary reconnects, so a secondary would wait for ever for one that has rebooted. It
//! therefore sends REQs of its own. These *probes* are always refused, and the reason is the answer.

use super::{
    channel::SocketChannel,
    workload::{close_if_absent, loss},
};
use crate::{
    connection::{
        prepare::{Prepared, QpSetup},
        session::SessionState,
        workload::{DataPath, DataReport, Persistent, Reset, Trigger, Workload},
    },
    fabric::fault::Fault,
};
use kernel::{sync::Arc, time::Delta};
use rdma::qp::SendQueue;
use tandem_protocol::{
    channel::Admission,
    flow::Traffic,
    socket::Error,
    wire::{hello::Hello, refusal::Reason, Side},
};

/// The `count` in a probe's hello.
pub(super) const PROBE: u64 = 1;

/// The data path of a connection that will be refused, if only after the keys are proved.
pub(super) struct Mute;

impl Mute {
    pub(super) fn create_qp(mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        setup.set_window(1);
        setup.config.sends = setup.config.sends.min(2);
        setup.finish(Self)
    }
}

impl DataPath for Mute {
    type Binding = ();

    const CARRIES_STREAMS: bool = true;

    fn advance(&mut self, _: &mut SessionState, _: &mut SendQueue<'_>, _: Trigger<'_>) {}

    fn report(&self, _traffic: &Traffic) -> DataReport {
        DataReport::default()
    }

    fn accept_reply(&mut self, _theirs: &Hello) -> bool {
        false
    }
}

/// The workload of the primary that sends the probes.
pub(super) struct Probe {
    pub(super) channel: Arc<SocketChannel>,
    pub(super) peer_timeout: Delta,
}

impl Workload for Probe {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        setup.hello.resumes = self.channel.state.lock().pairing.resumes();
        setup.hello.count = PROBE;
        Mute::create_qp(setup)
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(self)
    }
}

impl Persistent for Probe {
    fn admit(&self, _hello: &Hello) -> Admission {
        Admission::Refuse(Reason::NoChannel)
    }

    fn reset(&self, _why: Reset) -> Option<Fault> {
        let why = Reset::Restarted(Side::Primary);
        loss(why, self.channel.close(Error::Reset))
    }

    fn round_failed(&self, fault: &Fault) -> Option<Fault> {
        close_if_absent(&self.channel, fault, self.peer_timeout)
    }
}

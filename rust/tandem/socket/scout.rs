// SPDX-License-Identifier: GPL-2.0

//! A client's node asks whether a channel's own path works, while the channel runs on the other.
//!
//! The question is a REQ on that path, which is always refused. So the channel keeps its connection
//! until the node at the far end has said that it has the channel.

use super::{channel::SocketChannel, probe::Mute};
use crate::{
    connection::{
        prepare::{Prepared, QpSetup},
        workload::{Persistent, Reset, Workload},
    },
    endpoint::Internal,
    fabric::fault::Fault,
};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    Arc,
};
use rdma_support::worker::Waker;
use tandem_protocol::{
    channel::Admission,
    wire::{hello::Hello, refusal::Reason},
};

/// The `count` in a scout's hello.
pub(super) const SCOUT: u64 = 2;

/// A running scout. Dropping it waits for its worker.
pub(super) struct Scout {
    pub(super) _endpoint: Internal,
    pub(super) has_arrived: Arc<Atomic<u32>>,
}

impl Scout {
    pub(super) fn has_arrived(&self) -> bool {
        self.has_arrived.load(Relaxed) != 0
    }
}

/// The workload of a scout's primary.
pub(super) struct Question {
    pub(super) channel: Arc<SocketChannel>,
    pub(super) has_arrived: Arc<Atomic<u32>>,
    pub(super) timers: Waker,
}

impl Workload for Question {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        setup.hello.resumes = self.channel.state.lock().pairing.resumes();
        setup.hello.count = SCOUT;
        Mute::create_qp(setup)
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(self)
    }
}

impl Persistent for Question {
    fn admit(&self, _hello: &Hello) -> Admission {
        Admission::Refuse(Reason::NoChannel)
    }

    fn reset(&self, _why: Reset) -> Option<Fault> {
        None
    }

    fn refused(&self, reason: Reason) -> bool {
        if reason == Reason::StillOpen {
            self.has_arrived.store(1, Relaxed);
            self.timers.wake();
        }
        reason == Reason::StillOpen
    }
}

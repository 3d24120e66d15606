// SPDX-License-Identifier: GPL-2.0

//! A queue's phase, and the events that wait for its handler. Any context can add to them.

use super::Config;
use crate::{
    queue::CmLink,
    runtime::{CauseResult, Error, Fifo, Notifier, Result},
};
use kernel::prelude::*;

#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// The handshake is not over. Events wait.
    Connecting,
    Open,
    /// Events wait for the end of the teardown. It holds the reason for [`super::Handler::closed`].
    Closed(Error),
}

/// A receive that has completed.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) len: u32,
    /// The key that the message has invalidated.
    pub(super) invalidated: Option<u32>,
}

pub(super) struct Inbox {
    pub(super) phase: Phase,
    /// Whether the handler is about to run or is running, so that an event need not wake it.
    pub(super) is_scheduled: bool,
    /// The queue has opened, and the handler has not been told.
    pub(super) must_announce: bool,
    pub(super) has_mail: bool,
    pub(super) may_read: bool,
    /// The number of completions of READs, and of other requests of the send queue.
    pub(super) reads: usize,
    pub(super) sends: usize,
    pub(super) arrivals: Fifo<Arrival>,
    /// The receive buffers whose message has been dropped. It has room for all.
    pub(super) spent: KVec<u16>,
    /// Notified when `must_stop` is set. There is none until the QP exists.
    pub(super) queue: Option<Notifier>,
    pub(super) must_stop: bool,
    pub(super) cm: CmLink,
}

impl Inbox {
    /// Every receive buffer starts out spent.
    pub(super) fn new(config: &Config) -> CauseResult<Self> {
        let mut spent = KVec::with_capacity(config.receives, GFP_KERNEL)?;
        for index in 0..config.receives {
            spent.push(index as u16, GFP_KERNEL)?;
        }
        Ok(Self {
            phase: Phase::Connecting,
            is_scheduled: false,
            must_announce: false,
            has_mail: false,
            may_read: false,
            reads: 0,
            sends: 0,
            arrivals: Fifo::new(config.receives)?,
            spent,
            queue: None,
            must_stop: false,
            cm: CmLink::default(),
        })
    }

    /// Whether the handshake is over. If the queue is out of service, fails with the reason.
    #[inline]
    pub(super) fn status(&self) -> Result<bool> {
        match self.phase {
            Phase::Connecting => Ok(false),
            Phase::Open => Ok(true),
            Phase::Closed(reason) => Err(reason),
        }
    }

    pub(super) fn attach_cm(&mut self, notifier: Notifier, is_accepted: bool) {
        self.cm.attach(notifier, is_accepted);
        if let Phase::Closed(reason) = self.phase {
            self.cm.closed(reason, true);
        }
    }

    pub(super) fn open(&mut self) {
        if let Phase::Connecting = self.phase {
            (self.phase, self.must_announce) = (Phase::Open, true);
        }
    }

    /// Asks for the teardown, and has the CM tell the peer.
    #[cold]
    pub(super) fn close(&mut self, reason: Error) {
        if matches!(self.phase, Phase::Closed(_)) {
            return;
        }
        (self.phase, self.must_stop) = (Phase::Closed(reason), true);
        self.queue.iter().for_each(Notifier::notify);
        self.cm.closed(reason, true);
    }
}

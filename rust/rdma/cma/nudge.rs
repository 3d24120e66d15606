// SPDX-License-Identifier: GPL-2.0

//! Makes a Soft-iWARP listener read the first messages of a connection.
//!
//! `siw_accept` sends its answer before it installs the socket's callback. What arrives in between stays
//! unread until more arrives, so a protocol whose client speaks first hangs. After our own accept, we read
//! the socket once. Another listener does not, and nothing shows when it is ready. So after connecting, we
//! send a few empty WRITEs at growing intervals, which its program never sees. They end when it speaks: if it
//! has closed its socket behind an answer, they would make its TCP drop the rest.

use super::id::Id;
use crate::runtime::{
    work::{Handler, Scheduler, Work},
    CauseResult, Scope,
};
use kernel::{sync::Arc, time::Delta};

const FIRST_DELAY_MS: i64 = 10;

/// The timer. The connection posts each nudge, since a handle to its queue here would keep the QP alive.
pub(super) struct Nudges {
    id: Arc<Id>,
    /// How many bytes the peer had sent at the end of the handshake.
    received: u64,
    left: usize,
    delay_ms: i64,
}

impl Nudges {
    /// Raises a `RDMA_CM_EVENT_USER` on `id` up to `count` times, until the result is dropped.
    pub(super) fn start(
        scope: &Arc<Scope>,
        id: Arc<Id>,
        received: u64,
        count: usize,
    ) -> CauseResult<Work> {
        let nudges = Self {
            id,
            received,
            left: count,
            delay_ms: FIRST_DELAY_MS,
        };
        let work = Work::with_scheduler(scope, |_| Ok(nudges))?;
        work.schedule_after(Delta::from_millis(FIRST_DELAY_MS));
        Ok(work)
    }
}

impl Handler for Nudges {
    fn run(&mut self, scheduler: &Scheduler) {
        if self.id.enter(|id| Ok(id.read_socket())) != Ok(self.received) {
            return;
        }
        self.id.raise_user_event();
        self.left -= 1;
        if self.left > 0 {
            self.delay_ms *= 4;
            scheduler.schedule_after(Delta::from_millis(self.delay_ms));
        }
    }
}

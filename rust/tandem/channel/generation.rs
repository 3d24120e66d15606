// SPDX-License-Identifier: GPL-2.0

//! One generation of a channel: its buffers and its state between two resets.
//!
//! A queue pair's lock is taken before the generation's lock. So a user unlocks the generation before
//! it sends.

use super::attachment::Attachment;
use crate::connection::session::Session;
use kernel::{
    prelude::*,
    static_lock_class,
    sync::{poll::PollCondVarBox, Arc},
};
use rdma::qp::QueuePair;
use rdma_support::{
    lock::{SpinLockBh, SpinLockBhGuard},
    new_spinlock_bh,
};
use tandem_protocol::{
    channel::{Pairing, BUFFER},
    flow::{Demand, Payload},
    wire::hello::Hello,
};

pub(super) type Protocol = tandem_protocol::channel::Channel<VVec<u8>>;
pub(super) type Guard<'a> = SpinLockBhGuard<'a, State>;
pub(super) type SharedQp = Arc<QueuePair<Session<Attachment>>>;

pub(super) struct State {
    pub(super) protocol: Protocol,
    pub(super) pairing: Pairing,
    /// The error that users get once the generation has ended.
    pub(super) ended: Option<Error>,
    /// The number of the newest [`Attachment`].
    pub(super) attachment: u64,
    /// The queue pair of that attachment's connection, while it is established.
    pub(super) qp: Option<SharedQp>,
    /// A frame is due, but the connection is out of credits or send slots. It sends the frame when it
    /// gets more, so users need not try.
    pub(super) backlogged: bool,

    pub(super) users: usize,
    /// How many of the users have written.
    pub(super) writers: usize,
    /// A message has been written since the last end mark.
    pub(super) mark_due: bool,
    pub(super) has_reader: bool,
    /// A write has dropped the lock in the middle of a message.
    pub(super) writing: bool,
    /// A read has dropped the lock in the middle of a message.
    pub(super) reading: bool,
    /// The length of the last write that found no room. `poll` waits for that much room.
    pub(super) wanted: usize,
}

#[pin_data]
pub(super) struct Generation {
    #[pin]
    pub(super) state: SpinLockBh<State>,
    pub(super) readable: PollCondVarBox,
    /// Also notified when the peer acknowledges messages.
    pub(super) writable: PollCondVarBox,
}

impl Generation {
    pub(super) fn new(pairing: Pairing) -> Result<Arc<Self>> {
        let state = State {
            protocol: Protocol::new(
                VVec::zeroed(BUFFER, GFP_KERNEL)?,
                VVec::zeroed(BUFFER, GFP_KERNEL)?,
            ),
            pairing,
            ended: None,
            attachment: 0,
            qp: None,
            backlogged: false,
            users: 0,
            writers: 0,
            mark_due: false,
            has_reader: false,
            writing: false,
            reading: false,
            wanted: 1,
        };
        let readable = PollCondVarBox::new(c"tandem::readable", static_lock_class!())?;
        let writable = PollCondVarBox::new(c"tandem::writable", static_lock_class!())?;
        let generation = pin_init!(Self { state <- new_spinlock_bh!(state, "tandem::Generation"), readable, writable });
        Arc::pin_init(generation, GFP_KERNEL)
    }

    /// Makes every user's calls fail with `error`.
    ///
    /// Returns the number of unacknowledged messages, and whether messages are lost while there is no
    /// user to get the error.
    pub(super) fn end(&self, error: Error) -> (u64, bool) {
        let mut state = self.state.lock();
        (state.ended, state.qp) = (Some(error), None);
        self.wake_all();
        let unacknowledged = state.protocol.outbox.unacknowledged();
        (
            unacknowledged,
            state.users == 0 && (unacknowledged != 0 || state.protocol.inbox.unread() != 0),
        )
    }

    /// Binds the generation to the sender of `hello`. Writers wait for this.
    pub(super) fn pair(&self, hello: &Hello) {
        self.state.lock().pairing.pair(hello);
        self.writable.notify_all();
    }

    pub(super) fn wake_all(&self) {
        self.readable.notify_all();
        self.writable.notify_all();
    }

    /// Drops the lock, and sends any frames that are due.
    #[inline(always)]
    pub(super) fn unlock_and_send(state: Guard<'_>) {
        if !state.backlogged && state.protocol.demand() == Demand::Ready {
            Self::kick(state);
        }
    }

    fn kick(state: Guard<'_>) {
        let qp = state.qp.clone();
        drop(state);
        if let Some(qp) = qp {
            // If the connection has ended, the next connection sends the frames.
            let _ = qp.send_with(Session::kick);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! One generation of a channel, and a connection's hold on it.
//!
//! A queue pair's lock is taken before the generation's, so a user lets go of the generation before it sends.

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

pub(crate) type Protocol = tandem_protocol::channel::Channel<VVec<u8>>;
pub(super) type Guard<'a> = SpinLockBhGuard<'a, State>;

pub(super) struct State {
    pub(super) protocol: Protocol,
    pub(super) pairing: Pairing,
    /// What users get once the generation is over.
    pub(super) ended: Option<Error>,
    /// The number of the attachment that is in charge.
    attachment: u64,
    qp: Option<Arc<QueuePair<Session>>>,
    /// The connection had to leave a frame unsent, and will come back for it.
    backlogged: bool,

    pub(super) users: usize,
    /// How many users have written, and whether a message has followed the last end mark.
    pub(super) writers: usize,
    pub(super) mark_due: bool,
    pub(super) has_reader: bool,
    /// A call is part of the way through a message, and has let go of the lock.
    pub(super) writing: bool,
    pub(super) reading: bool,
    /// The length of the write that last found no room, so that `poll` waits for that much.
    pub(super) wanted: usize,
}

#[pin_data]
pub(super) struct Generation {
    #[pin]
    pub(super) state: SpinLockBh<State>,
    pub(super) readable: PollCondVarBox,
    /// Also signals acknowledgements.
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

    /// Fails every user with `error`. It gives the number of unacknowledged messages, and whether any
    /// message is lost with no user there to hear of it.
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

    pub(super) fn wake_all(&self) {
        self.readable.notify_all();
        self.writable.notify_all();
    }

    /// Unlocks, and has the connection send whatever has become due.
    #[inline(always)]
    pub(super) fn unlock_and_send(state: Guard<'_>) {
        if !state.backlogged && state.protocol.demand() == Demand::Ready {
            Self::nudge(state);
        }
    }

    fn nudge(state: Guard<'_>) {
        let qp = state.qp.clone();
        drop(state);
        if let Some(qp) = qp {
            // If the connection has ended, the next one sends it.
            let _ = qp.send_with(Session::nudge);
        }
    }
}

/// A connection's access to a generation. It lapses when a later one is made, or the generation ends.
#[derive(Clone)]
pub(crate) struct Attachment {
    generation: Arc<Generation>,
    number: u64,
}

impl Attachment {
    pub(super) fn new(generation: Arc<Generation>) -> Self {
        let mut state = generation.state.lock();
        (state.attachment, state.qp) = (state.attachment + 1, None);
        let number = state.attachment;
        drop(state);
        Self { generation, number }
    }

    #[inline]
    fn lock(&self) -> Option<Guard<'_>> {
        let state = self.generation.state.lock();
        (state.attachment == self.number && state.ended.is_none()).then_some(state)
    }

    /// Lets the connection work on the channel, and wakes the users who can then go on.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Protocol) -> R) -> Option<R> {
        let state = &mut *self.lock()?;
        let (was_empty, progress) = (
            state.protocol.inbox.is_empty(),
            state.protocol.outbox.progress(),
        );
        let result = work(&mut state.protocol);
        state.backlogged = state.protocol.demand() == Demand::Ready;
        if was_empty && !state.protocol.inbox.is_empty() {
            self.generation.readable.notify_all();
        }
        if state.protocol.outbox.progress() != progress {
            self.generation.writable.notify_all();
        }
        Some(result)
    }

    /// Tells users where to send, once the connection is established, or that it is gone.
    pub(crate) fn set_queue_pair(&self, qp: Option<Arc<QueuePair<Session>>>) {
        if let Some(mut state) = self.lock() {
            state.qp = qp;
            Generation::unlock_and_send(state);
        }
    }

    /// How many of the channel's messages the peer has acknowledged.
    pub(crate) fn acknowledged(&self) -> u64 {
        self.generation.state.lock().protocol.outbox.acknowledged()
    }

    /// Fills in the channel's part of our hello.
    pub(crate) fn introduce(&self, hello: &mut Hello) {
        let pairing = self.generation.state.lock().pairing;
        (hello.incarnation, hello.resumes) = (pairing.incarnation(), pairing.resumes());
    }

    /// Ties the channel to the sender of `hello`, which lets writers start.
    pub(crate) fn pair(&self, hello: &Hello) {
        self.generation.state.lock().pairing.pair(hello);
        self.generation.writable.notify_all();
    }

    /// On a primary: pairs with the secondary, if its hello belongs to this channel.
    pub(crate) fn pair_with_reply(&self, hello: &Hello) -> bool {
        let belongs = self
            .lock()
            .is_some_and(|state| state.pairing.is_answered_by(hello));
        if belongs {
            self.pair(hello);
        }
        belongs
    }
}

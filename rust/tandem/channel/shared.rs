// SPDX-License-Identifier: GPL-2.0

//! An endpoint's end of a channel, which its connection and its users share.
//!
//! A queue pair's lock is taken before the channel's lock. So a user unlocks the channel before it
//! sends.

use super::workload::Attachment;
use crate::connection::{context::Context, session::Session};
use kernel::{prelude::*, static_lock_class, sync::Arc, time::Delta};
use rdma::{
    memory::Chunk,
    qp::{Message, QueuePair},
};
use rdma_support::{
    compat::{zeroed_vec, PollCondVarBox},
    lock::{SpinLockBh, SpinLockBhGuard},
    new_spinlock_bh, random,
};
use tandem_protocol::{
    channel::{Backlog, Buffers, Cause, Dropped, Pairing, BUFFER},
    flow::{Demand, Payload},
    stream::Memory,
};

pub(super) type Protocol = tandem_protocol::channel::Channel<Heap>;
pub(super) type Guard<'a> = SpinLockBhGuard<'a, State>;
pub(super) type SharedQp = Arc<QueuePair<Session<Attachment>>>;

pub(super) enum Heap {}

impl Memory for Heap {
    type Array<T> = VVec<T>;

    fn array<T: Clone>(len: usize, value: T) -> Option<VVec<T>> {
        VVec::from_elem(value, len, GFP_KERNEL).ok()
    }
}

impl Buffers for Heap {
    type Chunk = Chunk;
    type Frame = Message;

    /// The largest size that the page allocator does not treat as costly.
    const CHUNK: usize = 32 << 10;

    fn bytes(len: usize) -> Option<VVec<u8>> {
        zeroed_vec(len, GFP_KERNEL).ok()
    }

    fn chunks(len: usize) -> Option<VVec<Chunk>> {
        let mut chunks = VVec::with_capacity(len.div_ceil(Self::CHUNK), GFP_KERNEL).ok()?;
        for start in (0..len).step_by(Self::CHUNK) {
            let chunk = Chunk::new(Self::CHUNK.min(len - start), GFP_KERNEL).ok()?;
            chunks.push_within_capacity(chunk).ok()?;
        }
        Some(chunks)
    }
}

/// No task or poller waits for room or for an acknowledgement.
pub(super) const NOBODY: usize = usize::MAX;

/// What the channel remembers of its resets.
#[derive(Clone, Copy)]
pub(crate) struct History {
    /// One more than the number of resets.
    pub(crate) generation: u64,
    /// How many messages the last reset left unacknowledged.
    pub(crate) unacknowledged: u64,
}

pub(super) struct State {
    pub(super) protocol: Protocol,
    pub(super) pairing: Pairing,
    pub(super) history: History,
    /// A connection has been established since the last reset.
    pub(super) has_connected: bool,
    /// A reset lost messages while the channel had no user. The next open fails, to report that.
    pub(super) is_loss_unreported: bool,
    pub(super) is_removed: bool,

    /// The queue pair of the connection, while it is established.
    pub(super) qp: Option<SharedQp>,
    /// The connection has sent a goodbye, and has ended since.
    pub(super) has_left: bool,
    /// A frame is due, but the connection is out of credits or send slots. It sends the frame when it
    /// gets more, so users need not try.
    pub(super) is_backlogged: bool,

    /// A write has dropped the lock in the middle of a message.
    pub(super) is_writing: bool,
    /// An acknowledgement notifies `writable` only if it leaves room for a message of this length.
    pub(super) wake_at: usize,
}

impl State {
    /// Whether a message of `len` bytes can be accepted now. After a reset, the old queue pair may send
    /// from the outbox until it is destroyed, which happens before the next pairing.
    #[inline]
    pub(super) fn fits(&self, len: usize) -> bool {
        self.protocol.has_room(len) && self.pairing.is_paired()
    }

    /// Arranges for a notification when a message of `len` bytes fits. With 0, every acknowledgement
    /// notifies.
    pub(super) fn wake_at(&mut self, len: usize) {
        self.wake_at = self.wake_at.min(len);
    }
}

#[pin_data]
pub(crate) struct SharedChannel {
    #[pin]
    pub(super) state: SpinLockBh<State>,
    pub(super) readable: PollCondVarBox,
    /// Also notified when the peer acknowledges messages.
    pub(super) writable: PollCondVarBox,
    context: Arc<Context>,
    /// How long an exiting writer waits for the peer.
    pub(super) linger: Delta,
}

impl SharedChannel {
    #[inline(never)]
    pub(crate) fn new(context: Arc<Context>, linger: Delta) -> Result<Arc<Self>> {
        let state = State {
            protocol: Protocol::new(BUFFER, random::next_u64()).ok_or(ENOMEM)?,
            pairing: Pairing::new(random::next_u64()),
            history: History {
                generation: 1,
                unacknowledged: 0,
            },
            has_connected: false,
            is_loss_unreported: false,
            is_removed: false,
            qp: None,
            has_left: false,
            is_backlogged: false,
            is_writing: false,
            wake_at: NOBODY,
        };
        let channel = try_pin_init!(Self {
            state <- new_spinlock_bh!(state, "tandem::SharedChannel"),
            readable: PollCondVarBox::new(c"tandem::readable", static_lock_class!())?,
            writable: PollCondVarBox::new(c"tandem::writable", static_lock_class!())?,
            context,
            linger,
        });
        Arc::pin_init(channel, GFP_KERNEL)
    }

    /// Makes all calls fail with `ENODEV`, because the endpoint is being removed.
    pub(crate) fn remove(&self) {
        let mut state = self.state.lock();
        state.is_removed = true;
        state.protocol.reset();
        self.wake_all();
    }

    pub(crate) fn history(&self) -> History {
        self.state.lock().history
    }

    /// The messages that were accepted, and that the peer has not acknowledged.
    pub(crate) fn unsent(&self) -> Backlog {
        self.state.lock().protocol.unsent()
    }

    pub(crate) fn unread(&self) -> Backlog {
        self.state.lock().protocol.unread()
    }

    pub(crate) fn dropped(&self) -> Dropped {
        self.state.lock().protocol.dropped()
    }

    pub(super) fn wake_all(&self) {
        self.readable.notify_all();
        self.writable.notify_all();
    }

    /// Logs a transfer that has started to lose messages.
    #[inline(always)]
    pub(super) fn log_drop(&self, protocol: &mut Protocol) {
        if let Some((cause, bytes)) = protocol.take_drop() {
            self.log(cause, bytes);
        }
    }

    #[cold]
    fn log(&self, cause: Cause, bytes: u64) {
        let why = match cause {
            Cause::ReaderLeft => "the reader left before the end of a transfer",
            Cause::ReaderLeftMessage => "the reader left in the middle of a message",
            Cause::AskerLeft => "an answer came for a program that has left",
            Cause::PeerLeft => "the peer's reader left before the end of a transfer",
        };
        let log = &self.context.log;
        log.result(format_args!(
            "{why}; the rest is dropped ({bytes} bytes so far)"
        ));
    }

    /// Drops the lock after a call that may have changed what the reader gets next.
    pub(super) fn unlock_after_change(&self, mut state: Guard<'_>) {
        self.log_drop(&mut state.protocol);
        if state.protocol.peek().is_some() {
            self.readable.notify_all();
        }
        Self::unlock_and_send(state);
    }

    /// Drops the lock, and sends any frames that are due.
    #[inline(always)]
    pub(super) fn unlock_and_send(state: Guard<'_>) {
        if !state.is_backlogged && state.protocol.demand() == Demand::Ready {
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

// SPDX-License-Identifier: GPL-2.0

//! A connection's access to a generation of the channel.

use super::generation::{Generation, Guard, Protocol, SharedQp};
use kernel::sync::Arc;
use tandem_protocol::{
    flow::{Demand, Payload},
    wire::hello::Hello,
};

/// It stops working when a newer attachment is made, or when the generation ends.
#[derive(Clone)]
pub(super) struct Attachment {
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

    /// Calls `work` under the generation's lock, and then wakes the users that it has unblocked.
    /// Returns `None` if the attachment has stopped working.
    #[inline]
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut Protocol) -> R) -> Option<R> {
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

    /// Sets the queue pair on which users send, and sends what they have already written. It takes the
    /// queue pair's lock.
    pub(super) fn set_queue_pair(&self, qp: Option<SharedQp>) {
        if let Some(mut state) = self.lock() {
            state.qp = qp;
            Generation::unlock_and_send(state);
        }
    }

    /// How many of the channel's messages the peer has acknowledged.
    pub(super) fn acknowledged(&self) -> u64 {
        self.generation.state.lock().protocol.outbox.acknowledged()
    }

    /// Fills in the channel's part of our hello.
    pub(super) fn fill_hello(&self, hello: &mut Hello) {
        let pairing = self.generation.state.lock().pairing;
        (hello.incarnation, hello.resumes) = (pairing.incarnation(), pairing.resumes());
    }

    /// On a primary: pairs with the secondary if its `hello` belongs to this generation, and returns
    /// whether it does.
    pub(super) fn pair_with_reply(&self, hello: &Hello) -> bool {
        let belongs = self
            .lock()
            .is_some_and(|state| state.pairing.is_answered_by(hello));
        if belongs {
            self.generation.pair(hello);
        }
        belongs
    }
}

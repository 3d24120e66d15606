// SPDX-License-Identifier: GPL-2.0

//! Passes the result of a look-up from the core's callback to the query that is waiting for it.

use super::{ip::NextHop, Record};
use kernel::{
    prelude::*,
    sync::{Arc, CondVar},
};
use rdma_address::Gid;
use rdma_support::{lock::SpinLockBh, new_shared};

/// The result of one step of resolution.
pub(super) enum Answer {
    /// From the IP stack: our source address and the next hop.
    Neighbour(Result<(Gid, NextHop)>),
    /// From the subnet administrator.
    Record(Result<Record>),
    /// The device was removed, or its client unregistered.
    Revoked,
}

struct State {
    answer: Option<Answer>,
    /// The user's callback, or `None` once the mailbox is closed.
    notify: Option<KBox<dyn Fn() + Send>>,
}

/// Holds at most one [`Answer`]. It can outlive its query, because SA queries are never cancelled.
#[pin_data]
pub(super) struct Mailbox {
    #[pin]
    state: SpinLockBh<State>,
    #[pin]
    delivered: CondVar,
}

impl Mailbox {
    pub(super) fn new(notify: KBox<dyn Fn() + Send>) -> Result<Arc<Self>> {
        let state = State {
            answer: None,
            notify: Some(notify),
        };
        let mailbox = pin_init!(Self {
            state <- new_shared!(SpinLockBh(state), "rdma::PathQuery"),
            delivered <- new_shared!(CondVar(), "rdma::PathQuery::delivered"),
        });
        Arc::pin_init(mailbox, GFP_KERNEL)
    }

    /// Stores `answer` and calls the user's callback, unless the mailbox is closed.
    pub(super) fn deliver(&self, answer: Answer) {
        let state = &mut *self.state.lock();
        if let Some(notify) = &state.notify {
            state.answer = Some(answer);
            notify();
            self.delivered.notify_all();
        }
    }

    pub(super) fn take(&self) -> Option<Answer> {
        self.state.lock().answer.take()
    }

    /// Sleeps until there is an answer. It can return early.
    pub(super) fn wait(&self) {
        let mut state = self.state.lock();
        if state.answer.is_none() {
            self.delivered.wait(&mut state);
        }
    }

    /// Drops the user's callback, so that no code of the user's module runs from now on.
    pub(super) fn close(&self) {
        // The callback's destructor may sleep, so it runs outside the lock.
        let notify = self.state.lock().notify.take();
        drop(notify);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The queue of objects that have work for a scope's worker, so that idle objects cost it nothing.

use super::Scope;
use kernel::{
    list::{
        impl_list_arc_safe, impl_list_item, AtomicTracker, List, ListArc, ListLinks, TryNewListArc,
    },
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// Stands for one object in the queue. It is allocated with the object, so that queueing cannot fail,
/// and it refers to the object only by number, so that it can outlive the object's module.
#[pin_data]
pub(super) struct Ticket {
    pub(super) serial: u64,
    #[pin]
    links: ListLinks,
    #[pin]
    is_queued: AtomicTracker,
}

impl_list_arc_safe! {
    impl ListArcSafe<0> for Ticket { tracked_by is_queued: AtomicTracker; }
}

impl_list_item! {
    impl ListItem<0> for Ticket { using ListLinks { self.links }; }
}

#[derive(Default)]
struct Queues {
    /// Set at revocation, after which no worker would empty the lists.
    is_closed: bool,
    notified: List<Ticket>,
    /// Empty between runs of the worker.
    to_serve: List<Ticket>,
}

/// A ticket enters and leaves a queue only under the lock. So a notifier that finds its ticket queued
/// knows that the worker has yet to look at the object, and will see what the notifier wrote before.
#[pin_data]
pub(super) struct Pending {
    #[pin]
    queues: SpinLockIrq<Queues>,
}

impl Pending {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { queues <- new_spinlock_irq!(Queues::default(), "rdma::Scope::pending") })
    }

    pub(super) fn close(&self) {
        let closed = Queues {
            is_closed: true,
            ..Default::default()
        };
        let tickets = core::mem::replace(&mut *self.queues.lock(), closed);
        // Frees them with interrupts on.
        drop(tickets);
    }

    pub(super) fn take_notified(&self) -> Option<Arc<Ticket>> {
        let mut queues = self.queues.lock();
        queues.notified.pop_front().map(ListArc::into_arc)
    }

    /// Does nothing if the ticket has been notified again, since the worker then meets it again.
    pub(super) fn serve_later(&self, ticket: Arc<Ticket>) {
        let mut queues = self.queues.lock();
        if let Some(ticket) = ListArc::try_from_arc_or_drop(ticket) {
            queues.to_serve.push_back(ticket);
        }
    }

    pub(super) fn take_to_serve(&self) -> Option<Arc<Ticket>> {
        let mut queues = self.queues.lock();
        queues.to_serve.pop_front().map(ListArc::into_arc)
    }
}

impl Scope {
    pub(super) fn notify(&self, ticket: &Arc<Ticket>) {
        let mut queues = self.pending.queues.lock();
        if queues.is_closed {
            return;
        }
        if let Some(ticket) = ListArc::try_from_arc_borrow(ticket.as_arc_borrow()) {
            queues.notified.push_back(ticket);
        }
        drop(queues);
        self.waker.wake();
    }
}

/// Asks a scope's worker to look at one object. It does not keep the object owned.
#[derive(Clone)]
pub(crate) struct Notifier {
    ticket: Arc<Ticket>,
    scope: Arc<Scope>,
}

impl Notifier {
    pub(super) fn new(scope: Arc<Scope>, serial: u64) -> Result<Self> {
        let ticket = pin_init!(Ticket {
            serial,
            links <- ListLinks::new(),
            is_queued <- AtomicTracker::new(),
        });
        Ok(Self {
            ticket: Arc::pin_init(ticket, GFP_KERNEL)?,
            scope,
        })
    }

    /// Has the worker call the object's `serve` if it is owned, or release it if it is abandoned.
    /// It works in any context, and does nothing once the object has been released.
    pub(crate) fn notify(&self) {
        self.scope.notify(&self.ticket);
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }
}

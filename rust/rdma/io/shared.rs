// SPDX-License-Identifier: GPL-2.0

//! What a queue's handler, its poller, its teardown and its messages share.
//!
//! The table has a mutex, because `rdma_rw` sleeps. It is never held during a call of the handler, so the
//! teardown does not wait for one. The inbox has a spin lock, which is taken inside the mutex.

use super::{
    inbox::{Arrival, Inbox, Phase},
    receive::ReceiveBuffers,
    table::{Table, TableMemory},
    Config, Received,
};
use crate::{
    memory::ProtectionDomain,
    queue::{Consumer, Parts},
    runtime::{
        work::{Scheduler, Work},
        Cause, CauseResult, Error,
    },
};
use core::mem::{replace, swap, take};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma_support::compat::{new_spinlock_irq, SpinLockIrq};
use rdma_sys as sys;

/// The next thing to tell the handler.
pub(super) enum Event {
    Ready,
    Received(Received),
    /// A request's index, and whether it succeeded.
    Ended(u16, bool),
    Mail,
    Room,
}

#[pin_data]
pub(super) struct Shared {
    #[pin]
    pub(super) inbox: SpinLockIrq<Inbox>,
    /// `None` before the QP exists, and after the handler's last call.
    #[pin]
    table: Mutex<Option<Table>>,
    pub(super) buffers: ReceiveBuffers,
    pub(super) scheduler: Scheduler,
}

impl Shared {
    pub(super) fn new(config: &Config, scheduler: Scheduler) -> CauseResult<Arc<Self>> {
        let (inbox, buffers) = (Inbox::new(config)?, ReceiveBuffers::new(config)?);
        let this = pin_init!(Self {
            inbox <- new_spinlock_irq!(inbox, "rdma::io::inbox"),
            table <- new_mutex!(None, "rdma::io::table"),
            buffers,
            scheduler,
        });
        Ok(Arc::pin_init(this, GFP_KERNEL)?)
    }

    /// Changes the inbox, and makes sure that the handler will look at it. It works in any context.
    #[inline]
    pub(super) fn update(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        change(&mut inbox);
        let is_served = matches!(inbox.phase, Phase::Open);
        if is_served && !replace(&mut inbox.is_scheduled, true) {
            drop(inbox);
            self.scheduler.schedule();
        }
    }

    /// Calls `run` with the table. It sleeps.
    #[inline]
    pub(super) fn with_table<R>(
        &self,
        run: impl FnOnce(&mut Table) -> CauseResult<R>,
    ) -> CauseResult<R> {
        run((*self.table.lock()).as_mut().ok_or(Cause::Revoked)?)
    }

    /// Posts the receives of a new queue.
    pub(super) fn start(&self) -> CauseResult {
        self.with_table(|table| {
            swap(&mut self.inbox.lock().spent, &mut table.receives().spent);
            table.post(&self.buffers)
        })
    }

    /// Posts what is staged or spent.
    pub(super) fn post(&self) {
        if let Some(table) = &mut *self.table.lock() {
            self.post_from(table);
        }
    }

    #[inline]
    fn post_from(&self, table: &mut Table) {
        // After a failure the table's list may not be empty. The queue is closed then.
        if table.receives().spent.is_empty() {
            swap(&mut self.inbox.lock().spent, &mut table.receives().spent);
        }
        if let Err(cause) = table.post(&self.buffers) {
            self.inbox.lock().close(cause.during(phrase!("posting")));
        }
    }

    #[inline]
    fn retire(&self, table: &mut Table, reads: usize, sends: usize) {
        if let Err(cause) = table.retire(reads, sends) {
            (self.inbox.lock()).close(cause.during(phrase!("ending a request")));
        }
    }

    #[inline]
    fn take_message(this: &Arc<Self>, table: &mut Table, arrival: Arrival) -> Option<Event> {
        if let Some(key) = arrival.invalidated {
            table.invalidated(key);
        }
        // SAFETY: Arrivals are taken in order, under the table's lock.
        unsafe { table.receives().take(this, arrival) }.map(Event::Received)
    }

    /// The next event of a queue that is open. Before it returns `None`, it posts, and lets later events
    /// wake the handler.
    pub(super) fn next_event(this: &Arc<Self>) -> Option<Event> {
        let mut table = this.table.lock();
        let table = (*table).as_mut()?;
        loop {
            let mut inbox = this.inbox.lock();
            if !matches!(inbox.phase, Phase::Open) {
                return None;
            }
            if take(&mut inbox.must_announce) {
                return Some(Event::Ready);
            }
            if let Some((index, has_succeeded)) = table.next_ended() {
                return Some(Event::Ended(index, has_succeeded));
            }
            let (reads, sends) = (take(&mut inbox.reads), take(&mut inbox.sends));
            if reads + sends != 0 {
                drop(inbox);
                this.retire(table, reads, sends);
            } else if table.take_room() {
                return Some(Event::Room);
            } else if take(&mut inbox.has_mail) {
                return Some(Event::Mail);
            } else if let Some(arrival) = inbox.arrivals.pop() {
                drop(inbox);
                if let Some(event) = Self::take_message(this, table, arrival) {
                    return Some(event);
                }
            } else if table.has_staged() || !inbox.spent.is_empty() {
                drop(inbox);
                this.post_from(table);
            } else {
                inbox.is_scheduled = false;
                return None;
            }
        }
    }

    /// The next event that is left after the teardown, other than mail. Messages are delivered only if the
    /// queue has been open.
    pub(super) fn next_last_event(this: &Arc<Self>, is_announced: bool) -> Option<Event> {
        let mut table = this.table.lock();
        let table = (*table).as_mut()?;
        let mut inbox = this.inbox.lock();
        if take(&mut inbox.must_announce) {
            return Some(Event::Ready);
        }
        let arrival = inbox.arrivals.pop().filter(|_| is_announced);
        drop(inbox);
        // Messages first: one may be the answer to a request whose exposure has ended with the queue.
        let message = arrival.and_then(|arrival| Self::take_message(this, table, arrival));
        message.or_else(|| (table.next_ended()).map(|(index, is_ok)| Event::Ended(index, is_ok)))
    }

    /// Whether the queue pair was ever created.
    pub(super) fn has_table(&self) -> bool {
        self.table.lock().is_some()
    }

    /// Frees the released table now. `self` can be dropped where freeing its memory could not.
    pub(super) fn drop_table(&self) {
        *self.table.lock() = None;
    }
}

/// The queue's consumer. It only counts completions into the inbox, and takes the table through the
/// teardown.
pub(crate) struct Completions {
    shared: Arc<Shared>,
    /// Runs the handler. Dropping it, after the teardown, makes the handler's last calls.
    _work: Work,
}

impl Completions {
    /// # Safety
    ///
    /// `parts` describes a QP that was created in `pd` for `memory`. The result becomes its consumer.
    pub(super) unsafe fn new(
        shared: Arc<Shared>,
        work: Work,
        parts: Parts,
        pd: &ProtectionDomain,
        memory: KBox<TableMemory>,
    ) -> CauseResult<Self> {
        // SAFETY: The teardown calls `stop_posting` before the QP goes, and then `leak` or `drop`. After a
        // failure, nothing has been posted. `shared` holds the table and the buffers.
        let table = unsafe {
            let mut table = Table::new(&parts, pd, memory);
            if let Err(cause) = table.prepare(&parts, pd.local_key(), &shared.buffers) {
                table.release(&shared.buffers);
                return Err(cause);
            }
            table
        };
        *shared.table.lock() = Some(table);
        shared.inbox.lock().queue = Some(parts.notifier);
        Ok(Self {
            shared,
            _work: work,
        })
    }

    fn with_table<R: Default>(&self, run: impl FnOnce(&mut Table) -> R) -> R {
        (*self.shared.table.lock())
            .as_mut()
            .map(run)
            .unwrap_or_default()
    }
}

// SAFETY: The table counts its work requests against the QP's sizes, and posts none after `stop`. It keeps
// its buffers until `release`, and reports no request as ended while the adapter can reach its pages.
// After `leak`, no request that is in use ends, and `shared` keeps the receive buffers for ever.
// `must_stop` is set only on the transition to `Phase::Closed`.
unsafe impl Consumer for Completions {
    const STOP_DESTROYS: bool = true;

    fn send_completed(&mut self) {
        self.shared.update(|inbox| inbox.sends += 1);
    }

    fn read_completed(&mut self) {
        self.shared.update(|inbox| inbox.reads += 1);
    }

    fn receive_completed(&mut self, wc: &sys::ib_wc) {
        let has_key = wc.wc_flags as sys::ib_wc_flags & sys::IB_WC_WITH_INVALIDATE != 0;
        let arrival = Arrival {
            // A WRITE with immediate data takes a receive, and leaves its buffer untouched.
            len: if wc.opcode == sys::IB_WC_RECV {
                wc.byte_len
            } else {
                0
            },
            invalidated: has_key.then_some(wc.ex.bindgen_union_field),
        };
        self.shared.update(|inbox| {
            // There is room for every receive.
            let _ = inbox.arrivals.push(arrival);
            if let Phase::Connecting = inbox.phase {
                inbox.cm.received_early();
            }
        });
    }

    fn close(&mut self, reason: Error) {
        self.shared.inbox.lock().close(reason);
    }

    fn take_stop_request(&mut self) -> bool {
        take(&mut self.shared.inbox.lock().must_stop)
    }

    fn stop_posting(&mut self) -> bool {
        self.close(Cause::Disconnected.during(phrase!("dropping the queue")));
        self.with_table(|table| {
            // Requests that have completed must not be reported as failed.
            let mut inbox = self.shared.inbox.lock();
            let (reads, sends) = (take(&mut inbox.reads), take(&mut inbox.sends));
            drop(inbox);
            self.shared.retire(table, reads, sends);
            table.stop()
        })
    }

    unsafe fn end_transfers(&mut self) {
        // SAFETY: By this function's requirements, and `stop_posting` comes first.
        self.with_table(|table| unsafe { table.end_transfers() });
    }

    fn leak(&mut self) {
        self.with_table(Table::leak);
        core::mem::forget(self.shared.clone());
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: The queue drops its consumer after the QP is destroyed, or else after `leak`, when this
        // does nothing.
        self.with_table(|table| unsafe { table.release(&self.shared.buffers) });
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The work item that calls a queue's handler, and keeps the pages of its requests.

use super::{
    shared::{Event, Shared},
    Config, Context, Handler, Mailbox,
};
use crate::runtime::{
    without_io,
    work::{self, Scheduler},
    Cause, CauseResult, Error,
};
use kernel::{
    prelude::*,
    time::{Delta, Instant, Monotonic},
};

/// After this many calls, the requests are posted and other work gets the CPU.
const BUDGET: usize = 64;

/// What a [`Context`] lends to the handler.
///
/// # Invariants
///
/// `owners` has the tag and the pages of each request of the table that has started and not ended. They
/// are not borrowed, and if their request never ends they are never dropped.
pub(super) struct State<H: Handler> {
    pub(super) mailbox: Mailbox<H::Mail>,
    pub(super) owners: KVVec<Option<(H::Tag, H::Pages)>>,
    /// When the timer was set, and for how long.
    pub(super) timer: Option<(Instant<Monotonic>, Delta)>,
    /// Whether the connection allows us RDMA READs.
    pub(super) may_read: bool,
    pub(super) is_open: bool,
}

pub(super) struct Runner<H: Handler> {
    handler: H,
    state: State<H>,
    is_announced: bool,
}

impl<H: Handler> Runner<H> {
    pub(super) fn new(handler: H, mailbox: Mailbox<H::Mail>, config: &Config) -> CauseResult<Self> {
        let mut owners = KVVec::with_capacity(config.requests, GFP_KERNEL)?;
        for _ in 0..config.requests {
            owners.push(None, GFP_KERNEL)?;
        }
        // INVARIANT: No request has started.
        let state = State {
            mailbox,
            owners,
            timer: None,
            may_read: false,
            is_open: true,
        };
        Ok(Self {
            handler,
            state,
            is_announced: false,
        })
    }

    #[inline]
    fn deliver(&mut self, event: Event) {
        let (handler, mut io) = (&mut self.handler, Context(&mut self.state));
        match event {
            Event::Ready => {
                self.is_announced = true;
                let may_read = io.0.mailbox.shared().inbox.lock().may_read;
                io.0.may_read = may_read;
                handler.ready(&mut io);
            }
            Event::Received(message) => handler.received(&mut io, message),
            Event::Ended(index, has_succeeded) => {
                if let Some((tag, pages)) = io.0.owners[usize::from(index)].take() {
                    let result = if has_succeeded {
                        Ok(())
                    } else {
                        Err(io.0.reason())
                    };
                    handler.completed(&mut io, tag, pages, result);
                }
            }
            Event::Mail => {
                if let Some(mail) = io.0.mailbox.take() {
                    handler.mail(&mut io, mail);
                }
            }
            Event::Room => handler.has_room(&mut io),
        }
    }

    /// Whether the timer is due. If it is set and not due, it stays armed.
    fn timer_has_expired(&mut self, scheduler: &Scheduler) -> bool {
        let Some((start, delay)) = self.state.timer else {
            return false;
        };
        let left = delay - start.elapsed();
        if left > Delta::ZERO {
            scheduler.schedule_after(left);
            return false;
        }
        self.state.timer = None;
        self.state.mailbox.shared().inbox.lock().status().is_ok()
    }

    fn serve(&mut self, scheduler: &Scheduler) {
        for _ in 0..BUDGET {
            if let Some(event) = Shared::next_event(self.state.mailbox.shared()) {
                self.deliver(event);
            } else if self.timer_has_expired(scheduler) {
                // After the events, which may be what the timer is waiting for.
                self.handler.expired(&mut Context(&mut self.state));
            } else {
                return;
            }
        }
        self.state.mailbox.shared().post();
        scheduler.schedule();
    }

    fn finish(&mut self) {
        let (mailbox, reason) = (self.state.mailbox.clone(), self.state.reason());
        mailbox.refuse(reason);
        self.state.is_open = false;
        while let Some(event) = Shared::next_last_event(mailbox.shared(), self.is_announced) {
            self.deliver(event);
        }
        while let Some(mail) = mailbox.take() {
            self.handler.mail(&mut Context(&mut self.state), mail);
        }
        self.handler.closed(reason);
    }
}

impl<H: Handler> State<H> {
    /// Why the queue is out of service.
    #[cold]
    pub(super) fn reason(&self) -> Error {
        let status = self.mailbox.shared().inbox.lock().status();
        (status.err()).unwrap_or(Cause::Disconnected.during(phrase!("using the queue")))
    }
}

impl<H: Handler> work::Handler for Runner<H> {
    fn run(&mut self, scheduler: &Scheduler) {
        without_io(|| self.serve(scheduler));
    }
}

/// The queue's consumer owns the work item, and a revocation releases work items after queue pairs. So
/// this comes after the teardown.
impl<H: Handler> Drop for Runner<H> {
    fn drop(&mut self) {
        if self.state.mailbox.shared().has_table() {
            without_io(|| self.finish());
            self.state.mailbox.shared().drop_table();
        }
        // INVARIANT: What is left belongs to requests that the table has leaked.
        for (_tag, pages) in self.state.owners.iter_mut().filter_map(Option::take) {
            core::mem::forget(pages);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

mod buffer;

pub use buffer::{CqBuffer, MAX_MOVED, SWEEP_BATCH};

use crate::bus::Bus;
use crate::completion::Completion;
use crate::error::{Error, Result};
use crate::limits::MAX_CQS;
use crate::owner::Owner;
use crate::ring::IdQueue;
use crate::table::Table;
use core::mem::take;

const NO_SUCH_CQ: Error = Error::Invalid("no such CQ");

/// Which completions trigger the consumer's handler. Triggering it disarms the CQ.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    /// No completion.
    Disarmed,
    /// A failed completion, or a receive for which the sender asked for a solicited event.
    Solicited,
    /// Any completion.
    Next,
}

/// A completion queue.
pub struct Cq<B: Bus> {
    /// `None` once upcalls are disabled.
    handle: Option<B::CqHandle>,
    entries: CqBuffer<B>,
    arming: Arming,
    overrun: bool,
    completion_pending: bool,
    overrun_pending: bool,
}

impl<B: Bus> Cq<B> {
    /// An empty CQ that is not armed.
    pub fn new(handle: B::CqHandle, entries: CqBuffer<B>) -> Self {
        Self {
            handle: Some(handle),
            entries,
            arming: Arming::Disarmed,
            overrun: false,
            completion_pending: false,
            overrun_pending: false,
        }
    }
}

/// The handlers to call for one CQ.
pub struct CqUpcall<B: Bus> {
    /// The CQ.
    pub handle: B::CqHandle,
    /// Call the completion handler.
    pub completion: bool,
    /// Call the event handler, for a CQ overrun.
    pub overrun: bool,
}

/// An adapter's completion queues.
pub struct Cqs<B: Bus> {
    table: Table<B, Cq<B>, MAX_CQS>,
    to_notify: IdQueue<B, MAX_CQS>,
}

impl<B: Bus> Cqs<B> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            table: Table::new()?,
            to_notify: IdQueue::new()?,
        })
    }

    /// Returns the CQ's ID, or the CQ itself if `owner` has its share.
    pub fn add(&mut self, owner: Owner, cq: B::Box<Cq<B>>) -> Result<u32, B::Box<Cq<B>>> {
        self.table.insert(owner, cq)
    }

    /// Whether `cq` needs a new buffer to have room for `entries`. Fails if it holds more.
    pub fn must_grow(&self, cq: u32, entries: u32) -> Result<bool> {
        let cq = self.table.get(cq).ok_or(NO_SUCH_CQ)?;
        cq.entries.must_grow(entries as usize)
    }

    /// Moves `cq` to `buffer` if that is larger, and returns the CQ's size. The caller frees what is
    /// left in `buffer`.
    pub fn resize(&mut self, cq: u32, buffer: &mut CqBuffer<B>) -> Result<usize> {
        let cq = self.table.get_mut(cq).ok_or(NO_SUCH_CQ)?;
        cq.entries.resize(buffer)
    }

    /// Stops all upcalls for `cq`. It can still be polled.
    pub fn disable_upcalls(&mut self, cq: u32) {
        if let Some(cq) = self.table.get_mut(cq) {
            cq.handle = None;
        }
    }

    /// Takes a CQ out of the table, for the caller to free.
    pub fn remove(&mut self, cq: u32) -> Option<B::Box<Cq<B>>> {
        self.table.remove(cq).inspect(|_| self.to_notify.remove(cq))
    }

    /// Arms `cq`, and returns whether it already holds completions.
    pub fn arm(&mut self, cq: u32, arming: Arming) -> Result<bool> {
        let cq = self.table.get_mut(cq).ok_or(NO_SUCH_CQ)?;
        cq.arming = cq.arming.max(arming);
        Ok(!cq.entries.is_empty())
    }

    /// Returns false if the queue has overrun, now or earlier.
    pub(crate) fn push(&mut self, id: u32, completion: Completion) -> bool {
        let Some(cq) = self.table.get_mut(id).filter(|cq| !cq.overrun) else {
            return false;
        };
        let needed = match completion.result {
            Ok(success) if !success.solicited => Arming::Next,
            _ => Arming::Solicited,
        };
        if cq.entries.push(completion).is_err() {
            (cq.overrun, cq.overrun_pending) = (true, true);
            self.to_notify.add(id);
        } else if cq.arming >= needed {
            (cq.arming, cq.completion_pending) = (Arming::Disarmed, true);
            self.to_notify.add(id);
        }
        !cq.overrun
    }

    pub(crate) fn pop(&mut self, cq: u32) -> Option<Completion> {
        self.table.get_mut(cq)?.entries.pop()
    }

    pub(crate) fn is_sweeping(&self, cq: u32) -> bool {
        self.table
            .get(cq)
            .is_some_and(|cq| cq.entries.is_sweeping())
    }

    /// Does one step of removing the completions for which `keep` returns false. Returns false if
    /// there is no such CQ.
    pub(crate) fn sweep(&mut self, cq: u32, keep: impl FnMut(&Completion) -> bool) -> bool {
        self.table
            .get_mut(cq)
            .map(|cq| cq.entries.sweep(keep))
            .is_some()
    }

    pub(crate) fn has_upcalls(&self) -> bool {
        !self.to_notify.is_empty()
    }

    pub(crate) fn next_upcall(&mut self) -> Option<CqUpcall<B>> {
        loop {
            let cq = self.table.get_mut(self.to_notify.pop()?)?;
            if let Some(handle) = cq.handle {
                return Some(CqUpcall {
                    handle,
                    completion: take(&mut cq.completion_pending),
                    overrun: take(&mut cq.overrun_pending),
                });
            }
        }
    }
}

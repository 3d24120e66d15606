// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::limits::{Limits, MAX_CQS};
use super::ring::{Agenda, Ring};
use super::table::Table;
use super::work::Completion;
use crate::edge::CqHandle;
use core::mem::take;
use kernel::prelude::*;

/// Which completion calls the consumer's handler, once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arming {
    Disarmed,
    Solicited,
    Next,
}

pub(crate) struct Cq {
    /// Gone once the consumer must no longer be called.
    handle: Option<CqHandle>,
    entries: Ring<Completion>,
    arming: Arming,
    overrun: bool,
    report_completion: bool,
    report_overrun: bool,
}

impl Cq {
    pub(crate) fn new(handle: CqHandle, entries: u32, limits: &Limits) -> Result<Self> {
        if !(1..=limits.completions).contains(&entries) {
            return Err(EINVAL);
        }
        Ok(Self {
            handle: Some(handle),
            entries: Ring::new(entries as usize)?,
            arming: Arming::Disarmed,
            overrun: false,
            report_completion: false,
            report_overrun: false,
        })
    }
}

/// What to tell a completion queue's consumer.
pub(crate) struct CqReport {
    pub(crate) handle: CqHandle,
    pub(crate) completion: bool,
    pub(crate) overrun: bool,
}

/// An adapter's completion queues.
pub(crate) struct Cqs {
    table: Table<Cq, MAX_CQS>,
    to_report: Agenda,
}

impl Cqs {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            table: Table::new()?,
            to_report: Agenda::new(MAX_CQS)?,
        })
    }

    pub(crate) fn add(&mut self, cq: KBox<Cq>) -> Result<u32, KBox<Cq>> {
        self.table.insert(cq)
    }

    /// Ends all reports from `cq`, which can still be polled.
    pub(crate) fn silence(&mut self, cq: u32) {
        if let Some(cq) = self.table.get_mut(cq) {
            cq.handle = None;
        }
    }

    pub(crate) fn remove(&mut self, cq: u32) -> Option<KBox<Cq>> {
        self.to_report.remove(cq);
        self.table.remove(cq)
    }

    /// Returns whether completions are already waiting.
    pub(crate) fn arm(&mut self, cq: u32, arming: Arming) -> Result<bool> {
        let cq = self.table.get_mut(cq).ok_or(EINVAL)?;
        cq.arming = cq.arming.max(arming);
        Ok(!cq.entries.is_empty())
    }

    /// Returns false if the queue has overrun, now or earlier.
    pub(super) fn push(&mut self, id: u32, completion: Completion) -> bool {
        let Some(cq) = self.table.get_mut(id).filter(|cq| !cq.overrun) else {
            return false;
        };
        let needed = match completion.outcome {
            Ok(success) if !success.solicited => Arming::Next,
            _ => Arming::Solicited,
        };
        if cq.entries.push(completion).is_err() {
            (cq.overrun, cq.report_overrun) = (true, true);
            self.to_report.add(id);
        } else if cq.arming >= needed {
            (cq.arming, cq.report_completion) = (Arming::Disarmed, true);
            self.to_report.add(id);
        }
        !cq.overrun
    }

    pub(super) fn pop(&mut self, cq: u32) -> Option<Completion> {
        self.table.get_mut(cq)?.entries.pop()
    }

    /// Discards the completions of a QP that is reset or destroyed.
    pub(super) fn purge(&mut self, cq: u32, qp: u32) {
        if let Some(cq) = self.table.get_mut(cq) {
            cq.entries.retain(|completion| completion.qp != qp);
        }
    }

    pub(super) fn has_reports(&self) -> bool {
        !self.to_report.is_empty()
    }

    pub(super) fn next_report(&mut self) -> Option<CqReport> {
        loop {
            let cq = self.table.get_mut(self.to_report.pop()?)?;
            if let Some(handle) = cq.handle {
                return Some(CqReport {
                    handle,
                    completion: take(&mut cq.report_completion),
                    overrun: take(&mut cq.report_overrun),
                });
            }
        }
    }
}

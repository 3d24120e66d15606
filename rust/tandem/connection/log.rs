// SPDX-License-Identifier: GPL-2.0

//! An endpoint's lines in dmesg. Peers can cause any of them, so all are rate-limited.

use crate::fabric::fault::Fault;
use core::fmt::Display;
use kernel::{prelude::*, str::CString};
use rdma_support::ratelimit::RateLimit;

#[pin_data]
pub(crate) struct Log {
    pub(crate) name: CString,
    /// Steps and results have separate limits, so that a flood of steps hides no result.
    #[pin]
    steps: RateLimit,
    #[pin]
    results: RateLimit,
}

impl Log {
    pub(super) fn new(name: CString) -> impl PinInit<Self> {
        pin_init!(Self {
            name,
            steps <- RateLimit::new(c"ib_tandem steps", 50),
            results <- RateLimit::new(c"ib_tandem results", 20),
        })
    }

    /// Logs a step of setting up or closing a connection.
    pub(crate) fn step(&self, line: impl Display) {
        if self.steps.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    /// Logs the settings, a pass or a migration.
    pub(crate) fn result(&self, line: impl Display) {
        if self.results.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    pub(crate) fn fault(&self, prefix: &str, fault: &Fault) {
        if self.results.allows() {
            pr_warn!(
                "{}: {}{}: {}\n",
                &*self.name,
                prefix,
                fault.code.word(),
                fault.text.as_str()
            );
        }
    }
}

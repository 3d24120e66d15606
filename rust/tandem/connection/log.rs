// SPDX-License-Identifier: GPL-2.0

//! An endpoint's lines in dmesg. Peers can cause any of them, so all are rate-limited.

use crate::fabric::fault::Fault;
use core::fmt::Display;
use kernel::{prelude::*, str::CString, sync::Arc};
use rdma_support::ratelimit::RateLimit;

/// Steps and results have separate limits, so that a flood of steps hides no result.
#[pin_data]
pub(crate) struct Limits {
    #[pin]
    steps: RateLimit,
    #[pin]
    results: RateLimit,
}

impl Limits {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let limits = pin_init!(Self {
            steps <- RateLimit::new(c"ib_tandem steps", 50),
            results <- RateLimit::new(c"ib_tandem results", 20),
        });
        Arc::pin_init(limits, GFP_KERNEL)
    }
}

pub(crate) struct Log {
    pub(crate) name: CString,
    pub(crate) limits: Arc<Limits>,
}

impl Log {
    /// Logs a step of setting up or closing a connection.
    pub(crate) fn step(&self, line: impl Display) {
        if self.limits.steps.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    /// Logs the settings, a pass or a migration.
    pub(crate) fn result(&self, line: impl Display) {
        if self.limits.results.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    /// Logs a result of several lines, which count as one. `lines` passes each to its argument.
    pub(crate) fn results(&self, lines: impl FnOnce(&dyn Fn(&dyn Display))) {
        if self.limits.results.allows() {
            lines(&|line| pr_info!("{}: {}\n", &*self.name, format_args!("{line}")));
        }
    }

    pub(crate) fn fault(&self, prefix: &str, fault: &Fault) {
        if self.limits.results.allows() {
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

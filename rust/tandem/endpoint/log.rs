// SPDX-License-Identifier: GPL-2.0

//! An endpoint's lines in dmesg. Peers can cause any of them, so all are rate-limited.

use crate::fabric::fault::Fault;
use core::fmt::Display;
use kernel::{prelude::*, str::CString};
use rdma_support::ratelimit::RateLimit;

#[pin_data]
pub(crate) struct Log {
    pub(crate) name: CString,
    /// Apart, so that a flood of steps hides no outcome.
    #[pin]
    steps: RateLimit,
    #[pin]
    outcomes: RateLimit,
}

impl Log {
    pub(crate) fn new(name: CString) -> impl PinInit<Self> {
        pin_init!(Self {
            name,
            steps <- RateLimit::new(c"ib_tandem steps", 50),
            outcomes <- RateLimit::new(c"ib_tandem outcomes", 20),
        })
    }

    pub(crate) fn step(&self, line: impl Display) {
        if self.steps.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    pub(crate) fn outcome(&self, line: impl Display) {
        if self.outcomes.allows() {
            pr_info!("{}: {}\n", &*self.name, format_args!("{line}"));
        }
    }

    pub(crate) fn fault(&self, prefix: &str, fault: &Fault) {
        if self.outcomes.allows() {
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

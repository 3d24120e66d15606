// SPDX-License-Identifier: GPL-2.0

//! The log's lines for a check that has passed: the total, and then each connection.

use crate::{
    config::Settings,
    connection::stats::{Counter, Totals},
    endpoint::Shared,
};
use core::fmt::{self, Display};
use rdma::Text;

/// What a check or one of its connections has moved.
struct Figures {
    messages: u64,
    size: u32,
    us: u64,
}

impl Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages, size, us } = self;
        write!(f, "{messages} messages of {size} bytes in {us} us")
    }
}

/// Logs the figures, and sets `result`.
#[inline(never)]
pub(super) fn pass(shared: &Shared, settings: &Settings) {
    let (log, mode) = (shared.log(), settings.mode.name());
    let workload = shared.workload(settings.mode);
    let figures = |totals: &Totals| Figures {
        messages: workload.map_or(0, |it| it.delivered(totals)),
        size: settings.size,
        us: totals.get(Counter::ElapsedNs) / 1000,
    };
    shared.status.passed(|totals, views| {
        let (total, all) = (figures(totals), views.len());
        if all <= 1 {
            let network = views.first().map_or(Text::EMPTY, |view| view.network());
            return log.result(format_args!("pass: {mode}, {total}, {network}"));
        }
        log.results(|line| {
            line(&format_args!("pass: {mode}, {total}, on {all} connections"));
            for (view, number) in views.iter().zip(1..) {
                let path = view.current_path();
                line(&format_args!(
                    "connection {number}: {}, from {} to {}, {}, vector {}",
                    figures(&view.meter.read()),
                    path.port(),
                    path.dgid(),
                    view.network(),
                    view.vector
                ));
            }
        });
    });
}

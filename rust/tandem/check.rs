// SPDX-License-Identifier: GPL-2.0

//! The checks: workloads that move a known pattern over a connection, and verify every byte.
//!
//! `Documentation/developer/architecture.rst` has the steps for adding a mode.

mod one_sided;
mod two_sided;

use crate::{
    connection::{
        latency::Latency,
        prepare::{Prepared, QpSetup},
        session::SessionState,
        stats::{Counter, Totals},
        workload::{DataPath, DataReport, Trigger, Workload},
    },
    fabric::fault::Fault,
};
use kernel::{prelude::*, sync::Arc};
use one_sided::OneSided;
use rdma::{memory::Buffer, qp::SendQueue, Access, ProtectionDomain};
use rdma_support::compat::errno::EOPNOTSUPP;
use tandem_protocol::{
    flow::Traffic,
    wire::{
        hello::{Hello, Mode},
        Side,
    },
};
use two_sided::TwoSided;

/// The check that implements `mode`, if it is a check.
pub(crate) fn for_mode(mode: Mode) -> Option<&'static CheckMode> {
    Some(match mode {
        Mode::Ping => &CheckMode {
            new: TwoSided::ping,
            remote_access: Access::None,
            delivered: Counter::RxMessages,
        },
        Mode::Stream => &CheckMode {
            new: TwoSided::stream,
            remote_access: Access::None,
            delivered: Counter::TxMessages,
        },
        Mode::Read => &CheckMode {
            new: OneSided::create,
            remote_access: Access::Read,
            delivered: Counter::RxMessages,
        },
        Mode::Write => &CheckMode {
            new: OneSided::create,
            remote_access: Access::Write,
            delivered: Counter::TxMessages,
        },
        Mode::Channel | Mode::Sockets => return None,
    })
}

pub(crate) struct CheckMode {
    /// Makes one end of the check. It may sleep.
    new: fn(Parameters<'_>) -> Result<Check, Fault>,
    /// What the primary does to the secondary's memory.
    remote_access: Access,
    /// The primary's counter of the messages that were verified.
    delivered: Counter,
}

/// What one end of a check is made from.
struct Parameters<'a> {
    pd: &'a ProtectionDomain,
    side: Side,
    /// It has the mode, the count, the size and the depth.
    request: &'a Hello,
    /// On a primary: the size of the send queue.
    sends: usize,
    /// On a primary: the histogram for round trips.
    latency: Option<Arc<Latency>>,
    /// On a primary: no message is sent before [`DataPath::start`].
    is_held: bool,
}

impl Workload for CheckMode {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        match (setup.side, setup.request) {
            (Side::Primary, _) if self.remote_access == Access::None => {}
            (Side::Primary, _) => setup.config.segments = one_sided::segments(setup.pd.device()),
            (Side::Secondary, Some(_)) => setup.config.remote_access = self.remote_access,
            // With `connect=manual` the mode is not known yet. This exposes nothing by itself, since
            // each region has access rights of its own.
            (Side::Secondary, None) => setup.config.remote_access = Access::ReadWrite,
        }
        if (setup.side, setup.hello.mode) == (Side::Primary, Mode::Ping) {
            setup.latency = Some(Latency::new()?);
        }
        let check = (self.new)(Parameters {
            pd: &setup.pd,
            side: setup.side,
            request: &setup.hello,
            sends: setup.config.sends,
            latency: setup.latency.clone(),
            is_held: setup.is_held,
        })?;
        setup.finish(check)
    }

    fn delivered(&self, totals: &Totals) -> u64 {
        totals.get(self.delivered)
    }
}

/// One end of a check. All modes share this type, because a secondary with `connect=manual` makes its
/// queue pair before it knows the mode.
enum Check {
    TwoSided(TwoSided),
    OneSided(KBox<OneSided>),
}

impl DataPath for Check {
    type Binding = ();

    #[inline(always)]
    fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    ) {
        match self {
            Self::TwoSided(check) => check.advance(session, send, trigger),
            Self::OneSided(check) => check.advance(session, send, trigger),
        }
    }

    fn report(&self, traffic: &Traffic) -> DataReport {
        match self {
            Self::TwoSided(check) => check.report(traffic),
            Self::OneSided(check) => check.report(),
        }
    }

    fn start(&mut self) {
        match self {
            Self::TwoSided(check) => check.start(),
            Self::OneSided(check) => check.start(),
        }
    }

    fn transferred(&mut self, buffer: Buffer) {
        match self {
            Self::TwoSided(_) => {}
            Self::OneSided(check) => check.transferred(buffer),
        }
    }

    fn for_late_request(pd: &ProtectionDomain, request: &Hello) -> Result<Self, Fault> {
        let mode = for_mode(request.mode).ok_or(EOPNOTSUPP)?;
        (mode.new)(Parameters {
            pd,
            side: Side::Secondary,
            request,
            sends: 0,
            latency: None,
            is_held: false,
        })
    }
}

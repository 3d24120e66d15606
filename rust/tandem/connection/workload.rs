// SPDX-License-Identifier: GPL-2.0

//! The traits between a connection and what it carries: a check or a channel.
//!
//! The primary and the secondary use a [`Workload`] to set a connection up. The workload gives each
//! connection a [`DataPath`], which is a type parameter of the [`Session`], so that no message goes
//! through a `dyn` call.

use super::{
    prepare::{Prepared, QpSetup},
    session::{Session, SessionState},
    stats::{Counter, Totals},
};
use crate::{
    config::{Route, Settings},
    fabric::fault::Fault,
};
use core::fmt;
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::Request,
    memory::Buffer,
    qp::{QueuePair, SendQueue},
    ProtectionDomain,
};
use rdma_support::compat::errno::EOPNOTSUPP;
use tandem_protocol::{
    channel::Admission,
    check::Verdict,
    flow::Traffic,
    wire::{hello::Hello, refusal::Reason, Side},
};

/// The implementation of one value of `mode`. Its methods run on the endpoint's worker, and may sleep.
pub(crate) trait Workload {
    /// Makes a connection's [`DataPath`], and passes it to [`QpSetup::finish`].
    fn create_qp(&self, setup: QpSetup<'_>) -> Result<Prepared, Fault>;

    /// How many messages a primary reports as delivered when it logs a pass.
    fn delivered(&self, totals: &Totals) -> u64 {
        totals.get(Counter::TxMessages)
    }

    /// Its further methods, if it outlives its connections.
    fn as_persistent(&self) -> Option<&dyn Persistent> {
        None
    }

    /// On a secondary: may pass `request` on to another endpoint. Otherwise it gives it back.
    fn delegate(&self, request: Request, _hello: &Hello) -> Option<Request> {
        Some(request)
    }
}

/// Why a [`Persistent`] workload is reset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reset {
    /// This end has lost its state.
    Restarted(Side),
    /// The primary has said goodbye.
    Left,
    TimedOut,
    Requested,
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Restarted(side) => write!(f, "the {} restarted or was reset", side.name()),
            Self::Left => f.write_str("the primary was removed"),
            Self::TimedOut => f.write_str("connect_timeout_ms has passed"),
            Self::Requested => f.write_str("0 was written to run"),
        }
    }
}

/// A workload that outlives its connections, as a channel does. It has one connection at a time, and
/// the primary reconnects when that is lost. Other workloads end with their only connection.
///
/// The defaults suit a workload whose every handshake ends in a refusal.
pub(crate) trait Persistent {
    /// On a secondary: decides what to do with the REQ that carries `hello`.
    fn admit(&self, hello: &Hello) -> Admission;

    /// On a secondary: whether the sender of `hello` knows this end's incarnation.
    fn is_resumed_by(&self, _hello: &Hello) -> bool {
        false
    }

    /// On a secondary: binds the workload to the admitted primary that sent `hello`. Returns this
    /// end's incarnation.
    fn pair(&self, _hello: &Hello) -> u64 {
        0
    }

    /// Records an established connection. Returns whether it is a reconnect: not the first
    /// connection since the last reset.
    fn note_connection(&self) -> bool {
        false
    }

    /// Whether it has a peer or a user, who would notice a reset.
    fn is_in_use(&self) -> bool {
        true
    }

    /// Starts again without a peer. Returns the fault to report, if any.
    fn reset(&self, why: Reset) -> Option<Fault>;

    /// On a primary: every candidate has failed, and `fault` got furthest. Returns a fault to report.
    fn round_failed(&self, _fault: &Fault) -> Option<Fault> {
        None
    }

    /// On a primary: the secondary has refused an attempt. Returns whether that is all the workload
    /// wanted to know, so that the primary stops without a fault.
    fn refused(&self, _reason: Reason) -> bool {
        false
    }

    /// On a primary, at its start and after each run: `route` carries the connection, if there is one.
    /// The workload may change `alt_peer`, and may return a route on which to connect anew.
    fn steer(&self, _settings: &mut Settings, _route: Option<Route>) -> Option<Route> {
        None
    }

    /// On a primary that is being removed: tells the secondary, if it is connected. It waits briefly.
    fn leave(&self) {}
}

/// Why [`DataPath::advance`] is called.
#[derive(Clone, Copy)]
pub(crate) enum Trigger<'a> {
    /// The handshake is over, or [`DataPath::start`] has been called.
    Ready,
    /// This frame has arrived.
    Frame(&'a [u8]),
    SendCompleted,
    /// A user or a timer may have made a frame due.
    Kick,
}

/// A workload's part of one connection.
///
/// Methods that take `self` run under the queue pair's spin lock, and must not sleep.
pub(crate) trait DataPath: Send + Sized + 'static {
    /// What [`Self::bind`] returns. It is dropped, without a lock held, when the connection ends.
    type Binding: Send;

    /// Whether its frames hold streams. Every packet then has a seal, and long frames can be kept.
    const CARRIES_STREAMS: bool = false;

    /// Takes in the frame, if `trigger` has one, and sends all that is due. It reports a verdict or a
    /// failure to `session`, and is not called again once the session has ended. With a `key`, it is
    /// not called before the peer has proved that it holds that key.
    fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    );

    /// Describes its progress to the endpoint's worker.
    fn report(&self, traffic: &Traffic) -> DataReport;

    /// A check that was held may now send its messages. [`Self::advance`] is called next.
    fn start(&mut self) {}

    /// Called a few times a second, just before [`Self::advance`].
    fn tick(&mut self) {}

    /// An RDMA READ or WRITE has completed. [`Self::advance`] is called next.
    fn transferred(&mut self, _buffer: Buffer) {}

    /// The queue pair has gone out of service.
    fn closed(&mut self) {}

    /// On a primary: whether to accept the secondary that has answered with `theirs`.
    fn accept_reply(&mut self, _theirs: &Hello) -> bool {
        true
    }

    /// Called on the worker once the connection is established, for a workload whose users send on
    /// `qp` themselves.
    fn bind(_qp: &Arc<QueuePair<Session<Self>>>) -> Option<Self::Binding> {
        None
    }

    /// With `connect=manual`, a secondary learns the primary's `request` only after it has made its
    /// queue pair. This makes the data path that then replaces the first. It may sleep.
    fn for_late_request(_pd: &ProtectionDomain, _request: &Hello) -> Result<Self, Fault> {
        Err(EOPNOTSUPP.into())
    }
}

/// The result of [`DataPath::report`].
#[derive(Clone, Copy, Default)]
pub(crate) struct DataReport {
    /// A check's verdict, once this end knows it.
    pub(crate) verdict: Option<Verdict>,
    /// Whether a primary can tell that none of its check's messages has crossed yet.
    pub(crate) awaits_first_message: bool,
    /// For a [`Persistent`] workload: how many messages the peer has acknowledged, on all connections.
    pub(crate) acknowledged: Option<u64>,
}

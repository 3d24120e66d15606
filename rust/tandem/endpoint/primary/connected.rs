// SPDX-License-Identifier: GPL-2.0

//! A primary's connection, from its REQ to its end.

use super::dialer::{Dialer, Step};
use crate::{
    connection::{
        alternate,
        ending::Ending,
        supervisor::{Event, Supervisor},
        transport::Origin,
        view::View,
    },
    fabric::{
        fault::{Code, Fault},
        retry::Failure,
    },
};
use kernel::prelude::*;
use rdma::{Cause, Path};
use tandem_protocol::{policy::queues::Shortfall, wire::hello::Hello};

/// Classifies the `ending` of a handshake on `path`.
fn handshake_failure(ending: Option<Ending>, path: &Path) -> Failure {
    match ending {
        Some(Ending::Refused(refusal) | Ending::Declined(refusal)) => Failure::Refused(refusal),
        Some(Ending::BadReply(refusal) | Ending::Denied(refusal)) => Failure::BadReply(refusal),
        Some(Ending::Closed(error)) => match error.cause() {
            Cause::PeerMtu(supported) => Failure::MtuRejected {
                requested: path.mtu(),
                supported,
            },
            Cause::Rejected(reason)
                if alternate::is_refusal(reason) && path.alternate().is_some() =>
            {
                Failure::AlternateRejected(reason)
            }
            _ => Failure::Other,
        },
        _ => Failure::Other,
    }
}

impl Dialer {
    /// Handles the connection's events until there is none left.
    #[inline(never)]
    pub(super) fn supervise(&mut self, mut supervisor: Supervisor) -> Step {
        let (ending, fault) = loop {
            match supervisor.poll() {
                Event::Nothing | Event::Proven(_) | Event::Verdict(_) => {
                    if let Some(route) = self.other_route() {
                        supervisor
                            .offer_alternate(|path, turn| self.query_alternate(route, path, turn));
                    }
                    return Step::Supervise(supervisor);
                }
                Event::Migrated(path) => {
                    let port = path.port();
                    self.shared
                        .log()
                        .result(format_args!("migrated to {port}: {path}"));
                    if let Some(route) = self.other_route() {
                        self.connector.migrated(route, port.clone());
                    }
                }
                Event::Established(theirs) => {
                    if let Err(errno) = self.established(&mut supervisor, &theirs) {
                        break (None, Some(errno.into()));
                    }
                }
                Event::Ended(ending) => break (Some(ending), ending.fault()),
                Event::Lost(fault) => break (None, Some(fault)),
            }
        };
        match fault {
            Some(fault) => self.connection_failed(supervisor, ending, fault),
            None => {
                self.disconnect(Step::Supervise(supervisor));
                self.pass()
            }
        }
    }

    fn established(&self, supervisor: &mut Supervisor, theirs: &Hello) -> Result {
        let log = self.shared.log();
        if !supervisor.is_manual() && self.logs_steps() {
            log.step(format_args!(
                "REP from {}: window of {} frames; QP in RTR, then RTS",
                theirs.identity, theirs.window
            ));
            log.step(format_args!(
                "RTU sent: connected, {}",
                supervisor.view.path
            ));
        }
        self.note_depth(&supervisor.view, theirs);
        let is_reconnect = self
            .shared
            .persistent()
            .is_some_and(|it| it.note_connection());
        if !is_reconnect {
            supervisor.mark_as_first();
        }
        let (status, view) = (&self.shared.status, &supervisor.view);
        status.connected(view, is_reconnect, !self.is_held)
    }

    /// Records the depth in effect, and logs why it is lower than the setting.
    #[inline(never)]
    fn note_depth(&self, view: &View, theirs: &Hello) {
        let (depth, limits) = (self.settings.depth, view.path.port().device().limits());
        let reads = view
            .attributes(Origin::Request)
            .map_or(u8::MAX, |it| it.reads);
        let reads = usize::from(reads).div_ceil(limits.requests_per_read.max(1));
        let shortfall = view.queues.shortfall(depth, theirs, reads);
        view.meter
            .set_depth(shortfall.map_or(depth, Shortfall::depth));
        if let Some(shortfall) = shortfall {
            (self.shared.log()).step(format_args!("depth={depth} is {shortfall}"));
        }
    }

    /// A handshake has failed, or an established connection is lost.
    #[inline(never)]
    fn connection_failed(
        &mut self,
        supervisor: Supervisor,
        ending: Option<Ending>,
        fault: Fault,
    ) -> Step {
        let (path, fault) = (supervisor.view.path.clone(), supervisor.explain(fault));
        let (was_established, has_progressed) =
            (supervisor.is_established(), supervisor.has_progressed());
        self.disconnect(Step::Supervise(supervisor));
        let fault = fault.at(format_args!(
            "{}, service {}",
            path.dgid(),
            self.settings.service
        ));
        if !was_established {
            return self.handle_failure(handshake_failure(ending, &path), self.explain(fault));
        }
        let failure = Failure::Lost {
            is_disconnect: fault.code == Code::Disconnected,
            has_progressed,
        };
        self.handle_failure(failure, fault)
    }

    /// Drops `step` and any connection in it. After this the counters are final.
    pub(super) fn disconnect(&self, step: Step) {
        if let Step::Supervise(supervisor) = step {
            let view = supervisor.view.clone();
            drop(supervisor);
            self.shared.status.remove_connection(&view);
        }
    }
}

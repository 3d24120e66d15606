// SPDX-License-Identifier: GPL-2.0

//! A primary's connection, from its REQ to its end.

use super::{Primary, Step};
use crate::{
    connection::{
        alternate,
        ending::Ending,
        supervisor::{Event, Supervisor},
    },
    fabric::{
        fault::{Code, Fault},
        retry::Failure,
    },
};
use kernel::prelude::*;
use rdma::{Cause, Path};
use tandem_protocol::wire::hello::Hello;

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

impl Primary {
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
        if !supervisor.is_manual() {
            log.step(format_args!(
                "REP from {}: window of {} frames; QP in RTR, then RTS",
                theirs.identity, theirs.window
            ));
            log.step(format_args!(
                "RTU sent: connected, {}",
                supervisor.view.path
            ));
        }
        let is_reconnect = self
            .shared
            .persistent()
            .is_some_and(|it| it.note_connection());
        if !is_reconnect {
            supervisor.mark_as_first();
        }
        self.shared.status.connected(&supervisor.view, is_reconnect)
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

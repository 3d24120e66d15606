// SPDX-License-Identifier: GPL-2.0

//! One connection of a secondary, from its REP to its end.

use crate::{
    config::Settings,
    connection::{
        alternate,
        ending::Ending,
        stats::{Counter, Time},
        supervisor::{Event, Supervisor},
    },
    endpoint::{directory::ConnectionsDirectory, Shared},
    fabric::{
        clock,
        fault::{Code, Fault},
    },
};
use core::fmt::{self, Display};
use kernel::{prelude::*, time::Delta};
use rdma::Cause;
use rdma_support::sysfs::Directory;
use tandem_protocol::{
    check::Verdict,
    policy::admission::Unproven,
    wire::hello::{Hello, Identity},
};

/// How long a connection stays open after its check has failed, so that the primary gets the verdict.
const LINGER: Delta = Delta::from_secs(2);

/// What the secondary must do after [`Accepted::poll`].
pub(super) enum Polled {
    Nothing,
    /// Decide on the request with this hello, whose sender has proved that it holds the key.
    Proven(Hello),
    /// Close the connection, and report the fault, if any.
    Close(Option<Fault>),
    /// Reset the persistent workload, whose primary has left for good.
    Left,
}

/// Fields drop in order: the sysfs files are removed before the connection closes.
pub(super) struct Accepted {
    files: Option<Directory>,
    pub(super) supervisor: Supervisor,
    pub(super) number: u64,
    /// The sender of its REQ.
    pub(super) primary: Option<Identity>,
    /// Whether it carries the endpoint's persistent workload.
    pub(super) is_persistent: bool,
    /// When its REQ was accepted, until the primary has proved that it holds the key.
    pub(super) unproven_since: Option<Time>,
    /// When its check failed. The fault was reported then.
    failed: Option<Time>,
}

impl Display for Accepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = self.supervisor.view.path.dgid();
        write!(f, "connection {} from {from}", self.number)
    }
}

impl Accepted {
    pub(super) fn new(supervisor: Supervisor, number: u64, is_persistent: bool) -> Self {
        Self {
            files: None,
            supervisor,
            number,
            primary: None,
            is_persistent,
            unproven_since: None,
            failed: None,
        }
    }

    pub(super) fn as_unproven(&self) -> Option<Unproven> {
        Some(Unproven {
            slot: self.slot(),
            age: clock::duration(self.unproven_since?.elapsed()),
            peer: self.supervisor.view.path.dgid(),
        })
    }

    pub(super) fn slot(&self) -> usize {
        self.supervisor.notifier().slot()
    }

    fn has_passed(&self) -> bool {
        self.supervisor.verdict() == Some(Verdict::Pass)
    }

    /// Handles the connection's events.
    #[inline(never)]
    pub(super) fn poll(
        &mut self,
        shared: &Shared,
        settings: &Settings,
        directory: Option<&ConnectionsDirectory>,
    ) -> Polled {
        loop {
            match self.supervisor.poll() {
                Event::Nothing => {
                    let slot = self.slot();
                    self.supervisor.accept_alternate(|offer, path| {
                        let ends = alternate::locate_offer(offer, path)?;
                        Some(alternate::query(
                            shared.notifier(slot),
                            path,
                            settings.path,
                            ends,
                        ))
                    });
                    return Polled::Nothing;
                }
                Event::Proven(hello) => return Polled::Proven(hello),
                Event::Ended(Ending::Left) => return Polled::Left,
                Event::Migrated(path) => shared.log().result(format_args!(
                    "connection {}: migrated to {}: {path}",
                    self.number,
                    path.port()
                )),
                Event::Established(_) => {
                    if let Err(errno) = self.established(shared, directory) {
                        return Polled::Close(Some(errno.into()));
                    }
                }
                Event::Verdict(verdict) => return self.linger(shared, verdict),
                _ if self.failed.is_some() => return Polled::Close(None),
                // Without the CM, a primary cannot say that it is leaving.
                _ if self.supervisor.is_manual() && self.has_passed() => {
                    return Polled::Close(None)
                }
                Event::Ended(ending) => return Polled::Close(self.fault_of(ending)),
                Event::Lost(fault) => return Polled::Close(Some(fault)),
            }
        }
    }

    fn established(&mut self, shared: &Shared, directory: Option<&ConnectionsDirectory>) -> Result {
        let (number, view) = (self.number, &self.supervisor.view);
        let message = if self.supervisor.is_manual() {
            "first frame"
        } else {
            "RTU"
        };
        shared.log().step(format_args!(
            "connection {number}: {message} received: connected"
        ));
        shared.status.add_connection(view)?;
        self.files = directory.map(|it| it.add(number, view)).transpose()?;
        if let Some(workload) = shared.persistent().filter(|_| self.is_persistent) {
            if workload.note_connection() {
                shared.status.count_reconnect();
            } else {
                self.supervisor.mark_as_first();
            }
        }
        Ok(())
    }

    /// Reports a failed check once, and keeps the connection open for [`LINGER`].
    fn linger(&mut self, shared: &Shared, verdict: Verdict) -> Polled {
        match self.failed {
            Some(at) if at.elapsed() >= LINGER => return Polled::Close(None),
            Some(_) => {}
            None => {
                self.failed = Some(Time::now());
                if let Some(fault) = Ending::Verdict(verdict).fault() {
                    shared.status.count_fault(fault.at(&*self));
                }
            }
        }
        Polled::Nothing
    }

    fn fault_of(&self, ending: Ending) -> Option<Fault> {
        match (self.supervisor.verdict(), ending) {
            (Some(verdict @ Verdict::Corrupt(..)), _) => Ending::Verdict(verdict).fault(),
            // A primary may disconnect at any time.
            (_, Ending::Closed(error)) if error.cause() == Cause::Disconnected => None,
            _ => ending.fault(),
        }
    }

    /// Reports that the connection has ended with `fault`, or cleanly.
    pub(super) fn log_end(&self, shared: &Shared, fault: Option<Fault>) {
        // A timeout after a pass is no fault: after a migration, the primary's DREQ can be lost.
        match fault.filter(|fault| !(fault.code == Code::PeerTimeout && self.has_passed())) {
            Some(fault) => shared
                .status
                .count_fault(self.supervisor.explain(fault).at(self)),
            None => {
                let messages = self.supervisor.view.meter.read().get(Counter::RxMessages);
                shared
                    .log()
                    .step(format_args!("{self}: closed after {messages} messages"));
            }
        }
    }
}

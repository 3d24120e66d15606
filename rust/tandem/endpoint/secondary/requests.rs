// SPDX-License-Identifier: GPL-2.0

//! Answers each REQ with a REP or a REJ.
//!
//! With a `key`, a REP promises nothing. The request is admitted, and can touch the channel, only once
//! the primary has proved that it holds the key.

use super::{accepted::Accepted, Secondary};
use crate::{
    connection::{
        stats::Time,
        workload::{Persistent, Reset},
    },
    fabric::{
        admission, clock,
        fault::{Code, Fault},
    },
};
use core::fmt::Display;
use kernel::prelude::*;
use rdma::cm::Request;
use tandem_protocol::{
    channel::Admission,
    policy::admission::{make_room, may_answer},
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
        Side,
    },
};

fn reject(request: Request, refusal: Refusal) {
    // If the REJ cannot be sent, the primary has gone or will try again.
    let _ = request.reject(&refusal.encode());
}

impl Secondary {
    pub(super) fn answer_requests(&mut self) {
        while may_answer(self.shared.context.queue_pairs(), self.connections.len()) {
            let Some(request) = self.requests.pop() else {
                break;
            };
            if let Some(request) = self.delegate(request) {
                self.answer(request);
            }
        }
    }

    /// Applies the rules that are the same for every workload, and returns the hello.
    fn judge(&self, request: &Request) -> Result<Hello, Refusal> {
        let (path, checks) = (request.path(), self.connections.checks());
        admission::admit(&self.settings, path, request.private_data(), checks)
    }

    /// Returns `request`, unless its workload has passed it on to another endpoint.
    #[inline(never)]
    fn delegate(&self, request: Request) -> Option<Request> {
        let hello = self.judge(&request).ok();
        match hello.and_then(|hello| Some((hello, self.shared.workload(hello.mode)?))) {
            Some((hello, workload)) => workload.delegate(request, &hello),
            None => Some(request),
        }
    }

    #[inline(never)]
    fn answer(&mut self, request: Request) {
        let from = request.path().dgid();
        let (rejection, fault) = match self.admit(&request) {
            Ok((hello, is_persistent)) => match self.accept(request, &hello, is_persistent) {
                Ok(()) => return,
                Err(fault) => (None, fault),
            },
            Err(refusal) => (
                Some((request, refusal)),
                Code::from(refusal).because(refusal),
            ),
        };
        // The fault comes before the REJ, so that whoever sees the primary fail finds the reason here.
        self.shared
            .status
            .count_fault(fault.at(format_args!("refused a REQ from {from}")));
        if let Some((request, refusal)) = rejection {
            reject(request, refusal);
        }
    }

    /// Decides whether to accept `request`. Returns its hello, and whether it now has the
    /// persistent workload.
    #[inline(never)]
    fn admit(&mut self, request: &Request) -> Result<(Hello, bool), Refusal> {
        let (path, hello) = (request.path(), self.judge(request)?);
        let shared = self.shared.clone();
        let workload = shared.workload(hello.mode).ok_or(Reason::NoChannel)?;
        let persistent = workload.as_persistent();
        if hello.has_key {
            let is_resuming = persistent.is_some_and(|it| it.is_resumed_by(&hello));
            let unproven = self.connections.iter().filter_map(Accepted::as_unproven);
            if let Some(slot) = make_room(unproven, path.dgid(), is_resuming)? {
                let why = "it had not proved that it holds the key when another needed its place";
                self.close(slot, Some(Code::AuthFailed.because(why)));
            }
            return Ok((hello, false));
        }
        if let Some(persistent) = persistent {
            self.admit_persistent(persistent, &hello)?;
        }
        Ok((hello, persistent.is_some()))
    }

    /// Gives `persistent` to the sender of `hello`, if it may have it. Returns this end's incarnation.
    fn admit_persistent(
        &mut self,
        persistent: &dyn Persistent,
        hello: &Hello,
    ) -> Result<u64, Refusal> {
        match persistent.admit(hello) {
            Admission::Refuse(reason) => return Err(reason.into()),
            Admission::Reset => self.reset_persistent(Reset::Restarted(Side::Primary)),
            // The primary has given up its old connection, even if this end has not noticed yet.
            Admission::Join => self.close_persistent(),
        }
        self.deadline.admitted(clock::now());
        Ok(persistent.pair(hello))
    }

    /// Decides on the connection in `slot`, whose primary has proved that it holds the key.
    #[inline(never)]
    pub(super) fn answer_proven(&mut self, slot: usize, hello: &Hello) {
        let shared = self.shared.clone();
        let persistent = shared
            .workload(hello.mode)
            .and_then(|it| it.as_persistent());
        let decision = persistent.map_or(Ok(0), |it| self.admit_persistent(it, hello));
        if decision.is_ok() {
            self.connections.admit(slot, persistent.is_some());
        }
        if let Some(connection) = self.connections.get(slot) {
            connection.supervisor.decide(decision);
        }
    }

    #[inline(never)]
    fn accept(
        &mut self,
        request: Request,
        hello: &Hello,
        is_persistent: bool,
    ) -> Result<(), Fault> {
        self.last_number += 1;
        let (number, shared, path) = (self.last_number, &*self.shared, request.path());
        let mut trace = |line: &dyn Display| {
            shared
                .log()
                .step(format_args!("connection {number}: {line}"))
        };
        let (mode, qpn) = (hello.mode.name(), request.remote_qpn());
        trace(&format_args!(
            "REQ from {}, QP {qpn}, for {mode} on {}: {path}",
            hello.identity,
            path.port()
        ));
        let (slot, port) = (self.connections.free_slot(), path.port());
        let siblings = self.connections.siblings(hello, port.device());
        let supervisor = match shared.prepare(
            &self.settings,
            port,
            Some(hello),
            slot,
            siblings,
            &mut trace,
        ) {
            Ok(prepared) => prepared.accept(request)?,
            Err(fault) => {
                reject(request, Reason::Resources.into());
                return Err(fault);
            }
        };
        trace(&"QP in RTR, then RTS; REP sent");
        let mut connection = Accepted::new(supervisor, number, is_persistent);
        connection.primary = Some(hello.identity);
        connection.unproven_since = hello.has_key.then(Time::now);
        Ok(self.connections.insert(connection)?)
    }
}

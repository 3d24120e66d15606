// SPDX-License-Identifier: GPL-2.0

//! Answers each REQ with a REP or a REJ.

use super::{accepted::Accepted, Secondary};
use crate::fabric::{
    admission, clock,
    fault::{Code, Fault},
};
use core::fmt::Display;
use kernel::prelude::*;
use rdma::cm::Request;
use tandem_protocol::{
    channel::Admission,
    policy::admission::may_answer,
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
    },
};

fn reject(request: Request, refusal: Refusal) {
    // If the REJ cannot be sent, the primary has gone or will try again.
    let _ = request.reject(&refusal.encode());
}

impl Secondary {
    pub(super) fn answer_requests(&mut self) {
        while may_answer(self.shared.context.queue_pairs(), self.connections.len()) {
            let Some(request) = self.listeners.next_request() else {
                break;
            };
            self.answer(request);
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
            Err(refusal) => (Some((request, refusal)), Code::Rejected.because(refusal)),
        };
        // The fault comes before the REJ, so that whoever sees the primary fail finds the reason here.
        self.shared
            .status
            .count_fault(fault.at(format_args!("refused a REQ from {from}")));
        if let Some((request, refusal)) = rejection {
            reject(request, refusal);
        }
    }

    /// Decides whether to accept `request`. Returns its hello, and whether its workload is persistent.
    #[inline(never)]
    fn admit(&mut self, request: &Request) -> Result<(Hello, bool), Refusal> {
        let (path, checks) = (request.path(), self.connections.checks());
        let hello = admission::admit(&self.settings, path, request.private_data(), checks)?;
        let shared = self.shared.clone();
        let workload = shared.workload(hello.mode).ok_or(Reason::NoChannel)?;
        let Some(persistent) = workload.as_persistent() else {
            return Ok((hello, false));
        };
        match persistent.admit(&hello) {
            Admission::Refuse(reason) => return Err(reason.into()),
            Admission::Reset => self.reset_persistent("the primary restarted or was reset"),
            // The primary has given up its old connection, even if this end has not noticed yet.
            Admission::Join => self.close_persistent(),
        }
        persistent.pair(&hello).map_err(|_| Reason::Resources)?;
        self.deadline.admitted(clock::now());
        Ok((hello, true))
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
        let slot = self.connections.free_slot();
        let supervisor =
            match shared.prepare(&self.settings, path.port(), Some(hello), slot, &mut trace) {
                Ok(prepared) => prepared.accept(request)?,
                Err(fault) => {
                    reject(request, Reason::Resources.into());
                    return Err(fault);
                }
            };
        trace(&"QP in RTR, then RTS; REP sent");
        Ok(self
            .connections
            .insert(Accepted::new(supervisor, number, is_persistent))?)
    }
}

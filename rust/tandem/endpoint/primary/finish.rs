// SPDX-License-Identifier: GPL-2.0

//! What follows an attempt or a connection: a retry, or the dialer's outcome.

use super::dialer::{Dialer, Step};
use crate::{
    connection::workload::Reset,
    fabric::{
        candidate::{self, Candidate},
        clock,
        fault::{Code, Fault},
        retry::{Failure, Next},
    },
};
use kernel::time::Delta;
use rdma_support::random;
use tandem_protocol::wire::Side;

impl Dialer {
    /// Replaces a fault that only says "no answer" or "no path" with its cause, if that is on this node.
    pub(super) fn explain(&self, fault: Fault) -> Fault {
        match self.connector.candidate() {
            Some(candidate) => candidate.explain(fault),
            None => fault,
        }
    }

    /// An attempt has failed before its REQ was sent.
    pub(super) fn attempt_failed(&mut self, fault: Fault) -> Step {
        self.handle_failure(Failure::Other, self.explain(fault))
    }

    /// Asks the connector what follows `failure`, and carries that out.
    #[inline(never)]
    pub(super) fn handle_failure(&mut self, failure: Failure, fault: Fault) -> Step {
        if let (Failure::Refused(refusal), Some(workload)) = (&failure, self.shared.persistent()) {
            if workload.refused(refusal.reason) {
                return Step::Idle;
            }
        }
        let candidates = || candidate::all(&self.fabric, &self.settings).unwrap_or_default();
        let (now, random, shared) = (clock::now(), random::next_u64(), &self.shared);
        match self
            .connector
            .failed(now, random, failure, fault, candidates)
        {
            Next::OtherCandidate(fault) => shared.status.show_first_fault(fault),
            Next::LowerMtu(mtu) => shared.log().step(format_args!(
                "the peer's port carries MTU {mtu}; retrying with that MTU"
            )),
            Next::OmitAlternate => {}
            Next::BackOff(fault) => shared.round_failed(fault),
            Next::Reconnect(fault) => shared.status.reconnecting(fault),
            Next::ResetChannel => shared.reset_persistent(Reset::Restarted(Side::Secondary)),
            Next::Fail(fault) => return self.fail(fault),
        }
        Step::Pause
    }

    /// `connect_timeout_ms` has passed during `step`.
    #[inline(never)]
    pub(super) fn give_up(&mut self, step: Step) -> Step {
        let has_path = matches!(step, Step::Supervise(_));
        let known = self.connector.give_up(self.shared.status.fault(), has_path);
        let fault = known.unwrap_or_else(|| {
            self.explain(match (&step, self.connector.candidate()) {
                (Step::Resolve(_), Some(Candidate { port, peer, .. })) => {
                    Code::NoPath.because(format_args!("{port}: nobody answers at {peer}"))
                }
                (Step::AwaitRemoteInfo(_), _) => {
                    Code::NoAnswer.because("nothing was written to remote_info")
                }
                _ => Code::NoAnswer.because("no answer from the peer"),
            })
        });
        self.disconnect(step);
        if self.shared.persistent().is_some_and(|it| it.is_in_use()) {
            self.shared.reset_persistent(Reset::TimedOut);
        }
        let ms = self.settings.connect_timeout().map_or(0, Delta::as_millis);
        self.fail(fault.at(format_args!(
            "no connection within {ms} ms (connect_timeout_ms)"
        )))
    }

    /// 0 was written to `run`. A check ends; a persistent workload is reset and connects again.
    #[inline(never)]
    pub(super) fn stop(&mut self) {
        // The check may have ended since the last run.
        let step = match core::mem::replace(&mut self.step, Step::Idle) {
            Step::Supervise(supervisor) => self.supervise(supervisor),
            step => step,
        };
        let (was_idle, was_connected) = (matches!(step, Step::Idle), step.is_established());
        self.disconnect(step);
        self.shared.reset_persistent(Reset::Requested);
        self.step = if was_idle {
            Step::Idle
        } else if self.shared.persistent().is_some() {
            self.connector.restart(clock::now());
            Step::Pause
        } else if was_connected && self.settings.count == 0 {
            // With `count=0`, this is the only way for a check to pass.
            self.pass()
        } else {
            self.fail(match self.shared.status.fault() {
                Some(fault) => fault.at("stopped without a connection"),
                None => Code::Stopped.because("stopped before the check was over"),
            })
        };
    }

    /// Another dialer has failed the check.
    #[inline(never)]
    pub(super) fn halt(&mut self) {
        let step = core::mem::replace(&mut self.step, Step::Idle);
        self.disconnect(step);
    }

    pub(super) fn pass(&mut self) -> Step {
        self.outcome = Some(Ok(()));
        Step::Idle
    }

    pub(super) fn fail(&mut self, fault: Fault) -> Step {
        self.outcome = Some(Err(fault));
        Step::Idle
    }
}

// SPDX-License-Identifier: GPL-2.0

//! `mode=ping` and `mode=stream`: checks whose messages travel in SENDs.

use super::{Check, Parameters};
use crate::{
    connection::{
        latency::Latency,
        session::SessionState,
        stats::Time,
        workload::{DataReport, Trigger},
    },
    fabric::fault::Fault,
};
use kernel::sync::Arc;
use rdma::qp::SendQueue;
use tandem_protocol::{check, flow::Traffic};

/// Times a primary's pings. Each ping starts when the previous one ends.
struct Stopwatch {
    latency: Arc<Latency>,
    started: Time,
}

impl Stopwatch {
    #[inline(always)]
    fn lap(&mut self) {
        let now = Time::now();
        let round_trip = now - core::mem::replace(&mut self.started, now);
        self.latency.record(round_trip.as_nanos() as u64);
    }
}

pub(super) struct TwoSided {
    protocol: check::Check,
    /// Only the primary of a ping has one.
    stopwatch: Option<Stopwatch>,
}

fn protocol(parameters: &Parameters<'_>) -> check::Check {
    let mut check = check::Check::new(parameters.side, parameters.request);
    if parameters.is_held {
        check.hold();
    }
    check
}

impl TwoSided {
    pub(super) fn ping(parameters: Parameters<'_>) -> Result<Check, Fault> {
        let started = Time::now();
        Ok(Check::TwoSided(Self {
            protocol: protocol(&parameters),
            stopwatch: parameters
                .latency
                .map(|latency| Stopwatch { latency, started }),
        }))
    }

    pub(super) fn stream(parameters: Parameters<'_>) -> Result<Check, Fault> {
        Ok(Check::TwoSided(Self {
            protocol: protocol(&parameters),
            stopwatch: None,
        }))
    }

    pub(super) fn start(&mut self) {
        self.protocol.start();
    }

    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    ) {
        let framing = &mut session.framing;
        let messages_before = framing.link.traffic.rx_messages;
        let received = match trigger {
            Trigger::Frame(frame) => framing.receive(frame, &mut self.protocol),
            _ => Ok(()),
        };
        match (&mut self.stopwatch, trigger) {
            (Some(stopwatch), Trigger::Ready) => stopwatch.started = Time::now(),
            (Some(stopwatch), _) if framing.link.traffic.rx_messages != messages_before => {
                stopwatch.lap()
            }
            _ => {}
        }
        if received.is_ok() {
            framing.send_due(send, &mut self.protocol, |_| false);
        }
        if let Some(verdict) = self.protocol.verdict() {
            session.conclude(verdict);
        }
        if let Err(violation) = received {
            session.end_with_violation(violation);
        }
    }

    pub(super) fn report(&self, traffic: &Traffic) -> DataReport {
        DataReport {
            verdict: self.protocol.verdict(),
            // A stream has no echo to tell by.
            awaits_first_message: self.stopwatch.is_some()
                && traffic.rx_messages == 0
                && !self.protocol.is_held(),
            ..DataReport::default()
        }
    }
}

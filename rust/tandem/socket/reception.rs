// SPDX-License-Identifier: GPL-2.0

//! The workload of the endpoint that listens for all channels. It passes each REQ on to its channel's
//! endpoint, and itself refuses probes, scouts and the REQs for channels that are gone.

use super::{
    node::Node,
    probe::{Mute, PROBE},
    scout::SCOUT,
};
use crate::{
    connection::{
        prepare::{Prepared, QpSetup},
        workload::{Persistent, Reset, Workload},
    },
    fabric::fault::Fault,
};
use kernel::sync::Arc;
use rdma::cm::Request;
use tandem_protocol::{
    channel::Admission,
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
    },
};

pub(super) struct Reception(pub(super) Arc<Node>);

impl Workload for Reception {
    fn create_qp(&self, setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        Mute::create_qp(setup)
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(self)
    }

    fn delegate(&self, request: Request, hello: &Hello) -> Option<Request> {
        match hello.count {
            PROBE => Some(request),
            // This is no fault, so it is not logged. If the REJ cannot be sent, the scout tries again.
            SCOUT if self.0.has_secondary(hello.resumes) => {
                let _ = request.reject(&Refusal::from(Reason::StillOpen).encode());
                None
            }
            SCOUT => Some(request),
            _ => self.0.hand_over(request, hello),
        }
    }
}

impl Persistent for Reception {
    fn admit(&self, hello: &Hello) -> Admission {
        let is_probe = hello.count == PROBE;
        Admission::Refuse(match is_probe && self.0.has_primary(hello.resumes) {
            true => Reason::StillOpen,
            false => Reason::Restarted,
        })
    }

    fn reset(&self, _why: Reset) -> Option<Fault> {
        None
    }
}

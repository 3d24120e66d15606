// SPDX-License-Identifier: GPL-2.0

//! The primary's retry state machine, with the kernel's types filled in.

use crate::fabric::{
    candidate::Candidate,
    fault::{Code, Fault},
};
use kernel::prelude::*;
use rdma::{Mtu, RejectReason};
use tandem_protocol::policy::{self, List, OutOfMemory, Platform, Stage};

pub(crate) type Connector = policy::Connector<Kernel>;
pub(crate) type Failure = policy::Failure<Kernel>;
pub(crate) type Next = policy::Next<Kernel>;

pub(crate) enum Kernel {}

impl Platform for Kernel {
    type Candidate = Candidate;
    type Candidates = KVec<Candidate>;
    type Fault = Fault;
    type Mtu = Mtu;
    type RejectReason = RejectReason;

    fn stage(fault: &Fault) -> Stage {
        match fault.code {
            Code::Disconnected
            | Code::NoListener
            | Code::Rejected
            | Code::AuthFailed
            | Code::StaleConnection => Stage::Answered,
            Code::NoPath | Code::NoAddress | Code::NoPkey | Code::NoSm | Code::LinkDown => {
                Stage::NoPath
            }
            _ => Stage::NoAnswer,
        }
    }
}

impl List<Candidate> for KVec<Candidate> {
    fn push(&mut self, candidate: Candidate) -> Result<(), OutOfMemory> {
        KVec::push(self, candidate, GFP_KERNEL).map_err(|_| OutOfMemory)
    }

    fn clear(&mut self) {
        KVec::clear(self);
    }
}

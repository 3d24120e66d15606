// SPDX-License-Identifier: GPL-2.0

//! `mode=read` and `mode=write`: checks in which the primary, the [`initiator`], uses RDMA READ or WRITE
//! on regions of the secondary, the [`target`]. Frames carry only the regions' keys and the progress.

mod initiator;
mod target;

pub(super) use initiator::segments;

use super::{Check, Parameters};
use crate::{
    connection::{
        ending::Ending,
        session::SessionState,
        workload::{DataReport, Trigger},
    },
    fabric::fault::Fault,
};
use initiator::Initiator;
use kernel::prelude::*;
use rdma::{memory::Buffer, qp::SendQueue};
use tandem_protocol::{
    check::{
        transfer::{self, Grant},
        Allowance,
    },
    flow::Traffic,
    wire::{layout::Layout, Side},
};
use target::Target;

type Transfer = transfer::Transfer<KVec<Grant>>;

/// Aligned, so that no two connections write to one cache line.
#[repr(align(128))]
pub(super) struct OneSided {
    transfer: Transfer,
    memory: Memory,
    /// A primary posts nothing until [`Self::start`].
    is_held: bool,
    /// Whether one of our READs or WRITEs has completed.
    has_transferred: bool,
}

enum Memory {
    Secondary(Target),
    Primary(Initiator),
}

impl OneSided {
    pub(super) fn create(parameters: Parameters<'_>) -> Result<Check, Fault> {
        let (pd, side, request) = (parameters.pd, parameters.side, parameters.request);
        let layout = Layout::new(request.size);
        let regions = layout.regions(request.count, request.depth);
        let grants = KVec::from_elem(Grant::default(), regions, GFP_KERNEL)?;
        let memory = match side {
            Side::Primary => Memory::Primary(Initiator::new(pd, request, parameters.sends)?),
            Side::Secondary => Memory::Secondary(Target::new(pd, regions, layout.region_size())?),
        };
        let check = Self {
            transfer: Transfer::new(side, request, grants),
            memory,
            is_held: parameters.is_held,
            has_transferred: false,
        };
        Ok(Check::OneSided(KBox::new(check, GFP_KERNEL)?))
    }

    pub(super) fn start(&mut self) {
        self.is_held = false;
    }

    /// Not inlined, to keep it out of the two-sided checks' callbacks.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    ) {
        if let Trigger::Ready = trigger {
            self.transfer.agree_on(session.agreed_depth());
        }
        let (framing, mut allowance) = (&mut session.framing, Allowance::default());
        let mut step = || {
            if let Trigger::Frame(frame) = trigger {
                framing
                    .receive(frame, &mut self.transfer)
                    .map_err(Ending::Violation)?;
            }
            if let Memory::Primary(initiator) = &mut self.memory {
                let traffic = &mut framing.link.traffic;
                initiator.verify(&mut self.transfer, traffic, &mut allowance);
            }
            // Frames go first, or READs and WRITEs could keep the send queue full for ever.
            framing.send_due(send, &mut self.transfer, |_| false);
            self.move_data(send, &mut framing.link.traffic, &mut allowance)?;
            framing.send_due(send, &mut self.transfer, |_| false);
            Ok(self.transfer.verdict())
        };
        match step() {
            Ok(Some(verdict)) => session.conclude(verdict),
            Ok(None) if allowance.has_refused() => send.call_again(),
            Ok(None) => {}
            Err(ending) => session.end(ending),
        }
    }

    pub(super) fn report(&self) -> DataReport {
        DataReport {
            verdict: self.transfer.verdict(),
            awaits_first_message: !self.has_transferred && !self.is_held,
            ..DataReport::default()
        }
    }

    /// Posts, fills or verifies as many messages as `allowance` permits.
    fn move_data(
        &mut self,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
        allowance: &mut Allowance,
    ) -> Result<(), Ending> {
        let transfer = &mut self.transfer;
        match &mut self.memory {
            Memory::Secondary(target) => target
                .serve(transfer, send, traffic, allowance)
                .map_err(Ending::Closed),
            Memory::Primary(_) if self.is_held => Ok(()),
            Memory::Primary(initiator) => initiator.post(transfer, send, traffic, allowance),
        }
    }

    /// [`Self::advance`] follows, and verifies the buffer.
    pub(super) fn transferred(&mut self, buffer: Buffer) {
        self.has_transferred = true;
        if let Memory::Primary(initiator) = &mut self.memory {
            initiator.take_back(buffer, !self.transfer.produces());
        }
    }
}

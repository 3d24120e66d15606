// SPDX-License-Identifier: GPL-2.0

//! The secondary of a one-sided check: it exposes regions, and fills or verifies the messages in them.

use super::Transfer;
use crate::fabric::fault::Fault;
use kernel::prelude::*;
use rdma::{memory::Region, qp::SendQueue, Access, ProtectionDomain};
use rdma_support::compat::zeroed_vec;
use tandem_protocol::{
    check::{pattern, Allowance},
    flow::Traffic,
};

const SCRATCH_SIZE: usize = 4 << 10;

pub(super) struct Target {
    regions: KVVec<Region>,
    /// A region's bytes can only be copied, so messages are generated and verified in this buffer.
    scratch: KVec<u8>,
    /// How much of the first pending message has been generated or verified.
    done: usize,
}

impl Target {
    pub(super) fn new(pd: &ProtectionDomain, count: usize, size: usize) -> Result<Self, Fault> {
        let mut regions = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            regions.push(Region::new(pd, size)?, GFP_KERNEL)?;
        }
        Ok(Self {
            regions,
            scratch: zeroed_vec(SCRATCH_SIZE, GFP_KERNEL)?,
            done: 0,
        })
    }

    /// Exposes each region once, and then fills or verifies the pending messages in them.
    pub(super) fn serve(
        &mut self,
        transfer: &mut Transfer,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
        allowance: &mut Allowance,
    ) -> rdma::Result {
        while let Some(region) = transfer.ungranted().filter(|_| send.free() != 0) {
            let access = if transfer.produces() {
                Access::Read
            } else {
                Access::Write
            };
            transfer.add_grant(send.expose(&mut self.regions[region], access)?.to_bytes());
        }
        for message in transfer.pending() {
            let (region, slot) = transfer.locate(message);
            let region = &mut self.regions[region];
            while self.done < transfer.size() {
                let offset = self.done;
                let piece = &mut self.scratch[..SCRATCH_SIZE.min(transfer.size() - offset)];
                if !allowance.take(piece.len()) {
                    return Ok(());
                }
                self.done += piece.len();
                if transfer.produces() {
                    pattern::fill(message, offset, piece);
                    region.copy_from(slot + offset, piece)?;
                    continue;
                }
                region.copy_to(slot + offset, piece)?;
                if let Err(corruption) = pattern::verify(message, offset, piece) {
                    transfer.fail(corruption);
                    return Ok(());
                }
            }
            self.done = 0;
            transfer.finish(traffic);
        }
        Ok(())
    }
}

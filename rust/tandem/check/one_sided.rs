// SPDX-License-Identifier: GPL-2.0

//! The memory side of `mode=read` and `mode=write`: the secondary's region, and the primary's READs
//! and WRITEs.

use crate::{connection::session::Ending, fabric::fault::Fault};
use kernel::prelude::*;
use rdma::{
    memory::{Buffer, Region, Remote},
    qp::SendQueue,
    Access, Limits, ProtectionDomain,
};
use tandem_protocol::{
    check::{pattern, transfer::Transfer},
    flow::Traffic,
    wire::{hello::Hello, Side, Violation, MAX_MESSAGE},
};

/// Larger messages are gathered from segments of this size, which the kernel can always allocate.
const SEGMENT_SIZE: usize = 32 << 10;
const MOST_SEGMENTS: usize = 4;
const SCRATCH_SIZE: usize = 4 << 10;

/// How many segments a buffer can have on a device with `limits`.
pub(crate) fn segments(limits: Limits) -> usize {
    limits.segments.min(MOST_SEGMENTS)
}

pub(crate) struct OneSided {
    pub(crate) transfer: Transfer,
    memory: Memory,
}

enum Memory {
    Secondary(Target),
    Primary(Initiator),
}

impl OneSided {
    /// `sends` is the size of the send queue.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        side: Side,
        request: &Hello,
        sends: usize,
    ) -> Result<Self, Fault> {
        let transfer = Transfer::new(side, request);
        let memory = match side {
            Side::Primary => Memory::Primary(Initiator::new(pd, transfer.size(), sends)?),
            Side::Secondary => Memory::Secondary(Target {
                region: Region::new(pd, transfer.region_size())?,
                scratch: KVec::zeroed(SCRATCH_SIZE, GFP_KERNEL)?,
            }),
        };
        Ok(Self { transfer, memory })
    }

    /// Moves or verifies all that it can.
    pub(crate) fn work(
        &mut self,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Ending> {
        match &mut self.memory {
            Memory::Secondary(host) => host
                .work(&mut self.transfer, send, traffic)
                .map_err(Ending::Closed),
            Memory::Primary(mover) => mover.post(&mut self.transfer, send, traffic),
        }
    }

    pub(crate) fn transferred(&mut self, buffer: Buffer, traffic: &mut Traffic) {
        if let Memory::Primary(mover) = &mut self.memory {
            if !self.transfer.produces() {
                mover.verify(&mut self.transfer, &buffer, traffic);
            }
            // It came from here, so there is room.
            let _ = mover.spare.push_within_capacity(buffer);
        }
    }
}

struct Target {
    region: Region,
    /// A region cannot be borrowed, so messages are made and verified here.
    scratch: KVec<u8>,
}

impl Target {
    fn work(
        &mut self,
        transfer: &mut Transfer,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
    ) -> rdma::Result {
        if transfer.grant().is_none() && send.free() != 0 {
            let access = if transfer.produces() {
                Access::Read
            } else {
                Access::Write
            };
            transfer.set_grant(send.expose(&mut self.region, access)?.to_bytes());
        }
        for message in transfer.pending() {
            for offset in (0..transfer.size()).step_by(SCRATCH_SIZE) {
                let piece = &mut self.scratch[..SCRATCH_SIZE.min(transfer.size() - offset)];
                let place = transfer.offset(message) + offset;
                if transfer.produces() {
                    pattern::fill(message, offset, piece);
                    self.region.copy_from(place, piece)?;
                    continue;
                }
                self.region.copy_to(place, piece)?;
                if let Err(corruption) = pattern::verify(message, offset, piece) {
                    transfer.fail(corruption);
                    return Ok(());
                }
            }
            transfer.finish(traffic);
        }
        Ok(())
    }
}

struct Initiator {
    spare: KVec<Buffer>,
    /// The message, and the place in it, at which the next request starts.
    next: (u64, usize),
    /// How much of the first pending message has been read and verified.
    verified: usize,
}

impl Initiator {
    fn new(pd: &ProtectionDomain, size: usize, sends: usize) -> Result<Self, Fault> {
        let count = size
            .div_ceil(SEGMENT_SIZE)
            .clamp(1, segments(pd.device().limits()));
        let sizes = &[size.clamp(1, SEGMENT_SIZE); MOST_SEGMENTS][..count];
        let mut spare = KVec::new();
        // Together they hold no more than the region does.
        for _ in (0..sends).take_while(|made| (made + 1) * count * SEGMENT_SIZE <= MAX_MESSAGE) {
            spare.push(Buffer::with_segments(pd, sizes)?, GFP_KERNEL)?;
        }
        Ok(Self {
            spare,
            next: (0, 0),
            verified: 0,
        })
    }

    fn post(
        &mut self,
        transfer: &mut Transfer,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Ending> {
        const TOO_SMALL: Ending = Ending::Violation(Violation("the granted region is too small"));
        let Some(region) = transfer.grant().map(Remote::from_bytes) else {
            return Ok(());
        };
        while self.next.0 < transfer.pending().end && send.free() != 0 {
            let Some(mut buffer) = self.spare.pop() else {
                break;
            };
            let (message, start) = self.next;
            let end = transfer.size().min(start + buffer.size());
            let remote = region.part(transfer.offset(message) + start, end - start);
            let remote = remote.map_err(|_| TOO_SMALL)?;
            let posted = if transfer.produces() {
                for (offset, segment) in (start..end)
                    .step_by(SEGMENT_SIZE)
                    .zip(buffer.segments_mut())
                {
                    let len = segment.len().min(end - offset);
                    pattern::fill(message, offset, &mut segment[..len]);
                }
                send.write(buffer, remote)
            } else {
                send.read(buffer, remote)
            };
            posted.map_err(|refused| Ending::Closed(refused.into()))?;
            self.next = (message, end);
            if end == transfer.size() {
                self.next = (message + 1, 0);
                if transfer.produces() {
                    transfer.finish(traffic);
                }
            }
        }
        Ok(())
    }

    /// READs complete in order, so `buffer` continues the first pending message.
    fn verify(&mut self, transfer: &mut Transfer, buffer: &Buffer, traffic: &mut Traffic) {
        let Some(message) = transfer.pending().next() else {
            return;
        };
        for segment in buffer.segments() {
            let bytes = &segment[..segment.len().min(transfer.size() - self.verified)];
            if let Err(corruption) = pattern::verify(message, self.verified, bytes) {
                return transfer.fail(corruption);
            }
            self.verified += bytes.len();
        }
        if self.verified == transfer.size() {
            self.verified = 0;
            transfer.finish(traffic);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The primary of a one-sided check: it posts the READs or WRITEs, and verifies or fills their buffers.

use super::Transfer;
use crate::{connection::ending::Ending, fabric::fault::Fault};
use kernel::prelude::*;
use rdma::{
    memory::{Buffer, Remote},
    qp::SendQueue,
    Device, ProtectionDomain,
};
use tandem_protocol::{
    check::{pattern, Allowance},
    flow::Traffic,
    wire::{frame::MAX_FRAME, hello::Hello, layout::MAX_PIECE, Violation},
};

/// Larger messages use several segments of this size, which the kernel can reliably allocate. A new
/// [`Allowance`] has room for one.
const SEGMENT_SIZE: usize = MAX_FRAME;
const MAX_SEGMENTS: usize = MAX_PIECE / SEGMENT_SIZE;
/// A smaller allocation could share a cache line with another connection's.
const LEAST_BYTES: usize = 128;

/// The most segments of a buffer on `device`.
pub(in crate::check) fn segments(device: &Device) -> usize {
    device.limits().segments.min(MAX_SEGMENTS)
}

pub(super) struct Initiator {
    /// A ring. From `first` come `arrived` buffers that wait to be verified, then `posted` entries whose
    /// buffers the queue pair has, and then the free buffers.
    buffers: KVVec<Option<Buffer>>,
    first: usize,
    arrived: usize,
    posted: usize,
    /// How many segments of the buffer in hand have been filled or verified.
    segments_done: usize,
    /// The message and the offset at which the next work request starts.
    next: (u64, usize),
    /// How much of the first pending message has been read and verified.
    verified: usize,
}

impl Initiator {
    /// Makes a buffer for each of `sends`, unless the whole check needs fewer.
    pub(super) fn new(pd: &ProtectionDomain, request: &Hello, sends: usize) -> Result<Self, Fault> {
        let size = (request.size as usize).max(LEAST_BYTES);
        let segments = size.div_ceil(SEGMENT_SIZE).min(segments(pd.device()));
        let sizes = &[size.min(SEGMENT_SIZE); MAX_SEGMENTS][..segments];
        let pieces = size.div_ceil(segments.max(1) * SEGMENT_SIZE) as u64;
        let count = match request.count {
            0 => sends,
            count => count.saturating_mul(pieces).min(sends as u64) as usize,
        };
        let least = LEAST_BYTES.div_ceil(size_of::<Option<Buffer>>());
        let mut buffers = KVVec::with_capacity(count.max(least), GFP_KERNEL)?;
        for _ in 0..count {
            buffers.push(Some(Buffer::with_segments(pd, sizes)?), GFP_KERNEL)?;
        }
        Ok(Self {
            buffers,
            first: 0,
            arrived: 0,
            posted: 0,
            segments_done: 0,
            next: (0, 0),
            verified: 0,
        })
    }

    /// The index of the entry `offset` after the first. `offset` is at most the ring's length.
    fn index(&self, offset: usize) -> usize {
        let index = self.first + offset;
        index.checked_sub(self.buffers.len()).unwrap_or(index)
    }

    /// Takes back the buffer of the oldest READ or WRITE. They complete in order.
    pub(super) fn take_back(&mut self, buffer: Buffer, is_read: bool) {
        let index = self.index(self.arrived);
        self.buffers[index] = Some(buffer);
        self.posted -= 1;
        match is_read {
            true => self.arrived += 1,
            false => self.first = self.index(1),
        }
    }

    /// Verifies the READs that have completed. Each continues the first pending message.
    pub(super) fn verify(
        &mut self,
        transfer: &mut Transfer,
        traffic: &mut Traffic,
        allowance: &mut Allowance,
    ) {
        while self.arrived != 0 {
            let (Some(message), Some(buffer)) =
                (transfer.pending().next(), &self.buffers[self.first])
            else {
                return;
            };
            for segment in buffer.segments().skip(self.segments_done) {
                let bytes = &segment[..segment.len().min(transfer.size() - self.verified)];
                if !allowance.take(bytes.len()) {
                    return;
                }
                if let Err(corruption) = pattern::verify(message, self.verified, bytes) {
                    return transfer.fail(corruption);
                }
                self.verified += bytes.len();
                self.segments_done += 1;
            }
            (self.first, self.segments_done) = (self.index(1), 0);
            self.arrived -= 1;
            if self.verified == transfer.size() {
                self.verified = 0;
                transfer.finish(traffic);
            }
        }
    }

    /// Posts READs or WRITEs for the pending messages.
    pub(super) fn post(
        &mut self,
        transfer: &mut Transfer,
        send: &mut SendQueue<'_>,
        traffic: &mut Traffic,
        allowance: &mut Allowance,
    ) -> Result<(), Ending> {
        const TOO_SMALL: Ending = Ending::Violation(Violation("the granted region is too small"));
        while self.next.0 < transfer.pending().end
            && send.free() != 0
            && self.arrived + self.posted < self.buffers.len()
        {
            let index = self.index(self.arrived + self.posted);
            let (message, start) = self.next;
            let (size, produces) = (transfer.size(), transfer.produces());
            let (done, entry) = (&mut self.segments_done, &mut self.buffers[index]);
            let is_ready = |buffer: &mut Buffer| {
                !produces || fill(buffer, message, start..size, done, allowance)
            };
            let Some(buffer) = entry.take_if(is_ready) else {
                break;
            };
            let (end, (region, slot)) = (size.min(start + buffer.size()), transfer.locate(message));
            let remote = Remote::from_bytes(transfer.grant(region)).part(slot + start, end - start);
            let remote = remote.map_err(|_| TOO_SMALL)?;
            let posted = match produces {
                true => send.write(buffer, remote),
                false => send.read(buffer, remote),
            };
            posted.map_err(|refused| Ending::Closed(refused.into()))?;
            self.posted += 1;
            self.next = (message, end);
            if end == size {
                self.next = (message + 1, 0);
                if produces {
                    transfer.finish(traffic);
                }
            }
        }
        Ok(())
    }
}

/// Fills `buffer` with the start of the `rest` of `message`, except for the segments that are `done`.
/// Returns whether it has finished.
fn fill(
    buffer: &mut Buffer,
    message: u64,
    rest: core::ops::Range<usize>,
    done: &mut usize,
    allowance: &mut Allowance,
) -> bool {
    let offsets = (rest.start + *done * SEGMENT_SIZE..rest.end).step_by(SEGMENT_SIZE);
    for (offset, segment) in offsets.zip(buffer.segments_mut().skip(*done)) {
        let len = segment.len().min(rest.end - offset);
        if !allowance.take(len) {
            return false;
        }
        pattern::fill(message, offset, &mut segment[..len]);
        *done += 1;
    }
    *done = 0;
    true
}

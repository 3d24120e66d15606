// SPDX-License-Identifier: GPL-2.0

//! A queue pair's configuration.

use super::{receive::ReceiveRing, MAX_MESSAGE_SIZE};
use crate::{
    device::{Driver, Limits},
    queue::{Params, Polling},
    runtime::{Access, AckTimeout, Cause, CauseResult, RetryCount},
};

/// Queue sizes, access rights and timeouts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How many sends can be in flight: up to the adapter's queue depth, or half of it on Soft-RoCE.
    pub sends: usize,
    /// At least this many receives are posted whenever the handler's sends go out, so the peer can be
    /// given this many credits.
    pub receives: usize,
    /// The size of every buffer, 1 to [`MAX_MESSAGE_SIZE`]. Above 32 KiB, allocation can fail on a
    /// machine whose memory is fragmented.
    pub message_size: usize,
    /// How long to wait for an acknowledgement before retransmitting. Default: 17, about half a second.
    pub ack_timeout: AckTimeout,
    /// How many times to retransmit after that timeout. Default: 6.
    pub retry_count: RetryCount,
    /// How many times to retransmit after "receiver not ready". With the CM, this value is sent to the
    /// peer and applies to the peer's sends. Default: 7, which means for ever.
    pub rnr_retry: RetryCount,
    /// The widest access that a region exposed on this queue pair can have. Default: none.
    pub remote_access: Access,
    /// How many RDMA READs can be outstanding in each direction; further READs wait. The adapter and,
    /// with the CM, the peer can lower it, and many adapters round it down to a power of two. Without
    /// the CM, give both ends the same value. Default: 4.
    pub reads: u8,
    /// The most segments that a posted [`Buffer`](crate::memory::Buffer) can have. Default: 1.
    pub segments: usize,
    /// The SGEs for a [`Gather`](super::Gather): one for each chunk, and one for each stretch of the
    /// buffer around them. It is lowered to the adapter's limit. Default: 1, with which chunks are copied.
    pub gather: usize,
    /// The most received messages that can be [kept](super::Arrival::keep) at once, up to 1024. Each needs
    /// a spare buffer, which is allocated when it is first wanted. Default: 0.
    pub spares: usize,
    /// Where completions are polled. Default: [`Polling::SoftIrq`].
    pub polling: Polling,
    /// The completion vector, modulo the number that the device has. Default: `None`, which lets the core
    /// choose.
    pub vector: Option<u32>,
}

impl Config {
    /// A configuration with these sizes, and defaults for the rest.
    pub const fn new(sends: usize, receives: usize, message_size: usize) -> Self {
        Self {
            sends,
            receives,
            message_size,
            ack_timeout: AckTimeout::masked(17),
            retry_count: RetryCount::masked(6),
            rnr_retry: RetryCount::MAX,
            remote_access: Access::None,
            reads: 4,
            segments: 1,
            gather: 1,
            spares: 0,
            polling: Polling::SoftIrq,
            vector: None,
        }
    }

    /// Checks the sizes against `limits`, and lowers `reads` and `gather` to fit.
    pub(super) fn checked(mut self, limits: &Limits, driver: &Driver) -> CauseResult<Self> {
        let (depth, size) = (limits.queue_depth, self.message_size);
        let most = depth / driver.requests_per_read();
        Cause::limit(phrase!("sends"), self.sends, 1..=most)?;
        Cause::limit(phrase!("receives"), self.receives, 1..=depth)?;
        Cause::limit(phrase!("bytes per message"), size, 1..=MAX_MESSAGE_SIZE)?;
        Cause::limit(phrase!("segments"), self.segments, 1..=limits.segments)?;
        Cause::limit(phrase!("spare buffers"), self.spares, 0..=1024)?;
        self.gather = self.gather.min(limits.send_segments);
        self.reads = self.reads.min(limits.reads);
        Ok(self)
    }

    /// The parameters of the queue under the rings.
    pub(super) fn params(&self, limits: &Limits, driver: &Driver) -> Params {
        Params {
            max_send_wr: self.sends * driver.requests_per_read(),
            max_recv_wr: ReceiveRing::size_for(self.receives, limits.queue_depth),
            max_send_sge: self.segments.max(self.gather),
            transfers: (0, 0),
            polling: self.polling,
            vector: self
                .vector
                .and_then(|it| it.checked_rem(limits.completion_vectors)),
            remote_access: self.remote_access,
            reads: self.reads,
            peer_reads: self.peer_reads(),
            ack_timeout: self.ack_timeout,
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
        }
    }

    /// How many of the peer's RDMA READs can be outstanding.
    pub(crate) fn peer_reads(&self) -> u8 {
        if self.remote_access.includes(Access::Read) {
            self.reads
        } else {
            0
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A queue's configuration, and the sizes that follow from it.

use crate::{
    device::{LinkLayer, Port},
    memory::dma::MAX_MESSAGE_SIZE,
    queue::{Params, Polling},
    runtime::{Access, AckTimeout, Cause, CauseResult, RetryCount},
};
use kernel::page::PAGE_SIZE;

/// A payload starts at a multiple of this, which suits every disk.
pub(super) const PAYLOAD_ALIGNMENT: usize = 4096;
/// `rdma_rw` puts at most this many pages in one MR.
const RW_PAGES_PER_MR: usize = 256;
/// An invalidation, a registration and the READ or WRITE.
const RW_REQUESTS_PER_MR: usize = 3;
const MAX_COUNT: usize = 4096;

/// A [`super::Queue`]'s sizes and timeouts. Each of the four counts can be up to 4096.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How many requests can hold pages at once.
    pub requests: usize,
    /// How many messages can be on their way out at once.
    pub sends: usize,
    /// How many messages can have arrived, and not yet be dropped. The peer must not send more: on
    /// InfiniBand and RoCE it would wait, and on iWARP the connection ends.
    pub receives: usize,
    /// How many items the [`super::Mailbox`] holds.
    pub mail: usize,
    /// The longest message to send, without any pages that are gathered after it.
    pub send_size: usize,
    /// The longest message to receive.
    pub receive_size: usize,
    /// Where a received message's payload starts, up to 4096. That byte is aligned to 4 KiB in memory, so
    /// that a disk can take the [`super::Payload`] as it is. Default: 0.
    pub payload_offset: usize,
    /// The most segments of a READ or WRITE; see [`Self::max_transfer_pages`]. Default: 0, for none.
    pub transfer_pages: usize,
    /// The most pages that an exposure can touch. Each request gets an MR of this size, and the peer may
    /// read and write what is exposed to it. Default: 0, for none.
    pub exposure_pages: usize,
    /// The completion vector, modulo the number that the device has. Default: `None`, which lets the core
    /// take them in turn.
    pub vector: Option<u32>,
    /// How many RDMA READs can be outstanding in each direction. The adapter and the peer can lower it.
    /// Default: 16.
    pub reads: u8,
    /// As for [`crate::qp::Config`]. Default: 17, about half a second.
    pub ack_timeout: AckTimeout,
    /// As for [`crate::qp::Config`]. Default: 7, as in Linux's own storage ULPs. Soft-RoCE takes that to
    /// mean for ever, so the protocol needs a timeout of its own.
    pub retry_count: RetryCount,
}

/// What a [`Config`] comes to on one port.
pub(super) struct Sizes {
    pub(super) params: Params,
    /// The most work requests that one request can need.
    pub(super) longest_chain: usize,
    /// Whether a READ of one byte follows each READ. See [`crate::device::Driver::requests_per_read`].
    pub(super) confirms_reads: bool,
}

/// The most work requests that `rdma_rw` makes of `pages` segments on `port`.
fn transfer_chain(port: &Port, pages: usize) -> usize {
    let limits = port.device().limits();
    let per_request = match port.link_layer() {
        // Every READ goes through an MR.
        LinkLayer::Iwarp => limits.send_segments,
        _ => limits.send_segments.min(limits.segments),
    };
    let per_mr = limits.region_size.checked_div(limits.region_page_size);
    let mrs = per_mr.map_or(0, |it| pages.div_ceil(it.clamp(1, RW_PAGES_PER_MR)));
    pages.div_ceil(per_request).max(RW_REQUESTS_PER_MR * mrs)
}

impl Config {
    /// A configuration for `depth` requests, sends, receives and items of mail, and for messages of these
    /// sizes. The rest has its default.
    pub const fn new(depth: usize, send_size: usize, receive_size: usize) -> Self {
        Self {
            requests: depth,
            sends: depth,
            receives: depth,
            mail: depth,
            send_size,
            receive_size,
            payload_offset: 0,
            transfer_pages: 0,
            exposure_pages: 0,
            vector: None,
            reads: 16,
            ack_timeout: AckTimeout::masked(17),
            retry_count: RetryCount::MAX,
        }
    }

    /// The most that [`Self::transfer_pages`] can be on `port`: a power of two, and at most 4096. One such
    /// transfer takes up to half of the adapter's send queue.
    pub fn max_transfer_pages(port: &Port) -> usize {
        let room = port.device().limits().queue_depth / 2;
        let mut counts = (0..=12).rev().map(|log| 1 << log);
        (counts.find(|&pages| transfer_chain(port, pages) <= room)).unwrap_or(0)
    }

    pub(super) fn checked(&self, port: &Port) -> CauseResult<Sizes> {
        let limits = port.device().limits();
        let depth = limits.queue_depth.min(u16::MAX.into());
        let limit = Cause::limit;
        limit(phrase!("requests"), self.requests, 0..=MAX_COUNT)?;
        limit(phrase!("sends"), self.sends, 1..=MAX_COUNT)?;
        limit(phrase!("receives"), self.receives, 1..=depth.min(MAX_COUNT))?;
        limit(phrase!("items of mail"), self.mail, 0..=MAX_COUNT)?;
        limit(
            phrase!("bytes per send"),
            self.send_size,
            1..=MAX_MESSAGE_SIZE,
        )?;
        limit(
            phrase!("bytes per receive"),
            self.receive_size,
            1..=MAX_MESSAGE_SIZE,
        )?;
        let offsets = 0..=self.receive_size.min(PAYLOAD_ALIGNMENT);
        limit(
            phrase!("bytes before the payload"),
            self.payload_offset,
            offsets,
        )?;
        let most = Self::max_transfer_pages(port);
        limit(phrase!("pages per transfer"), self.transfer_pages, 0..=most)?;
        let most = limits.region_size / PAGE_SIZE;
        limit(phrase!("pages per exposure"), self.exposure_pages, 0..=most)?;

        let exposes = self.exposure_pages != 0;
        let confirms_reads = port.device().driver().abandons_reads && self.transfer_pages != 0;
        let longest_chain =
            transfer_chain(port, self.transfer_pages).max(1) + usize::from(confirms_reads);
        // An exposure's registration may be unsignalled, and still count when it is invalidated.
        let per_request = longest_chain.max(2 * usize::from(exposes));
        let reads = self.reads.min(limits.reads);
        let params = Params {
            max_send_wr: (self.sends + self.requests * per_request).min(depth),
            max_recv_wr: self.receives,
            max_send_sge: limits.send_segments,
            transfers: (self.requests, self.transfer_pages),
            polling: Polling::Workqueue,
            vector: self
                .vector
                .and_then(|it| it.checked_rem(limits.completion_vectors)),
            remote_access: if exposes {
                Access::ReadWrite
            } else {
                Access::None
            },
            reads,
            peer_reads: if exposes { reads } else { 0 },
            ack_timeout: self.ack_timeout,
            retry_count: self.retry_count,
            rnr_retry: RetryCount::MAX,
        };
        Ok(Sizes {
            params,
            longest_chain,
            confirms_reads,
        })
    }
}

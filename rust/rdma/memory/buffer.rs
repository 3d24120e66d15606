// SPDX-License-Identifier: GPL-2.0

//! The local side of an RDMA READ or WRITE.

use super::{dma::MAX_MESSAGE_SIZE, ProtectionDomain, RawMemory};
use crate::runtime::{Cause, CauseResult, During, Handle, Result};
use kernel::prelude::*;
use rdma_sys as sys;

/// The local memory of an RDMA READ or WRITE, in one or more segments. No peer can access it.
///
/// Posting a READ or WRITE moves the buffer into the queue pair, and
/// [`crate::qp::Handler::transferred`] returns it.
///
/// # Invariants
///
/// The CPU accesses the blocks only through this value. The adapter accesses them only between
/// `sync_for_device` and `sync_for_cpu`, while a queue pair owns this value. `entries` has one
/// entry for each block, with the block's DMA address and the local key of its PD.
#[doc(alias = "ib_sge")]
pub struct Buffer {
    raw: Handle<RawMemory>,
    entries: KVec<sys::ib_sge>,
    size: usize,
}

impl Buffer {
    /// Allocates a zeroed buffer of `size` bytes in one segment. It may sleep.
    ///
    /// # Errors
    ///
    /// The same as [`Self::with_segments`].
    pub fn new(pd: &ProtectionDomain, size: usize) -> Result<Self> {
        Self::with_segments(pd, &[size])
    }

    /// Allocates a zeroed buffer with one segment for each of `sizes`. A transfer uses the segments
    /// in order. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if `sizes` is empty or longer than [`crate::Limits::segments`], or if a
    ///   size is 0, above [`MAX_MESSAGE_SIZE`] or too large for one DMA mapping.
    /// - [`Cause::Errno`] if a segment cannot be allocated or mapped. Each is physically
    ///   contiguous, so a segment above 32 KiB can fail when memory is fragmented.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    pub fn with_segments(pd: &ProtectionDomain, sizes: &[usize]) -> Result<Self> {
        Self::allocate(pd, sizes).during(phrase!("allocating a buffer"))
    }

    fn allocate(pd: &ProtectionDomain, sizes: &[usize]) -> CauseResult<Self> {
        Cause::limit(
            phrase!("segments"),
            sizes.len(),
            1..=pd.device().limits().segments,
        )?;
        for &size in sizes {
            Cause::limit(phrase!("bytes in a segment"), size, 1..=MAX_MESSAGE_SIZE)?;
        }
        let raw = RawMemory::new(pd, sizes.iter().copied())?;
        // Each post writes to the list, so it gets cache lines of its own.
        let mut entries = KVec::with_capacity(sizes.len().next_multiple_of(8), GFP_KERNEL)?;
        for _ in sizes {
            entries.push(sys::ib_sge::default(), GFP_KERNEL)?;
        }
        raw.with_mappings(|mappings| {
            for (entry, mapping) in entries.iter_mut().zip(mappings) {
                (entry.addr, entry.lkey) = (mapping.address(), pd.local_key());
                // SAFETY: The blocks are new, so no reference to their bytes exists.
                unsafe { mapping.for_cpu(0, usize::MAX) };
            }
        });
        // INVARIANT: No other handle exists. If there were no mappings, the scope has been revoked,
        // so the entries will never be posted.
        Ok(Self {
            raw,
            entries,
            size: sizes.iter().sum(),
        })
    }

    /// The size of all segments together.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes of each segment.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: By the type invariant, the adapter uses the blocks only while a queue pair owns
        // `self`, and no other value accesses them.
        (self.raw.blocks.iter()).map(|block| unsafe { &*block.bytes() })
    }

    /// The bytes of each segment, for writing.
    #[inline]
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: As in `segments`. The borrow is exclusive, and each block is yielded once.
        (self.raw.blocks.iter()).map(|block| unsafe { &mut *block.bytes() })
    }

    /// As [`RawMemory::leak`].
    pub(crate) fn leak(&self) {
        self.raw.leak();
    }

    /// Checks that a queue pair in `pd`, with a limit of `segments`, can transfer `len` bytes of
    /// the buffer.
    #[inline]
    pub(crate) fn check(&self, pd: &ProtectionDomain, segments: usize, len: usize) -> CauseResult {
        self.raw.check_pd(pd)?;
        Cause::limit(phrase!("segments"), self.entries.len(), 1..=segments)?;
        Cause::limit(phrase!("bytes of the buffer"), len, 0..=self.size)
    }

    /// Syncs the first `len` bytes for the adapter. Returns their scatter list and its number of
    /// entries. The list is valid until `self` is next used, even if `self` is moved.
    #[inline]
    pub(crate) fn sync_for_device(&mut self, mut len: usize) -> (*mut sys::ib_sge, usize) {
        let mut count = 0;
        self.raw.with_mappings(|mappings| {
            let segments = self.raw.blocks.iter().zip(mappings);
            for (entry, (block, mapping)) in self.entries.iter_mut().zip(segments) {
                let used = len.min(block.bytes().len());
                mapping.for_device(0, used);
                entry.length = used as u32;
                len -= used;
                count += usize::from(used != 0);
            }
        });
        (self.entries.as_mut_ptr(), count)
    }

    /// Syncs those bytes for the CPU again, after the work request has completed.
    #[inline]
    pub(crate) fn sync_for_cpu(&mut self) {
        self.raw.with_mappings(|mappings| {
            for (entry, mapping) in self.entries.iter().zip(mappings) {
                // SAFETY: `self` is borrowed exclusively, so no reference to a segment exists.
                unsafe { mapping.for_cpu(0, entry.length as usize) };
            }
        });
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The local side of an RDMA READ or WRITE.

use super::{dma::MAX_MESSAGE_SIZE, ProtectionDomain, RawMemory};
use crate::runtime::{Cause, CauseResult, During, Handle, Result};
use kernel::prelude::*;
use rdma_sys as sys;

/// Memory to read into or write from, in one or more segments. No peer can reach it.
///
/// Posting takes it away, and [`crate::qp::Handler::transferred`] gives it back.
///
/// # Invariants
///
/// Only this value reaches the blocks, and the adapter only from `lend` to `reclaim`.
/// `entries` has one entry for each block, with its DMA address and the key of its PD.
#[doc(alias = "ib_sge")]
pub struct Buffer {
    raw: Handle<RawMemory>,
    entries: KVec<sys::ib_sge>,
    size: usize,
}

impl Buffer {
    /// Allocates `size` zeros in one segment. It sleeps.
    pub fn new(pd: &ProtectionDomain, size: usize) -> Result<Self> {
        Self::with_segments(pd, &[size])
    }

    /// Allocates a segment of each size, 1 to [`MAX_MESSAGE_SIZE`]; above 32 KiB, that can fail on a
    /// machine whose memory is fragmented. A transfer gathers from them, or scatters to them, in
    /// order. [`crate::Limits::segments`] says how many there can be. It sleeps.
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
            Cause::limit(phrase!("bytes a segment"), size, 1..=MAX_MESSAGE_SIZE)?;
        }
        let raw = RawMemory::new(pd, sizes.iter().copied())?;
        let mut entries = KVec::new();
        for _ in sizes {
            entries.push(sys::ib_sge::default(), GFP_KERNEL)?;
        }
        raw.with_mappings(|mappings| {
            for (entry, mapping) in entries.iter_mut().zip(mappings) {
                (entry.addr, entry.lkey) = (mapping.address(), pd.local_key());
                // SAFETY: Nothing has been lent yet.
                unsafe { mapping.for_cpu(0, usize::MAX) };
            }
        });
        // INVARIANT: The handle is new. Without mappings the scope is revoked, and nothing is posted.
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

    /// Its segments.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: By the type invariant. While it is lent, the queue pair has it.
        (self.raw.blocks.iter()).map(|block| unsafe { &*block.bytes() })
    }

    /// Its segments, to be filled.
    #[inline]
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: As in `segments`. The borrow is exclusive, and each block comes once.
        (self.raw.blocks.iter()).map(|block| unsafe { &mut *block.bytes() })
    }

    /// As [`RawMemory::leak`].
    pub(crate) fn leak(&self) {
        self.raw.leak();
    }

    /// Fails unless a queue pair in `pd`, which takes `segments`, can transfer `len` bytes of it.
    #[inline]
    pub(crate) fn check(&self, pd: &ProtectionDomain, segments: usize, len: usize) -> CauseResult {
        self.raw.check_pd(pd)?;
        Cause::limit(phrase!("segments"), self.entries.len(), 1..=segments)?;
        Cause::limit(phrase!("bytes of the buffer"), len, 0..=self.size)
    }

    /// Hands the first `len` bytes to the adapter. The result is their scatter list and its length,
    /// valid until the next use of `self`, which may be moved.
    #[inline]
    pub(crate) fn lend(&mut self, mut len: usize) -> (*mut sys::ib_sge, usize) {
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

    /// Takes back what was lent, once its request has completed.
    #[inline]
    pub(crate) fn reclaim(&mut self) {
        self.raw.with_mappings(|mappings| {
            for (entry, mapping) in self.entries.iter().zip(mappings) {
                // SAFETY: We are borrowed exclusively, so no segment is.
                unsafe { mapping.for_cpu(0, entry.length as usize) };
            }
        });
    }
}

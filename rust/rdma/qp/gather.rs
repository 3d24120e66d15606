// SPDX-License-Identifier: GPL-2.0

//! Sends that the adapter gathers from a send buffer and from the caller's chunks.

use super::send::Slot;
use crate::{
    memory::{
        dma::{Block, Mapping},
        Chunk,
    },
    runtime::{Cause, CauseResult, During, Phrase, Result},
};
use core::ops::{Deref, DerefMut, Range};
use kernel::{dma::DataDirection, prelude::*, sync::Arc};
use rdma_sys as sys;

/// Part of a chunk, mapped. Fields drop in order: it is unmapped before it can be freed.
struct Held {
    _mapping: Mapping,
    _block: Arc<Block>,
}

/// The scatter/gather list of one entry of the send ring. It never grows, so it never moves.
pub(super) struct List {
    sges: KVec<sys::ib_sge>,
    held: KVec<Held>,
    /// The most SGEs that the QP takes.
    limit: usize,
}

impl List {
    pub(super) fn new(sges: usize) -> CauseResult<Self> {
        // A single SGE is the send buffer's.
        let limit = if sges > 1 { sges } else { 0 };
        Ok(Self {
            sges: KVec::with_capacity(limit, GFP_KERNEL)?,
            held: KVec::with_capacity(limit, GFP_KERNEL)?,
            limit,
        })
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Lets go of the chunks. The entry must not be posted.
    #[inline(never)]
    pub(super) fn clear(&mut self) {
        self.sges.clear();
        self.held.clear();
    }

    fn push(&mut self, addr: u64, len: usize, lkey: u32) {
        // Some adapters read a length of 0 as 2 GiB.
        if len != 0 {
            let length = len as u32;
            // `Gather::has_room` has seen to the capacity.
            let _ = (self.sges).push_within_capacity(sys::ib_sge { addr, length, lkey });
        }
    }
}

/// A [`Slot`] in whose message parts of [`Chunk`]s stand in for parts of the buffer.
///
/// Lay the message out in the buffer as usual, but leave gaps, and [attach](Self::attach) a chunk to
/// each. Without enough SGEs the chunk is copied into its gap, so the same code works on every adapter.
/// [`Config::gather`](super::Config::gather) says how many SGEs to ask for.
///
/// # Examples
///
/// ```
/// use rdma::{memory::Chunk, qp::Slot};
///
/// /// Sends a header of 8 bytes, followed by all of `body`.
/// fn send(slot: Slot<'_>, number: u64, body: &Chunk) -> rdma::Result {
///     let mut message = slot.gather();
///     message.attach(8, body, 0..body.len())?;
///     message[..8].copy_from_slice(&number.to_le_bytes());
///     message.post(8 + body.len())
/// }
/// ```
///
/// # Invariants
///
/// The list of the slot's entry describes the first `listed` bytes of the message.
#[doc(alias = "ib_sge")]
pub struct Gather<'a> {
    slot: Slot<'a>,
    listed: usize,
    /// The end of the last gap.
    end: usize,
}

impl<'a> Slot<'a> {
    /// Lets chunks stand in for parts of the buffer.
    #[inline]
    pub fn gather(mut self) -> Gather<'a> {
        // An earlier `Gather` may have been dropped without being posted.
        self.list().clear();
        Gather {
            slot: self,
            listed: 0,
            end: 0,
        }
    }
}

impl Gather<'_> {
    /// Whether there are SGEs for a chunk at the offset `at`, and for the buffer before and after it.
    #[inline]
    pub fn has_room(&mut self, at: usize) -> bool {
        let (before, list) = (usize::from(at != self.listed), self.slot.list());
        list.sges.len() + before + 2 <= list.limit
    }

    /// Makes `chunk[range]` the bytes of the message from the offset `at` on. Returns whether the CPU
    /// was spared those bytes, which it is not if it copies them, bounces them or cleans them from its cache.
    /// Whatever is written to the gap afterwards may or may not be sent instead.
    ///
    /// # Errors
    ///
    /// [`Cause::Limit`] if `range` is not in `chunk`, if the gap is not in the buffer, or if it starts
    /// before the end of the last gap.
    pub fn attach(&mut self, at: usize, chunk: &Chunk, range: Range<usize>) -> Result<bool> {
        const STEP: Phrase = phrase!("attaching a chunk");
        let (size, len) = (self.slot.len(), range.len());
        let ends = range.start..=chunk.len();
        Cause::limit(phrase!("as the end of the range"), range.end, ends).during(STEP)?;
        Cause::limit(phrase!("as the offset"), at, self.end..=size).during(STEP)?;
        Cause::limit(phrase!("bytes"), len, 0..=size - at).during(STEP)?;
        self.end = at + len;

        let (device, block) = (self.slot.device(), &chunk.block);
        let mapping = (len != 0 && self.has_room(at)).then(|| {
            // SAFETY: The range is in the block. The list holds both until the send has completed or
            // the QP is destroyed, and the ring is dropped while the device is registered.
            unsafe { Mapping::of_range(device, block, range.clone(), DataDirection::ToDevice) }
        });
        // A mapping fails when the bounce buffers have run out.
        let Some(Ok(mapping)) = mapping else {
            self.slot[at..self.end].copy_from_slice(&chunk[range]);
            return Ok(false);
        };
        let (address, lkey) = self.slot.address();
        let (list, chunk_address) = (self.slot.list(), mapping.address());
        let is_spared = !mapping.needs_sync();
        let held = Held {
            _mapping: mapping,
            _block: block.clone(),
        };
        (list.held.push_within_capacity(held).or(Err(ENOMEM))).during(STEP)?;
        list.push(address + self.listed as u64, at - self.listed, lkey);
        list.push(chunk_address, len, lkey);
        // INVARIANT: Those were the bytes up to the end of the gap.
        self.listed = self.end;
        Ok(is_spared)
    }

    /// Sends the first `len` bytes.
    ///
    /// # Errors
    ///
    /// [`Cause::Limit`] if `len` is more than the size of the buffer, or cuts off part of a gap.
    #[inline]
    pub fn post(self, len: usize) -> Result {
        self.stage(len, false)
    }

    /// As [`Self::post`], and [`super::Handler::sent`] is called when the peer's adapter has the message.
    ///
    /// # Errors
    ///
    /// As for [`Self::post`].
    #[inline]
    pub fn post_signalled(self, len: usize) -> Result {
        self.stage(len, true)
    }

    fn stage(mut self, len: usize, signal: bool) -> Result {
        let lengths = self.end..=self.slot.len();
        Cause::limit(phrase!("bytes"), len, lengths).during(phrase!("sending"))?;
        if self.listed == 0 {
            return self.slot.stage(len, signal, sys::IB_WR_SEND, 0);
        }
        let (address, lkey) = self.slot.address();
        let list = self.slot.list();
        list.push(address + self.listed as u64, len - self.listed, lkey);
        let (sges, count) = (list.sges.as_mut_ptr(), list.sges.len());
        // SAFETY: The entry's list is within its limit. It names only chunks that it holds, and the
        // first `len` bytes of the buffer.
        unsafe { self.slot.stage_list(sges, count, len, signal) };
        Ok(())
    }
}

impl Deref for Gather<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.slot
    }
}

impl DerefMut for Gather<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.slot
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Receive buffers, and the messages that borrow them from their queue.

use super::{config::PAYLOAD_ALIGNMENT, inbox::Arrival, shared::Shared, Config, Pages, Segment};
use crate::{
    memory::dma::{Block, Mapping},
    queue::Parts,
    runtime::{Cause, CauseResult, Fifo, Refused},
};
use core::{
    ops::{Deref, Range},
    ptr,
};
use kernel::{
    dma::DataDirection::FromDevice, error::to_result, page::PAGE_SIZE, prelude::*, sync::Arc,
};
use rdma_sys as sys;

/// The memory of every receive. It lasts as long as any message, even after the device has gone.
///
/// # Invariants
///
/// Each block has at least `start + size` bytes.
pub(super) struct ReceiveBuffers {
    blocks: KVec<Block>,
    /// Where a message starts in its block.
    start: usize,
    size: usize,
}

impl ReceiveBuffers {
    pub(super) fn new(config: &Config) -> CauseResult<Self> {
        let (offset, size) = (config.payload_offset, config.receive_size);
        // kmalloc aligns a power-of-two size to that size.
        let (start, len) = match offset {
            0 => (0, size),
            _ => (
                PAYLOAD_ALIGNMENT - offset,
                (PAYLOAD_ALIGNMENT - offset + size).next_power_of_two(),
            ),
        };
        let mut blocks = KVec::with_capacity(config.receives, GFP_KERNEL)?;
        for _ in 0..config.receives {
            blocks.push(Block::new(len)?, GFP_KERNEL)?;
        }
        // INVARIANT: `len` is at least `start + size`.
        Ok(Self {
            blocks,
            start,
            size,
        })
    }

    #[inline]
    fn first_byte(&self, index: u16) -> *mut u8 {
        let block = self.blocks[usize::from(index)].bytes();
        block.cast::<u8>().wrapping_add(self.start)
    }
}

struct Slot {
    mapping: Mapping,
    wr: sys::ib_recv_wr,
    sge: sys::ib_sge,
    /// How many bytes were synced for the CPU.
    len: usize,
}

/// The device's side of the [`ReceiveBuffers`].
///
/// # Invariants
///
/// Each buffer is in one place: in `posted`, in a [`Received`], or among the spent ones.
pub(super) struct Receives {
    /// Empty before [`Self::map`] and after [`Self::unmap`].
    slots: KVVec<Slot>,
    /// In the order of posting, which is the order of completion.
    posted: Fifo<u16>,
    /// Swapped with the inbox's list of spent buffers.
    pub(super) spent: KVec<u16>,
}

impl Receives {
    pub(super) fn new(config: &Config) -> CauseResult<Self> {
        Ok(Self {
            slots: KVVec::with_capacity(config.receives, GFP_KERNEL)?,
            posted: Fifo::new(config.receives)?,
            spent: KVec::with_capacity(config.receives, GFP_KERNEL)?,
        })
    }

    /// # Safety
    ///
    /// `parts` describes a live QP, and `lkey` is its PD's. Before the device or `buffers` go, and when no
    /// receive is posted, `self` is dropped or [`Self::unmap`] is called.
    pub(super) unsafe fn map(
        &mut self,
        buffers: &ReceiveBuffers,
        parts: &Parts,
        lkey: u32,
    ) -> CauseResult {
        for block in &buffers.blocks {
            // SAFETY: By this function's requirements.
            let mapping = unsafe { Mapping::new((*parts.qp).device, block, FromDevice) }?;
            let mut wr = sys::ib_recv_wr {
                num_sge: 1,
                ..Default::default()
            };
            // SAFETY: The union is zeroed, which is valid for every member.
            *unsafe { wr.__bindgen_anon_1.wr_cqe.as_mut() } = parts.receive_cqe;
            let sge = sys::ib_sge {
                addr: mapping.address() + buffers.start as u64,
                length: buffers.size as u32,
                lkey,
            };
            let len = 0;
            (self.slots).push(
                Slot {
                    mapping,
                    wr,
                    sge,
                    len,
                },
                GFP_KERNEL,
            )?;
        }
        Ok(())
    }

    /// Posts the buffers of `spent` as one chain.
    ///
    /// # Safety
    ///
    /// `qp` is the live QP that the buffers were mapped for.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        qp: *mut sys::ib_qp,
        buffers: &ReceiveBuffers,
    ) -> CauseResult {
        if self.spent.is_empty() {
            return Ok(());
        }
        let (slots, mut chain) = (self.slots.as_mut_ptr(), ptr::null_mut());
        for &index in self.spent.iter().rev() {
            // SAFETY: Each buffer has a slot, and is in the list only once, by the type invariant.
            let slot = unsafe { &mut *slots.add(index.into()) };
            slot.mapping.for_device(buffers.start, slot.len);
            (slot.wr.next, slot.wr.sg_list) = (chain, &raw mut slot.sge);
            chain = &raw mut slot.wr;
        }
        // INVARIANT: They move from one place to the other, which has room for all.
        for &index in &self.spent {
            let _ = self.posted.push(index);
        }
        self.spent.clear();
        let mut refused = ptr::null();
        // SAFETY: `qp` is valid, the driver copies the chain, and the buffers stay until `unmap`.
        Ok(to_result(unsafe {
            sys::ib_post_recv(qp, chain, &mut refused)
        })?)
    }

    /// The message of the oldest posted receive.
    ///
    /// # Safety
    ///
    /// `arrival` is that receive's completion, and the buffers are those of `shared`.
    #[inline]
    pub(super) unsafe fn take(
        &mut self,
        shared: &Arc<Shared>,
        arrival: Arrival,
    ) -> Option<Received> {
        let (index, buffers) = (self.posted.pop()?, &shared.buffers);
        let len = buffers.size.min(arrival.len as usize);
        if let Some(slot) = self.slots.get_mut(usize::from(index)) {
            slot.len = len;
            // SAFETY: The buffer was posted until now, so no reference to it exists.
            unsafe { slot.mapping.for_cpu(buffers.start, len) };
        }
        // INVARIANT: The buffer has left `posted`, and its receive has completed.
        Some(Received {
            shared: shared.clone(),
            index,
            len: len as u32,
        })
    }

    /// Ends the mappings. The messages that have arrived can still be taken.
    pub(super) fn unmap(&mut self, buffers: &ReceiveBuffers) {
        for slot in (self.posted.iter()).filter_map(|&index| self.slots.get(usize::from(index))) {
            // SAFETY: No reference to a posted buffer exists.
            unsafe { slot.mapping.for_cpu(buffers.start, buffers.size) };
        }
        self.slots.clear();
    }

    /// Keeps the mappings for ever, and gives up the messages that have arrived.
    pub(super) fn leak(&mut self) {
        core::mem::forget(core::mem::take(&mut self.slots));
        while self.posted.pop().is_some() {}
    }
}

/// A message from the peer. It dereferences to its bytes, which stay valid even after the queue has gone.
///
/// It owns one of its queue's receives, which is posted again when the message is dropped. That can happen
/// in any context.
///
/// # Invariants
///
/// Buffer `index` of `shared` is not posted and is ours alone, and `len` is at most its size.
pub struct Received {
    shared: Arc<Shared>,
    index: u16,
    len: u32,
}

impl Received {
    /// Turns the bytes in `range` into [`Pages`], for a disk or another queue, without copying them.
    ///
    /// # Errors
    ///
    /// [`Cause::Limit`], with the message, if `range` is empty or extends beyond the message.
    #[inline]
    pub fn into_payload(self, range: Range<usize>) -> Result<Payload, Refused<Self>> {
        let ends = range.start.saturating_add(1)..=self.len();
        match Cause::limit(phrase!("bytes of the message"), range.end, ends) {
            Ok(()) => {
                let start = self
                    .shared
                    .buffers
                    .first_byte(self.index)
                    .wrapping_add(range.start);
                let segment = Segment {
                    // SAFETY: The byte is in the block, so in the kernel's linear map.
                    page: unsafe { sys::virt_to_page(start.cast()) },
                    offset: (start.addr() % PAGE_SIZE) as u32,
                    len: range.len() as u32,
                };
                // INVARIANT: Checked above.
                Ok(Payload {
                    message: self,
                    segment,
                })
            }
            Err(cause) => Err(Refused(cause.during(phrase!("taking a payload")), self)),
        }
    }
}

impl Deref for Received {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let start = self.shared.buffers.first_byte(self.index);
        // SAFETY: By the type invariant, these bytes are allocated and nothing writes to them.
        unsafe { core::slice::from_raw_parts(start, self.len as usize) }
    }
}

impl Drop for Received {
    #[inline]
    fn drop(&mut self) {
        // The list has room for every buffer.
        (self.shared).update(|inbox| _ = inbox.spent.push_within_capacity(self.index));
    }
}

/// Part of a [`Received`] message, as [`Pages`].
///
/// # Invariants
///
/// `segment` is not empty, and lies within `message`.
pub struct Payload {
    message: Received,
    segment: Segment,
}

// SAFETY: The page is only an address, which `message` keeps valid.
unsafe impl Send for Payload {}

impl Payload {
    /// The whole message again.
    #[inline]
    pub fn into_message(self) -> Received {
        self.message
    }
}

// SAFETY: The fields never change. The bytes are zeroed kmalloc memory that `message` keeps and that only
// it can reach, and it lends them to nobody while it is in here.
unsafe impl Pages for Payload {
    #[inline]
    fn segments(&self) -> impl ExactSizeIterator<Item = Segment> {
        core::iter::once(self.segment)
    }
}

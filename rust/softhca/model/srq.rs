// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues (SRQs).

use crate::bus::Bus;
use crate::error::{require, Error, Result};
use crate::limits::{Limits, MAX_SRQS};
use crate::owner::Owner;
use crate::ring::{IdQueue, Ring};
use crate::table::Table;
use crate::work::ReceiveRequest;

const NO_SUCH_SRQ: Error = Error::Invalid("no such SRQ");

/// The memory of an SRQ.
pub struct SrqBuffer<B: Bus>(Ring<B, ReceiveRequest<B>>);

impl<B: Bus> SrqBuffer<B> {
    /// Allocates room for exactly `max_wr` work requests.
    pub fn new(owner: Owner, max_wr: u32, limits: &Limits) -> Result<Self> {
        let fits = (1..=limits.work_requests).contains(&max_wr);
        require(fits, "the SRQ's size is outside the adapter's limits")?;
        Ring::new(owner, max_wr as usize).map(Self)
    }
}

/// The answer to `ib_query_srq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqAttributes {
    /// The size of the queue.
    pub max_wr: u32,
    /// The most SGEs in a work request.
    pub max_sge: u32,
    /// When a QP leaves fewer requests than this, the SRQ raises an event and sets this to 0.
    pub limit: u32,
}

/// A shared receive queue.
pub struct Srq<B: Bus> {
    handle: B::SrqHandle,
    receives: Ring<B, ReceiveRequest<B>>,
    max_sge: u32,
    limit: u32,
}

impl<B: Bus> Srq<B> {
    /// An empty SRQ without a limit.
    pub fn new(
        handle: B::SrqHandle,
        SrqBuffer(receives): SrqBuffer<B>,
        max_sge: u32,
        limits: &Limits,
    ) -> Result<Self> {
        require(
            max_sge <= limits.receive_sges,
            "more SGEs than the adapter supports",
        )?;
        Ok(Self {
            handle,
            receives,
            max_sge,
            limit: 0,
        })
    }
}

/// An adapter's SRQs.
pub struct Srqs<B: Bus> {
    table: Table<B, Srq<B>, MAX_SRQS>,
    below_limit: IdQueue<B, MAX_SRQS>,
}

impl<B: Bus> Srqs<B> {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            table: Table::new()?,
            below_limit: IdQueue::new()?,
        })
    }

    /// Returns the SRQ's ID, or the SRQ itself if `owner` has its share.
    pub fn add(&mut self, owner: Owner, srq: B::Box<Srq<B>>) -> Result<u32, B::Box<Srq<B>>> {
        self.table.insert(owner, srq)
    }

    /// Takes an SRQ out of the table, for the caller to free. Its requests never complete.
    pub fn remove(&mut self, id: u32) -> Option<B::Box<Srq<B>>> {
        self.table
            .remove(id)
            .inspect(|_| self.below_limit.remove(id))
    }

    /// The SRQ's present attributes.
    pub fn attributes(&self, id: u32) -> Result<SrqAttributes> {
        let srq = self.table.get(id).ok_or(NO_SUCH_SRQ)?;
        Ok(SrqAttributes {
            max_wr: srq.receives.capacity() as u32,
            max_sge: srq.max_sge,
            limit: srq.limit,
        })
    }

    /// Moves the SRQ to `buffer` and sets its limit, or does neither. The old memory is left in
    /// `buffer`, for the caller to free.
    pub fn modify(
        &mut self,
        id: u32,
        buffer: Option<&mut SrqBuffer<B>>,
        limit: Option<u32>,
    ) -> Result {
        let srq = self.table.get_mut(id).ok_or(NO_SUCH_SRQ)?;
        let limit = limit.unwrap_or(srq.limit);
        let size = buffer
            .as_ref()
            .map_or(&srq.receives, |new| &new.0)
            .capacity();
        require(limit as usize <= size, "the SRQ's limit is above its size")?;
        require(
            srq.receives.len() <= size,
            "the SRQ holds more than its new size",
        )?;
        if let Some(SrqBuffer(spare)) = buffer {
            while let Some(request) = srq.receives.pop() {
                spare.push(request)?;
            }
            core::mem::swap(&mut srq.receives, spare);
        }
        srq.limit = limit;
        Ok(())
    }

    /// Appends a work request.
    pub fn post(&mut self, id: u32, request: ReceiveRequest<B>) -> Result {
        let srq = self.table.get_mut(id).ok_or(NO_SUCH_SRQ)?;
        let fits = request.buffers.entries().len() <= srq.max_sge as usize;
        require(fits, "more SGEs than the SRQ was created for")?;
        srq.receives.push(request)
    }

    /// Takes the oldest request, if it has room for `len` bytes.
    pub(crate) fn take(&mut self, id: u32, len: usize) -> Option<ReceiveRequest<B>> {
        let srq = self.table.get_mut(id)?;
        srq.receives
            .get(0)
            .filter(|oldest| oldest.buffers.bytes() >= len)?;
        let request = srq.receives.pop();
        if srq.receives.len() < srq.limit as usize {
            srq.limit = 0;
            self.below_limit.add(id);
        }
        request
    }

    pub(crate) fn has_upcalls(&self) -> bool {
        !self.below_limit.is_empty()
    }

    /// The next SRQ that has fallen below its limit.
    pub(crate) fn next_upcall(&mut self) -> Option<B::SrqHandle> {
        Some(self.table.get(self.below_limit.pop()?)?.handle)
    }
}

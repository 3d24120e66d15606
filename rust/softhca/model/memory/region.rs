// SPDX-License-Identifier: GPL-2.0

//! The kinds of memory region.

use super::{Access, Pd};
use crate::bus::Bus;
use crate::error::{require, Error, Result};
use crate::{limits::MAX_REGION_PAGES, owner::Owner};
use core::num::NonZeroUsize;

/// The arguments of a fast registration.
#[derive(Clone, Copy)]
pub struct Registration {
    /// The ID of the region.
    pub region: u32,
    /// The new L_Key and R_Key.
    pub key: u32,
    /// The rights that the key gives.
    pub access: Access,
    /// The address by which requests name the first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: u64,
}

/// The part of a list of pages that a key reaches.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The address by which requests name the first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: u64,
    /// The offset of the first byte in the first page.
    pub start: usize,
    /// The rights that the key gives.
    pub access: Access,
}

/// A memory region.
pub struct Region<B: Bus> {
    pub(super) pd: Pd,
    pub(super) kind: Kind<B>,
}

pub(super) enum Kind<B: Bus> {
    /// All of memory, for local access by DMA address.
    Dma(Access),
    Fast(FastRegion<B>),
    /// A program's memory. Its key is valid until the region is removed.
    User(B::PinnedPages, Extent),
}

pub(super) struct FastRegion<B: Bus> {
    /// The pages of the last `ib_map_mr_sg`. They take effect at the next registration.
    pub(super) mapped: PageList<B>,
    /// The pages of the last registration.
    pub(super) pages: PageList<B>,
    /// The registration, until it is invalidated.
    pub(super) valid: Option<Registration>,
}

/// A list of pages with a fixed capacity.
pub(super) struct PageList<B: Bus> {
    slots: B::Array<B::DmaBuffer>,
    pub(super) len: usize,
    /// The size that the adapter takes the pages to have. `Memory::clear_pages` sets it.
    pub(super) page_size: NonZeroUsize,
}

impl<B: Bus> PageList<B> {
    fn new(capacity: u32) -> Result<Self> {
        Ok(Self {
            slots: B::new_array(Owner::Kernel, capacity as usize)?,
            len: 0,
            page_size: NonZeroUsize::MIN,
        })
    }

    pub(super) fn as_slice(&self) -> &[B::DmaBuffer] {
        &self.slots[..self.len]
    }

    pub(super) fn push(&mut self, page: B::DmaBuffer) -> Result {
        *self.slots.get_mut(self.len).ok_or(Error::NoMemory)? = page;
        self.len += 1;
        Ok(())
    }
}

impl<B: Bus> Region<B> {
    /// A region that covers all DMA addresses. Fails if `access` has a remote right.
    pub fn dma(pd: Pd, access: Access) -> Result<Self> {
        // A remote key for it would let a peer read or write any kernel memory.
        if access.allows(Access::REMOTE_READ) || access.lets_peer_change() {
            return Err(Error::Unsupported);
        }
        let kind = Kind::Dma(access);
        Ok(Self { pd, kind })
    }

    /// A region of a program's memory.
    pub fn user(pd: Pd, pages: B::PinnedPages, extent: Extent) -> Result<Self> {
        require(
            extent.access.suits_region(),
            "remote writes and atomics need the right to write locally",
        )?;
        require(
            extent.address.checked_add(extent.len).is_some(),
            "the region's addresses wrap around",
        )?;
        let kind = Kind::User(pages, extent);
        Ok(Self { pd, kind })
    }

    /// Allocates a region for fast registration of up to `max_pages` pages.
    pub fn fast(pd: Pd, max_pages: u32) -> Result<Self> {
        require(max_pages <= MAX_REGION_PAGES, "too many pages for a region")?;
        let kind = Kind::Fast(FastRegion {
            mapped: PageList::new(max_pages)?,
            pages: PageList::new(max_pages)?,
            valid: None,
        });
        Ok(Self { pd, kind })
    }
}

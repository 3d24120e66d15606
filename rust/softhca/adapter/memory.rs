// SPDX-License-Identifier: GPL-2.0

//! Memory regions, and the checks that every access to memory passes.

use super::limits::{MAX_REGIONS, MAX_REGION_PAGES};
use super::table::Table;
use super::work::{Failure, Payload, Sge, SgeList};
use crate::edge::{Bus, DmaBuffer};
use core::ops::Range;
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma_sys as c;
use softhca_wire::RemoteRange;

/// Identifies a protection domain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pd(pub(crate) usize);

/// A set of `IB_ACCESS_*` rights.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Access(pub(crate) u32);

impl Access {
    pub(crate) const LOCAL_READ: Self = Self(0);
    pub(crate) const LOCAL_WRITE: Self = Self(c::IB_ACCESS_LOCAL_WRITE);
    pub(crate) const REMOTE_READ: Self = Self(c::IB_ACCESS_REMOTE_READ);
    pub(crate) const REMOTE_WRITE: Self = Self(c::IB_ACCESS_REMOTE_WRITE);

    pub(crate) fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// What a fast-registration request asks for.
#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) region: u32,
    pub(crate) key: u32,
    pub(crate) access: Access,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

/// The key, the domain, the bounds or the rights are wrong.
pub(crate) struct Denied;

impl From<Denied> for Failure {
    fn from(_: Denied) -> Self {
        Self::LocalProtection
    }
}

pub(crate) struct Region {
    pd: Pd,
    kind: Kind,
}

enum Kind {
    /// All of memory, for local access by DMA address.
    Dma(Access),
    Fast(FastRegion),
}

struct FastRegion {
    /// The pages of the last `ib_map_mr_sg`, which only a registration puts to use.
    staged: KVec<DmaBuffer>,
    pages: KVec<DmaBuffer>,
    max_pages: usize,
    valid: Option<Registration>,
}

impl Region {
    pub(crate) fn dma(pd: Pd, access: Access) -> Result<Self> {
        // Such a key would let the cable read or write any byte of the kernel.
        if access.allows(Access::REMOTE_READ) || access.allows(Access::REMOTE_WRITE) {
            return Err(EOPNOTSUPP);
        }
        let kind = Kind::Dma(access);
        Ok(Self { pd, kind })
    }

    pub(crate) fn fast(pd: Pd, max_pages: u32) -> Result<Self> {
        if max_pages > MAX_REGION_PAGES {
            return Err(EINVAL);
        }
        let max_pages = max_pages as usize;
        let kind = Kind::Fast(FastRegion {
            staged: KVec::with_capacity(max_pages, GFP_KERNEL)?,
            pages: KVec::with_capacity(max_pages, GFP_KERNEL)?,
            max_pages,
            valid: None,
        });
        Ok(Self { pd, kind })
    }
}

/// Memory that has passed its checks.
enum Span<'a> {
    Direct(DmaBuffer),
    /// Pages, and where in the first one the memory starts.
    Paged(&'a [DmaBuffer], usize),
}

impl Span<'_> {
    /// Calls `copy` with each contiguous piece of `len` bytes at `offset`: its buffer, the offset
    /// in that, and its place among the `len` bytes.
    fn pieces(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&DmaBuffer, usize, Range<usize>) -> Result,
    ) -> Result<(), Denied> {
        let (pages, start) = match self {
            Self::Direct(buffer) => return copy(buffer, offset, 0..len).or(Err(Denied)),
            Self::Paged(pages, start) => (pages, start + offset),
        };
        let mut done = 0;
        while done < len {
            let page = pages.get((start + done) / PAGE_SIZE).ok_or(Denied)?;
            let in_page = (start + done) % PAGE_SIZE;
            let end = len.min(done + PAGE_SIZE - in_page);
            copy(page, in_page, done..end).or(Err(Denied))?;
            done = end;
        }
        Ok(())
    }

    fn read(&self, bus: &Bus, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        self.pieces(offset, to.len(), |buffer, at, part| {
            buffer.read(bus, at, &mut to[part])
        })
    }

    fn write(&self, bus: &Bus, offset: usize, from: &[u8]) -> Result<(), Denied> {
        self.pieces(offset, from.len(), |buffer, at, part| {
            buffer.write(bus, at, &from[part])
        })
    }
}

/// An adapter's regions. A key is a region's number, and a low byte that the consumer chooses.
pub(crate) struct Memory {
    regions: Table<Region, MAX_REGIONS>,
    bus: Bus,
}

impl Memory {
    pub(crate) fn new(bus: Bus) -> Result<Self> {
        Table::new().map(|regions| Self { regions, bus })
    }

    pub(crate) fn first_key(region: u32) -> u32 {
        region << 8
    }

    pub(crate) fn add(&mut self, region: KBox<Region>) -> Result<u32, KBox<Region>> {
        self.regions.insert(region)
    }

    pub(crate) fn remove(&mut self, region: u32) -> Option<KBox<Region>> {
        self.regions.remove(region)
    }

    fn fast(&mut self, region: u32) -> Option<(Pd, &mut FastRegion)> {
        let region = self.regions.get_mut(region)?;
        match &mut region.kind {
            Kind::Fast(fast) => Some((region.pd, fast)),
            Kind::Dma(_) => None,
        }
    }

    pub(crate) fn unstage(&mut self, region: u32) -> Result {
        self.fast(region).ok_or(EINVAL)?.1.staged.clear();
        Ok(())
    }

    pub(crate) fn stage(&mut self, region: u32, page: DmaBuffer) -> Result {
        let (_, region) = self.fast(region).ok_or(EINVAL)?;
        if region.staged.len() == region.max_pages {
            return Err(ENOMEM);
        }
        Ok(region.staged.push_within_capacity(page)?)
    }

    pub(crate) fn register(&mut self, pd: Pd, request: Registration) -> Result<(), Denied> {
        let (owner, region) = self.fast(request.region).ok_or(Denied)?;
        let mapped = (region.staged.len() * PAGE_SIZE) as u64;
        let end = request.len.checked_add(request.address % PAGE_SIZE as u64);
        let writes_remotely_only = request.access.allows(Access::REMOTE_WRITE)
            && !request.access.allows(Access::LOCAL_WRITE);
        if owner != pd
            || region.valid.is_some()
            || request.key >> 8 != request.region
            || end.is_none_or(|end| end > mapped)
            || writes_remotely_only
        {
            return Err(Denied);
        }
        region.pages.clear();
        for &page in &region.staged {
            region.pages.push_within_capacity(page).or(Err(Denied))?;
        }
        region.valid = Some(request);
        Ok(())
    }

    /// Invalidating a region that is already invalid is allowed.
    pub(crate) fn invalidate(&mut self, pd: Pd, key: u32) -> Result<(), Denied> {
        let (owner, region) = self.fast(key >> 8).ok_or(Denied)?;
        if owner != pd || region.valid.is_some_and(|valid| valid.key != key) {
            return Err(Denied);
        }
        region.valid = None;
        Ok(())
    }

    fn registered(&self, pd: Pd, range: RemoteRange, wanted: Access) -> Option<Span<'_>> {
        let region = self
            .regions
            .get(range.key >> 8)
            .filter(|found| found.pd == pd)?;
        let Kind::Fast(region) = &region.kind else {
            return None;
        };
        let valid = region.valid?;
        let offset = range.address.checked_sub(valid.address)?;
        let fits = offset.checked_add(range.len.into())? <= valid.len;
        (fits && valid.key == range.key && valid.access.allows(wanted)).then(|| {
            let start = valid.address as usize % PAGE_SIZE + offset as usize;
            Span::Paged(&region.pages, start)
        })
    }

    fn local(&self, pd: Pd, &Sge { buffer, key }: &Sge, wanted: Access) -> Option<Span<'_>> {
        let region = self.regions.get(key >> 8)?;
        if let Kind::Dma(access) = region.kind {
            let allowed = region.pd == pd && key & 0xff == 0 && access.allows(wanted);
            return allowed.then_some(Span::Direct(buffer));
        }
        let (address, len) = (buffer.address(), buffer.len() as u32);
        self.registered(pd, RemoteRange { address, key, len }, wanted)
    }

    /// An empty range touches no memory, so its key does not matter.
    fn remote(&self, pd: Pd, range: RemoteRange, wanted: Access) -> Result<Span<'_>, Denied> {
        match range.len {
            0 => Ok(Span::Paged(&[], 0)),
            _ => self.registered(pd, range, wanted).ok_or(Denied),
        }
    }

    pub(crate) fn check_remote(&self, pd: Pd, range: RemoteRange, wanted: Access) -> bool {
        self.remote(pd, range, wanted).is_ok()
    }

    /// Reads from the start of `range`, all of which must be readable.
    pub(crate) fn read(&self, pd: Pd, range: RemoteRange, to: &mut [u8]) -> Result<(), Denied> {
        self.remote(pd, range, Access::REMOTE_READ)?
            .read(&self.bus, 0, to)
    }

    /// Writes to the start of `range`, all of which must be writable.
    pub(crate) fn write(&self, pd: Pd, range: RemoteRange, from: &[u8]) -> Result<(), Denied> {
        self.remote(pd, range, Access::REMOTE_WRITE)?
            .write(&self.bus, 0, from)
    }

    /// Calls `visit` for each entry of `list` that holds some of `bytes`, with its memory, the
    /// offset in that, and its place among `bytes`.
    fn walk(
        &self,
        pd: Pd,
        list: &SgeList,
        wanted: Access,
        bytes: Range<usize>,
        mut visit: impl FnMut(Span<'_>, usize, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), Failure> {
        if bytes.end > list.bytes() {
            return Err(Failure::LocalLength);
        }
        let mut position = 0;
        for sge in list.entries() {
            let start = bytes.start.max(position);
            let end = bytes.end.min(position + sge.buffer.len());
            if start < end {
                let span = self.local(pd, sge, wanted).ok_or(Denied)?;
                visit(
                    span,
                    start - position,
                    start - bytes.start..end - bytes.start,
                )?;
            }
            position += sge.buffer.len();
        }
        Ok(())
    }

    pub(crate) fn gather(
        &self,
        pd: Pd,
        payload: &Payload,
        offset: usize,
        to: &mut [u8],
    ) -> Result<(), Failure> {
        let bytes = offset..offset + to.len();
        match payload {
            Payload::Inline(inline, _) => {
                to.copy_from_slice(inline.get(bytes).ok_or(Failure::LocalLength)?);
                Ok(())
            }
            Payload::Listed(list) => {
                self.walk(pd, list, Access::LOCAL_READ, bytes, |span, at, part| {
                    span.read(&self.bus, at, &mut to[part])
                })
            }
        }
    }

    pub(crate) fn scatter(
        &self,
        pd: Pd,
        list: &SgeList,
        offset: usize,
        from: &[u8],
    ) -> Result<(), Failure> {
        let bytes = offset..offset + from.len();
        self.walk(pd, list, Access::LOCAL_WRITE, bytes, |span, at, part| {
            span.write(&self.bus, at, &from[part])
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The table of memory regions, and the checks that every access to memory passes.

mod region;

pub use region::{Extent, Region, Registration};

use crate::bus::{Bus, DmaBuffer};
use crate::completion::WcError;
use crate::error::{Denied, Error, Result};
use crate::profile::Profile;
use crate::sge::{Payload, Sge, SgeList};
use crate::table::Table;
use crate::{limits::MAX_REGIONS, owner::Owner};
use core::{num::NonZeroUsize, ops::Range};
use region::{FastRegion, Kind, PageList};
use softhca_wire::{Atomic, AtomicOp, RemoteRange};

/// Identifies a protection domain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pd(pub u64);

/// A set of access rights, with the bit values of the verbs. Other bits are stored, but ignored.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// No right. The adapter may always read a region for a local request.
    pub const LOCAL_READ: Self = Self(0);
    /// The adapter may write for a local request.
    pub const LOCAL_WRITE: Self = Self(1 << 0);
    /// The peer may write.
    pub const REMOTE_WRITE: Self = Self(1 << 1);
    /// The peer may read.
    pub const REMOTE_READ: Self = Self(1 << 2);
    /// The peer may use atomics.
    pub const REMOTE_ATOMIC: Self = Self(1 << 3);
    /// All but atomics.
    pub const READ_WRITE: Self =
        Self(Self::LOCAL_WRITE.0 | Self::REMOTE_WRITE.0 | Self::REMOTE_READ.0);
    /// All of these.
    pub const ALL: Self = Self(Self::READ_WRITE.0 | Self::REMOTE_ATOMIC.0);

    /// Whether this set includes all of `wanted`.
    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    fn lets_peer_change(self) -> bool {
        self.allows(Self::REMOTE_WRITE) || self.allows(Self::REMOTE_ATOMIC)
    }

    /// Whether a region can have these rights: a peer may change only what the adapter may write.
    fn suits_region(self) -> bool {
        self.allows(Self::LOCAL_WRITE) || !self.lets_peer_change()
    }
}

/// Memory that has passed its checks.
enum Span<'a, B: Bus> {
    Empty,
    Direct(B::DmaBuffer),
    /// A list of pages, their size, and the offset of the memory from the start of the first.
    Paged(&'a [B::DmaBuffer], NonZeroUsize, usize),
}

impl<B: Bus> Span<'_, B> {
    /// Splits `len` bytes at `offset` into contiguous pieces. For each, calls `copy` with the
    /// buffer, the offset in the buffer, and the piece's range within the `len` bytes.
    fn pieces(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&B::DmaBuffer, usize, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        let (pages, size, start) = match self {
            Self::Empty => return (len == 0).then_some(()).ok_or(Denied),
            Self::Direct(buffer) => return copy(buffer, offset, 0..len),
            Self::Paged(pages, size, start) => (pages, *size, start + offset),
        };
        let mut done = 0;
        while done < len {
            let page = pages.get((start + done) / size).ok_or(Denied)?;
            let in_page = (start + done) % size;
            let end = len.min(done + size.get() - in_page);
            copy(page, in_page, done..end)?;
            done = end;
        }
        Ok(())
    }

    fn read(&self, bus: &B, offset: usize, to: &mut [u8]) -> Result<(), Denied> {
        self.pieces(offset, to.len(), |buffer, at, part| {
            bus.read(buffer, at, &mut to[part])
        })
    }

    fn write(&self, bus: &B, offset: usize, from: &[u8]) -> Result<(), Denied> {
        self.pieces(offset, from.len(), |buffer, at, part| {
            bus.write(buffer, at, &from[part])
        })
    }
}

/// The key of a new region with this ID.
pub fn initial_key(region: u32) -> u32 {
    region << 8
}

/// An adapter's memory regions. A key is a region's ID, followed by a byte that the consumer
/// chooses.
pub struct Memory<B: Bus> {
    regions: Table<B, Region<B>, MAX_REGIONS>,
    bus: B,
}

impl<B: Bus> Memory<B> {
    pub(crate) fn new(bus: B) -> Result<Self> {
        Table::new().map(|regions| Self { regions, bus })
    }

    /// Returns the region's ID, or the region itself if `owner` has its share.
    pub fn add(
        &mut self,
        owner: Owner,
        region: B::Box<Region<B>>,
    ) -> Result<u32, B::Box<Region<B>>> {
        self.regions.insert(owner, region)
    }

    /// Takes a region out of the table, for the caller to free.
    pub fn remove(&mut self, region: u32) -> Option<B::Box<Region<B>>> {
        self.regions.remove(region)
    }

    fn fast(&mut self, region: u32) -> Option<(Pd, &mut FastRegion<B>)> {
        let region = self.regions.get_mut(region)?;
        match &mut region.kind {
            Kind::Fast(fast) => Some((region.pd, fast)),
            Kind::Dma(_) | Kind::User(..) => None,
        }
    }

    fn mapped_pages(&mut self, region: u32) -> Result<&mut PageList<B>> {
        let fast = self.fast(region).map(|(_, fast)| &mut fast.mapped);
        fast.ok_or(Error::Invalid("not a region for fast registration"))
    }

    /// Empties the page list for the next registration of `region`, and sets the size of the pages
    /// that will be added.
    pub fn clear_pages(&mut self, region: u32, page_size: usize, profile: &Profile) -> Result {
        let page_size = profile.programmed_page_size(page_size, B::PAGE_SIZE)?;
        let pages = self.mapped_pages(region)?;
        (pages.len, pages.page_size) = (0, page_size);
        Ok(())
    }

    /// Appends to the page list for the next registration of `region`. Fails if the list is full.
    pub fn add_page(&mut self, region: u32, page: B::DmaBuffer) -> Result {
        self.mapped_pages(region)?.push(page)
    }

    pub(crate) fn register(&mut self, pd: Pd, request: Registration) -> Result<(), Denied> {
        let (owner, region) = self.fast(request.region).ok_or(Denied)?;
        let (pages, page_size) = (region.mapped.as_slice(), region.mapped.page_size);
        let mapped: u64 = pages.iter().map(|page| page.size() as u64).sum();
        let end = request
            .len
            .checked_add((request.address as usize % page_size) as u64);
        if owner != pd
            || region.valid.is_some()
            || request.key >> 8 != request.region
            || end.is_none_or(|end| end > mapped)
            || !request.access.suits_region()
        {
            return Err(Denied);
        }
        (region.pages.len, region.pages.page_size) = (0, page_size);
        for &page in pages {
            region.pages.push(page).or(Err(Denied))?;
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

    /// The memory of `range`, if it lies in a valid region of `pd` that allows `wanted`.
    fn registered(&self, pd: Pd, range: RemoteRange, wanted: Access) -> Option<Span<'_, B>> {
        let region = self
            .regions
            .get(range.key >> 8)
            .filter(|found| found.pd == pd)?;
        let (key, covered, pages, page_size) = match &region.kind {
            Kind::Dma(_) => return None,
            Kind::Fast(FastRegion { pages, valid, .. }) => {
                let Registration {
                    key,
                    access,
                    address,
                    len,
                    ..
                } = (*valid)?;
                let start = address as usize % pages.page_size;
                (
                    key,
                    Extent {
                        address,
                        len,
                        start,
                        access,
                    },
                    pages.as_slice(),
                    pages.page_size,
                )
            }
            Kind::User(pages, extent) => (
                initial_key(range.key >> 8),
                *extent,
                &**pages,
                NonZeroUsize::new(B::PAGE_SIZE)?,
            ),
        };
        let offset = range.address.checked_sub(covered.address)?;
        let fits = offset.checked_add(range.len.into())? <= covered.len;
        (fits && key == range.key && covered.access.allows(wanted))
            .then(|| Span::Paged(pages, page_size, covered.start + offset as usize))
    }

    fn local(&self, pd: Pd, &Sge { buffer, key }: &Sge<B>, wanted: Access) -> Option<Span<'_, B>> {
        let region = self.regions.get(key >> 8)?;
        if let Kind::Dma(access) = region.kind {
            let allowed = region.pd == pd && key & 0xff == 0 && access.allows(wanted);
            return allowed.then_some(Span::Direct(buffer));
        }
        let (address, len) = (buffer.address(), buffer.size() as u32);
        self.registered(pd, RemoteRange { address, key, len }, wanted)
    }

    /// An empty range touches no memory, so its key does not matter.
    fn remote(&self, pd: Pd, range: RemoteRange, wanted: Access) -> Result<Span<'_, B>, Denied> {
        match range.len {
            0 => Ok(Span::Empty),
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

    /// Executes `request`, and returns the word's earlier value. The word is in the CPU's byte
    /// order. Only the adapter's lock makes this atomic, so it is not atomic for the CPU.
    pub(crate) fn atomic(&self, pd: Pd, request: Atomic) -> Result<u64, Denied> {
        let Atomic { address, key, op } = request;
        let range = RemoteRange {
            address,
            key,
            len: Atomic::LEN as u32,
        };
        let span = self.remote(pd, range, Access::REMOTE_ATOMIC)?;
        let mut word = [0; Atomic::LEN];
        span.read(&self.bus, 0, &mut word)?;
        let original = u64::from_ne_bytes(word);
        let new = match op {
            AtomicOp::CompareSwap { compare, swap } => (original == compare).then_some(swap),
            AtomicOp::FetchAdd(addend) => Some(original.wrapping_add(addend)),
        };
        if let Some(new) = new {
            span.write(&self.bus, 0, &new.to_ne_bytes())?;
        }
        Ok(original)
    }

    /// Calls `visit` for each SGE that overlaps the range `bytes` of the message. It passes the
    /// SGE's memory, the offset in that memory, and the overlap relative to `bytes.start`.
    fn walk(
        &self,
        pd: Pd,
        list: &SgeList<B>,
        wanted: Access,
        bytes: Range<usize>,
        mut visit: impl FnMut(Span<'_, B>, usize, Range<usize>) -> Result<(), Denied>,
    ) -> Result<(), WcError> {
        if bytes.end > list.bytes() {
            return Err(WcError::LocalLength);
        }
        let mut position = 0;
        for sge in list.entries() {
            let start = bytes.start.max(position);
            let end = bytes.end.min(position + sge.buffer.size());
            if start < end {
                let span = self.local(pd, sge, wanted).ok_or(Denied)?;
                visit(
                    span,
                    start - position,
                    start - bytes.start..end - bytes.start,
                )?;
            }
            position += sge.buffer.size();
        }
        Ok(())
    }

    /// Fills `to` from `offset` in `payload`.
    pub(crate) fn gather(
        &self,
        pd: Pd,
        payload: &Payload<B>,
        offset: usize,
        to: &mut [u8],
    ) -> Result<(), WcError> {
        let bytes = offset..offset + to.len();
        match payload {
            Payload::Inline(inline, _) => {
                to.copy_from_slice(inline.get(bytes).ok_or(WcError::LocalLength)?);
                Ok(())
            }
            Payload::Sges(list) => {
                self.walk(pd, list, Access::LOCAL_READ, bytes, |span, at, part| {
                    span.read(&self.bus, at, &mut to[part])
                })
            }
        }
    }

    /// Copies `from` to `offset` in the memory of `list`.
    pub(crate) fn scatter(
        &self,
        pd: Pd,
        list: &SgeList<B>,
        offset: usize,
        from: &[u8],
    ) -> Result<(), WcError> {
        let bytes = offset..offset + from.len();
        self.walk(pd, list, Access::LOCAL_WRITE, bytes, |span, at, part| {
            span.write(&self.bus, at, &from[part])
        })
    }
}

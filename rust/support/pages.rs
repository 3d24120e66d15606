// SPDX-License-Identifier: GPL-2.0

//! Memory that is handed to a disk or an adapter as a list of pages, without a copy.
//!
//! C header: [`include/linux/bvec.h`](srctree/include/linux/bvec.h)

use core::ops::Range;
use kernel::{
    alloc::flags::{__GFP_NOWARN, __GFP_ZERO},
    page::{Page, PAGE_SIZE},
    prelude::*,
};
use rdma_sys as sys;

/// Physically contiguous bytes. They may run on into the pages that follow `page`.
#[doc(alias = "bio_vec")]
#[derive(Clone, Copy)]
pub struct Segment {
    /// The first page.
    pub page: *mut sys::page,
    /// Where the bytes start in it.
    pub offset: u32,
    /// How many bytes there are.
    pub len: u32,
}

/// The owner of memory that a device can read and write while it holds that owner.
///
/// # Safety
///
/// As long as the value is not borrowed mutably or dropped, even if it is moved or leaked:
///
/// - [`Self::segments`] gives the same list each time, and no segment is empty.
/// - The segments' bytes stay allocated and initialised, and can be mapped for DMA.
/// - Those bytes are reached only through the value. So whoever holds it knows that no reference
///   points into them.
pub unsafe trait Pages: Send + 'static {
    /// The memory, in order.
    fn segments(&self) -> impl ExactSizeIterator<Item = Segment>;

    /// The number of bytes in all segments.
    #[inline]
    fn size(&self) -> usize {
        self.segments().map(|segment| segment.len as usize).sum()
    }
}

/// A buffer of separately allocated pages. It can be dropped in any context.
///
/// # Invariants
///
/// `pages` hold at least `size` bytes, and all their bytes are initialised.
#[derive(Default)]
pub struct OwnedPages {
    pages: KVec<Page>,
    size: usize,
}

impl OwnedPages {
    /// Allocates `size` zeroed bytes. It may sleep.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if memory runs out.
    pub fn new(size: usize) -> Result<Self> {
        let mut this = Self::default();
        this.resize(size)?;
        Ok(this)
    }

    /// Changes the size, and keeps any pages that are left over. So a buffer can be reused without
    /// allocating, and its bytes are then zeros or what it held before. It may sleep.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if memory runs out. The size is then unchanged.
    #[inline]
    pub fn resize(&mut self, size: usize) -> Result {
        if size > self.capacity() {
            self.grow(size.div_ceil(PAGE_SIZE))?;
        }
        // INVARIANT: There are enough pages.
        self.size = size;
        Ok(())
    }

    fn grow(&mut self, count: usize) -> Result {
        let flags = GFP_KERNEL | __GFP_NOWARN;
        self.pages.reserve(count - self.pages.len(), flags)?;
        while self.pages.len() < count {
            // INVARIANT: The page is zeroed.
            (self.pages).push(Page::alloc_page(flags | __GFP_ZERO)?, flags)?;
        }
        Ok(())
    }

    /// The largest size that needs no allocation.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.pages.len() * PAGE_SIZE
    }

    /// Copies `bytes` into the buffer at `offset`.
    ///
    /// # Errors
    ///
    /// `EINVAL` if the range extends beyond the buffer.
    pub fn copy_from(&mut self, offset: usize, bytes: &[u8]) -> Result {
        self.each_piece(offset, bytes.len(), |page, at, part| {
            // SAFETY: The slice has that many bytes, and we borrow the page exclusively.
            unsafe { page.write_raw(bytes[part.clone()].as_ptr(), at, part.len()) }
        })
    }

    /// Fills `bytes` from the buffer at `offset`.
    ///
    /// # Errors
    ///
    /// `EINVAL` if the range extends beyond the buffer.
    pub fn copy_to(&self, offset: usize, bytes: &mut [u8]) -> Result {
        self.each_piece(offset, bytes.len(), |page, at, part| {
            // SAFETY: The slice has that many bytes, and no device holds the page while we borrow it.
            unsafe { page.read_raw(bytes[part.clone()].as_mut_ptr(), at, part.len()) }
        })
    }

    /// Calls `copy` with each page of the `len` bytes at `offset`, the offset in that page, and the
    /// part of `0..len` that lies in it.
    fn each_piece(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&Page, usize, Range<usize>) -> Result,
    ) -> Result {
        if offset.saturating_add(len) > self.size {
            return Err(EINVAL);
        }
        let mut done = 0;
        while done < len {
            let (index, at) = ((offset + done) / PAGE_SIZE, (offset + done) % PAGE_SIZE);
            let part = done..len.min(done + PAGE_SIZE - at);
            done = part.end;
            copy(&self.pages[index], at, part)?;
        }
        Ok(())
    }
}

// SAFETY: The list depends only on fields that `&mut self` changes. The pages are ours and initialised,
// by the type invariant, and no method lends their bytes.
unsafe impl Pages for OwnedPages {
    #[inline]
    fn segments(&self) -> impl ExactSizeIterator<Item = Segment> {
        let starts = (0..self.size).step_by(PAGE_SIZE);
        self.pages.iter().zip(starts).map(|(page, start)| Segment {
            page: page.as_ptr(),
            offset: 0,
            len: PAGE_SIZE.min(self.size - start) as u32,
        })
    }

    #[inline]
    fn size(&self) -> usize {
        self.size
    }
}

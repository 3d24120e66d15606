// SPDX-License-Identifier: GPL-2.0

//! Reading and writing a block device with bios that own their pages.
//!
//! # Examples
//!
//! ```
//! use kernel::prelude::*;
//! use rdma::{
//!     block::{BlockDevice, Mode, Operation},
//!     io::OwnedPages,
//! };
//!
//! fn log_first_byte(path: &CStr) -> Result {
//!     let disk = BlockDevice::open(path, Mode::ReadOnly)?;
//!     let block = OwnedPages::new(disk.block_size())?;
//!     disk.submit(Operation::Read, 0, block, |block, result| {
//!         let mut byte = [0];
//!         pr_info!("{:?}\n", result.and(block.copy_to(0, &mut byte)).map(|()| byte));
//!     });
//!     // Dropping the device waits for the bio.
//!     Ok(())
//! }
//! ```
//!
//! C header: [`include/linux/bio.h`](srctree/include/linux/bio.h)

use crate::{
    compat::errno::EDEADLK,
    lock::in_atomic_context,
    pages::{OwnedPages, Pages},
};
use core::ptr::NonNull;
use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
};
use rdma_sys as sys;

/// The most segments that one bio can have.
pub const MAX_SEGMENTS: usize = sys::BIO_MAX_VECS as usize;

/// How to open a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Writes fail with `EROFS`.
    ReadOnly,
    /// The device must be writable.
    ReadWrite,
}

/// What a bio does with its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills them from the device.
    Read,
    /// Writes them. The data may still be in the device's cache afterwards.
    Write,
    /// Writes them past the device's cache.
    #[doc(alias = "REQ_FUA")]
    DurableWrite,
}

/// A bio's pages and callback, from its submission to its end. The shim allocates it with the bio.
#[repr(C)]
struct InFlight<P, F> {
    /// First, so that the shim's pointer to it is also one to the whole.
    raw: sys::rust_rdma_bio_owner,
    contents: (P, F),
}

impl<P: Pages, F: FnOnce(P, Result)> InFlight<P, F> {
    /// # Safety
    ///
    /// `raw` is part of an initialised `Self`, whose pages the device has finished with. It is called once.
    unsafe extern "C" fn end(raw: *mut sys::rust_rdma_bio_owner, status: c_int) {
        // SAFETY: By this function's requirements.
        let (pages, done) = unsafe { (&raw const (*raw.cast::<Self>()).contents).read() };
        done(pages, to_result(status));
    }
}

/// A block device that is open exclusively: nobody can mount it or claim it meanwhile.
///
/// Dropping it sleeps until every bio has ended, so a bio's callback must not own it. If it is leaked,
/// the same happens when the module that opened it unloads.
///
/// # Invariants
///
/// `raw` came from `disk_open`, for the module `owner`, and `self` owns it.
#[doc(alias = "block_device")]
pub struct BlockDevice {
    raw: NonNull<sys::rust_rdma_disk>,
    owner: *mut sys::module,
    mode: Mode,
    block_size: usize,
    /// A segment's offset and length must have none of these bits.
    misalignment: u32,
}

// SAFETY: The shim's calls may be made from any thread, and do their own locking.
unsafe impl Send for BlockDevice {}
// SAFETY: As above.
unsafe impl Sync for BlockDevice {}

/// The module that this is inlined into.
#[inline(always)]
fn calling_module() -> *mut sys::module {
    &raw mut sys::__this_module
}

impl BlockDevice {
    /// Opens the device whose node is at `path`. It sleeps.
    ///
    /// # Errors
    ///
    /// - `ENOENT` if there is no such file, and `ENOTBLK` if it is not a block device.
    /// - `EBUSY` if the device is mounted, or claimed by something else.
    /// - `EACCES` or `EROFS` if `mode` asks for writing and the device is read-only.
    /// - `EDEADLK` if the caller must not sleep.
    /// - `ENOMEM`, or an error of the device's driver.
    #[inline(always)]
    #[doc(alias = "bdev_file_open_by_path")]
    pub fn open(path: &CStr, mode: Mode) -> Result<Self> {
        Self::open_for(calling_module(), path, mode)
    }

    fn open_for(owner: *mut sys::module, path: &CStr, mode: Mode) -> Result<Self> {
        if in_atomic_context() {
            return Err(EDEADLK);
        }
        // SAFETY: `path` is a C string, and `owner` is only compared.
        let raw = unsafe { sys::disk_open(path.as_char_ptr(), mode == Mode::ReadWrite, owner) };
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(ENOMEM)?;
        let (mut block_size, mut dma_mask) = (0, 0);
        // SAFETY: `raw` is open, and both are writable.
        unsafe { sys::disk_limits(raw.as_ptr(), &mut block_size, &mut dma_mask) };
        // INVARIANT: Opened above.
        Ok(Self {
            raw,
            owner,
            mode,
            block_size: block_size as usize,
            misalignment: dma_mask | (block_size.min(PAGE_SIZE as u32) - 1),
        })
    }

    /// How it was opened.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The logical block size: a power of two, and at least 512.
    #[inline]
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// The current size in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        // SAFETY: `raw` is open, by the type invariant.
        unsafe { sys::disk_size(self.raw.as_ptr()) }
    }

    /// Starts to read or write all of `pages` at the byte `offset`. It may sleep.
    ///
    /// `done` is called exactly once, with the pages and the result. That can be before this call
    /// returns, or in a hard interrupt, so it must not sleep. Besides the device's own errors, it gets:
    ///
    /// - `EINVAL` unless the range is one or more whole blocks within the device, in at most
    ///   [`MAX_SEGMENTS`] segments that are each aligned to a block or to a page.
    /// - `EROFS` for a write in [`Mode::ReadOnly`].
    /// - `EDEADLK` if the caller must not sleep.
    /// - `EPERM` if the calling module is not the one that opened the device.
    ///
    /// The bio holds `pages` and `done`, and comes from a mempool, so a lack of memory only delays it. The
    /// compiler checks that the two have at most 168 bytes, and an alignment of at most 8.
    #[inline]
    #[doc(alias = "submit_bio")]
    pub fn submit<P: Pages>(
        &self,
        operation: Operation,
        offset: u64,
        pages: P,
        done: impl FnOnce(P, Result) + Send + 'static,
    ) {
        if operation != Operation::Read && self.mode == Mode::ReadOnly {
            return done(pages, Err(EROFS));
        }
        if !self.fits(offset, &pages) {
            return done(pages, Err(EINVAL));
        }
        let flags = match operation {
            Operation::Read => sys::BIO_READ,
            Operation::Write => sys::BIO_WRITE,
            Operation::DurableWrite => sys::BIO_WRITE_FUA,
        };
        self.start(flags, offset, pages, done);
    }

    /// Starts to make every completed write durable. `done` is as for [`Self::submit`]. It may sleep.
    #[doc(alias = "REQ_PREFLUSH")]
    pub fn flush(&self, done: impl FnOnce(Result) + Send + 'static) {
        if self.mode == Mode::ReadOnly {
            return done(Ok(()));
        }
        self.start(sys::BIO_FLUSH, 0, OwnedPages::default(), |_, result| {
            done(result)
        });
    }

    #[inline]
    fn fits(&self, offset: u64, pages: &impl Pages) -> bool {
        let size = pages.size() as u64;
        let bits = (pages.segments()).fold(0, |bits, segment| bits | segment.offset | segment.len);
        (1..=MAX_SEGMENTS).contains(&pages.segments().len())
            && bits & self.misalignment == 0
            && (offset | size) & (self.block_size as u64 - 1) == 0
            && size <= i32::MAX as u64
            && offset.saturating_add(size) <= self.size()
    }

    /// `pages` has at most [`MAX_SEGMENTS`].
    #[inline]
    fn start<P: Pages, F: FnOnce(P, Result) + Send + 'static>(
        &self,
        flags: sys::blk_opf_t,
        offset: u64,
        pages: P,
        done: F,
    ) {
        // Only the owner's unloading waits for the bios, and `end` is compiled into the caller.
        if calling_module() != self.owner {
            return done(pages, Err(EPERM));
        }
        if in_atomic_context() {
            return done(pages, Err(EDEADLK));
        }
        let (disk, count) = (self.raw.as_ptr(), pages.segments().len() as u16);
        const {
            assert!(
                size_of::<InFlight<P, F>>() <= sys::RUST_RDMA_BIO_PAD as usize
                    && align_of::<InFlight<P, F>>() <= 8,
                "the pages and the callback do not fit in a bio; box what the callback captures"
            );
        }
        // SAFETY: `disk` is open, and `count` is within the limit.
        let owner = unsafe { sys::disk_bio(disk, flags, offset, count) };
        if owner.is_null() {
            return done(pages, Err(ENODEV));
        }
        // SAFETY: The shim has made room for an `InFlight`, and filled in its start. The bio has room too,
        // since the list does not change. The `InFlight` keeps the pages until the shim calls `end`, once.
        unsafe {
            for segment in pages.segments() {
                sys::__bio_add_page((*owner).bio, segment.page, segment.len, segment.offset);
            }
            (*owner).end = Some(InFlight::<P, F>::end);
            (&raw mut (*owner.cast::<InFlight<P, F>>()).contents).write((pages, done));
            sys::submit_bio((*owner).bio);
        }
    }
}

impl Drop for BlockDevice {
    fn drop(&mut self) {
        // SAFETY: We own `raw`, by the type invariant.
        unsafe { sys::disk_close(self.raw.as_ptr()) };
    }
}

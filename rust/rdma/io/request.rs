// SPDX-License-Identifier: GPL-2.0

//! One entry of the table of requests: the DMA mapping of its pages, and its MR or `rdma_rw_ctx`.

use super::Segment;
use crate::{
    memory::{Remote, IOVA},
    runtime::{Access, Cause, CauseResult},
};
use core::ptr;
use kernel::{
    dma::DataDirection,
    error::{from_err_ptr, to_result},
    prelude::*,
    types::Opaque,
};
use rdma_sys as sys;

/// How the adapter can reach a request's pages.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// It cannot.
    Idle,
    /// `rw` has mapped them.
    Transfer,
    /// A transfer that the teardown has unmapped. A software adapter reaches it until its QP is destroyed.
    Unmapped,
    /// They are mapped, and no valid key covers them.
    Mapped,
    /// They are mapped, and the MR's key may be valid.
    Exposed,
}

/// # Invariants
///
/// - Unless `state` is [`Use::Idle`] or [`Use::Unmapped`], `list` is mapped for `direction`.
/// - `mr` is null or valid.
pub(super) struct Request {
    pub(super) state: Use,
    direction: DataDirection,
    list: KVec<sys::scatterlist>,
    /// These are linked into the chain to post, so the request never moves while it is in use.
    rw: Opaque<sys::rdma_rw_ctx>,
    registration: Opaque<sys::ib_reg_wr>,
    invalidation: Opaque<sys::ib_send_wr>,
    mr: *mut sys::ib_mr,
}

impl Request {
    pub(super) fn new() -> Self {
        // INVARIANT: It is idle, and has no MR.
        Self {
            state: Use::Idle,
            direction: DataDirection::ToDevice,
            list: KVec::new(),
            rw: Opaque::zeroed(),
            registration: Opaque::zeroed(),
            invalidation: Opaque::zeroed(),
            mr: ptr::null_mut(),
        }
    }

    /// Makes the scatter list of an idle request, of 1 to `most` segments.
    #[inline]
    pub(super) fn describe(
        &mut self,
        segments: impl ExactSizeIterator<Item = Segment>,
        most: usize,
    ) -> CauseResult {
        let count = segments.len();
        Cause::limit(phrase!("segments"), count, 1..=most)?;
        self.list.clear();
        self.list.reserve(count, GFP_KERNEL)?;
        // SAFETY: The list has room for `count` entries, which the first call initialises.
        unsafe {
            sys::sg_init_table(self.list.as_mut_ptr(), count as c_uint);
            self.list.inc_len(count);
        }
        for (entry, segment) in self.list.iter_mut().zip(segments) {
            // SAFETY: The entry is initialised, and the call only sets its fields.
            unsafe { sys::sg_set_page(entry, segment.page, segment.len, segment.offset) };
        }
        Ok(())
    }

    /// Maps the list for a READ or WRITE of `remote`. Returns how many work requests that takes.
    ///
    /// # Safety
    ///
    /// The request is idle, and has just described pages of the size of `remote`, which stay until it is
    /// idle again. `qp` is valid, is on `port`, and was created for transfers of that many pages.
    #[inline]
    pub(super) unsafe fn map_transfer(
        &mut self,
        qp: *mut sys::ib_qp,
        port: u32,
        remote: Remote,
        direction: DataDirection,
    ) -> CauseResult<usize> {
        let (rw, count) = (self.rw.get(), self.list.len() as u32);
        let (list, address, key) = (self.list.as_mut_ptr(), remote.address(), remote.key());
        // SAFETY: By this function's requirements.
        let status = unsafe {
            sys::rdma_rw_ctx_init(rw, qp, port, list, count, 0, address, key, direction.into())
        };
        to_result(status)?;
        // INVARIANT: Mapped above.
        (self.state, self.direction) = (Use::Transfer, direction);
        Ok(status as usize)
    }

    /// The first of a transfer's work requests. They must be posted.
    ///
    /// # Safety
    ///
    /// It is called once, after [`Self::map_transfer`], with the same `qp` and `port`.
    #[inline]
    pub(super) unsafe fn transfer_chain(
        &mut self,
        qp: *mut sys::ib_qp,
        port: u32,
    ) -> *mut sys::ib_send_wr {
        // SAFETY: By this function's requirements. The caller sets each `wr_cqe`.
        unsafe { sys::rdma_rw_ctx_wrs(self.rw.get(), qp, port, ptr::null_mut(), ptr::null_mut()) }
    }

    /// Maps the list, and returns its DMA segments.
    ///
    /// # Safety
    ///
    /// The request is idle, and has just described pages that stay until it is idle again. `device` is
    /// registered until then.
    pub(super) unsafe fn map(
        &mut self,
        device: *mut sys::ib_device,
        direction: DataDirection,
    ) -> CauseResult<&mut [sys::scatterlist]> {
        let (list, count) = (self.list.as_mut_ptr(), self.list.len() as c_int);
        // SAFETY: By this function's requirements.
        let mapped = unsafe { sys::ib_dma_map_sg(device, list, count, direction.into()) };
        if mapped <= 0 {
            return Err(ENOMEM.into());
        }
        // INVARIANT: Mapped above.
        (self.state, self.direction) = (Use::Mapped, direction);
        Ok(&mut self.list[..mapped as usize])
    }

    /// Gives the request an MR for `pages` pages of the adapter's, unless it has one.
    ///
    /// # Safety
    ///
    /// `pd` is valid until [`Self::deregister`] has been called.
    pub(super) unsafe fn allocate_mr(&mut self, pd: *mut sys::ib_pd, pages: u32) -> CauseResult {
        if self.mr.is_null() {
            // SAFETY: By this function's requirement.
            let mr = unsafe { sys::ib_alloc_mr(pd, sys::IB_MR_TYPE_MEM_REG, pages) };
            // INVARIANT: The result is valid.
            self.mr = from_err_ptr(mr)?;
        }
        Ok(())
    }

    /// Maps the list of `size` bytes into the MR under a new key. Returns the work request that makes the
    /// key valid. After a failure the request may be [`Use::Mapped`].
    ///
    /// # Safety
    ///
    /// As for [`Self::map`]. The request has an MR on `device`, which takes pages of `page_size` bytes.
    pub(super) unsafe fn expose(
        &mut self,
        device: *mut sys::ib_device,
        page_size: usize,
        size: usize,
        access: Access,
    ) -> CauseResult<(*mut sys::ib_send_wr, Remote)> {
        let mr = self.mr;
        let direction = match access {
            Access::Read => DataDirection::ToDevice,
            Access::Write => DataDirection::FromDevice,
            _ => DataDirection::Bidirectional,
        };
        // SAFETY: By this function's requirements.
        let list = unsafe { self.map(device, direction) }?;
        let (count, list) = (list.len() as c_int, list.as_mut_ptr());
        // SAFETY: The MR is valid, and its key is dead since the request was idle. The list is mapped.
        let mapped =
            unsafe { sys::ib_map_mr_sg(mr, list, count, ptr::null_mut(), page_size as c_uint) };
        to_result(mapped)?;
        // SAFETY: As above. Nothing else uses the MR or the work request.
        unsafe {
            if mapped != count || (*mr).length != size as u64 {
                return Err(mismatch!(
                    "the pages do not fit one MR: there are more than Config::exposure_pages, or one in the middle is not whole"
                ));
            }
            (*mr).iova = IOVA + (*mr).iova % page_size as u64;
            sys::ib_update_fast_reg_key(mr, ((*mr).rkey as u8).wrapping_add(1));
            self.registration.get().write(sys::ib_reg_wr {
                wr: sys::ib_send_wr {
                    opcode: sys::IB_WR_REG_MR,
                    ..Default::default()
                },
                mr,
                key: (*mr).rkey,
                access: access.flags() | sys::IB_ACCESS_LOCAL_WRITE as c_int,
            });
            self.state = Use::Exposed;
            let remote = Remote::new((*mr).iova, (*mr).rkey, size as u32);
            Ok((self.registration.get().cast(), remote))
        }
    }

    /// The key under which the pages are exposed.
    #[inline]
    pub(super) fn key(&self) -> Option<u32> {
        // SAFETY: An exposed request has an MR, which is valid by the type invariant.
        (self.state == Use::Exposed).then(|| unsafe { (*self.mr).rkey })
    }

    /// The work request that invalidates `key`. It is made once for each exposure.
    pub(super) fn invalidation(&mut self, key: u32) -> *mut sys::ib_send_wr {
        let mut wr = sys::ib_send_wr {
            opcode: sys::IB_WR_LOCAL_INV,
            ..Default::default()
        };
        wr.ex.bindgen_union_field = key;
        // SAFETY: The previous one has been posted, so nothing points to it.
        unsafe { self.invalidation.get().write(wr) };
        self.invalidation.get()
    }

    /// Destroys the MR, which kills its key. If the driver refuses, the MR is leaked.
    ///
    /// # Safety
    ///
    /// No work request that is still to be executed names the MR.
    pub(super) unsafe fn deregister(&mut self) -> Result {
        let mr = core::mem::replace(&mut self.mr, ptr::null_mut());
        if mr.is_null() {
            return Ok(());
        }
        if self.state == Use::Exposed {
            self.state = Use::Mapped;
        }
        // SAFETY: `mr` was valid by the type invariant, and is unused by this function's requirement.
        to_result(unsafe { sys::ib_dereg_mr(mr) })
    }

    /// Keeps the mapping for ever, and makes the request idle. It must not be used again.
    pub(super) fn leak(&mut self) {
        (self.state, self.mr) = (Use::Idle, ptr::null_mut());
    }

    /// Unmaps the pages, which syncs them for the CPU, and makes the request idle.
    ///
    /// # Safety
    ///
    /// The adapter can no longer reach the pages. `device` is the one that they were mapped for. For a
    /// transfer, `qp` and `port` are those of [`Self::map_transfer`], and `qp` is still valid.
    #[inline]
    pub(super) unsafe fn unmap(
        &mut self,
        device: *mut sys::ib_device,
        qp: *mut sys::ib_qp,
        port: u32,
    ) {
        let (list, count) = (self.list.as_mut_ptr(), self.list.len());
        // SAFETY: By the type invariant and this function's requirements.
        unsafe {
            match core::mem::replace(&mut self.state, Use::Idle) {
                Use::Idle | Use::Unmapped => {}
                Use::Transfer => sys::rdma_rw_ctx_destroy(
                    self.rw.get(),
                    qp,
                    port,
                    list,
                    count as u32,
                    self.direction.into(),
                ),
                Use::Mapped | Use::Exposed => {
                    sys::ib_dma_unmap_sg(device, list, count as c_int, self.direction.into())
                }
            }
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A reserved entry of the send ring, and the SEND that it becomes.

use super::{Entry, List, SendRing};
use crate::{
    memory::Remote,
    runtime::{Cause, During, Result},
};
use core::ops::{Deref, DerefMut};
use kernel::ffi::c_int;
use rdma_sys as sys;

/// A reserved send buffer. Fill it and post it, or drop it to send nothing.
///
/// # Invariants
///
/// `entry` is the ring's first free entry, and `bytes` is its whole buffer.
pub struct Slot<'a> {
    pub(super) ring: &'a mut SendRing,
    pub(super) entry: *mut Entry,
    pub(super) bytes: *mut [u8],
}

impl Slot<'_> {
    /// Sends the first `len` bytes.
    ///
    /// # Errors
    ///
    /// [`Cause::Limit`] if `len` is more than the size of the buffer.
    #[inline]
    pub fn post(self, len: usize) -> Result {
        self.stage(len, false, sys::IB_WR_SEND, 0)
    }

    /// As [`Self::post`], and [`crate::qp::Handler::sent`] is called when the peer's adapter has the message.
    ///
    /// # Errors
    ///
    /// As for [`Self::post`].
    #[inline]
    pub fn post_signalled(self, len: usize) -> Result {
        self.stage(len, true, sys::IB_WR_SEND, 0)
    }

    /// As [`Self::post`], and the peer first gets [`crate::qp::Notice::Immediate`].
    ///
    /// # Errors
    ///
    /// As for [`Self::post`], and [`Cause::Mismatch`] on iWARP.
    #[doc(alias = "IB_WR_SEND_WITH_IMM")]
    pub fn post_with_immediate(self, len: usize, immediate: u32) -> Result {
        if self.ring.is_iwarp {
            return Err(mismatch!("iWARP has no immediate data").during(phrase!("sending")));
        }
        self.stage(len, false, sys::IB_WR_SEND_WITH_IMM, immediate.to_be())
    }

    /// As [`Self::post`], and invalidates the key of `remote`. The peer first gets
    /// [`crate::qp::Notice::Invalidated`].
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] if our adapter cannot invalidate keys.
    /// - [`Cause::Limit`] if `len` is more than the size of the buffer.
    #[doc(alias = "IB_WR_SEND_WITH_INV")]
    pub fn post_invalidating(self, len: usize, remote: Remote) -> Result {
        if self.ring.pd.device().limits().region_size == 0 {
            return Err(mismatch!("the adapter cannot invalidate keys").during(phrase!("sending")));
        }
        self.stage(len, false, sys::IB_WR_SEND_WITH_INV, remote.key)
    }

    #[inline(always)]
    fn entry(&mut self) -> &mut Entry {
        // SAFETY: By the type invariant it is an entry of the ring, which we borrow.
        unsafe { &mut *self.entry }
    }

    /// The entry's list, which is not posted.
    #[inline]
    pub(in crate::qp) fn list(&mut self) -> &mut List {
        &mut self.entry().list
    }

    /// The buffer's address for the adapter, and the key for all local memory.
    #[inline]
    pub(in crate::qp) fn address(&mut self) -> (u64, u32) {
        (self.entry().buffer.address(), self.entry().sge.lkey)
    }

    /// It is registered for as long as the ring exists.
    #[inline]
    pub(in crate::qp) fn device(&self) -> *mut sys::ib_device {
        self.ring.device
    }

    /// Counts the entry as staged, and returns its flags.
    #[inline(always)]
    fn count(&mut self, signal: bool) -> sys::ib_send_flags {
        let ring = &mut *self.ring;
        ring.staged = ring.staged.wrapping_add(1);
        ring.unsignalled = ring.unsignalled.wrapping_add(1);
        if signal || ring.unsignalled >= ring.signal_period {
            ring.unsignalled = 0;
            return sys::IB_SEND_SIGNALED;
        }
        0
    }

    #[inline(always)]
    pub(in crate::qp) fn stage(
        mut self,
        len: usize,
        signal: bool,
        opcode: sys::ib_wr_opcode,
        extra: u32,
    ) -> Result {
        Cause::limit(phrase!("bytes"), len, 0..=self.bytes.len()).during(phrase!("sending"))?;
        let (mut flags, inline_size) = (self.count(signal), self.ring.inline_size);
        let entry = self.entry();
        if len.wrapping_sub(1) < inline_size {
            flags |= sys::IB_SEND_INLINE;
            entry.sge.addr = entry.buffer.cpu_address();
        } else {
            entry.sync(len);
            entry.sge.addr = entry.buffer.address();
        }
        entry.sge.length = len as u32;
        let wr = entry.request.wr();
        // Some adapters read a length of 0 as 2 GiB.
        (wr.sg_list, wr.num_sge) = (&raw mut entry.sge, c_int::from(len != 0));
        (wr.opcode, wr.ex.bindgen_union_field) = (opcode, extra);
        wr.send_flags = flags as c_int;
        Ok(())
    }

    /// Stages a SEND of the `count` SGEs at `sges`.
    ///
    /// # Safety
    ///
    /// They are those of the entry's list, and the QP takes that many. They name only chunks that the
    /// list holds, and the first `len` bytes of the buffer.
    pub(in crate::qp) unsafe fn stage_list(
        mut self,
        sges: *mut sys::ib_sge,
        count: usize,
        len: usize,
        signal: bool,
    ) {
        let (flags, entry) = (self.count(signal), self.entry());
        entry.sync(len);
        let wr = entry.request.wr();
        (wr.sg_list, wr.num_sge) = (sges, count as c_int);
        (wr.opcode, wr.send_flags) = (sys::IB_WR_SEND, flags as c_int);
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: By the type invariant, `bytes` is a free buffer of the ring, which we borrow.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Slot<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: As in `deref`, and the borrow is exclusive.
        unsafe { &mut *self.bytes }
    }
}

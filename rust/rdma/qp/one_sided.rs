// SPDX-License-Identifier: GPL-2.0

//! Posting RDMA READs and WRITEs, registrations and invalidations.

use super::send::{PostedMemory, SendQueue, WorkRequest};
use crate::{
    memory::{Buffer, Region, Remote},
    runtime::{Access, Cause, CauseResult, During, Phrase, Refused, Result},
};
use kernel::ffi::c_int;
use rdma_sys as sys;

type Posted<T> = core::result::Result<(), Refused<T>>;

/// Each of these requests takes one slot of the queue, and is carried out in order with the sends.
impl SendQueue<'_> {
    /// Reads all of `from` into the start of `buffer`. [`super::Handler::transferred`] follows. Later
    /// requests do not wait for the data.
    ///
    /// # Errors
    ///
    /// As for [`Self::write`], and [`Cause::Mismatch`] if the connection allows no RDMA READ (see
    /// [`super::Config::reads`]), on iWARP, or if `from` is empty and the driver is erdma.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_READ")]
    pub fn read(&mut self, buffer: Buffer, from: Remote) -> Posted<Buffer> {
        if self.0.is_iwarp {
            let cause = mismatch!("iWARP READs only into registered memory; use rdma::io");
            return Err(Refused(cause.during(phrase!("posting a READ")), buffer));
        }
        // On Soft-RoCE such a READ would never complete.
        if self.0.reads == 0 {
            let cause = mismatch!("the connection allows no RDMA READ; see Config::reads");
            return Err(Refused(cause.during(phrase!("posting a READ")), buffer));
        }
        if from.size() == 0 && !self.0.pd.device().driver().has_empty_read {
            let cause = mismatch!("this adapter's driver cannot READ 0 bytes");
            return Err(Refused(cause.during(phrase!("posting a READ")), buffer));
        }
        self.transfer(sys::IB_WR_RDMA_READ, buffer, from, 0)
    }

    /// Writes the start of `buffer` over all of `to`. [`super::Handler::transferred`] follows. The
    /// peer gets no completion, but has the data before any later message.
    ///
    /// # Errors
    ///
    /// The error returns `buffer`, with one of these causes:
    ///
    /// - [`Cause::Mismatch`] if `buffer` belongs to another protection domain.
    /// - [`Cause::Limit`] if `buffer` is shorter than the remote range, or has more segments than
    ///   [`super::Config::segments`].
    /// - [`Cause::QueueFull`] if no slot is free.
    /// - [`Cause::Revoked`] if the buffer's device has been removed.
    /// - [`Cause::AtomicContext`] if the caller has turned interrupts off.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_WRITE")]
    pub fn write(&mut self, buffer: Buffer, to: Remote) -> Posted<Buffer> {
        self.transfer(sys::IB_WR_RDMA_WRITE, buffer, to, 0)
    }

    /// As [`Self::write`], and the peer gets [`super::Notice::Written`]. That uses one of its receives.
    ///
    /// # Errors
    ///
    /// As for [`Self::write`], and [`Cause::Mismatch`] on iWARP.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_WRITE_WITH_IMM")]
    pub fn write_with_immediate(
        &mut self,
        buffer: Buffer,
        to: Remote,
        immediate: u32,
    ) -> Posted<Buffer> {
        if self.0.is_iwarp {
            let cause = mismatch!("iWARP has no immediate data");
            return Err(Refused(cause.during(phrase!("posting a transfer")), buffer));
        }
        self.transfer(sys::IB_WR_RDMA_WRITE_WITH_IMM, buffer, to, immediate)
    }

    #[inline]
    fn transfer(
        &mut self,
        opcode: sys::ib_wr_opcode,
        mut buffer: Buffer,
        remote: Remote,
        immediate: u32,
    ) -> Posted<Buffer> {
        let fits = buffer.check(&self.0.pd, self.0.segments, remote.size());
        if let Err(cause) = fits.and_then(|()| self.check_room()) {
            return Err(Refused(cause.during(phrase!("posting a transfer")), buffer));
        }
        let (list, count) = buffer.sync_for_device(remote.size());
        let mut wr = self.0.request(opcode, immediate.to_be());
        (wr.sg_list, wr.num_sge) = (list, count as c_int);
        let rdma = sys::ib_rdma_wr {
            wr,
            remote_addr: remote.address,
            // An empty transfer needs no key. Soft-RoCE ignores a retransmitted empty READ that has one.
            rkey: if count == 0 { 0 } else { remote.key },
        };
        let memory = PostedMemory::Transfer(buffer);
        // SAFETY: An entry is free. The list describes `buffer`, which is in this PD and stays in the ring.
        unsafe {
            if opcode == sys::IB_WR_RDMA_READ && count != 0 {
                self.0.stage_read(rdma, memory);
            } else {
                self.0.stage(WorkRequest::transfer(rdma), memory);
            }
        }
        Ok(())
    }

    /// Registers `region` under a new key. The peer can then reach it, and so can the peer of any other
    /// queue pair in the same protection domain. The result can be sent to the peer at once.
    ///
    /// # Errors
    ///
    /// - [`Cause::QueueFull`] if no slot is free.
    /// - [`Cause::Mismatch`] if `access` is [`Access::None`] or more than
    ///   [`super::Config::remote_access`], or if `region` is already exposed or belongs to another
    ///   protection domain.
    /// - [`Cause::Revoked`] if the region's device has been removed.
    /// - [`Cause::AtomicContext`] if the caller has turned interrupts off.
    #[doc(alias = "IB_WR_REG_MR")]
    pub fn expose(&mut self, region: &mut Region, access: Access) -> Result<Remote> {
        const STEP: Phrase = phrase!("exposing a region");
        self.check_room().during(STEP)?;
        if access == Access::None || !self.0.remote_access.includes(access) {
            let cause = mismatch!(
                "the QP's remote_access lacks those rights, or the access is Access::None"
            );
            return Err(cause.during(STEP));
        }
        // SAFETY: A `SendQueue` exists only under its queue pair's lock, so that queue pair, which is in
        // this PD, has not been released.
        let (mr, handle, remote) = unsafe { region.expose(&self.0.pd) }.during(STEP)?;
        let registration = sys::ib_reg_wr {
            wr: self.0.request(sys::IB_WR_REG_MR, 0),
            mr,
            key: remote.key,
            access: access.flags() | sys::IB_ACCESS_LOCAL_WRITE as c_int,
        };
        // SAFETY: An entry is free. The region is in this PD, and `handle` keeps it.
        unsafe {
            (self.0).stage(
                WorkRequest::registration(registration),
                PostedMemory::Registration(handle),
            )
        };
        Ok(remote)
    }

    /// Invalidates the key of `region`. [`super::Handler::revoked`] returns the region once no peer
    /// can start an access with that key.
    ///
    /// # Errors
    ///
    /// The error returns `region`, with one of these causes:
    ///
    /// - [`Cause::QueueFull`] if no slot is free.
    /// - [`Cause::Mismatch`] if `region` is not exposed or belongs to another protection domain, or if
    ///   the driver is hns, which cannot invalidate its own keys.
    /// - [`Cause::Revoked`] if the region's device has been removed.
    /// - [`Cause::AtomicContext`] if the caller has turned interrupts off.
    #[doc(alias = "IB_WR_LOCAL_INV")]
    pub fn revoke(&mut self, mut region: Region) -> Posted<Region> {
        let key = if self.0.pd.device().driver().has_local_invalidate {
            (self.check_room()).and_then(|()| region.unexpose(&self.0.pd))
        } else {
            Err(mismatch!("this adapter's driver has no local invalidation; let the peer invalidate the key, or drop the region"))
        };
        match key {
            Ok(key) => {
                let request = WorkRequest::plain(self.0.request(sys::IB_WR_LOCAL_INV, key));
                // SAFETY: An entry is free, and the request refers to no memory.
                unsafe { self.0.stage(request, PostedMemory::Invalidation(region)) };
                Ok(())
            }
            Err(cause) => Err(Refused(cause.during(phrase!("revoking a region")), region)),
        }
    }

    #[inline]
    fn check_room(&self) -> CauseResult {
        (self.free() != 0).then_some(()).ok_or(Cause::QueueFull)
    }
}

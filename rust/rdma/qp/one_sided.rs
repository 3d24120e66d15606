// SPDX-License-Identifier: GPL-2.0

//! Posting RDMA READs and WRITEs, registrations and invalidations.

use super::send::{Loan, Request, SendQueue};
use crate::{
    memory::{Buffer, Region, Remote},
    runtime::{Access, Cause, CauseResult, During, Error, Phrase, Result},
};
use kernel::ffi::c_int;
use rdma_sys as sys;

/// Why something was not posted, and that thing.
pub struct Refused<T>(pub Error, pub T);

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.0
    }
}

type Posted<T> = core::result::Result<(), Refused<T>>;

/// Each of these takes one slot of the queue, and is carried out in order with the sends.
impl SendQueue<'_> {
    /// Reads all of `from` into the start of `buffer`. [`super::Handler::transferred`] follows. Later
    /// requests do not wait for the data.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_READ")]
    pub fn read(&mut self, buffer: Buffer, from: Remote) -> Posted<Buffer> {
        // Soft-RoCE would wait for ever.
        if self.0.reads == 0 {
            let cause = mismatch!("the connection allows no RDMA READ; see Config::reads");
            return Err(Refused(cause.during(phrase!("posting a READ")), buffer));
        }
        self.transfer(sys::IB_WR_RDMA_READ, buffer, from, 0)
    }

    /// Writes the start of `buffer` over all of `to`. [`super::Handler::transferred`] follows. The
    /// peer is not told, but has the data before any later message.
    #[inline]
    #[doc(alias = "IB_WR_RDMA_WRITE")]
    pub fn write(&mut self, buffer: Buffer, to: Remote) -> Posted<Buffer> {
        self.transfer(sys::IB_WR_RDMA_WRITE, buffer, to, 0)
    }

    /// The same, but it uses one of the peer's receives to give it [`super::Notice::Written`].
    #[inline]
    #[doc(alias = "IB_WR_RDMA_WRITE_WITH_IMM")]
    pub fn write_with_immediate(
        &mut self,
        buffer: Buffer,
        to: Remote,
        immediate: u32,
    ) -> Posted<Buffer> {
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
        let (list, count) = buffer.lend(remote.size());
        let mut wr = self.0.request(opcode, immediate.to_be());
        (wr.sg_list, wr.num_sge) = (list, count as c_int);
        let rdma = sys::ib_rdma_wr {
            wr,
            remote_addr: remote.address,
            // An empty transfer needs no key, and with one Soft-RoCE ignores a repeated READ.
            rkey: if count == 0 { 0 } else { remote.key },
        };
        // SAFETY: There is room. The list describes the buffer, which is of this PD and is the loan.
        unsafe { self.0.stage(Request::transfer(rdma), Loan::Buffer(buffer)) };
        Ok(())
    }

    /// Lets the peer, and any other queue pair of the PD, reach `region` with a fresh key. The queue
    /// pair's [`super::Config::remote_access`] must allow that too. The result may be sent at once.
    #[doc(alias = "IB_WR_REG_MR")]
    pub fn expose(&mut self, region: &mut Region, access: Access) -> Result<Remote> {
        const STEP: Phrase = phrase!("exposing a region");
        self.check_room().during(STEP)?;
        if access == Access::None || !self.0.remote_access.includes(access) {
            let cause = mismatch!("the QP's remote_access lacks those rights, or none was named");
            return Err(cause.during(STEP));
        }
        // SAFETY: The queue is lent under its queue pair's lock, which the release takes first.
        let (mr, handle, remote) = unsafe { region.expose(&self.0.pd) }.during(STEP)?;
        let registration = sys::ib_reg_wr {
            wr: self.0.request(sys::IB_WR_REG_MR, 0),
            mr,
            key: remote.key,
            access: access.flags() | sys::IB_ACCESS_LOCAL_WRITE as c_int,
        };
        // SAFETY: There is room. The region is of this PD, and the loan keeps it.
        unsafe { (self.0).stage(Request::registration(registration), Loan::Held(handle)) };
        Ok(remote)
    }

    /// Invalidates the key of `region`. [`super::Handler::revoked`] gives it back once no peer can
    /// start to use that key.
    #[doc(alias = "IB_WR_LOCAL_INV")]
    pub fn revoke(&mut self, mut region: Region) -> Posted<Region> {
        match (self.check_room()).and_then(|()| region.withdraw(&self.0.pd)) {
            Ok(key) => {
                let request = Request::plain(self.0.request(sys::IB_WR_LOCAL_INV, key));
                // SAFETY: There is room, and the request names no memory.
                unsafe { self.0.stage(request, Loan::Region(region)) };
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

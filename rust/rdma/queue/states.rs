// SPDX-License-Identifier: GPL-2.0

//! A queue pair's transitions from INIT to RTR and RTS.

use super::{Consumer, Queue};
use crate::{
    path::Path,
    runtime::{Cause, CauseResult, Gate, Psn, Qpn, RetryCount},
};
use rdma_sys as sys;

/// The peer waits 0.64 ms after our "receiver not ready". The CM's default would be 655 ms.
pub(super) const MIN_RNR_TIMER: u8 = sys::IB_RNR_TIMER_000_64 as u8;

impl<C: Consumer> Queue<C> {
    /// Fails unless `path` starts at the queue's port.
    pub(crate) fn check_port(&self, path: &Path) -> CauseResult {
        if *path.port() != *self.port() {
            return Err(mismatch!("the path does not start at the QP's port"));
        }
        Ok(())
    }

    /// The path in use, with the alternate that is loaded. There is one from RTR on.
    pub(crate) fn path(&self) -> CauseResult<Path> {
        let path = self.raw.with_active(|active| active.path.clone())?;
        path.ok_or(Cause::Revoked)
    }

    /// Moves from INIT to RTR. The peer is the QP `remote` at the end of `path`.
    pub(crate) fn enter_rtr(&self, path: &Path, remote: Qpn) -> CauseResult {
        let gate = self.enter()?;
        self.check_port(path)?;
        let vector = path.address_vector(&gate)?;
        let _source = vector.source;
        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_RTR,
            ah_attr: vector.attr,
            pkey_index: self.port().pkey_index(&gate, path.pkey())?,
            path_mtu: path.mtu().code().into(),
            dest_qp_num: remote.get(),
            rq_psn: self.psn.get(),
            min_rnr_timer: MIN_RNR_TIMER,
            max_dest_rd_atomic: self.raw.params.peer_reads,
            ..Default::default()
        };
        let mask = sys::IB_QP_AV
            | sys::IB_QP_PKEY_INDEX
            | sys::IB_QP_PATH_MTU
            | sys::IB_QP_DEST_QPN
            | sys::IB_QP_RQ_PSN
            | sys::IB_QP_MAX_DEST_RD_ATOMIC
            | sys::IB_QP_MIN_RNR_TIMER;
        // SAFETY: This is the queue's gate, and we hold a handle.
        unsafe { self.raw.modify(&gate, attr, mask) }?;
        self.set_path(path)
    }

    /// Moves from RTR to RTS. `remote` is the PSN that the peer expects first, and `reads` is how many
    /// of our RDMA READs can be outstanding.
    pub(crate) fn enter_rts(&self, remote: Psn, rnr_retry: RetryCount, reads: u8) -> CauseResult {
        let gate = self.enter()?;
        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_RTS,
            sq_psn: remote.get(),
            timeout: self.raw.params.ack_timeout.get(),
            retry_cnt: self.raw.params.retry_count.get(),
            rnr_retry: rnr_retry.get(),
            max_rd_atomic: self.raw.driver.fit_reads(reads),
            ..Default::default()
        };
        let mask = sys::IB_QP_SQ_PSN
            | sys::IB_QP_TIMEOUT
            | sys::IB_QP_RETRY_CNT
            | sys::IB_QP_RNR_RETRY
            | sys::IB_QP_MAX_QP_RD_ATOMIC;
        // SAFETY: This is the queue's gate.
        unsafe { self.modify_with_alternate(&gate, attr, mask, &self.path()?) }
    }

    /// Applies `attr`, whose state is RTS, and in the same call loads the alternate of `path` if there
    /// is one.
    ///
    /// # Safety
    ///
    /// `gate` is that of the queue's scope.
    pub(super) unsafe fn modify_with_alternate(
        &self,
        gate: &Gate<'_>,
        mut attr: sys::ib_qp_attr,
        mut mask: sys::ib_qp_attr_mask,
        path: &Path,
    ) -> CauseResult {
        let alternate = path.alternate();
        // Keeps the GID entry that `attr` points to.
        let mut _source = None;
        if let Some(alternate) = &alternate {
            let vector = alternate.address_vector(gate)?;
            (attr.alt_ah_attr, _source) = (vector.attr, Some(vector.source));
            attr.alt_port_num = alternate.port().number();
            attr.alt_pkey_index = alternate.port().pkey_index(gate, alternate.pkey())?;
            attr.alt_timeout = self.raw.params.ack_timeout.get();
            attr.path_mig_state = sys::IB_MIG_REARM;
            mask |= sys::IB_QP_ALT_PATH | sys::IB_QP_PATH_MIG_STATE;
        }
        // SAFETY: By this function's requirement, and we hold a handle.
        unsafe { self.raw.modify(gate, attr, mask) }?;
        self.set_path(path)
    }

    fn set_path(&self, path: &Path) -> CauseResult {
        (self.raw).with_active(|active| active.path = Some(path.clone()))
    }
}

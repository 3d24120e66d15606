// SPDX-License-Identifier: GPL-2.0

//! Automatic path migration.

use super::{raw::RawQp, Handler, Migration, QueuePair, State};
use crate::{
    path::Path,
    runtime::{Cause, CauseResult, During, Gate, Phrase, Result},
};
use rdma_sys as sys;

/// Automatic path migration moves a live InfiniBand connection to an alternate path, and loses nothing.
///
/// Connect along a path from [`Path::with_alternate`]. The queue pairs arm once a message has crossed.
/// They migrate when the retries run out, when a port in use goes down, or at [`Self::migrate`], and
/// each end gets [`Handler::migrated`]. That uses the alternate up. Linux cannot send the CM's LAP
/// message, so agree on the next one in your own messages, and [`Self::load_alternate`] on both ends.
///
/// The CM's own messages stay on the first path, so after a migration a DREQ may be lost.
impl<H: Handler> QueuePair<H> {
    /// The path in use, with the alternate that is loaded, if there is one.
    pub fn path(&self) -> Result<Path> {
        let path = self.engine(|engine| engine.path.clone());
        (path.and_then(|path| path.ok_or(Cause::Revoked))).during(phrase!("looking up the path"))
    }

    /// Loads `alternate`, on the terms of [`Path::with_alternate`], but its MTU must not be below the
    /// connection's. It sleeps.
    #[doc(alias = "ib_send_cm_lap", alias = "IB_MIG_REARM")]
    pub fn load_alternate(&self, alternate: &Path) -> Result {
        const STEP: Phrase = phrase!("loading the alternate path");
        let gate = self.port.device().enter().during(STEP)?;
        let path = self.path()?;
        if path.alternate().is_some() {
            return Err(mismatch!("one is loaded already").during(STEP));
        }
        if alternate.mtu() < path.mtu() {
            return Err(mismatch!("its MTU is below the connection's").during(STEP));
        }
        let path = path.with_alternate(alternate)?;
        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_RTS,
            ..Default::default()
        };
        self.modify_and_arm(&gate, attr, 0, &path).during(STEP)
    }

    /// Moves to the alternate path now, and the peer follows. The queue pair must be armed. It sleeps.
    #[doc(alias = "IB_MIG_MIGRATED")]
    pub fn migrate(&self) -> Result {
        let gate = self.port.device().enter();
        // SAFETY: We have a handle, and this is its gate.
        (gate.and_then(|gate| unsafe { self.raw.force_migration(&gate) }))
            .during(phrase!("migrating"))
    }
}

impl<H: Handler, S> QueuePair<H, S> {
    /// Applies `attr`, which leads to RTS, and loads the alternate of `path` if it has one.
    pub(super) fn modify_and_arm(
        &self,
        gate: &Gate<'_>,
        mut attr: sys::ib_qp_attr,
        mut mask: sys::ib_qp_attr_mask,
        path: &Path,
    ) -> CauseResult {
        let alternate = path.alternate();
        let mut _source = None;
        if let Some(alternate) = &alternate {
            let vector = alternate.address_vector(gate)?;
            (attr.alt_ah_attr, _source) = (vector.attr, Some(vector.source));
            attr.alt_port_num = alternate.port().number();
            attr.alt_pkey_index = alternate.port().pkey_index(gate, alternate.pkey())?;
            attr.alt_timeout = self.config.ack_timeout.get();
            attr.path_mig_state = sys::IB_MIG_REARM;
            mask |= sys::IB_QP_ALT_PATH | sys::IB_QP_PATH_MIG_STATE;
        }
        RawQp::modify(&self.raw, gate, attr, mask)?;
        self.engine(|engine| engine.path = Some(path.clone()))
    }
}

impl<H: Handler> RawQp<H> {
    /// The number of the port in use, if an alternate path is loaded.
    pub(super) fn port_with_alternate(&self) -> Option<u32> {
        let port = |path: &Path| path.alternate().map(|_| path.port().number());
        self.engine(|engine| port(engine.path.as_ref()?)).ok()?
    }

    /// # Safety
    ///
    /// `gate` is this queue pair's, which has been created and cannot be released during the call.
    pub(super) unsafe fn force_migration(&self, gate: &Gate<'_>) -> CauseResult {
        // SAFETY: By this function's requirements.
        if unsafe { self.query_unchecked() }?.migration != Migration::Armed {
            return Err(mismatch!("the QP is not armed: both ends need an alternate path, and then a message must cross"));
        }
        let attr = sys::ib_qp_attr {
            qp_state: sys::IB_QPS_RTS,
            path_mig_state: sys::IB_MIG_MIGRATED,
            ..Default::default()
        };
        // SAFETY: By this function's requirements.
        unsafe {
            self.modify_unchecked(attr, sys::IB_QP_PATH_MIG_STATE)?;
            // Not every adapter raises an event for a migration that it was told to make.
            self.notice_migration(gate)
        }
    }

    /// Tells the handler if the adapter has migrated. The gate keeps a new alternate from being loaded.
    ///
    /// # Safety
    ///
    /// As for [`Self::force_migration`].
    pub(super) unsafe fn notice_migration(&self, _gate: &Gate<'_>) -> CauseResult {
        // SAFETY: By this function's requirements.
        let now = unsafe { self.query_unchecked() }?;
        // "Migrated" is also the state of one that has yet to load its alternate.
        match (now.state, now.migration) {
            (State::ReadyToSend, Migration::Migrated) => self.engine(|engine| engine.migrated()),
            _ => Ok(()),
        }
    }
}

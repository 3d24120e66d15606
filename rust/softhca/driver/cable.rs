// SPDX-License-Identifier: GPL-2.0

//! Receiving a netdev's frames and carrier changes for a port.

use super::engine::{now, Hca};
use super::netdev::{crc32, Netdev, PACKET, TRAINING};
use super::shim::{self, CableOps};
use kernel::{error::from_err_ptr, prelude::*, sync::Arc};
use softhca_model::port::{Mtu, PortId};
use softhca_wire::Packet;

/// The argument of a cable's callbacks: the port that the cable is plugged into.
struct CableContext {
    hca: Arc<Hca>,
    port: PortId,
}

impl CableContext {
    const OPS: &'static CableOps = &CableOps {
        receive: Self::receive,
        link_changed: Self::link_changed,
    };

    /// # Safety
    ///
    /// `context` must be a live `CableContext`, and `data` must hold `len` bytes.
    unsafe extern "C" fn receive(
        context: *const c_void,
        ether_type: u16,
        data: *const u8,
        len: usize,
    ) {
        // SAFETY: The caller guarantees that `context` and `len` bytes at `data` are valid.
        let (Self { hca, port }, frame) =
            unsafe { (&*context.cast(), core::slice::from_raw_parts(data, len)) };
        if ether_type == TRAINING {
            return hca.update(|adapter| adapter.shared.ports[*port].restart_link());
        }
        match Packet::decode(frame, crc32) {
            Ok(packet) => hca.update(|adapter| adapter.receive(*port, &packet, now())),
            Err(_) => hca.lock().shared.ports[*port].counters.receive_errors += 1,
        }
    }

    /// # Safety
    ///
    /// `context` must be a live `CableContext`.
    unsafe extern "C" fn link_changed(context: *const c_void, up: bool, mtu: c_uint) {
        // SAFETY: The caller guarantees that `context` is a live `CableContext`.
        let Self { hca, port } = unsafe { &*context.cast() };
        let mtu = Mtu::fitting(mtu as usize).filter(|_| up);
        hca.update(|adapter| adapter.shared.ports[*port].set_cable(mtu));
    }
}

/// Passes a netdev's frames and carrier changes to a port, until it is dropped.
///
/// # Invariants
///
/// `raw` is an open cable whose context is `_context`.
pub(super) struct Cable {
    raw: *mut c_void,
    netdev: Netdev,
    _context: KBox<CableContext>,
}

// SAFETY: Any thread may close a cable.
unsafe impl Send for Cable {}
// SAFETY: `Cable` has no method that takes `&self`.
unsafe impl Sync for Cable {}

impl Cable {
    pub(super) fn plug(netdev: Netdev, hca: Arc<Hca>, port: PortId) -> Result<Self> {
        let context = KBox::new(CableContext { hca, port }, GFP_KERNEL)?;
        let pointer = (&raw const *context).cast();
        // SAFETY: `OPS` is static and expects a `CableContext`. `context` is freed only after the
        // cable is closed.
        let raw = unsafe {
            shim::softhca_cable_open(netdev.index, PACKET, TRAINING, CableContext::OPS, pointer)
        };
        // INVARIANT: The cable has just been opened with `context`.
        Ok(Self {
            raw: from_err_ptr(raw)?,
            netdev,
            _context: context,
        })
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // SAFETY: `raw` is open, by the type invariant.
        unsafe { shim::softhca_cable_close(self.raw) };
        // The other end still has a carrier, so this is how it learns that the link is gone.
        self.netdev.send_training();
    }
}

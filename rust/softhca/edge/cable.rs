// SPDX-License-Identifier: GPL-2.0

//! Cables: InfiniBand packets in Ethernet frames.

use super::engine::{now, Hca};
use super::shim::{self, CableOps};
use crate::adapter::port::{Mtu, PortId};
use kernel::{bindings::IFNAMSIZ, error::from_err_ptr, prelude::*, sync::Arc};
use softhca_wire::Packet;

/// The two EtherTypes that IEEE 802 sets aside for experiments.
const PACKET: u16 = 0x88b5;
/// Says only that the sender's link has started afresh.
const TRAINING: u16 = 0x88b6;

pub(super) fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    // SAFETY: The pointer and the length are those of a slice.
    unsafe { shim::softhca_crc32(crc, bytes.as_ptr(), bytes.len()) }
}

/// An Ethernet device in the initial network namespace. It may go away at any time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Netdev {
    index: c_int,
    pub(crate) mac: [u8; 6],
}

impl Netdev {
    pub(crate) fn find(name: &[u8]) -> Option<Self> {
        let mut terminated = [0; IFNAMSIZ as usize];
        let (_, room) = terminated.split_last_mut()?;
        room.get_mut(..name.len())?.copy_from_slice(name);
        let mut mac = [0; 6];
        // SAFETY: `terminated` ends in a NUL, and `mac` is writable.
        let index = unsafe { shim::softhca_find_netdev(terminated.as_ptr(), &raw mut mac) };
        (index > 0).then_some(Self { index, mac })
    }

    fn send(&self, kind: u16, bytes: &[u8]) -> bool {
        // SAFETY: The pointer and the length are those of a slice.
        unsafe { shim::softhca_cable_send(self.index, kind, bytes.as_ptr(), bytes.len()) }
    }

    /// Returns whether the netdev took it.
    pub(super) fn send_packet(&self, packet: &[u8]) -> bool {
        self.send(PACKET, packet)
    }

    pub(super) fn send_training(&self) {
        self.send(TRAINING, &[0; 46]);
    }
}

/// The port that a cable is plugged into.
struct Socket {
    hca: Arc<Hca>,
    port: PortId,
}

impl Socket {
    const OPS: &'static CableOps = &CableOps {
        receive: Self::receive,
        link_changed: Self::link_changed,
    };

    /// # Safety
    ///
    /// `context` must be a live `Socket`, and `data` must hold `len` bytes.
    unsafe extern "C" fn receive(context: *const c_void, kind: u16, data: *const u8, len: usize) {
        // SAFETY: As the caller promises.
        let (Self { hca, port }, frame) =
            unsafe { (&*context.cast(), core::slice::from_raw_parts(data, len)) };
        if kind == TRAINING {
            return hca.change(|adapter| adapter.shared.ports[*port].restart_link());
        }
        match Packet::decode(frame, crc32) {
            Ok(packet) => hca.change(|adapter| adapter.receive(*port, &packet, now())),
            Err(_) => hca.lock().shared.ports[*port].counters.receive_errors += 1,
        }
    }

    /// # Safety
    ///
    /// `context` must be a live `Socket`.
    unsafe extern "C" fn link_changed(context: *const c_void, up: bool, mtu: c_uint) {
        // SAFETY: As the caller promises.
        let Self { hca, port } = unsafe { &*context.cast() };
        let mtu = Mtu::fitting(mtu as usize).filter(|_| up);
        hca.change(|adapter| adapter.shared.ports[*port].set_cable(mtu));
    }
}

/// Brings a netdev's frames and carrier to a port, until it is dropped.
///
/// # Invariants
///
/// `raw` is an open cable whose context is `_socket`.
pub(super) struct Cable {
    raw: *mut c_void,
    netdev: Netdev,
    _socket: KBox<Socket>,
}

// SAFETY: Any thread may close a cable.
unsafe impl Send for Cable {}
// SAFETY: It has no method that takes `&self`.
unsafe impl Sync for Cable {}

impl Cable {
    pub(super) fn plug(netdev: Netdev, hca: Arc<Hca>, port: PortId) -> Result<Self> {
        let socket = KBox::new(Socket { hca, port }, GFP_KERNEL)?;
        let context = (&raw const *socket).cast();
        // SAFETY: `OPS` is static and expects a `Socket`, which is freed only after closing.
        let raw = unsafe {
            shim::softhca_cable_open(netdev.index, PACKET, TRAINING, Socket::OPS, context)
        };
        // INVARIANT: It has just been opened.
        Ok(Self {
            raw: from_err_ptr(raw)?,
            netdev,
            _socket: socket,
        })
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        // SAFETY: `raw` is open, by the type invariant.
        unsafe { shim::softhca_cable_close(self.raw) };
        // The other end keeps its carrier, but should not stay active.
        self.netdev.send_training();
    }
}

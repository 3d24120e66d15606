// SPDX-License-Identifier: GPL-2.0

//! Sending InfiniBand packets in Ethernet frames.

use super::shim;
use kernel::{bindings::IFNAMSIZ, prelude::*};

// IEEE 802 reserves these two EtherTypes for experiments.
/// The frame holds one InfiniBand packet.
pub(super) const PACKET: u16 = 0x88b5;
/// The frame stands for link training: the sender's link has restarted.
pub(super) const TRAINING: u16 = 0x88b6;

pub(super) fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    // SAFETY: The pointer and the length are those of a slice.
    unsafe { shim::softhca_crc32(crc, bytes.as_ptr(), bytes.len()) }
}

/// An Ethernet device in the initial network namespace. It may go away at any time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Netdev {
    pub(super) index: c_int,
    pub(super) mac: [u8; 6],
}

impl Netdev {
    pub(super) fn find(name: &[u8]) -> Option<Self> {
        let mut terminated = [0; IFNAMSIZ as usize];
        let (_, room) = terminated.split_last_mut()?;
        room.get_mut(..name.len())?.copy_from_slice(name);
        let mut mac = [0; 6];
        // SAFETY: `terminated` ends in a NUL, and `mac` is writable.
        let index = unsafe { shim::softhca_find_netdev(terminated.as_ptr(), &raw mut mac) };
        (index > 0).then_some(Self { index, mac })
    }

    fn send(&self, ether_type: u16, bytes: &[u8]) -> bool {
        // SAFETY: The pointer and the length are those of a slice.
        unsafe { shim::softhca_cable_send(self.index, ether_type, bytes.as_ptr(), bytes.len()) }
    }

    /// Returns whether the netdev accepted the frame.
    pub(super) fn send_packet(&self, packet: &[u8]) -> bool {
        self.send(PACKET, packet)
    }

    /// The payload is only padding, to Ethernet's minimum length.
    pub(super) fn send_training(&self) {
        self.send(TRAINING, &[0; 46]);
    }
}

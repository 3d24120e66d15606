// SPDX-License-Identifier: GPL-2.0

//! Address vectors, and the paths of connections.

use super::port::{Port, PortId};
use softhca_wire::{Gid, GlobalRoute, Header, Lid, LocalRoute};

/// The part of an address that goes into a GRH.
#[derive(Clone, Copy)]
pub(crate) struct GlobalAddress {
    pub(crate) gid: Gid,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
}

/// How to reach a remote port from a local one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Address {
    pub(crate) port: PortId,
    pub(crate) lid: Lid,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    /// Reported back, but not enforced.
    pub(crate) static_rate: u8,
    pub(crate) global: Option<GlobalAddress>,
}

impl Address {
    pub(super) fn local_route(&self, port: &Port) -> LocalRoute {
        LocalRoute {
            virtual_lane: 0,
            service_level: self.service_level,
            destination: self.lid,
            source: match self.lid {
                Lid::PERMISSIVE => Lid::PERMISSIVE,
                _ => port.lid_with(self.path_bits),
            },
        }
    }

    pub(super) fn global_route(&self, port: &Port) -> Option<GlobalRoute> {
        self.global.map(|global| GlobalRoute {
            traffic_class: global.traffic_class,
            flow_label: global.flow_label,
            hop_limit: global.hop_limit,
            source: port.gid(),
            destination: global.gid,
        })
    }

    /// Whether a packet that arrived at `port` came from here, with a GRH just if we send one.
    pub(super) fn sent(&self, port: PortId, header: &Header) -> bool {
        self.port == port
            && self.lid == header.local.source
            && self.global.map(|global| global.gid) == header.global.map(|global| global.source)
    }
}

/// All that path migration replaces. A datagram QP uses only the port and the P_Key.
#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    pub(crate) address: Address,
    pub(crate) pkey_index: u16,
    /// The ACK timeout is 4.096 µs times two to this power. Zero waits for ever.
    pub(crate) timeout: u8,
}

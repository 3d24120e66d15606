// SPDX-License-Identifier: GPL-2.0

//! Path records, and their conversion to and from `struct sa_path_rec`.

use crate::{
    device::{gid, LinkLayer},
    runtime::{Mtu, ServiceLevel},
};
use rdma_address::{Gid, PKey};
use rdma_sys as sys;

/// The fields of a `sa_path_rec` that matter to a queue pair.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub(super) sgid: Gid,
    pub(super) dgid: Gid,
    pub(super) slid: u16,
    pub(super) dlid: u16,
    pub(super) dmac: [u8; 6],
    pub(super) pkey: PKey,
    pub(super) mtu: Mtu,
    pub(super) service_level: ServiceLevel,
    pub(super) traffic_class: u8,
    pub(super) flow_label: u32,
    pub(super) hop_limit: u8,
    pub(super) rate: u8,
    pub(super) packet_life_time: u8,
}

impl Record {
    /// Converts a record from a subnet administrator or a peer. `None` if its type, P_Key or MTU is
    /// invalid.
    pub(crate) fn from_raw(raw: &sys::sa_path_rec) -> Option<Self> {
        let link = &raw.__bindgen_anon_1;
        // SAFETY: `rec_type` says which member of the union is in use.
        let (slid, dlid, dmac) = unsafe {
            match raw.rec_type {
                sys::SA_PATH_REC_TYPE_IB => (link.ib.as_ref().slid, link.ib.as_ref().dlid, [0; 6]),
                sys::SA_PATH_REC_TYPE_ROCE_V2 => (0, 0, link.roce.as_ref().dmac),
                _ => return None,
            }
        };
        Some(Self {
            sgid: gid::from_raw(&raw.sgid),
            dgid: gid::from_raw(&raw.dgid),
            slid: u16::from_be(slid),
            dlid: u16::from_be(dlid),
            dmac,
            pkey: PKey::new(u16::from_be(raw.pkey))?,
            mtu: Mtu::from_code(match raw.mtu.into() {
                // Omni-Path's records have these, but its ports report 4096 to ULPs.
                sys::OPA_MTU_8192 | sys::OPA_MTU_10240 => sys::IB_MTU_4096,
                code => code,
            })?,
            service_level: ServiceLevel::masked(raw.sl),
            traffic_class: raw.traffic_class,
            flow_label: u32::from_be(raw.flow_label),
            hop_limit: raw.hop_limit,
            rate: raw.rate,
            packet_life_time: raw.packet_life_time,
        })
    }

    pub(super) fn to_raw(self, link_layer: LinkLayer) -> sys::sa_path_rec {
        let mut raw = sys::sa_path_rec {
            sgid: gid::to_raw(self.sgid),
            dgid: gid::to_raw(self.dgid),
            flow_label: self.flow_label.to_be(),
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            reversible: 1,
            pkey: self.pkey.get().to_be(),
            sl: self.service_level.get(),
            mtu: self.mtu.code(),
            rate: self.rate,
            packet_life_time: self.packet_life_time,
            ..Default::default()
        };
        match link_layer {
            LinkLayer::InfiniBand => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_IB;
                // SAFETY: The union is zeroed, which is valid for every member.
                let link = unsafe { raw.__bindgen_anon_1.ib.as_mut() };
                (link.slid, link.dlid) = (self.slid.to_be(), self.dlid.to_be());
            }
            // No path starts at an iWARP port.
            LinkLayer::RoceV2 | LinkLayer::Iwarp => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_ROCE_V2;
                // SAFETY: The union is zeroed, which is valid for every member.
                let link = unsafe { raw.__bindgen_anon_1.roce.as_mut() };
                (link.route_resolved, link.dmac) = (true, self.dmac);
            }
        }
        raw
    }
}

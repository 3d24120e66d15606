// SPDX-License-Identifier: GPL-2.0

//! Ports: their link, their addresses and their counters.

use super::event::{Event, Events};
use super::limits::{MAX_PORTS, PKEYS};
use core::ops::{Index, IndexMut};
use rdma_sys as c;
use softhca_wire::{Gid, Header, Lid, LocalRoute, PKey, MAX_OVERHEAD};

/// A maximum transfer unit, in its encoding from 1 (256 bytes) to 5 (4096).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mtu(u8);

impl Mtu {
    pub(crate) const MIN: Self = Self(1);
    const MAX: Self = Self(5);

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        matches!(code, 1..=5).then_some(Self(code as u8))
    }

    /// The largest whose packets all fit in `frame_len` bytes.
    pub(crate) fn fitting(frame_len: usize) -> Option<Self> {
        let mut all = (Self::MIN.0..=Self::MAX.0).map(Self);
        all.rfind(|mtu| mtu.bytes() + MAX_OVERHEAD <= frame_len)
    }

    pub(crate) fn code(self) -> u8 {
        self.0
    }

    pub(crate) fn bytes(self) -> usize {
        128 << self.0
    }
}

/// A port that the adapter has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct PortId(u8);

impl PortId {
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    /// Its number, from 1.
    pub(crate) fn number(self) -> u8 {
        self.0 + 1
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub(crate) enum PortState {
    Down = c::IB_PORT_DOWN,
    Init = c::IB_PORT_INIT,
    Armed = c::IB_PORT_ARMED,
    Active = c::IB_PORT_ACTIVE,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(crate) words: u64,
    pub(crate) packets: u64,
    pub(crate) unicast: u64,
    pub(crate) multicast: u64,
}

impl Traffic {
    pub(super) fn count(&mut self, destination: Lid, len: usize) {
        self.words += len as u64 / 4;
        self.packets += 1;
        match destination.is_multicast() {
            true => self.multicast += 1,
            false => self.unicast += 1,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
    pub(crate) link_downed: u64,
    pub(crate) receive_errors: u64,
    pub(crate) send_discards: u64,
    pub(crate) management_dropped: u64,
    pub(crate) pkey_violations: u16,
    pub(crate) qkey_violations: u16,
}

pub(crate) struct Port {
    pub(crate) guid: u64,
    pub(crate) state: PortState,
    /// The largest MTU that the cable carries, or `None` while it is out.
    cable: Option<Mtu>,
    /// The subnet manager has turned the port off.
    pub(crate) disabled: bool,
    /// The other end is still to be told that the link starts afresh.
    pub(super) announce_training: bool,
    pub(crate) max_mtu: Mtu,
    pub(crate) mtu: Mtu,
    pub(crate) subnet_prefix: u64,
    pub(crate) lid: Lid,
    pub(crate) lmc: u8,
    pub(crate) sm_lid: Lid,
    pub(crate) sm_service_level: u8,
    pub(crate) subnet_timeout: u8,
    pub(crate) capabilities: u32,
    pub(crate) pkeys: [PKey; PKEYS],
    /// The last PortInfo that was set, for the fields that are only echoed.
    pub(super) echoed: [u8; 64],
    /// The table numbers of QP0 and QP1.
    pub(super) management_qps: [Option<u32>; 2],
    pub(crate) counters: Counters,
    pub(super) events: Events,
}

impl Port {
    fn new(guid: u64) -> Self {
        let mut pkeys = [PKey(0); PKEYS];
        pkeys[0] = PKey::DEFAULT;
        Self {
            guid,
            state: PortState::Down,
            cable: None,
            disabled: false,
            announce_training: false,
            max_mtu: Mtu::MAX,
            mtu: Mtu::MAX,
            subnet_prefix: 0xfe80 << 48,
            lid: Lid(0),
            lmc: 0,
            sm_lid: Lid(0),
            sm_service_level: 0,
            subnet_timeout: 0,
            capabilities: c::IB_PORT_AUTO_MIGR_SUP
                | c::IB_PORT_SYS_IMAGE_GUID_SUP
                | c::IB_PORT_CLIENT_REG_SUP,
            pkeys,
            echoed: [0; 64],
            management_qps: [None; 2],
            counters: Counters::default(),
            events: Events::default(),
        }
    }

    pub(crate) fn gid(&self) -> Gid {
        ((u128::from(self.subnet_prefix) << 64) | u128::from(self.guid)).to_be_bytes()
    }

    pub(crate) fn physical_state(&self) -> u8 {
        (match self.state {
            _ if self.disabled => c::IB_PORT_PHYS_STATE_DISABLED,
            PortState::Down => c::IB_PORT_PHYS_STATE_POLLING,
            _ => c::IB_PORT_PHYS_STATE_LINK_UP,
        }) as u8
    }

    pub(super) fn set_state(&mut self, state: PortState) {
        if state == PortState::Active {
            self.events.raise(Event::PortActive);
        } else if self.state == PortState::Active {
            self.events.withdraw(Event::PortActive);
            self.events.raise(Event::PortError);
        }
        self.state = state;
    }

    /// Plugs in a cable that carries `mtu`, or pulls it.
    pub(crate) fn set_cable(&mut self, mtu: Option<Mtu>) {
        if self.cable == mtu {
            return;
        }
        self.cable = mtu;
        if let Some(mtu) = mtu {
            (self.max_mtu, self.mtu) = (mtu, mtu);
        }
        self.retrain();
    }

    /// Takes the link down at both ends, and up again if it can be.
    pub(super) fn retrain(&mut self) {
        self.restart_link();
        self.announce_training = self.cable.is_some();
    }

    /// Takes the link down at this end, and up again if it can be.
    pub(crate) fn restart_link(&mut self) {
        let up = self.cable.is_some() && !self.disabled;
        if self.state > PortState::Init || (self.state == PortState::Init && !up) {
            self.counters.link_downed += 1;
        }
        self.set_state(if up { PortState::Init } else { PortState::Down });
    }

    fn path_bits_mask(&self) -> u16 {
        (1 << self.lmc) - 1
    }

    pub(super) fn owns(&self, lid: Lid) -> bool {
        lid.is_unicast() && (lid.0 ^ self.lid.0) & !self.path_bits_mask() == 0
    }

    pub(super) fn lid_with(&self, path_bits: u8) -> Lid {
        Lid(self.lid.0 | (u16::from(path_bits) & self.path_bits_mask()))
    }

    pub(super) fn path_bits(&self, lid: Lid) -> u8 {
        (lid.0 & self.path_bits_mask()) as u8
    }

    pub(crate) fn pkey(&self, index: u16) -> Option<PKey> {
        self.pkeys.get(usize::from(index)).copied()
    }

    pub(super) fn count_pkey_violation(&mut self) {
        self.counters.pkey_violations = self.counters.pkey_violations.saturating_add(1);
    }

    /// Whether a packet is addressed to this port, and the link lets it in.
    pub(super) fn accepts(&self, header: &Header) -> bool {
        let destination = header.local.destination;
        let management = header.local.virtual_lane == LocalRoute::MANAGEMENT_LANE;
        if management != (header.transport.destination_qp == 0) {
            return false;
        }
        if management {
            let addressed = destination == Lid::PERMISSIVE || self.owns(destination);
            return addressed && self.state >= PortState::Init;
        }
        let gid_matches = header.global.is_none_or(|to| to.destination == self.gid());
        let addressed = destination.is_multicast() || (self.owns(destination) && gid_matches);
        addressed && header.local.source.is_unicast() && self.state >= PortState::Armed
    }
}

pub(crate) struct Ports {
    ports: [Port; MAX_PORTS],
    count: u8,
}

impl Ports {
    /// The ports' GUIDs follow the node's.
    pub(super) fn new(node_guid: u64, count: usize) -> Self {
        Self {
            ports: core::array::from_fn(|index| Port::new(node_guid + 1 + index as u64)),
            count: count.min(MAX_PORTS) as u8,
        }
    }

    pub(crate) fn count(&self) -> u8 {
        self.count
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = PortId> {
        (0..self.count).map(PortId)
    }

    /// The port with this number, counted from 1.
    pub(crate) fn id(&self, number: u32) -> Option<PortId> {
        self.ids().find(|id| u32::from(id.number()) == number)
    }
}

impl Index<PortId> for Ports {
    type Output = Port;

    fn index(&self, id: PortId) -> &Port {
        &self.ports[id.index()]
    }
}

impl IndexMut<PortId> for Ports {
    fn index_mut(&mut self, id: PortId) -> &mut Port {
        &mut self.ports[id.index()]
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The subnet management agent (SMA), through which a subnet manager finds and sets up the ports.

use crate::event::Event;
use crate::limits::{GIDS, PKEYS};
use crate::management::{Attribute, MadError, MadRequest, Node, LINK_SPEED, LINK_WIDTH};
use crate::port::{Mtu, PhysicalState, Port, PortId, PortState, Ports};
use softhca_wire::{Lid, PKey};

const NODE_DESCRIPTION: u16 = 0x0010;
const NODE_INFO: u16 = 0x0011;
const GUID_INFO: u16 = 0x0014;
const PORT_INFO: u16 = 0x0015;
const PKEY_TABLE: u16 = 0x0016;

/// Offsets in PortInfo, as in `struct ib_port_info`. If fields share a byte, the name lists the
/// field in the high bits first.
mod field {
    pub(super) const MKEY: usize = 0;
    pub(super) const GID_PREFIX: usize = 8;
    pub(super) const LID: usize = 16;
    pub(super) const SM_LID: usize = 18;
    pub(super) const CAPABILITIES: usize = 20;
    pub(super) const MKEY_LEASE: usize = 26;
    pub(super) const LOCAL_PORT: usize = 28;
    pub(super) const WIDTH_ENABLED: usize = 29;
    pub(super) const SPEED_SUPPORTED_STATE: usize = 32;
    pub(super) const PHYSICAL_STATE_DOWN_DEFAULT: usize = 33;
    pub(super) const MKEY_PROTECTION_LMC: usize = 34;
    pub(super) const SPEED_ACTIVE_ENABLED: usize = 35;
    pub(super) const NEIGHBOR_MTU_SM_SL: usize = 36;
    pub(super) const VL_CAP_INIT_TYPE: usize = 37;
    pub(super) const INIT_TYPE_REPLY_MTU_CAP: usize = 41;
    pub(super) const VL_STALL_HOQ_LIFE: usize = 42;
    pub(super) const OPERATIONAL_VLS_FILTERS: usize = 43;
    pub(super) const PKEY_VIOLATIONS: usize = 46;
    pub(super) const QKEY_VIOLATIONS: usize = 48;
    pub(super) const GUID_CAP: usize = 50;
    pub(super) const REREGISTER_SUBNET_TIMEOUT: usize = 51;
    pub(super) const RESPONSE_TIME: usize = 52;
    pub(super) const ERROR_THRESHOLDS: usize = 53;
}
use field::*;

const PHYSICAL_POLLING: u8 = PhysicalState::Polling as u8;
const PHYSICAL_DISABLED: u8 = PhysicalState::Disabled as u8;
const ONE_DATA_LANE: u8 = 1;
/// 4.096 µs times 2^18 is about a second, which is long enough for an emulated CPU.
const RESPONSE_TIME_EXPONENT: u8 = 18;

impl Node {
    pub(super) fn manage_subnet(
        &self,
        ports: &mut Ports,
        request: &MadRequest,
        reply: &mut Attribute,
    ) -> Result<(), MadError> {
        match (request.attribute, request.set) {
            (NODE_DESCRIPTION, false) => reply.put(0, self.description),
            (NODE_INFO, false) => self.node_info(ports, request.port, reply),
            (GUID_INFO, false) if request.modifier == 0 => {
                reply.put(0, ports[request.port].guid.to_be_bytes());
            }
            (PORT_INFO, set) => {
                // The top bit only says that the manager supports extended link speeds.
                let port = request.select_port(ports, request.modifier & !(1 << 31))?;
                let port = &mut ports[port];
                let result = if set {
                    port.set_info(&request.data)
                } else {
                    Ok(())
                };
                port.info(request.port, reply);
                result?;
            }
            (PKEY_TABLE, set) if request.modifier & 0xffff == 0 => {
                let port = &mut ports[request.port];
                let pkeys = core::array::from_fn(|index| PKey(request.data.u16(2 * index)));
                if set && pkeys != port.pkeys {
                    port.pkeys = pkeys;
                    port.events.raise(Event::PKeyChange);
                }
                for (index, pkey) in port.pkeys.iter().enumerate() {
                    reply.put(2 * index, pkey.0.to_be_bytes());
                }
            }
            (GUID_INFO, false) | (PKEY_TABLE, _) => return Err(MadError::Value),
            _ => return Err(MadError::Attribute),
        }
        Ok(())
    }

    /// Fills in `struct ib_node_info`. The device ID is 0.
    fn node_info(&self, ports: &Ports, port: PortId, reply: &mut Attribute) {
        let (version, channel_adapter) = (1, 1);
        reply.put(0, [version, version, channel_adapter, ports.count()]);
        reply.put(4, self.system_guid.to_be_bytes());
        reply.put(12, self.guid.to_be_bytes());
        reply.put(20, ports[port].guid.to_be_bytes());
        reply.put(28, (PKEYS as u16).to_be_bytes());
        reply.put(
            36,
            ((u32::from(port.number()) << 24) | super::VENDOR_ID).to_be_bytes(),
        );
    }
}

impl Port {
    fn info(&self, arrival: PortId, reply: &mut Attribute) {
        let mut echoed = Attribute::ZERO;
        echoed.put(0, self.last_port_info);
        reply.put(MKEY, echoed.get::<8>(MKEY));
        reply.put(GID_PREFIX, self.subnet_prefix.to_be_bytes());
        reply.put(LID, self.lid.0.to_be_bytes());
        reply.put(SM_LID, self.sm_lid.0.to_be_bytes());
        reply.put(CAPABILITIES, self.capabilities.to_be_bytes());
        reply.put(MKEY_LEASE, echoed.get::<2>(MKEY_LEASE));
        reply.put(WIDTH_ENABLED, [LINK_WIDTH | 1, LINK_WIDTH | 1, LINK_WIDTH]);
        reply.put(PKEY_VIOLATIONS, self.counters.pkey_violations.to_be_bytes());
        reply.put(QKEY_VIOLATIONS, self.counters.qkey_violations.to_be_bytes());

        let (bytes, echoed) = (&mut reply.0, &self.last_port_info);
        bytes[LOCAL_PORT] = arrival.number();
        bytes[SPEED_SUPPORTED_STATE] = (LINK_SPEED << 4) | self.state as u8;
        bytes[PHYSICAL_STATE_DOWN_DEFAULT] =
            ((self.physical_state() as u8) << 4) | PHYSICAL_POLLING;
        bytes[MKEY_PROTECTION_LMC] = (echoed[MKEY_PROTECTION_LMC] & 0xc0) | self.lmc;
        bytes[SPEED_ACTIVE_ENABLED] = (LINK_SPEED << 4) | LINK_SPEED;
        bytes[NEIGHBOR_MTU_SM_SL] = (self.mtu.code() << 4) | self.sm_service_level;
        bytes[VL_CAP_INIT_TYPE] = ONE_DATA_LANE << 4;
        bytes[INIT_TYPE_REPLY_MTU_CAP] = self.max_mtu.code();
        bytes[VL_STALL_HOQ_LIFE] = echoed[VL_STALL_HOQ_LIFE];
        bytes[OPERATIONAL_VLS_FILTERS] = ONE_DATA_LANE << 4;
        bytes[GUID_CAP] = GIDS;
        bytes[REREGISTER_SUBNET_TIMEOUT] = self.subnet_timeout;
        bytes[RESPONSE_TIME] = RESPONSE_TIME_EXPONENT;
        bytes[ERROR_THRESHOLDS] = echoed[ERROR_THRESHOLDS];
    }

    /// Changes nothing unless every field is valid. Zero in a state or MTU field means "no change".
    fn set_info(&mut self, info: &Attribute) -> Result<(), MadError> {
        let (lid, sm_lid) = (Lid(info.u16(LID)), Lid(info.u16(SM_LID)));
        let state = match (info.0[SPEED_SUPPORTED_STATE] & 0xf, self.state) {
            (0, _) => None,
            (1, _) => Some(PortState::Down),
            (3, PortState::Init) => Some(PortState::Armed),
            (4, PortState::Armed) => Some(PortState::Active),
            _ => return Err(MadError::Value),
        };
        let disabled = match info.0[PHYSICAL_STATE_DOWN_DEFAULT] >> 4 {
            0 => None,
            PHYSICAL_POLLING => Some(false),
            PHYSICAL_DISABLED => Some(true),
            _ => return Err(MadError::Value),
        };
        let mtu = match info.0[NEIGHBOR_MTU_SM_SL] >> 4 {
            0 => Some(self.mtu),
            code => Mtu::from_code(code.into()),
        };
        let mtu = mtu
            .filter(|&mtu| mtu <= self.max_mtu)
            .ok_or(MadError::Value)?;
        if [lid, sm_lid]
            .iter()
            .any(|lid| lid.0 != 0 && !lid.is_unicast())
        {
            return Err(MadError::Value);
        }

        let prefix = u64::from_be_bytes(info.get(GID_PREFIX));
        let lmc = info.0[MKEY_PROTECTION_LMC] & 7;
        let sm = (sm_lid, info.0[NEIGHBOR_MTU_SM_SL] & 0xf);
        for (happened, event) in [
            (prefix != self.subnet_prefix, Event::GidChange),
            ((lid, lmc) != (self.lid, self.lmc), Event::LidChange),
            (sm != (self.sm_lid, self.sm_service_level), Event::SmChange),
            (
                info.0[REREGISTER_SUBNET_TIMEOUT] & 0x80 != 0,
                Event::ClientReregister,
            ),
        ] {
            if happened {
                self.events.raise(event);
            }
        }
        (self.subnet_prefix, self.lid, self.lmc, self.mtu) = (prefix, lid, lmc, mtu);
        (self.sm_lid, self.sm_service_level) = sm;
        self.subnet_timeout = info.0[REREGISTER_SUBNET_TIMEOUT] & 0x1f;
        self.last_port_info = info.get(0);
        for (offset, counter) in [
            (PKEY_VIOLATIONS, &mut self.counters.pkey_violations),
            (QKEY_VIOLATIONS, &mut self.counters.qkey_violations),
        ] {
            if info.u16(offset) == 0 {
                *counter = 0;
            }
        }

        self.disabled = disabled.unwrap_or(self.disabled);
        if disabled.is_some() || state == Some(PortState::Down) {
            self.retrain();
        } else if let Some(state) = state {
            self.set_state(state);
        }
        Ok(())
    }
}

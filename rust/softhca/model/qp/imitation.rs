// SPDX-License-Identifier: GPL-2.0

//! What a [`Profile`] does to the verbs of a QP.

use crate::bus::Bus;
use crate::error::{require, Result};
use crate::limits::Limits;
use crate::memory::Access;
use crate::path::Address;
use crate::port::Ports;
use crate::profile::{InlineData, InlineGrant, Profile, QpQuery, ReadDepths};
use crate::qp::attributes::{Attributes, Changes, InitAttributes, QpType};
use crate::qp::Qp;
use crate::sge::{Payload, SgeList};
use crate::work::{SendOp, SendRequest};
use softhca_wire::Psn;

const SGE_BYTES: u32 = 16;

/// The answer to `ib_query_qp`.
pub struct Report {
    /// The attributes. Their path's address is not part of the answer.
    pub attributes: Attributes,
    /// The number of the port.
    pub port: u8,
    /// The address of the peer.
    pub address: Option<Address>,
    /// The PSN of the next new request to send, and the PSN of the next request to receive.
    pub psns: (Psn, Psn),
}

impl Profile {
    /// The inline bytes that a QP gets, if what it asks for is within `limits`.
    pub(super) fn grant_inline(&self, init: &InitAttributes, limits: &Limits) -> Result<u32> {
        let (asked, sge_bytes) = (init.max_inline_data, init.max_send_sge * SGE_BYTES);
        if init.qp_type != QpType::Rc {
            return Ok(asked);
        }
        let granted = match self.inline_grant {
            InlineGrant::RestOfWqe => {
                const SEGMENTS: u32 = 132;
                const INLINE_HEADER: u32 = 4;
                let wqe = SEGMENTS + sge_bytes.max(INLINE_HEADER + asked);
                wqe.next_multiple_of(64) - SEGMENTS - INLINE_HEADER
            }
            _ if asked == 0 => 0,
            InlineGrant::Exact => asked,
            InlineGrant::Units => {
                let room = asked.max(sge_bytes).next_multiple_of(32);
                require(room <= limits.inline_bytes, "the WQE would be too large")?;
                room
            }
            InlineGrant::PowerOfTwo => asked.next_power_of_two(),
        };
        Ok(granted.min(limits.inline_bytes))
    }

    pub(super) fn programmed_initiator_depth(&self, asked: u8) -> u8 {
        match self.read_depths {
            ReadDepths::PowerOfTwo => asked.next_power_of_two(),
            ReadDepths::ZeroIsMaximum if asked == 0 => self.initiator_depth,
            ReadDepths::RingWithHole => (asked + 2).next_power_of_two() / 2 - 1,
            _ => asked,
        }
    }

    pub(super) fn programmed_responder_resources(&self, asked: u8) -> u8 {
        match self.read_depths {
            ReadDepths::PowerOfTwo => asked.next_power_of_two(),
            ReadDepths::ZeroIsMaximum if asked == 0 => self.responder_resources,
            ReadDepths::RingWithHole => (asked + 1).next_power_of_two() - 1,
            _ => asked,
        }
    }

    /// What the driver tells the hardware when a consumer asks for `asked`.
    pub(super) fn programmed(&self, asked: &Changes, current: &Attributes) -> Result<Changes> {
        require(
            asked.initiator_depth <= Some(self.initiator_depth)
                && asked.responder_resources <= Some(self.responder_resources),
            "too many outstanding reads",
        )?;
        let mut changes = *asked;
        changes.initiator_depth =
            (asked.initiator_depth).map(|depth| self.programmed_initiator_depth(depth));
        changes.responder_resources =
            (asked.responder_resources).map(|depth| self.programmed_responder_resources(depth));
        if self.read_depths == ReadDepths::PowerOfTwo && asked.responder_resources == Some(0) {
            let access = asked.access.unwrap_or(current.access);
            changes.access = Some(Access(access.0 & Access::REMOTE_WRITE.0));
        }
        if !self.qp_rights {
            let access = asked.access.unwrap_or(current.access);
            changes.access = Some(Access(
                Access::READ_WRITE.0 | (access.0 & Access::REMOTE_ATOMIC.0),
            ));
        }
        if !self.migrates {
            (changes.alternate, changes.migration) = (None, None);
        }
        Ok(changes)
    }

    /// Refuses or damages a work request, as the driver would.
    pub(super) fn post<B: Bus>(&self, request: &mut SendRequest<B>) -> Result {
        match (&request.op, &request.payload) {
            (SendOp::Invalidate(_), _) => {
                require(self.local_invalidation, "there is no local invalidation")?;
            }
            (SendOp::Read(_), Payload::Sges(list)) if self.reads_need_one_sge => {
                require(list.entries().len() == 1, "a read needs exactly one SGE")?;
            }
            _ => {}
        }
        match (self.inline_data, &mut request.payload) {
            (InlineData::DroppedUpTo(most), Payload::Inline(_, len)) => {
                require(*len <= most, "more inline data than the driver copies")?;
                request.payload = Payload::Sges(SgeList::default());
            }
            // On hardware the next request overwrites these bytes, if it is posted in time.
            (InlineData::TailLost, Payload::Inline(bytes, len @ 33..)) => {
                let kept = *len - *len % SGE_BYTES as usize;
                bytes.iter_mut().skip(kept).for_each(|byte| *byte = 0);
            }
            _ => {}
        }
        Ok(())
    }
}

impl<B: Bus> Qp<B> {
    /// What the profile's driver would answer to `ib_query_qp`.
    pub fn report(&self, ports: &Ports) -> Report {
        let address = self.attributes.path.address;
        let mut report = Report {
            attributes: self.attributes,
            port: address.port.number(),
            address: Some(address),
            psns: (self.requester.next_psn(), self.responder.expected_psn()),
        };
        let (port, attributes) = (&ports[address.port], &mut report.attributes);
        match self.profile.query {
            QpQuery::Exact => {}
            QpQuery::NoPort => report.port = 0,
            QpQuery::Remembered => {
                let pkey = port.pkey(attributes.path.pkey_index).unwrap_or_default();
                attributes.path.pkey_index = pkey.0;
                (attributes.path.timeout, attributes.min_rnr_timer) = (0, 0);
                (report.address, report.psns) = (None, self.first_psns);
            }
            QpQuery::Sparse => {
                *attributes = Attributes {
                    state: attributes.state,
                    access: Access::READ_WRITE,
                    mtu: Some(port.max_mtu),
                    peer_qp: attributes.peer_qp,
                    ..Attributes::default()
                };
                report.port = 0;
            }
        }
        report
    }
}

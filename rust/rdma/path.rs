// SPDX-License-Identifier: GPL-2.0

//! Resolved paths.
//!
//! C header: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h)

use crate::{
    device::{gid, GidEntry, GidRef, LinkLayer, Netdev, Port},
    runtime::{
        check_may_sleep, Cause, CauseResult, During, Gate, Mtu, Phrase, Result, ServiceLevel,
    },
};
use kernel::{
    alloc::flags::GFP_KERNEL,
    error::code::{EHOSTUNREACH, EINVAL, ENETDOWN},
    sync::Arc,
};
use rdma_address::{Address, Gid, Lid, PKey};
use rdma_sys as sys;

mod ip;
mod query;
mod route;
mod sa;

pub use query::PathQuery;
pub(crate) use sa::{SaClient, SA_CLIENT};

/// Wishes for a [`Path`]. Start from `default()`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PathOptions {
    /// The partition. By default that of the IPoIB interface, or the port's first.
    pub pkey: Option<PKey>,
    /// By default the subnet administrator's choice, or 0 on RoCE.
    pub service_level: Option<ServiceLevel>,
    /// The GRH's traffic class, which on RoCE is the IP type of service.
    pub traffic_class: Option<u8>,
    /// Use no larger MTU than this, even if the local port and the route could.
    pub max_mtu: Option<Mtu>,
    /// Stay on this interface's network: its VLAN on RoCE, and its partition on InfiniBand.
    pub netdev: Option<Netdev>,
}

/// A way from one of our ports to a peer's. Only resolution and incoming requests make one, so it
/// always starts at a local address. Fabrics change: resolve afresh for each attempt to connect.
#[doc(alias = "sa_path_rec")]
#[derive(Clone)]
pub struct Path(Arc<Ends>);

/// On the heap, since paths are passed around by value and kernel stacks are small.
struct Ends {
    port: Port,
    source: GidEntry,
    record: Record,
    alternate: Option<Path>,
}

/// The fields of a `sa_path_rec` that matter to a queue pair.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    sgid: Gid,
    dgid: Gid,
    slid: u16,
    dlid: u16,
    dmac: [u8; 6],
    pkey: PKey,
    mtu: Mtu,
    service_level: ServiceLevel,
    traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    rate: u8,
    packet_life_time: u8,
}

impl Record {
    /// Checks what a subnet administrator or a peer sent.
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
            mtu: Mtu::from_code(raw.mtu.into())?,
            service_level: ServiceLevel::masked(raw.sl),
            traffic_class: raw.traffic_class,
            flow_label: u32::from_be(raw.flow_label),
            hop_limit: raw.hop_limit,
            rate: raw.rate,
            packet_life_time: raw.packet_life_time,
        })
    }
}

impl Path {
    /// Asks the subnet administrator on InfiniBand, or looks up the route and neighbour on RoCE. It
    /// sleeps for up to four seconds; [`PathQuery`] does the same without waiting.
    #[doc(alias = "ib_sa_path_rec_get", alias = "rdma_resolve_route")]
    pub fn resolve(port: &Port, peer: Address, options: PathOptions) -> Result<Self> {
        PathQuery::start(port, peer, options, || {})?.wait()
    }

    /// Ties `record` to the entry of `gids` that it starts from.
    pub(crate) fn bind(port: &Port, gids: &[GidEntry], mut record: Record) -> CauseResult<Self> {
        let source = gids.iter().find(|entry| entry.gid == record.sgid);
        let source = *source.ok_or(Cause::StalePath(record.sgid))?;
        if port.link_layer() == LinkLayer::RoceV2 {
            record.hop_limit = record.hop_limit.max(1);
        }
        Self::new(Ends {
            port: port.clone(),
            source,
            record,
            alternate: None,
        })
    }

    fn new(ends: Ends) -> CauseResult<Self> {
        check_may_sleep()?;
        Ok(Self(Arc::new(ends, GFP_KERNEL)?))
    }

    fn with(&self, mtu: Mtu, alternate: Option<Path>) -> CauseResult<Self> {
        Self::new(Ends {
            port: self.0.port.clone(),
            source: self.0.source,
            record: Record {
                mtu,
                ..self.0.record
            },
            alternate,
        })
    }

    /// This path, with `alternate` to migrate to. Both must be InfiniBand paths from one adapter, in
    /// one partition. The result has the smaller MTU. It sleeps.
    pub fn with_alternate(&self, alternate: &Path) -> Result<Self> {
        const STEP: Phrase = phrase!("adding an alternate path");
        let on_infiniband = |path: &Path| path.0.port.link_layer() == LinkLayer::InfiniBand;
        let complaint = if !on_infiniband(self) || !on_infiniband(alternate) {
            "RoCE has no path migration; reconnect on the alternate instead"
        } else if self.0.port.device() != alternate.0.port.device() {
            "it starts at another adapter; a QP can move only between its adapter's ports"
        } else if !self.0.port.device().limits().migrates {
            "the adapter has no automatic path migration"
        } else if self.pkey() != alternate.pkey() {
            "its P_Key differs from the primary path's"
        } else {
            let mtu = self.mtu().min(alternate.mtu());
            let both = alternate
                .with(mtu, None)
                .and_then(|it| self.with(mtu, Some(it)));
            return both.during(STEP);
        };
        Err(Cause::Mismatch(complaint).during(STEP))
    }

    /// The path to migrate to.
    pub fn alternate(&self) -> Option<Self> {
        self.0.alternate.clone()
    }

    /// Our end.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// Our address.
    pub fn source(&self) -> GidEntry {
        self.0.source
    }

    /// The peer's GID.
    pub fn dgid(&self) -> Gid {
        self.0.record.dgid
    }

    /// Our LID, on InfiniBand.
    pub fn slid(&self) -> Option<Lid> {
        Lid::new(self.0.record.slid)
    }

    /// The peer's LID, on InfiniBand.
    pub fn dlid(&self) -> Option<Lid> {
        Lid::new(self.0.record.dlid)
    }

    /// The partition.
    pub fn pkey(&self) -> PKey {
        self.0.record.pkey
    }

    /// The largest payload of a packet.
    pub fn mtu(&self) -> Mtu {
        self.0.record.mtu
    }

    /// Whether packets carry a global route header. Both ends must agree.
    pub fn has_grh(&self) -> bool {
        self.0.record.hop_limit != 0
    }

    /// Whether `address` names the peer's port.
    pub fn ends_at(&self, address: Address) -> bool {
        match address {
            Address::Lid(lid) => self.dlid() == Some(lid),
            Address::Guid(guid) => {
                self.0.port.link_layer() == LinkLayer::InfiniBand && self.dgid().guid() == guid
            }
            Address::Gid(gid) => self.dgid() == gid,
        }
    }

    /// Looks for what has changed on this node since it was resolved. It fails with
    /// [`Cause::LinkDown`], [`Cause::StalePath`], and on RoCE with [`Cause::NoPath`] or
    /// [`Cause::RouteMtu`]. It sleeps.
    pub fn check(&self) -> Result {
        let check = |gate: Gate<'_>| {
            if self.0.port.status_in(&gate)?.obstacle == Some(Cause::LinkDown) {
                return Err(Cause::LinkDown);
            }
            match self.route_mtu(&self.source_ref(&gate)?)? {
                Some(mtu) if mtu < self.mtu() => Err(Cause::RouteMtu(mtu)),
                _ => Ok(()),
            }
        };
        (self.0.port.device().enter().and_then(check)).during(phrase!("checking the path"))
    }

    /// Fails if a CM message along it would cost Soft-RoCE its QP1.
    ///
    /// # Safety
    ///
    /// `device` is the path's, and stays registered during the call.
    pub(crate) unsafe fn check_cm_egress(&self, device: *mut sys::ib_device) -> CauseResult {
        if !self.0.port.device().is_soft_roce() {
            return Ok(());
        }
        // SAFETY: By this function's requirements.
        let source =
            unsafe { GidRef::of_device(device, self.0.port.number(), self.0.source.index.into()) };
        self.route_mtu(&self.unchanged(source)?).map(drop)
    }

    /// On RoCE: what the route from `source`, which is our GID, carries now.
    fn route_mtu(&self, source: &GidRef<'_>) -> CauseResult<Option<Mtu>> {
        if self.0.port.link_layer() != LinkLayer::RoceV2 {
            return Ok(None);
        }
        // SAFETY: `source` holds a reference to the entry.
        let code = unsafe { sys::roce_route_mtu(source.as_ptr(), &gid::to_raw(self.dgid())) };
        match kernel::error::to_result(code) {
            Ok(()) => Ok(Mtu::from_code(code as u32)),
            Err(ENETDOWN) => Err(Cause::LinkDown),
            Err(EHOSTUNREACH) => Err(Cause::NoPath(Address::Gid(self.dgid()))),
            Err(_) => Err(Cause::StalePath(self.0.source.gid)),
        }
    }

    /// This path, with no larger MTU than its route carries.
    fn fitted_to_route(self, gate: &Gate<'_>) -> CauseResult<Self> {
        match self.route_mtu(&self.source_ref(gate)?)? {
            Some(mtu) if mtu < self.mtu() => self.with(mtu, None),
            _ => Ok(self),
        }
    }

    /// Our GID's table entry, if the port still has it.
    pub(crate) fn source_ref<'a>(&self, gate: &'a Gate<'_>) -> CauseResult<GidRef<'a>> {
        self.unchanged(GidRef::get(
            gate,
            self.0.port.number(),
            self.0.source.index.into(),
        ))
    }

    /// Checks that the table's `entry` at our GID's index is still that GID.
    fn unchanged<'a>(&self, entry: Option<GidRef<'a>>) -> CauseResult<GidRef<'a>> {
        let source = &self.0.source;
        let is_ours = |entry: GidEntry| (entry.gid, entry.ifindex) == (source.gid, source.ifindex);
        (entry.filter(|gid| gid.entry(&self.0.port).is_some_and(is_ours)))
            .ok_or(Cause::StalePath(source.gid))
    }

    pub(crate) fn to_raw(&self) -> sys::sa_path_rec {
        let record = &self.0.record;
        let mut raw = sys::sa_path_rec {
            sgid: gid::to_raw(record.sgid),
            dgid: gid::to_raw(record.dgid),
            flow_label: record.flow_label.to_be(),
            hop_limit: record.hop_limit,
            traffic_class: record.traffic_class,
            reversible: 1,
            pkey: record.pkey.get().to_be(),
            sl: record.service_level.get(),
            mtu: record.mtu.code(),
            rate: record.rate,
            packet_life_time: record.packet_life_time,
            ..Default::default()
        };
        match self.0.port.link_layer() {
            LinkLayer::InfiniBand => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_IB;
                // SAFETY: The union is zeroed, which is valid for every member.
                let link = unsafe { raw.__bindgen_anon_1.ib.as_mut() };
                (link.slid, link.dlid) = (record.slid.to_be(), record.dlid.to_be());
            }
            LinkLayer::RoceV2 => {
                raw.rec_type = sys::SA_PATH_REC_TYPE_ROCE_V2;
                // SAFETY: The union is zeroed, which is valid for every member.
                let link = unsafe { raw.__bindgen_anon_1.roce.as_mut() };
                (link.route_resolved, link.dmac) = (true, record.dmac);
            }
        }
        raw
    }

    /// The path as a queue pair takes it.
    pub(crate) fn address_vector<'a>(&self, gate: &'a Gate<'_>) -> CauseResult<AddressVector<'a>> {
        let source = self.source_ref(gate)?;
        let mut attr = sys::rdma_ah_attr::default();
        // SAFETY: The gate keeps the device, and the port and `source` are that device's.
        let status = unsafe {
            let (port, mut record) = (self.0.port.number(), self.to_raw());
            sys::ib_init_ah_attr_from_path(
                gate.device(),
                port,
                &mut record,
                &mut attr,
                source.as_ptr(),
            )
        };
        kernel::error::to_result(status).map_err(|errno| match errno {
            EINVAL => Cause::StalePath(self.0.source.gid),
            errno => errno.into(),
        })?;
        if !attr.grh.sgid_attr.is_null() {
            // SAFETY: The call took a second reference to `source`; the first is enough.
            unsafe { sys::rdma_put_gid_attr(attr.grh.sgid_attr) };
        }
        Ok(AddressVector { attr, source })
    }
}

/// An `rdma_ah_attr`, and the reference that keeps the GID it points to.
pub(crate) struct AddressVector<'a> {
    pub(crate) attr: sys::rdma_ah_attr,
    pub(crate) source: GidRef<'a>,
}

display!(for Path, |path, f| {
    let record = &path.0.record;
    write!(f, "{} -> {}", record.sgid, record.dgid)?;
    if let (Some(slid), Some(dlid)) = (path.slid(), path.dlid()) {
        write!(f, ", LID {slid} -> {dlid}")?;
    }
    write!(f, ", P_Key {}, SL {}, MTU {}", record.pkey, record.service_level, record.mtu)
});

// SPDX-License-Identifier: GPL-2.0

//! Paths to a peer, and their resolution.
//!
//! `query` drives a resolution. It asks `route` where to start, and then uses the IP stack (`ip`),
//! the subnet administrator (`sa`), or both. Their callbacks answer through a `mailbox`.
//!
//! C header: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h)

use crate::{
    device::{GidEntry, GidRef, LinkLayer, Netdev, Port},
    runtime::{
        check_may_sleep, Cause, CauseResult, During, Gate, Mtu, Phrase, Result, ServiceId,
        ServiceLevel,
    },
};
use kernel::{alloc::flags::GFP_KERNEL, error::code::EINVAL, sync::Arc};
use rdma_address::{Address, Gid, Lid, PKey};
use rdma_sys as sys;

mod ip;
mod mailbox;
mod query;
mod record;
mod route;
mod sa;
mod validity;

pub use query::PathQuery;
pub(crate) use record::Record;
pub(crate) use sa::{SaClient, SA_CLIENT};

/// Options for resolving a [`Path`]. Start from `default()`, and set the fields that you need.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PathOptions {
    /// The partition. The default is the IPoIB interface's partition, or else the port's first
    /// P_Key.
    pub pkey: Option<PKey>,
    /// The service level. The default is the subnet administrator's choice. On RoCE it is the priority
    /// to which the netdev maps the traffic class, as with `rdma_cm`.
    pub service_level: Option<ServiceLevel>,
    /// The GRH's traffic class, which on RoCE is the IP type of service. On InfiniBand it is also
    /// the QoS class that the subnet administrator is asked for.
    pub traffic_class: Option<u8>,
    /// An upper limit for the MTU, in addition to those of the local port and the route.
    pub max_mtu: Option<Mtu>,
    /// Restricts the path to this interface's VLAN on RoCE, or to its partition on InfiniBand.
    pub netdev: Option<Netdev>,
    /// With `netdev`: the peer is an IP address on that interface. On InfiniBand, a link-local
    /// address is otherwise taken for a GID with the default prefix.
    pub is_ip: bool,
    /// The service that the path is for. A subnet manager's QoS policy can match on it.
    pub service: Option<ServiceId>,
    /// Uses a GRH even if the local port needs none. Without the CM, set this if the peer's port
    /// needs one; see [`crate::PortStatus::needs_grh`].
    pub grh: bool,
}

/// A path from a local port to a peer's port.
///
/// A path comes only from resolution or from an incoming connection request, so it always starts at
/// a local address. Fabrics change, so resolve a new path for each attempt to connect.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma::{Address, Mtu, Path, PathOptions, Port};
///
/// fn resolve(port: &Port) -> Result<Path> {
///     let peer: Address = "192.0.2.2".parse().map_err(|_| EINVAL)?;
///     let mut options = PathOptions::default();
///     options.max_mtu = Mtu::from_bytes(1024);
///     let path = Path::resolve(port, peer, options)?;
///     pr_info!("resolved {}\n", path);
///     Ok(path)
/// }
/// ```
#[doc(alias = "sa_path_rec")]
#[derive(Clone)]
pub struct Path(Arc<Inner>);

/// On the heap, since paths are passed around by value and kernel stacks are small.
struct Inner {
    port: Port,
    source: GidEntry,
    record: Record,
    alternate: Option<Path>,
}

impl Path {
    /// Resolves a path from `port` to `peer`.
    ///
    /// On InfiniBand this queries the subnet administrator, after a neighbour look-up if `peer` is
    /// an IPoIB address. On RoCE it looks up the route and the neighbour. It sleeps for up to two
    /// seconds for each answer, and two more if `ibacm` is running and silent. [`PathQuery`] does the
    /// same without waiting.
    ///
    /// Each RoCE path gets a random flow label, from which adapters derive the UDP source port. So a
    /// new attempt may take another route through the network.
    ///
    /// # Errors
    ///
    /// - [`Cause::LinkDown`] if the port has no link.
    /// - [`Cause::NoSubnetManager`] if no subnet manager has configured the port, or none answers.
    /// - [`Cause::Mismatch`] if `peer` is a LID or GUID and the port is RoCE, or if the options'
    ///   P_Key and netdev name different partitions.
    /// - [`Cause::MissingPKey`] if the port is not in the partition.
    /// - [`Cause::NoSourceAddress`] if the port has no address from which to reach `peer`.
    /// - [`Cause::NoPath`] if there is no route, or the subnet administrator has no path.
    /// - [`Cause::Partition`] if the partition is the reason that there is no path.
    /// - [`Cause::BadPathRecord`] if the answer is invalid, or is not what was asked for.
    /// - [`Cause::NoNeighbour`] if ARP or neighbour discovery gets no answer.
    /// - [`Cause::StalePath`] if the source address is removed during resolution.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    #[doc(alias = "ib_sa_path_rec_get", alias = "rdma_resolve_route")]
    pub fn resolve(port: &Port, peer: Address, options: PathOptions) -> Result<Self> {
        PathQuery::start(port, peer, options, || {})?.wait()
    }

    /// Makes a path from `record`, whose source GID must be one of the port's `gids`.
    pub(crate) fn bind(port: &Port, gids: &[GidEntry], mut record: Record) -> CauseResult<Self> {
        let source = gids.iter().find(|entry| entry.gid == record.sgid);
        let source = *source.ok_or(Cause::StalePath(record.sgid))?;
        if port.link_layer() == LinkLayer::RoceV2 {
            record.hop_limit = record.hop_limit.max(1);
        }
        Self::new(Inner {
            port: port.clone(),
            source,
            record,
            alternate: None,
        })
    }

    fn new(inner: Inner) -> CauseResult<Self> {
        check_may_sleep()?;
        Ok(Self(Arc::new(inner, GFP_KERNEL)?))
    }

    fn copy_with(&self, mtu: Mtu, alternate: Option<Path>) -> CauseResult<Self> {
        Self::new(Inner {
            port: self.0.port.clone(),
            source: self.0.source,
            record: Record {
                mtu,
                ..self.0.record
            },
            alternate,
        })
    }

    /// Returns this path with `alternate` as the path to migrate to. Both get the smaller of their
    /// MTUs. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] unless both are InfiniBand paths with the same P_Key, from one adapter
    ///   that supports automatic path migration.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if memory runs out.
    pub fn with_alternate(&self, alternate: &Path) -> Result<Self> {
        const STEP: Phrase = phrase!("adding an alternate path");
        let on_infiniband = |path: &Path| path.0.port.link_layer() == LinkLayer::InfiniBand;
        let reason = if !on_infiniband(self) || !on_infiniband(alternate) {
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
                .copy_with(mtu, None)
                .and_then(|alternate| self.copy_with(mtu, Some(alternate)));
            return both.during(STEP);
        };
        Err(Cause::Mismatch(reason).during(STEP))
    }

    /// The path to migrate to, if there is one.
    pub fn alternate(&self) -> Option<Self> {
        self.0.alternate.clone()
    }

    /// The local port.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The local address.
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

    /// Whether packets carry a global route header (GRH). Both ends must agree on this.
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

    /// The path as `ib_cm` takes it.
    pub(crate) fn to_raw(&self) -> sys::sa_path_rec {
        self.0.record.to_raw(self.0.port.link_layer())
    }

    /// The path in the form that `ib_modify_qp` takes.
    pub(crate) fn address_vector<'a>(&self, gate: &'a Gate<'_>) -> CauseResult<AddressVector<'a>> {
        let source = self.source_ref(gate)?;
        let mut attr = sys::rdma_ah_attr::default();
        // SAFETY: The gate keeps the device registered, and the port and `source` are that device's.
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
            // SAFETY: The call took a second reference to the entry. `source` keeps the first.
            unsafe { sys::rdma_put_gid_attr(attr.grh.sgid_attr) };
        }
        Ok(AddressVector { attr, source })
    }
}

/// An `rdma_ah_attr`, with the reference that keeps its `sgid_attr` valid.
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

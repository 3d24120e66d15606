// SPDX-License-Identifier: GPL-2.0

//! A device's ports, their state and their partitions.

use super::{Device, GidEntry, GidRef, Netdev};
use crate::runtime::{Cause, CauseResult, During, Gate, Mtu, Phrase, Result};
use kernel::{
    alloc::{flags::GFP_KERNEL, KVec},
    error::{code::*, to_result},
};
use rdma_address::{Lid, PKey};
use rdma_sys as sys;

/// The kind of network that a port is attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand subnet.
    InfiniBand,
    /// An IP network, with InfiniBand's transport in UDP.
    RoceV2,
    /// An IP network, with RDMA over TCP. Only [`crate::cma`] connects such a port.
    Iwarp,
}

/// A snapshot of a port's state.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PortStatus {
    /// Why the port cannot carry traffic: [`Cause::LinkDown`] or [`Cause::NoSubnetManager`]. `None`
    /// if the port is active.
    pub obstacle: Option<Cause>,
    /// The port's LID. `None` on RoCE, and until a subnet manager has assigned a LID.
    pub lid: Option<Lid>,
    /// The subnet manager's LID.
    pub sm_lid: Option<Lid>,
    /// The MTU in use.
    pub mtu: Mtu,
    /// Whether every path from the port needs a global route header (GRH), as on RoCE.
    pub needs_grh: bool,
}

/// One port of a [`Device`]. It displays as `mlx5_0/1`.
#[derive(Clone, PartialEq)]
pub struct Port {
    device: Device,
    /// Valid for `device`.
    number: u32,
    link_layer: LinkLayer,
}

impl Port {
    pub(crate) fn new(device: Device, number: u32, link_layer: LinkLayer) -> Self {
        Self {
            device,
            number,
            link_layer,
        }
    }

    /// The device that the port belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The port's number. Numbers start at 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The kind of network that the port is attached to.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// Queries the port's state. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::LinkDown`] if the port has no valid MTU, because its netdev's MTU is too small. A
    ///   port that is merely down is not an error: see [`PortStatus::obstacle`].
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails.
    #[doc(alias = "ib_query_port")]
    pub fn status(&self) -> Result<PortStatus> {
        self.query(phrase!("querying the port"), |gate| self.status_in(gate))
    }

    /// The addresses that a path can start from. On InfiniBand these are the GIDs that have a GUID,
    /// and on RoCE the v2 GIDs in the initial network namespace. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    #[doc(alias = "rdma_query_gid")]
    pub fn gids(&self) -> Result<KVec<GidEntry>> {
        self.query(phrase!("reading the GID table"), |gate| self.gids_in(gate))
    }

    /// The P_Keys in the port's table, in order. The first is the port's default. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if memory runs out.
    #[doc(alias = "ib_get_cached_pkey")]
    pub fn pkeys(&self) -> Result<KVec<PKey>> {
        self.query(phrase!("reading the P_Key table"), |gate| {
            let mut pkeys = KVec::new();
            for pkey in self.pkeys_in(gate) {
                pkeys.push(pkey, GFP_KERNEL)?;
            }
            Ok(pkeys)
        })
    }

    /// The port's own P_Key for the partition of `pkey`. Its top bit says whether the port is a
    /// full or a limited member. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::MissingPKey`] if the port is not in that partition.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    pub fn membership(&self, pkey: PKey) -> Result<PKey> {
        self.query(phrase!("reading the P_Key table"), |gate| {
            self.membership_in(gate, pkey)
        })
    }

    /// Whether the network interface `name` is one of this port's Ethernet or IPoIB interfaces. It
    /// may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    pub fn has_netdev(&self, name: &str) -> Result<bool> {
        self.query(phrase!("looking up the netdev"), |gate| {
            let (netdev, gids) = (Netdev::find(name), self.gids_in(gate)?);
            Ok(netdev.is_some_and(|netdev| gids.iter().any(|own| netdev.has_gid(own))))
        })
    }

    /// Whether this is a RoCE port whose netdev and addresses are all outside the initial network
    /// namespace. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    pub fn is_in_another_namespace(&self) -> Result<bool> {
        self.query(phrase!("looking up the netdev"), |gate| {
            Ok(self.link_layer == LinkLayer::RoceV2
                // SAFETY: The gate keeps the device registered, and the call checks the port number.
                && unsafe { sys::port_netdev_is_foreign(gate.device(), self.number) }
                && self.gids_in(gate)?.is_empty())
        })
    }

    /// Checks that the port can still carry the connection manager's messages. No event reports
    /// that failure, so it must be polled. It may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Qp1Failed`] if Soft-RoCE has stopped the port's QP1.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    pub fn check_cm(&self) -> Result {
        self.query(phrase!("checking QP1"), |gate| {
            // Only Soft-RoCE moves QP1 to the error state, from which `ib_mad` does not recover.
            // SAFETY: The gate keeps the device registered.
            let has_failed = || unsafe { sys::qp1_has_failed(gate.device(), self.number) };
            if self.device.driver().egress_errors_are_fatal && has_failed() {
                return Err(Cause::Qp1Failed);
            }
            Ok(())
        })
    }

    /// Runs `call` with the device's gate held, and adds `step` to any error.
    pub(crate) fn query<T>(
        &self,
        step: Phrase,
        call: impl FnOnce(&Gate<'_>) -> CauseResult<T>,
    ) -> Result<T> {
        self.device
            .enter()
            .and_then(|gate| call(&gate))
            .during(step)
    }

    fn attributes(&self, gate: &Gate<'_>) -> CauseResult<sys::ib_port_attr> {
        let mut attr = sys::ib_port_attr::default();
        // SAFETY: The gate keeps the device registered, and the call checks the port number.
        to_result(unsafe { sys::ib_query_port(gate.device(), self.number, &mut attr) })?;
        Ok(attr)
    }

    pub(crate) fn status_in(&self, gate: &Gate<'_>) -> CauseResult<PortStatus> {
        let attr = self.attributes(gate)?;
        let on_infiniband = self.link_layer == LinkLayer::InfiniBand;
        let lid = |value: u32| Lid::new(value.try_into().ok()?).filter(|_| on_infiniband);
        Ok(PortStatus {
            obstacle: match attr.state {
                sys::IB_PORT_ACTIVE | sys::IB_PORT_ACTIVE_DEFER => None,
                sys::IB_PORT_INIT | sys::IB_PORT_ARMED if on_infiniband => {
                    Some(Cause::NoSubnetManager)
                }
                _ => Some(Cause::LinkDown),
            },
            lid: lid(attr.lid),
            sm_lid: lid(attr.sm_lid),
            needs_grh: !on_infiniband
                // SAFETY: The gate keeps the device registered, and the port number is valid.
                || unsafe { sys::rdma_is_grh_required(gate.device(), self.number) },
            // A netdev too small for any MTU cannot carry traffic.
            mtu: Mtu::from_code(attr.active_mtu).ok_or(Cause::LinkDown)?,
        })
    }

    pub(crate) fn gids_in(&self, gate: &Gate<'_>) -> CauseResult<KVec<GidEntry>> {
        let mut gids = KVec::new();
        for index in 0..self.attributes(gate)?.gid_tbl_len {
            let entry = GidRef::get(gate, self.number, index).and_then(|gid| gid.entry(self));
            if let Some(entry) = entry {
                gids.push(entry, GFP_KERNEL)?;
            }
        }
        Ok(gids)
    }

    pub(crate) fn pkeys_in<'a>(&'a self, gate: &'a Gate<'_>) -> impl Iterator<Item = PKey> + 'a {
        let table = (0..).map_while(move |index| {
            let mut pkey = 0;
            // SAFETY: The gate keeps the device registered, and the call checks the port and the index.
            let status =
                unsafe { sys::ib_get_cached_pkey(gate.device(), self.number, index, &mut pkey) };
            (status == 0).then_some(pkey)
        });
        table.filter_map(PKey::new)
    }

    /// If the table has both memberships, returns the full one, as `ib_find_cached_pkey` does.
    pub(crate) fn membership_in(&self, gate: &Gate<'_>, pkey: PKey) -> CauseResult<PKey> {
        let same = self
            .pkeys_in(gate)
            .filter(|own| own.is_same_partition(pkey));
        same.max_by_key(|own| own.get())
            .ok_or(Cause::MissingPKey(pkey))
    }

    pub(crate) fn pkey_index(&self, gate: &Gate<'_>, pkey: PKey) -> CauseResult<u16> {
        let mut index = 0;
        // SAFETY: The gate keeps the device registered, and the call checks the port number.
        let status =
            unsafe { sys::ib_find_cached_pkey(gate.device(), self.number, pkey.get(), &mut index) };
        match to_result(status) {
            Ok(()) => Ok(index),
            Err(ENOENT | EINVAL) => Err(Cause::MissingPKey(pkey)),
            Err(errno) => Err(errno.into()),
        }
    }
}

display!(for Port, |port, f| write!(f, "{}/{}", port.device, port.number));

display!(for LinkLayer, |layer, f| f.write_str(match layer {
    LinkLayer::InfiniBand => "InfiniBand",
    LinkLayer::RoceV2 => "RoCE v2",
    LinkLayer::Iwarp => "iWARP",
}));

// SPDX-License-Identifier: GPL-2.0

//! Devices, their ports, and the ports' addresses.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::runtime::{
    self,
    work::{self, Work},
    CauseResult, Gate, Scope,
};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};
use rdma_address::Guid;
use rdma_support::{text::Text, worker::Waker};
use rdma_sys as sys;

mod backoff;
mod driver;
pub(crate) mod gid;
mod limits;
mod name;
mod netdev;
mod port;
mod set;

use backoff::Backoff;
pub(crate) use driver::Driver;
pub use gid::GidEntry;
pub(crate) use gid::GidRef;
pub use limits::Limits;
use name::Name;
pub use netdev::Netdev;
pub use port::{LinkLayer, Port, PortStatus};
pub(crate) use set::DeviceSet;

struct Shared {
    scope: Arc<Scope>,
    name: Name,
    guid: Guid,
    limits: Limits,
    driver: &'static Driver,
    cm_backoff: Backoff,
    has_stalled: Atomic<bool>,
    ports: KVec<(u32, LinkLayer)>,
}

/// An RDMA adapter, as one client sees it. It displays as its name.
///
/// Its name, GUID, limits and list of ports are cached, so they stay readable after its removal.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma::Device;
///
/// fn log_ports(device: &Device) -> rdma::Result {
///     for port in device.ports() {
///         let status = port.status()?;
///         match status.obstacle {
///             None => pr_info!("{}: {}, MTU {}\n", port, port.link_layer(), status.mtu),
///             Some(cause) => pr_info!("{}: {}\n", port, cause),
///         }
///     }
///     Ok(())
/// }
/// ```
#[doc(alias = "ib_device")]
#[derive(Clone)]
pub struct Device(Arc<Shared>);

impl Device {
    /// # Safety
    ///
    /// As for [`Scope::new`].
    pub(crate) unsafe fn new(raw: NonNull<sys::ib_device>, waker: Waker) -> Result<Self> {
        let device = raw.as_ptr();
        // SAFETY: The device is registered, so these fields no longer change.
        let (attrs, vectors, guid, port_count, driver) = unsafe {
            (
                &(*device).attrs,
                (*device).num_comp_vectors as u32,
                (*device).node_guid,
                (*device).phys_port_cnt,
                Driver::find((*device).ops.driver_id),
            )
        };
        let mut ports = KVec::new();
        for number in 1..=port_count {
            // SAFETY: The device is registered, and the first call checks the port number for the
            // others. That check skips a switch, whose only port is 0.
            let link_layer = unsafe {
                if !driver.has_rc || !sys::rdma_is_port_valid(device, number) {
                    continue;
                } else if sys::rdma_protocol_ib(device, number) {
                    LinkLayer::InfiniBand
                } else if sys::rdma_protocol_roce_udp_encap(device, number) {
                    LinkLayer::RoceV2
                } else if sys::rdma_protocol_iwarp(device, number) {
                    LinkLayer::Iwarp
                } else {
                    continue;
                }
            };
            ports.push((number, link_layer), GFP_KERNEL)?;
        }
        // SAFETY: By this function's requirement.
        let (scope, name) = unsafe { (Scope::new(Some(raw), waker)?, name_of(device)) };
        let shared = Shared {
            scope,
            name: Name::new(name)?,
            guid: Guid(u64::from_be(guid)),
            limits: Limits::from_raw(attrs, driver, vectors),
            driver,
            cm_backoff: Backoff::new(),
            has_stalled: Atomic::new(false),
            ports,
        };
        Ok(Self(Arc::new(shared, GFP_KERNEL)?))
    }

    /// Reads the name again, after a rename. It sleeps.
    ///
    /// # Safety
    ///
    /// `raw` is this device, and is registered.
    pub(crate) unsafe fn update_name(&self, raw: NonNull<sys::ib_device>) {
        // SAFETY: By this function's requirement.
        let name = unsafe { name_of(raw.as_ptr()) };
        if self.0.name.set(name).is_err() {
            pr_err!("out of memory; {} stays known as {}\n", name, self);
        }
    }

    /// The name, such as `mlx5_0`.
    pub fn name(&self) -> Text<64> {
        self.0.name.get()
    }

    /// The name of the driver, such as `mlx5`, or `other` for one that the library knows nothing about.
    #[doc(alias = "rdma_driver_id")]
    pub fn driver_name(&self) -> &'static str {
        self.0.driver.name
    }

    /// The node GUID, which is not the same as a port's GUID.
    pub fn guid(&self) -> Guid {
        self.0.guid
    }

    /// The device's limits and optional features.
    #[doc(alias = "ib_query_device")]
    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    /// The device's InfiniBand and RoCE v2 ports. An adapter whose driver gives no RC queue pairs to
    /// kernel modules has none. Neither has an iWARP adapter, whose ports only [`crate::cma`] can use.
    pub fn ports(&self) -> impl Iterator<Item = Port> + '_ {
        (self.all_ports()).filter(|port| port.link_layer() != LinkLayer::Iwarp)
    }

    /// As [`Self::ports`], with those of iWARP.
    pub(crate) fn all_ports(&self) -> impl Iterator<Item = Port> + '_ {
        let ports = self.0.ports.iter();
        ports.map(|&(number, link_layer)| Port::new(self.clone(), number, link_layer))
    }

    /// The InfiniBand or RoCE v2 port with this number. Numbers start at 1.
    pub fn port(&self, number: u32) -> Option<Port> {
        self.ports().find(|port| port.number() == number)
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.0.driver
    }

    pub(crate) fn cm_backoff(&self) -> &Backoff {
        &self.0.cm_backoff
    }

    /// Set once the adapter has let a drain time out, so that its other queue pairs do not each wait too.
    pub(crate) fn has_stalled(&self) -> &Atomic<bool> {
        &self.0.has_stalled
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.0.scope
    }

    pub(crate) fn enter(&self) -> CauseResult<Gate<'_>> {
        self.0.scope.enter()
    }
}

impl Work {
    /// Creates a work item that is destroyed with `device` at the latest. It does not run until it
    /// is scheduled. This call may sleep.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if memory runs out.
    ///
    /// [`Cause::Revoked`]: crate::Cause::Revoked
    /// [`Cause::AtomicContext`]: crate::Cause::AtomicContext
    /// [`Cause::Errno`]: crate::Cause::Errno
    pub fn new(device: &Device, handler: impl work::Handler) -> runtime::Result<Self> {
        Self::in_scope(device.scope(), handler)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

display!(for Device, |device, f| f.write_str(&device.name()));

/// # Safety
///
/// `device` is registered.
unsafe fn name_of(device: *const sys::ib_device) -> Text<64> {
    // SAFETY: `device` is valid. A concurrent rename may garble this copy, but the core then calls
    // the client's `rename`, which reads the name again.
    Text::from_c_array(&unsafe { (&raw const (*device).name).read_volatile() })
}

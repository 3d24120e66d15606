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
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use rdma_address::Guid;
use rdma_support::{text::Text, worker::Waker};
use rdma_sys as sys;

mod backoff;
pub(crate) mod gid;
mod limits;
mod netdev;
mod port;

use backoff::Backoff;
pub use gid::GidEntry;
pub(crate) use gid::GidRef;
pub use limits::Limits;
pub use netdev::Netdev;
pub use port::{LinkLayer, Port, PortStatus};

#[pin_data]
struct Shared {
    scope: Arc<Scope>,
    /// The lock disables interrupts, because `printk` formats the name with interrupts off.
    #[pin]
    name: SpinLockIrq<Text<64>>,
    guid: Guid,
    limits: Limits,
    is_soft_roce: bool,
    cm_backoff: Backoff,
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
        let (attrs, guid, port_count, driver) = unsafe {
            (
                &(*device).attrs,
                (*device).node_guid,
                (*device).phys_port_cnt,
                (*device).ops.driver_id,
            )
        };
        let mut ports = KVec::new();
        for number in 1..=port_count {
            // SAFETY: The device is registered, and the first call checks the port number for the
            // others. That check skips a switch, whose only port is 0.
            let link_layer = unsafe {
                if !sys::rdma_is_port_valid(device, number) {
                    continue;
                } else if sys::rdma_protocol_ib(device, number) {
                    LinkLayer::InfiniBand
                } else if sys::rdma_protocol_roce_udp_encap(device, number) {
                    LinkLayer::RoceV2
                } else {
                    continue;
                }
            };
            ports.push((number, link_layer), GFP_KERNEL)?;
        }
        // SAFETY: By this function's requirement.
        let (scope, name) = unsafe { (Scope::new(Some(raw), waker)?, name_of(device)) };
        let shared = pin_init!(Shared {
            scope,
            name <- new_spinlock_irq!(name),
            guid: Guid(u64::from_be(guid)),
            limits: Limits::from_raw(attrs),
            is_soft_roce: driver == sys::RDMA_DRIVER_RXE,
            cm_backoff: Backoff::new(),
            ports,
        });
        Ok(Self(Arc::pin_init(shared, GFP_KERNEL)?))
    }

    /// Reads the name again, after a rename.
    ///
    /// # Safety
    ///
    /// `raw` is this device, and is registered.
    pub(crate) unsafe fn update_name(&self, raw: NonNull<sys::ib_device>) {
        // SAFETY: By this function's requirement.
        *self.0.name.lock() = unsafe { name_of(raw.as_ptr()) };
    }

    /// The name, such as `mlx5_0`.
    pub fn name(&self) -> Text<64> {
        *self.0.name.lock()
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

    /// The device's InfiniBand and RoCE v2 ports. An iWARP adapter has none.
    pub fn ports(&self) -> impl Iterator<Item = Port> + '_ {
        let ports = self.0.ports.iter();
        ports.map(|&(number, link_layer)| Port::new(self.clone(), number, link_layer))
    }

    /// The InfiniBand or RoCE v2 port with this number. Numbers start at 1.
    pub fn port(&self, number: u32) -> Option<Port> {
        self.ports().find(|port| port.number() == number)
    }

    /// Whether the driver is Soft-RoCE (`rdma_rxe`). The library works around two of its bugs:
    ///
    /// - It stops QP1 permanently when the network stack refuses a packet.
    /// - It can deadlock when a queue pair enters the error state under traffic.
    pub(crate) fn is_soft_roce(&self) -> bool {
        self.0.is_soft_roce
    }

    pub(crate) fn cm_backoff(&self) -> &Backoff {
        &self.0.cm_backoff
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

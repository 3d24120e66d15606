// SPDX-License-Identifier: GPL-2.0

//! Devices, their ports, and the ports' addresses.

use crate::runtime::{
    self,
    work::{self, Work},
    CauseResult, Gate, Scope,
};
use core::ptr::NonNull;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use rdma_address::Guid;
use rdma_support::{text::Text, worker::Waker};
use rdma_sys as sys;

pub(crate) mod gid;
mod netdev;
mod port;

pub use gid::GidEntry;
pub(crate) use gid::GidRef;
pub use netdev::Netdev;
pub use port::{LinkLayer, Port, PortStatus};

/// What a device can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The most sends, and the most receives, of one queue pair.
    pub queue_depth: usize,
    /// The most segments of a [`crate::memory::Buffer`].
    pub segments: usize,
    /// The most RDMA READs that one queue pair can have under way, each way.
    pub reads: u8,
    /// The size of the largest [`crate::memory::Region`]; 0 without fast registration.
    pub region_size: usize,
    /// Whether it has automatic path migration.
    pub migrates: bool,
}

impl Limits {
    fn from_raw(attrs: &sys::ib_device_attr) -> Self {
        let registers = attrs.device_cap_flags & sys::IB_DEVICE_MEM_MGT_EXTENSIONS as u64 != 0;
        let pages = if registers {
            attrs.max_fast_reg_page_list_len as usize
        } else {
            0
        };
        let reads = attrs.max_qp_rd_atom.min(attrs.max_qp_init_rd_atom);
        Self {
            // Both queues share one completion queue.
            queue_depth: attrs.max_qp_wr.min(attrs.max_cqe / 2) as usize,
            // The cap keeps a transfer's length within 32 bits.
            segments: attrs.max_send_sge.min(attrs.max_sge_rd).clamp(1, 1024) as usize,
            reads: reads.try_into().unwrap_or(u8::MAX),
            region_size: pages.saturating_mul(PAGE_SIZE).min(1 << 30),
            migrates: attrs.device_cap_flags & sys::IB_DEVICE_AUTO_PATH_MIG as u64 != 0,
        }
    }
}

#[pin_data]
struct Shared {
    scope: Arc<Scope>,
    /// `printk` formats with interrupts off.
    #[pin]
    name: SpinLockIrq<Text<64>>,
    guid: Guid,
    limits: Limits,
    is_soft_roce: bool,
    ports: KVec<(u32, LinkLayer)>,
}

/// An RDMA adapter. What it knows without asking the adapter stays readable after its removal.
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
            // SAFETY: The device is registered. A switch has only port 0, which the first excludes.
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

    /// The node GUID. Ports have their own.
    pub fn guid(&self) -> Guid {
        self.0.guid
    }

    /// What it can do.
    #[doc(alias = "ib_query_device")]
    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    /// Its InfiniBand and RoCE v2 ports. An iWARP adapter has none.
    pub fn ports(&self) -> impl Iterator<Item = Port> + '_ {
        let ports = self.0.ports.iter();
        ports.map(|&(number, link_layer)| Port::new(self.clone(), number, link_layer))
    }

    /// The port of that number; the first is 1.
    pub fn port(&self, number: u32) -> Option<Port> {
        self.ports().find(|port| port.number() == number)
    }

    /// Whether its driver is `rdma_rxe`, two of whose faults the library steers round: it stops QP1
    /// for good when the network stack refuses a packet, and it can deadlock when a queue pair enters
    /// the error state under traffic.
    pub(crate) fn is_soft_roce(&self) -> bool {
        self.0.is_soft_roce
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.0.scope
    }

    pub(crate) fn enter(&self) -> CauseResult<Gate<'_>> {
        self.0.scope.enter()
    }
}

impl Work {
    /// Makes one that ends with `device`. It sleeps, and schedules nothing.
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
    // SAFETY: `device` is valid. A rename may tear the name, and then calls us again.
    Text::from_c_array(&unsafe { (&raw const (*device).name).read_volatile() })
}

// SPDX-License-Identifier: GPL-2.0

//! A device as one client sees it, and the worker that runs that client's callbacks for it.

use crate::{
    error::Outcome,
    library::{library, CallbackWorker},
    scope::{Gate, Scope},
    ClientHandler, Event, Guid, LinkLayer, Port, Text,
};
use core::ptr::NonNull;
use kernel::{
    container_of, new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
    time::Delta,
    types::Opaque,
};
use rdma_support::{
    new_worker,
    worker::{Job, Waker},
};
use rdma_sys as sys;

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
    /// Not yet delivered, each with its port number or 0.
    #[pin]
    events: Mutex<KVec<(u32, Event)>>,
    removed: Atomic<bool>,
}

/// An RDMA adapter. What it knows without asking the adapter stays readable after its removal.
#[doc(alias = "ib_device")]
#[derive(Clone)]
pub struct Device(Arc<Shared>);

impl Device {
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

    pub(crate) fn enter(&self) -> Outcome<Gate<'_>> {
        self.0.scope.enter()
    }

    fn revoke(&self) {
        self.0.removed.store(true, Release);
        self.scope().settle();
    }

    /// Ends the objects of one device that call into a module that is going, and says whether a device
    /// had any. A client may have lent it a device, so they can be in any scope. If it leaked one
    /// there, that client loses the device.
    pub(crate) fn evict(is_going: impl Fn(usize) -> bool + Copy) -> bool {
        let devices = library().devices.lock();
        let found = devices.iter().find(|it| it.scope().take_callers(is_going));
        let Some(device) = found.cloned() else {
            return false;
        };
        drop(devices);
        if device.scope().outwait_callers(is_going) {
            pr_err!(
                "{}: a module is unloading with objects on another's client; revoking\n",
                device
            );
            device.revoke();
        }
        true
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

/// Ties a client to a device, from `add` to `remove`. Dropping it revokes the scope.
///
/// # Invariants
///
/// `raw` is registered, and so is `event_handler`.
#[pin_data(PinnedDrop)]
pub(crate) struct Attachment {
    raw: NonNull<sys::ib_device>,
    device: Device,
    waker: Waker,
    worker: CallbackWorker,
    #[pin]
    event_handler: Opaque<sys::ib_event_handler>,
}

impl Attachment {
    /// # Safety
    ///
    /// The caller is a client's `add`, and `raw` stays registered until the result is dropped.
    pub(crate) unsafe fn new(
        raw: NonNull<sys::ib_device>,
        handler: Arc<dyn ClientHandler>,
    ) -> Result<Pin<KBox<Self>>> {
        let worker = CallbackWorker::new(new_worker!("rdma::device")?)?;
        let waker = worker.0.waker();
        // SAFETY: `drop` has the scope revoked. If we fail first, no user has seen it.
        let device = unsafe { Self::describe(raw, waker.clone()) }?;
        let callbacks = Callbacks {
            device: device.clone(),
            handler: Some(handler),
            announced: false,
        };
        let event_handler = Opaque::new(sys::ib_event_handler {
            device: raw.as_ptr(),
            handler: Some(Self::event),
            ..Default::default()
        });
        let this = pin_init!(Self {
            raw,
            device,
            waker,
            worker,
            event_handler
        });
        let mut this = KBox::pin_init(this, GFP_KERNEL)?;
        // SAFETY: It is pinned, and `drop` unregisters it.
        // INVARIANT: Registered here.
        unsafe { sys::ib_register_event_handler(this.event_handler.get()) };
        (library().devices.lock()).push(this.device.clone(), GFP_KERNEL)?;
        // Only now, so that nothing can change unreported after `added` has looked.
        this.as_mut().project().worker.0.start(callbacks)?;
        this.waker.wake_and_wait();
        Ok(this)
    }

    /// # Safety
    ///
    /// As for [`Scope::new`].
    unsafe fn describe(raw: NonNull<sys::ib_device>, waker: Waker) -> Result<Device> {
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
            events <- new_mutex!(KVec::new()),
            removed: Atomic::new(false),
        });
        Ok(Device(Arc::pin_init(shared, GFP_KERNEL)?))
    }

    pub(crate) fn renamed(&self) {
        // SAFETY: `raw` is registered, by the type invariant.
        *self.device.0.name.lock() = unsafe { name_of(self.raw.as_ptr()) };
    }

    /// # Safety
    ///
    /// Only `ib_core` calls this, from its workqueue, for the handler of an `Attachment`.
    unsafe extern "C" fn event(handler: *mut sys::ib_event_handler, event: *mut sys::ib_event) {
        // SAFETY: `handler` is that field, unregistering waits for this call, and `event` is valid.
        let (this, event) = unsafe {
            (
                &*container_of!(Opaque::cast_from(handler), Self, event_handler),
                &*event,
            )
        };
        let kind = Event(event.event);
        let port = match kind {
            Event::DEVICE_FATAL | Event::DEVICE_SPEED_CHANGE => 0,
            // SAFETY: Every other event that comes this way is about a port.
            _ => unsafe { *event.element.port_num.as_ref() },
        };
        let mut events = this.device.0.events.lock();
        events.retain(|older| *older != (port, kind));
        // Events may be lost, as they may in the core.
        let _ = events.push((port, kind), GFP_KERNEL);
        this.waker.wake();
    }
}

#[pinned_drop]
impl PinnedDrop for Attachment {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::ib_unregister_event_handler(self.event_handler.get()) };
        self.device.revoke();
        library().devices.lock().retain(|it| *it != self.device);
    }
}

/// The scope's worker. With callbacks and teardown on one worker, teardown has none to wait for.
struct Callbacks {
    device: Device,
    /// `None` once the scope is revoked.
    handler: Option<Arc<dyn ClientHandler>>,
    announced: bool,
}

impl Job for Callbacks {
    fn run(&mut self) -> Option<Delta> {
        let (device, handler) = (&self.device, self.handler.as_ref()?);
        if !core::mem::replace(&mut self.announced, true) {
            handler.added(device.clone());
        }
        let events = core::mem::take(&mut *device.0.events.lock());
        for (port, event) in events {
            if matches!(event, Event::PORT_ERR | Event::GID_CHANGE) {
                // SAFETY: This is the scope's worker.
                unsafe {
                    device
                        .scope()
                        .visit(|object| object.port_event(port, event))
                };
            }
            handler.event(device, device.port(port).as_ref(), event);
        }
        if device.0.removed.load(Acquire) {
            handler.removed(device);
            // SAFETY: This is the scope's worker.
            unsafe { device.scope().revoke() };
            self.handler = None;
        } else {
            // SAFETY: This is the scope's worker.
            unsafe { device.scope().tend() };
        }
        None
    }
}

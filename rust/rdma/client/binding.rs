// SPDX-License-Identifier: GPL-2.0

//! One client's use of one device, and the worker that runs the client's callbacks for it.

use super::ClientHandler;
use crate::{
    device::{Device, DeviceSet},
    runtime::{CallbackWorker, Event, Singleton},
};
use core::ptr::NonNull;
use kernel::{
    container_of, new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc, Mutex,
    },
    time::Delta,
    types::Opaque,
};
use rdma_support::{
    new_worker,
    worker::{Job, Waker},
};
use rdma_sys as sys;

/// One entry for each pair of a client and a device.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static DEVICES: Singleton<Mutex<KVec<Arc<BoundDevice>>>> = unsafe { Singleton::new() };

/// What a [`DeviceBinding`] shares with its worker.
#[pin_data]
pub(crate) struct BoundDevice {
    device: Device,
    /// Events that the worker has yet to deliver, each with its port number, or 0 for the device.
    #[pin]
    events: Mutex<KVec<(u32, Event)>>,
    removed: Atomic<bool>,
}

impl BoundDevice {
    fn revoke(&self) {
        self.removed.store(true, Release);
        self.device.scope().flush();
    }

    /// Finds one device with objects that call into a module which is unloading, and destroys those
    /// objects. Returns whether it found one.
    ///
    /// The module may have been handed another client's device, so every device is searched. If the
    /// module leaked an object there, that client loses the device.
    pub(super) fn clean_up_after(in_module: impl Fn(usize) -> bool + Copy) -> bool {
        let devices = DEVICES.lock();
        let found = devices
            .iter()
            .find(|it| it.device.scope().forget_code(in_module));
        let Some(bound) = found.cloned() else {
            return false;
        };
        drop(devices);
        if bound.device.scope().flush_module(in_module) {
            pr_err!(
                "{}: a module is unloading, but still has objects on another module's client; revoking that client's device\n",
                bound.device
            );
            bound.revoke();
        }
        true
    }
}

/// Ties a client to a device, from `add` to `remove`. Dropping it revokes the scope.
///
/// # Invariants
///
/// `raw` is registered, and so is `event_handler`.
#[pin_data(PinnedDrop)]
pub(super) struct DeviceBinding {
    raw: NonNull<sys::ib_device>,
    bound: Arc<BoundDevice>,
    /// The client's devices, which include this one.
    devices: DeviceSet,
    waker: Waker,
    worker: CallbackWorker,
    #[pin]
    event_handler: Opaque<sys::ib_event_handler>,
}

impl DeviceBinding {
    /// # Safety
    ///
    /// The caller is a client's `add`, and `raw` stays registered until the result is dropped.
    pub(super) unsafe fn new(
        raw: NonNull<sys::ib_device>,
        handler: Arc<dyn ClientHandler>,
        devices: DeviceSet,
    ) -> Result<Pin<KBox<Self>>> {
        let worker = CallbackWorker::new(new_worker!("rdma::device")?)?;
        let waker = worker.0.waker();
        // SAFETY: `drop` has the scope revoked. If this function fails first, no user has seen the device.
        let device = unsafe { Device::new(raw, waker.clone()) }?;
        let bound = pin_init!(BoundDevice {
            device,
            events <- new_mutex!(KVec::new()),
            removed: Atomic::new(false),
        });
        let bound = Arc::pin_init(bound, GFP_KERNEL)?;
        let callbacks = Callbacks {
            bound: bound.clone(),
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
            bound,
            devices,
            waker,
            worker,
            event_handler
        });
        let mut this = KBox::pin_init(this, GFP_KERNEL)?;
        // SAFETY: It is pinned, and `drop` unregisters it.
        // INVARIANT: Registered here.
        unsafe { sys::ib_register_event_handler(this.event_handler.get()) };
        DEVICES.lock().push(this.bound.clone(), GFP_KERNEL)?;
        this.as_mut().project().worker.0.assign(callbacks)?;
        // Only now can the scope be revoked, so only now may others find the device and add objects.
        this.devices
            .insert(raw.as_ptr(), this.bound.device.clone())?;
        // It runs after the event handler is registered, so that every change after `added` is reported.
        this.waker.wake_and_wait();
        Ok(this)
    }

    pub(super) fn renamed(&self) {
        // SAFETY: `raw` is registered, by the type invariant.
        unsafe { self.bound.device.update_name(self.raw) };
    }

    /// # Safety
    ///
    /// Only `ib_core` calls this, from its workqueue, for the handler of a `DeviceBinding`.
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
        let mut events = this.bound.events.lock();
        events.retain(|older| *older != (port, kind));
        // Events may be lost, as they may in the core.
        let _ = events.push((port, kind), GFP_KERNEL);
        this.waker.wake();
    }
}

#[pinned_drop]
impl PinnedDrop for DeviceBinding {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::ib_unregister_event_handler(self.event_handler.get()) };
        self.bound.revoke();
        self.devices.remove(self.raw.as_ptr());
        DEVICES.lock().retain(|it| !Arc::ptr_eq(it, &self.bound));
    }
}

/// The job of the scope's worker. It runs both the client's callbacks and the teardown, so the teardown
/// never has to wait for a callback.
struct Callbacks {
    bound: Arc<BoundDevice>,
    /// `None` once the scope is revoked.
    handler: Option<Arc<dyn ClientHandler>>,
    announced: bool,
}

impl Job for Callbacks {
    fn run(&mut self) -> Option<Delta> {
        let (device, handler) = (&self.bound.device, self.handler.as_ref()?);
        if !core::mem::replace(&mut self.announced, true) {
            handler.added(device.clone());
        }
        let events = core::mem::take(&mut *self.bound.events.lock());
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
        if self.bound.removed.load(Acquire) {
            handler.removed(device);
            // SAFETY: This is the scope's worker.
            unsafe { device.scope().revoke() };
            self.handler = None;
        } else {
            // SAFETY: This is the scope's worker.
            unsafe { device.scope().run_pending() };
        }
        None
    }
}

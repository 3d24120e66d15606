// SPDX-License-Identifier: GPL-2.0

//! A client's `ib_client`, and the callbacks that `ib_core` makes to it.

use super::{binding::DeviceBinding, ClientHandler};
use crate::{
    device::DeviceSet,
    runtime::{code_of, CallbackWorker, CauseResult, Scope, Singleton},
};
use core::{any::TypeId, ptr::NonNull};
use kernel::{
    error::{from_result, to_result},
    new_mutex,
    prelude::*,
    str::CString,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc, Mutex,
    },
    time::Delta,
    types::{ForeignOwnable, Opaque},
};
use rdma_support::{
    compat::errno::EOPNOTSUPP,
    new_worker,
    worker::{Job, Waker},
};
use rdma_sys as sys;

/// `ib_core` does not tell a callback which client it is for. So each client gets callbacks that are
/// compiled for its handler's type, and there is one client of a type at a time.
#[pin_data]
pub(super) struct Registration {
    #[pin]
    raw: Opaque<sys::ib_client>,
    handler: Arc<dyn ClientHandler>,
    handler_type: TypeId,
    /// The name that `raw` points to.
    _name: CString,
    /// The address of the `struct module` that the caller named.
    pub(super) module: usize,
    /// An address in the module that holds the handler's code.
    pub(super) code: usize,
    /// Owns the work items that belong to no device.
    pub(super) scope: Arc<Scope>,
    _scope_worker: CallbackWorker,
    pub(super) devices: DeviceSet,
    /// Tells the reaper to unregister the client.
    pub(super) abandoned: Arc<Atomic<bool>>,
    /// Set until `ib_register_client` has returned.
    pending: Atomic<bool>,
    /// Whether `ib_register_client` succeeded.
    registered: Atomic<bool>,
    /// Tells the scope's worker to revoke. It is set after the last `removed`, which may use work items.
    unregistered: Arc<Atomic<bool>>,
}

// SAFETY: `ib_core` locks the `ib_client` itself, and the handler is `Send` and `Sync`.
unsafe impl Send for Registration {}
// SAFETY: As above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(super) fn new<H: ClientHandler>(
        module: &ThisModule,
        name: &CStr,
        handler: H,
    ) -> Result<Arc<Self>> {
        let handler: Arc<dyn ClientHandler> = Arc::new(handler, GFP_KERNEL)?;
        let abandoned = Arc::new(Atomic::new(false), GFP_KERNEL)?;
        let name = CString::try_from(name)?;
        let unregistered = Arc::new(Atomic::new(false), GFP_KERNEL)?;
        let (scope, worker) = ScopeWorker::start(&unregistered)?;
        let devices = DeviceSet::new()?;
        let registration = pin_init!(Self {
            raw: Opaque::new(sys::ib_client {
                name: name.as_char_ptr(),
                add: Some(add::<H>),
                remove: Some(remove),
                rename: Some(rename),
                ..Default::default()
            }),
            handler,
            handler_type: TypeId::of::<H>(),
            _name: name,
            module: module.as_ptr().addr(),
            code: code_of::<H>(),
            scope,
            _scope_worker: worker,
            devices,
            abandoned,
            pending: Atomic::new(true),
            registered: Atomic::new(false),
            unregistered,
        });
        Arc::pin_init(registration, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// Called once, when `self` is in [`CLIENTS`].
    pub(super) unsafe fn register(&self) -> Result {
        // SAFETY: The `ib_client` is pinned, and the list keeps it while it is pending or registered.
        let result = to_result(unsafe { sys::ib_register_client(self.raw.get()) });
        self.registered.store(result.is_ok(), Release);
        self.pending.store(false, Release);
        // If the module unloaded meanwhile, the reaper has skipped this client.
        CLIENTS.reaper.wake();
        result
    }

    pub(super) fn must_unregister(&self) -> bool {
        self.abandoned.load(Acquire) && !self.pending.load(Acquire)
    }

    /// Removes every device from the client, and then destroys the client's own work items.
    ///
    /// # Safety
    ///
    /// Called once, when [`Self::must_unregister`] holds.
    pub(super) unsafe fn unregister(&self) {
        if self.registered.load(Acquire) {
            // SAFETY: It is registered, and this is the only call.
            unsafe { sys::ib_unregister_client(self.raw.get()) };
        }
        self.unregistered.store(true, Release);
        self.scope.flush();
    }
}

/// # Safety
///
/// Only `ib_core` calls this, for a client whose handler is an `H`.
unsafe extern "C" fn add<H: ClientHandler>(device: *mut sys::ib_device) -> c_int {
    // SAFETY: Our caller is `ib_core`.
    from_result(|| unsafe { attach(TypeId::of::<H>(), device) }.map(|()| 0))
}

/// # Safety
///
/// The caller is the `add` callback of the client for `handler_type`.
unsafe fn attach(handler_type: TypeId, device: *mut sys::ib_device) -> Result {
    let registration = CLIENTS.find(|it| it.handler_type == handler_type);
    let registration = registration.ok_or(ENODEV)?;
    let raw = NonNull::new(device).ok_or(ENODEV)?;
    // Moving a device to another namespace removes it from every client, and adds it again.
    // SAFETY: We are in `add`, so the device is registered.
    if !unsafe { sys::rdma_dev_access_netns(device, &raw const sys::init_net) } {
        return Err(EOPNOTSUPP);
    }
    // SAFETY: After a successful `add`, the device stays registered until `remove` drops this.
    let binding = unsafe {
        DeviceBinding::new(
            raw,
            registration.handler.clone(),
            registration.devices.clone(),
        )
    };
    let binding = binding.inspect_err(|error| {
        // `ib_core` would ignore the error.
        pr_err!("a client will not see a new device: {:?}\n", error);
    })?;
    // SAFETY: Both are registered, and we are in `add`.
    unsafe { sys::ib_set_client_data(device, registration.raw.get(), binding.into_foreign()) };
    Ok(())
}

/// # Safety
///
/// Only `ib_core` calls this, once, with the data that `attach` set.
unsafe extern "C" fn remove(_device: *mut sys::ib_device, data: *mut c_void) {
    // SAFETY: `data` came from `into_foreign`, and `rename` is not called from now on.
    drop(unsafe { Pin::<KBox<DeviceBinding>>::from_foreign(data) });
}

/// # Safety
///
/// Only `ib_core` calls this, between `add` and `remove`, with the data that `attach` set.
unsafe extern "C" fn rename(_device: *mut sys::ib_device, data: *mut c_void) {
    // SAFETY: `data` came from `into_foreign`, and `remove` has not taken it back.
    unsafe { Pin::<KBox<DeviceBinding>>::borrow(data) }.renamed();
}

/// Every client that is registered, being registered or being unregistered.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static CLIENTS: Singleton<Clients> = unsafe { Singleton::new() };

#[pin_data]
pub(crate) struct Clients {
    #[pin]
    pub(super) list: Mutex<KVec<Arc<Registration>>>,
    /// Wakes the [`super::Reaper`].
    pub(super) reaper: Waker,
}

impl Clients {
    pub(crate) fn new(reaper: Waker) -> impl PinInit<Self> {
        pin_init!(Self { list <- new_mutex!(KVec::new()), reaper })
    }

    pub(super) fn find(&self, wanted: impl Fn(&Registration) -> bool) -> Option<Arc<Registration>> {
        self.list.lock().iter().find(|it| wanted(it)).cloned()
    }

    pub(super) fn insert(&self, new: Arc<Registration>) -> CauseResult {
        let mut list = self.list.lock();
        if list.iter().any(|old| old.handler_type == new.handler_type) {
            return Err(mismatch!("this handler type already has a client"));
        }
        Ok(list.push(new, GFP_KERNEL)?)
    }
}

/// The worker of a client's own scope.
struct ScopeWorker {
    scope: Arc<Scope>,
    unregistered: Arc<Atomic<bool>>,
}

impl ScopeWorker {
    fn start(unregistered: &Arc<Atomic<bool>>) -> Result<(Arc<Scope>, CallbackWorker)> {
        let mut worker = CallbackWorker::new(new_worker!("rdma::client")?)?;
        // SAFETY: There is no device.
        let scope = unsafe { Scope::new(None, worker.0.waker()) }?;
        worker.0.assign(Self {
            scope: scope.clone(),
            unregistered: unregistered.clone(),
        })?;
        Ok((scope, worker))
    }
}

impl Job for ScopeWorker {
    fn run(&mut self) -> Option<Delta> {
        // SAFETY: This is the scope's worker.
        unsafe {
            if self.unregistered.load(Acquire) {
                self.scope.revoke();
            } else {
                self.scope.run_pending();
            }
        }
        None
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Registration with `ib_core`, and its end when a module unloads.

use crate::{
    device::{Device, Port},
    runtime::{
        self, code_of, may_wait,
        work::{self, Work},
        CallbackWorker, Cause, CauseResult, During, Event, Phrase, Scope, Singleton,
    },
};
use core::ptr::NonNull;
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
    new_worker,
    worker::{Job, Waker},
};
use rdma_sys as sys;

mod binding;

use binding::DeviceBinding;
pub(crate) use binding::{BoundDevice, DEVICES};

/// Hears of devices. The calls may sleep; those for one device come one at a time, in order.
pub trait ClientHandler: Send + Sync + 'static {
    /// A device exists in the initial network namespace. For those that already do, this is called
    /// before [`Client::register`] returns.
    fn added(&self, device: Device);

    /// The device is going. Its handles work until this returns, and nothing has to be done.
    fn removed(&self, _device: &Device) {}

    /// Something happened to the device or one of its ports. Repeats can be merged and events can be
    /// lost, so take this as a reason to look again.
    fn event(&self, _device: &Device, _port: Option<&Port>, _event: Event) {}
}

/// A registered `ib_client`. Dropping it removes every device from the handler's view.
#[doc(alias = "ib_client")]
pub struct Client {
    abandoned: Arc<Atomic<bool>>,
    scope: Arc<Scope>,
}

/// `ib_core` does not tell a callback which client it is for. So each client gets callbacks that are
/// compiled for its handler's type, and there is one client of a type at a time.
#[pin_data]
struct Registration {
    #[pin]
    raw: Opaque<sys::ib_client>,
    handler: Arc<dyn ClientHandler>,
    handler_type: core::any::TypeId,
    /// What `raw` points to.
    _name: CString,
    /// The module that the caller named, and an address in the one that holds these callbacks.
    module: usize,
    code: usize,
    /// The work items of the client itself, and the worker that destroys them.
    scope: Arc<Scope>,
    _worker: CallbackWorker,
    abandoned: Arc<Atomic<bool>>,
    /// Set until `ib_register_client` has returned. The reaper leaves such a client alone.
    pending: Atomic<bool>,
    /// Whether that call succeeded.
    registered: Atomic<bool>,
    /// Tells the worker to revoke. It is set after the last `removed`, which may use work items.
    unregistered: Arc<Atomic<bool>>,
}

// SAFETY: `ib_core` locks the `ib_client` itself, and the handler is `Send` and `Sync`.
unsafe impl Send for Registration {}
// SAFETY: As above.
unsafe impl Sync for Registration {}

impl Client {
    /// Registers `handler` under `name`, on behalf of `module`. Unloading that module, or the one that
    /// makes this call, ends the registration even if the client was leaked or given away. Each handler type can have one client at a time.
    #[doc(alias = "ib_register_client")]
    pub fn register<H: ClientHandler>(
        module: &'static ThisModule,
        name: &'static CStr,
        handler: H,
    ) -> runtime::Result<Self> {
        const STEP: Phrase = phrase!("registering the client");
        if !may_wait() {
            return Err(Cause::AtomicContext.during(STEP));
        }
        let clients = &*CLIENTS;
        let handler: Arc<dyn ClientHandler> = Arc::new(handler, GFP_KERNEL).during(STEP)?;
        let abandoned = Arc::new(Atomic::new(false), GFP_KERNEL).during(STEP)?;
        let name = CString::try_from(name).during(STEP)?;
        let unregistered = Arc::new(Atomic::new(false), GFP_KERNEL).during(STEP)?;
        let (scope, worker) = ScopeWorker::start(&unregistered).during(STEP)?;
        let (flag, own_scope) = (abandoned.clone(), scope.clone());
        let registration = pin_init!(Registration {
            raw: Opaque::new(sys::ib_client {
                name: name.as_char_ptr(),
                add: Some(add::<H>),
                remove: Some(remove),
                rename: Some(rename),
                ..Default::default()
            }),
            handler,
            handler_type: core::any::TypeId::of::<H>(),
            _name: name,
            module: module.as_ptr().addr(),
            code: code_of::<H>(),
            scope: own_scope,
            _worker: worker,
            abandoned: flag,
            pending: Atomic::new(true),
            registered: Atomic::new(false),
            unregistered,
        });
        let registration = Arc::pin_init(registration, GFP_KERNEL).during(STEP)?;

        // An earlier client of this type may have been dropped and not yet reaped.
        clients.reaper.wake_and_wait();
        clients.insert(registration.clone()).during(STEP)?;
        let client = Self { abandoned, scope };
        // SAFETY: The `ib_client` is pinned, and the list keeps it while it is pending or registered.
        let outcome = to_result(unsafe { sys::ib_register_client(registration.raw.get()) });
        registration.registered.store(outcome.is_ok(), Release);
        registration.pending.store(false, Release);
        // `module` may have unloaded meanwhile.
        clients.reaper.wake();
        outcome.during(STEP).map(|()| client)
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    /// Unregisters, and waits until every callback has returned and every object is destroyed.
    #[doc(alias = "ib_unregister_client")]
    pub fn close(self) {
        drop(self);
        if may_wait() {
            CLIENTS.reaper.wake_and_wait();
        }
    }
}

impl Work {
    /// As [`Work::new`], for a work item that outlives devices and ends with `client`.
    pub fn for_client(client: &Client, handler: impl work::Handler) -> runtime::Result<Self> {
        Self::in_scope(client.scope(), handler)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.abandoned.store(true, Release);
        CLIENTS.reaper.wake();
    }
}

/// # Safety
///
/// Only `ib_core` calls this, for a client whose handler is an `H`.
unsafe extern "C" fn add<H: ClientHandler>(device: *mut sys::ib_device) -> c_int {
    // SAFETY: Our caller is `ib_core`.
    from_result(|| unsafe { attach(core::any::TypeId::of::<H>(), device) }.map(|()| 0))
}

/// # Safety
///
/// The caller is the `add` callback of the client for `handler_type`.
unsafe fn attach(handler_type: core::any::TypeId, device: *mut sys::ib_device) -> Result {
    let registration = CLIENTS.find(|it| it.handler_type == handler_type);
    let registration = registration.ok_or(ENODEV)?;
    let raw = NonNull::new(device).ok_or(ENODEV)?;
    // Moving a device to another namespace removes it from every client, and adds it again.
    // SAFETY: We are in `add`, so the device is registered.
    if !unsafe { sys::rdma_dev_access_netns(device, &raw const sys::init_net) } {
        return Err(EOPNOTSUPP);
    }
    // SAFETY: After a successful `add`, the device stays registered until `remove` drops this.
    let binding = unsafe { DeviceBinding::new(raw, registration.handler.clone()) };
    let binding = binding.inspect_err(|error| {
        // `ib_core` swallows the error.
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

/// Every client that is registered, or on its way in or out.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static CLIENTS: Singleton<Clients> = unsafe { Singleton::new() };

#[pin_data]
pub(crate) struct Clients {
    #[pin]
    list: Mutex<KVec<Arc<Registration>>>,
    reaper: Waker,
}

impl Clients {
    pub(crate) fn new(reaper: Waker) -> impl PinInit<Self> {
        pin_init!(Self { list <- new_mutex!(KVec::new()), reaper })
    }

    fn find(&self, wanted: impl Fn(&Registration) -> bool) -> Option<Arc<Registration>> {
        self.list.lock().iter().find(|it| wanted(it)).cloned()
    }

    /// As [`BoundDevice::evict`], for the clients' own work items.
    fn evict(&self, is_going: impl Fn(usize) -> bool + Copy) -> bool {
        // Not the registration itself: its handler must not be dropped here, after its own module has gone.
        let list = self.list.lock();
        let found = list.iter().find(|it| it.scope.take_callers(is_going));
        let Some((scope, abandoned)) = found.map(|it| (it.scope.clone(), it.abandoned.clone()))
        else {
            return false;
        };
        drop(list);
        if scope.outwait_callers(is_going) {
            pr_err!(
                "a module is unloading with a work item on another's client; unregistering that\n"
            );
            abandoned.store(true, Release);
            self.reaper.wake_and_wait();
        }
        true
    }

    fn insert(&self, new: Arc<Registration>) -> CauseResult {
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

struct Unregister;

impl Job for Unregister {
    fn run(&mut self) -> Option<Delta> {
        let clients = &*CLIENTS;
        let is_due = |it: &Registration| it.abandoned.load(Acquire) && !it.pending.load(Acquire);
        while let Some(client) = clients.find(is_due) {
            if client.registered.load(Acquire) {
                // SAFETY: It is registered, and leaves the list below, so this happens once.
                unsafe { sys::ib_unregister_client(client.raw.get()) };
            }
            client.unregistered.store(true, Release);
            client.scope.flush();
            clients.list.lock().retain(|it| !Arc::ptr_eq(it, &client));
        }
        None
    }
}

/// Unregisters clients that were dropped, or whose module is going.
///
/// # Invariants
///
/// `notifier` is registered.
pub(crate) struct Reaper {
    notifier: Pin<KBox<Opaque<sys::notifier_block>>>,
    _worker: CallbackWorker,
}

// SAFETY: The notifier chain does its own locking.
unsafe impl Send for Reaper {}
// SAFETY: As above.
unsafe impl Sync for Reaper {}

impl Reaper {
    pub(crate) fn new(mut worker: CallbackWorker) -> Result<Self> {
        worker.0.start(Unregister)?;
        let notifier = sys::notifier_block {
            notifier_call: Some(Self::module_changed),
            ..Default::default()
        };
        let notifier = KBox::pin(Opaque::new(notifier), GFP_KERNEL)?;
        // SAFETY: It is pinned, and `drop` unregisters it.
        to_result(unsafe { sys::register_module_notifier(notifier.get()) })?;
        // INVARIANT: Registered above.
        Ok(Self {
            notifier,
            _worker: worker,
        })
    }

    /// `MODULE_STATE_GOING` comes after a module's exit or failed initialisation, and before its code
    /// is freed: the last moment at which its handlers can be dropped.
    ///
    /// # Safety
    ///
    /// Only the module notifier chain calls this.
    unsafe extern "C" fn module_changed(
        _: *mut sys::notifier_block,
        state: c_ulong,
        module: *mut c_void,
    ) -> c_int {
        if state == sys::module_state_MODULE_STATE_GOING as c_ulong {
            let clients = &*CLIENTS;
            // SAFETY: The notifier chain gives a module, which is valid during the call.
            let is_going = |code| unsafe { sys::within_module(code, module.cast()) };
            for client in clients.list.lock().iter() {
                if client.module == module.addr() || is_going(client.code) {
                    client.abandoned.store(true, Release);
                }
            }
            clients.reaper.wake_and_wait();
            // Its callbacks and destructors can make more objects meanwhile, in any scope.
            while clients.evict(is_going) || BoundDevice::evict(is_going) {}
        }
        sys::NOTIFY_DONE as c_int
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::unregister_module_notifier(self.notifier.get()) };
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Listening on an address, whichever device has it.

use super::{
    id::{Id, Sockaddr},
    watch::AddressWatch,
    Caller, ConnectionId, Request,
};
use crate::{
    device::{gid, DeviceSet},
    memory::owner::intern,
    runtime::{
        self,
        work::{self, Scheduler, Work},
        Cause, CauseResult, During, Error, Phrase, Scope,
    },
};
use core::net::SocketAddr;
use kernel::{
    error::to_result,
    new_mutex,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{Arc, Mutex},
    time::Delta,
};
use rdma_support::{
    compat::errno::{EADDRINUSE, EADDRNOTAVAIL},
    text::Text,
};
use rdma_sys as sys;

/// While this many requests wait for the handler, further ones are not answered.
const BACKLOG: usize = 256;
/// No event says that a device's GID table has caught up with a new address.
const RETRY_PERIOD: Delta = Delta::from_millis(500);
const STEP: Phrase = phrase!("listening");

/// Handles connection requests, and the end of each connection that it accepted. The calls come one at a
/// time, and may sleep.
pub trait ListenHandler: Send + 'static {
    /// A peer wants to connect.
    fn request(&mut self, request: Request);

    /// The accepted connection with this [`super::Connection::id`] is out of service. Drop the connection to
    /// free it. This is called once for each connection, also when its device is removed, unless the
    /// listener is dropped first. It may not be called for a connection that has been dropped.
    fn ended(&mut self, _id: ConnectionId, _reason: Error) {}
}

#[derive(Default)]
struct Pending {
    requests: KVec<Request>,
    ended: RBTree<ConnectionId, Error>,
}

/// Carries requests and endings to the listener's work item.
#[pin_data]
pub(super) struct Backlog {
    #[pin]
    pending: Mutex<Pending>,
    scheduler: Scheduler,
    devices: DeviceSet,
}

impl Backlog {
    fn new(scheduler: Scheduler, devices: DeviceSet) -> CauseResult<Arc<Self>> {
        let pending = new_mutex!(Pending::default(), "rdma::cma::Backlog");
        let this = pin_init!(Self { pending <- pending, scheduler, devices });
        Ok(Arc::pin_init(this, GFP_KERNEL)?)
    }

    pub(super) fn wake(&self) {
        self.scheduler.schedule();
    }

    /// # Safety
    ///
    /// The caller is the handler for `event`, the request of `child`. It returns 0 if and only if this
    /// succeeds.
    pub(super) unsafe fn receive(
        this: &Arc<Self>,
        child: *mut sys::rdma_cm_id,
        event: &sys::rdma_cm_event,
        caller: Caller,
    ) -> CauseResult {
        if this.pending.lock().requests.len() >= BACKLOG {
            return Err(Cause::QueueFull);
        }
        // SAFETY: `child` is valid during the handler.
        let port = unsafe { this.devices.port((*child).device, (*child).port_num) };
        let port = port.ok_or(Cause::Revoked)?;
        // SAFETY: By this function's requirements; nothing can fail after this.
        let request = unsafe { Request::receive(child, event, port, caller, this.clone()) }?;
        // A failure drops the request, which rejects it.
        let _ = this.pending.lock().requests.push(request, GFP_KERNEL);
        this.wake();
        Ok(())
    }
}

/// The means to tell a listener, once and without allocating, that a connection has ended.
pub(super) struct Ending(Arc<Backlog>, RBTreeNodeReservation<ConnectionId, Error>);

impl Ending {
    pub(super) fn new(backlog: Arc<Backlog>) -> CauseResult<Self> {
        Ok(Self(backlog, RBTreeNodeReservation::new(GFP_KERNEL)?))
    }

    pub(super) fn report(self, id: ConnectionId, reason: Error) {
        self.0
            .pending
            .lock()
            .ended
            .insert(self.1.into_node(id, reason));
        self.0.wake();
    }
}

/// Keeps an ID listening on an address.
struct Binding {
    address: SocketAddr,
    caller: Caller,
    backlog: Arc<Backlog>,
    /// The ID, and the interface that had the address when it was bound.
    id: Option<(Arc<Id>, c_int)>,
    _watch: Pin<KBox<AddressWatch>>,
}

impl Binding {
    fn new(
        address: SocketAddr,
        mut caller: Caller,
        scheduler: &Scheduler,
        devices: &DeviceSet,
    ) -> CauseResult<Self> {
        // `rdma_cm` would take either to mean every address, or any port.
        if address.ip().is_loopback() {
            return Err(mismatch!(
                "a loopback address has no RDMA device; give an address of the device's interface"
            ));
        }
        if address.port() == 0 {
            return Err(mismatch!("the port must not be 0"));
        }
        caller.name = intern(caller.name)?;
        let mut this = Self {
            address,
            caller,
            backlog: Backlog::new(scheduler.clone(), devices.clone())?,
            id: None,
            _watch: AddressWatch::new(address.is_ipv6(), scheduler.clone())?,
        };
        this.bind()?;
        Ok(this)
    }

    /// The index of the interface that has the address now, or 0.
    fn interface(&self) -> c_int {
        let scope = match self.address {
            _ if self.address.ip().is_unspecified() => return 0,
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(address) => address.scope_id() as c_int,
        };
        // SAFETY: The GID is valid during the call.
        unsafe { sys::ip_interface(&gid::to_raw(self.address.ip().into()), scope) }
    }

    fn bind(&mut self) -> CauseResult {
        let (mut address, interface) = (Sockaddr::new(self.address)?, self.interface());
        let id = Id::new(self.caller, Some(self.backlog.clone()))?;
        let listening = id.enter(|id| {
            // SAFETY: The ID is valid and idle, and the address is copied.
            let listening = unsafe {
                // Soft-iWARP cannot serve IPv4 on an IPv6 listener, so no transport does.
                to_result((id.caller.rdma_set_afonly)(id.id, 1))
                    .and_then(|()| to_result((id.caller.rdma_bind_addr)(id.id, address.as_ptr())))
                    .and_then(|()| to_result((id.caller.rdma_listen)(id.id, BACKLOG as c_int)))
            };
            listening.map_err(|errno| match errno {
                EADDRINUSE => Cause::AddressInUse(self.address),
                EADDRNOTAVAIL | ENODEV => Cause::NotAnRdmaAddress(self.address.ip()),
                _ => errno.into(),
            })
        });
        match listening {
            Ok(()) => self.id = Some((id, interface)),
            Err(_) => Id::release(&id),
        }
        listening
    }

    /// Lets go of an ID whose device or address has gone, and tries to bind another.
    fn follow_address(&mut self, scheduler: &Scheduler) {
        if let Some((id, interface)) = &self.id {
            let has_moved = id.take_events().0.has(sys::RDMA_CM_EVENT_ADDR_CHANGE);
            let cause = match id.is_removed() {
                true => Cause::Revoked,
                false if has_moved || *interface != self.interface() => Cause::AddressChanged,
                false => return,
            };
            Id::release(id);
            self.id = None;
            pr_warn!(
                "not listening on {} until it is back: {}\n",
                Text::<64>::new(self.address),
                cause
            );
        }
        match self.bind() {
            Ok(()) => pr_info!("listening on {} again\n", Text::<64>::new(self.address)),
            Err(_) => scheduler.schedule_after(RETRY_PERIOD),
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.id.iter().for_each(|(id, _)| Id::release(id));
        // The requests refer to the backlog.
        let pending = core::mem::take(&mut *self.backlog.pending.lock());
        drop(pending);
    }
}

/// A listener's work item. Fields drop in order: no request arrives once the handler is gone.
struct Acceptor<H> {
    binding: Binding,
    handler: H,
}

impl<H: ListenHandler> work::Handler for Acceptor<H> {
    fn run(&mut self, scheduler: &Scheduler) {
        self.binding.follow_address(scheduler);
        let Pending { requests, ended } =
            core::mem::take(&mut *self.binding.backlog.pending.lock());
        for (id, reason) in &ended {
            self.handler.ended(*id, *reason);
        }
        for request in requests {
            self.handler.request(request);
        }
    }
}

/// Listens on an IP address and port. Accepted connections outlive the listener.
///
/// It outlives devices. If its device or its address goes, it logs that and waits, and then listens on
/// whichever device gets the address.
pub struct Listener(Work);

impl Listener {
    pub(crate) fn in_scope(
        scope: &Arc<Scope>,
        devices: &DeviceSet,
        caller: Caller,
        address: SocketAddr,
        handler: impl ListenHandler,
    ) -> runtime::Result<Self> {
        let work = Work::with_scheduler(scope, |scheduler| {
            let binding = Binding::new(address, caller, scheduler, devices)?;
            Ok(Acceptor { binding, handler })
        });
        let work = work.during(STEP)?;
        // For what has happened since it was bound.
        work.schedule();
        Ok(Self(work))
    }

    /// Drops the listener, and waits until the port is free and the handler has been dropped.
    pub fn close(self) {
        self.0.close();
    }
}

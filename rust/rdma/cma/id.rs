// SPDX-License-Identifier: GPL-2.0

//! `rdma_cm` IDs, and their events.
//!
//! `rdma_cm` calls its handler under a mutex that accepting and destroying take too. So the handler here
//! only records the event and wakes whoever acts on it. The locks nest in this order: an ID's `raw`, the
//! device's gate or `rdma_cm`'s mutex, and an ID's `events`.

use super::{listener::Backlog, Caller, Janitor, ACCEPT_PRIVATE_DATA};
use crate::{
    device::Port,
    memory::owner::intern,
    queue::{Consumer, Queue},
    runtime::{check_may_sleep, Cause, CauseResult, Handle, Notifier, Object, Scope},
};
use core::{marker::PhantomData, net::SocketAddr, ptr};
use kernel::{
    error::{from_err_ptr, to_result},
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, CondVarTimeoutResult, Mutex},
    time::msecs_to_jiffies,
};
use rdma_address::Address;
use rdma_support::{
    compat::errno::{EHOSTUNREACH, ENETDOWN},
    socket::address,
};
use rdma_sys::{self as sys, rdma_cm_event_type as EventType};

/// A set of event types.
#[derive(Clone, Copy, Default)]
pub(super) struct EventSet(u32);

impl EventSet {
    pub(super) fn has(self, event: EventType) -> bool {
        self.0.checked_shr(event).is_some_and(|bits| bits & 1 != 0)
    }
}

/// What the peer has sent with its request, acceptance or rejection.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    /// How many outstanding RDMA READs the peer accepts from us.
    pub(super) reads: u8,
    /// How many outstanding RDMA READs the peer wants to send.
    pub(super) peer_reads: u8,
    /// Padded with zeros.
    pub(super) private_data: [u8; ACCEPT_PRIVATE_DATA],
}

impl Offer {
    /// # Safety
    ///
    /// `event` is that of a running handler, for an RC ID.
    pub(super) unsafe fn of(event: &sys::rdma_cm_event) -> Self {
        // SAFETY: An RC ID's events use this member, which is zeroed if the event has no parameters.
        let params = unsafe { event.param.conn.as_ref() };
        let mut private_data = [0; ACCEPT_PRIVATE_DATA];
        if !params.private_data.is_null() {
            let len = private_data.len().min(params.private_data_len.into());
            // SAFETY: The event has that many bytes, which are valid during the handler.
            private_data[..len].copy_from_slice(unsafe {
                core::slice::from_raw_parts(params.private_data.cast(), len)
            });
        }
        Self {
            reads: params.initiator_depth,
            peer_reads: params.responder_resources,
            private_data,
        }
    }
}

struct Events {
    /// Those that nobody has taken yet.
    pending: EventSet,
    /// The status of the last event that had one.
    status: c_int,
    /// The peer's answer to our request.
    answer: Option<Offer>,
    /// Destroying the ID may send a message: it has a peer, and neither a rejection nor timewait has ended that.
    owes_message: bool,
    /// The ID's device is being removed, which waits until the ID is destroyed.
    is_removed: bool,
    is_released: bool,
    observer: Option<Notifier>,
}

/// # Invariants
///
/// `id` is null or valid, and `port` is that of the ID if it has a peer.
struct Raw {
    id: *mut sys::rdma_cm_id,
    port: Option<Port>,
    /// The janitor has it, or it has been destroyed.
    is_released: bool,
}

// SAFETY: An ID may be used from any thread.
unsafe impl Send for Raw {}

/// An ID's context. Whoever makes one calls [`Self::release`] before dropping it.
#[pin_data]
pub(super) struct Id {
    #[pin]
    raw: Mutex<Raw>,
    #[pin]
    events: Mutex<Events>,
    #[pin]
    changed: CondVar,
    pub(super) caller: Caller,
    /// Where a listener's requests go.
    backlog: Option<Arc<Backlog>>,
}

impl Id {
    fn wrap(raw: Raw, caller: Caller, backlog: Option<Arc<Backlog>>) -> CauseResult<Arc<Self>> {
        let events = Events {
            pending: EventSet::default(),
            status: 0,
            answer: None,
            owes_message: raw.port.is_some(),
            is_removed: false,
            is_released: false,
            observer: None,
        };
        let this = pin_init!(Self {
            raw <- new_mutex!(raw, "rdma::cma::Id::raw"),
            events <- new_mutex!(events, "rdma::cma::Id::events"),
            changed <- new_condvar!("rdma::cma::Id::changed"),
            caller,
            backlog,
        });
        Ok(Arc::pin_init(this, GFP_KERNEL)?)
    }

    /// Creates an ID to connect with or, given a `backlog`, to listen.
    pub(super) fn new(mut caller: Caller, backlog: Option<Arc<Backlog>>) -> CauseResult<Arc<Self>> {
        caller.name = intern(caller.name)?;
        let raw = Raw {
            id: ptr::null_mut(),
            port: None,
            is_released: false,
        };
        let this = Self::wrap(raw, caller, backlog)?;
        let (net, context) = (&raw mut sys::init_net, Arc::as_ptr(&this).cast_mut().cast());
        let (space, name) = (sys::RDMA_PS_TCP, caller.name.as_char_ptr());
        // SAFETY: The context stays until the ID is destroyed, and so does the library's copy of the name.
        let id = unsafe {
            (caller.__rdma_create_kernel_id)(
                net,
                Some(Self::handle),
                context,
                space,
                sys::IB_QPT_RC,
                name,
            )
        };
        // INVARIANT: It is valid, and has no peer.
        this.raw.lock().id = from_err_ptr(id)?;
        Ok(this)
    }

    /// Takes over the ID that `rdma_cm` has created for a request.
    ///
    /// # Safety
    ///
    /// The caller is the handler for that request of `child`, which is on `port`. The handler returns 0 if
    /// and only if this succeeds.
    pub(super) unsafe fn adopt(
        child: *mut sys::rdma_cm_id,
        port: &Port,
        caller: Caller,
    ) -> CauseResult<Handle<Owner>> {
        // INVARIANT: By this function's requirements. After a failure, nothing uses the pointer.
        let raw = Raw {
            id: child,
            port: Some(port.clone()),
            is_released: false,
        };
        let owner = Owner::new(Self::wrap(raw, caller, None)?, port)?;
        // SAFETY: Destroying `child` waits for the handler. The scope keeps the context until then.
        unsafe { (*child).context = Arc::as_ptr(&owner.0).cast_mut().cast() };
        Ok(owner)
    }

    /// The `event_handler` of every ID.
    ///
    /// # Safety
    ///
    /// Only `rdma_cm` calls this, for an ID whose context is an `Id`. A request has its listener's.
    unsafe extern "C" fn handle(id: *mut sys::rdma_cm_id, event: *mut sys::rdma_cm_event) -> c_int {
        // SAFETY: By this function's requirements. Destroying the context's ID waits for this call.
        let (this, event) = unsafe { (&*(*id).context.cast::<Self>(), &*event) };
        if event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            let backlog = this.backlog.as_ref().ok_or(Cause::Revoked);
            let taken = backlog.and_then(|it| {
                // SAFETY: This is the request's handler, and its result follows from the call's.
                unsafe { Backlog::receive(it, id, event, this.caller) }
            });
            // After `ENOMEM` InfiniBand's CM sends no REJ, and the peer tries again.
            return taken.map_or(ENOMEM.to_errno(), |()| 0);
        }
        let mut events = this.events.lock();
        events.pending.0 |= 1u32.checked_shl(event.event).unwrap_or(0);
        if event.status != 0 {
            events.status = event.status;
        }
        match event.event {
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE
            | sys::RDMA_CM_EVENT_ESTABLISHED
            | sys::RDMA_CM_EVENT_REJECTED => {
                events.answer.get_or_insert_with(|| {
                    // SAFETY: This is the event's handler.
                    unsafe { Offer::of(event) }
                });
            }
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                events.is_removed = true;
                Janitor::wake();
            }
            _ => {}
        }
        if matches!(
            event.event,
            sys::RDMA_CM_EVENT_REJECTED | sys::RDMA_CM_EVENT_TIMEWAIT_EXIT
        ) {
            events.owes_message = false;
        }
        events.observer.iter().for_each(Notifier::notify);
        this.backlog.iter().for_each(|backlog| backlog.wake());
        this.changed.notify_all();
        0
    }

    /// From now on, each event notifies `observer`. So does this call, for the earlier ones.
    pub(super) fn observe(&self, observer: &Notifier) {
        self.events.lock().observer = Some(observer.clone());
        observer.notify();
    }

    /// Gives the observer a `RDMA_CM_EVENT_USER`, which `rdma_cm` itself sends only to user space's IDs.
    pub(super) fn raise_user_event(&self) {
        let mut events = self.events.lock();
        events.pending.0 |= 1 << sys::RDMA_CM_EVENT_USER;
        events.observer.iter().for_each(Notifier::notify);
    }

    /// Takes the events that have arrived, with the last status.
    pub(super) fn take_events(&self) -> (EventSet, c_int) {
        let mut events = self.events.lock();
        (core::mem::take(&mut events.pending), events.status)
    }

    /// Waits for any of `wanted`, and takes the first of them that has arrived, with the last status.
    pub(super) fn wait(
        &self,
        wanted: &[EventType],
        limit_ms: u32,
    ) -> CauseResult<(EventType, c_int)> {
        check_may_sleep()?;
        let (mut events, mut left) = (self.events.lock(), msecs_to_jiffies(limit_ms));
        loop {
            if events.is_removed || events.is_released {
                return Err(Cause::Revoked);
            }
            if let Some(&event) = wanted.iter().find(|&&it| events.pending.has(it)) {
                events.pending.0 &= !(1 << event);
                return Ok((event, events.status));
            }
            left = match self.changed.wait_interruptible_timeout(&mut events, left) {
                CondVarTimeoutResult::Woken { jiffies } => jiffies,
                CondVarTimeoutResult::Timeout => return Err(Cause::NoAnswer),
                CondVarTimeoutResult::Signal { .. } => return Err(EINTR.into()),
            };
        }
    }

    pub(super) fn answer(&self) -> Option<Offer> {
        self.events.lock().answer
    }

    pub(super) fn is_removed(&self) -> bool {
        self.events.lock().is_removed
    }

    /// Call it before the request is sent.
    pub(super) fn expect_peer(&self) {
        self.events.lock().owes_message = true;
    }

    /// Records the port that `rdma_cm` has chosen.
    pub(super) fn set_port(&self, port: &Port) {
        self.raw.lock().port = Some(port.clone());
    }

    /// Calls `call` with the ID, which cannot be destroyed meanwhile. Fails if it has been released.
    pub(super) fn enter<T>(
        &self,
        call: impl FnOnce(IdRef<'_>) -> CauseResult<T>,
    ) -> CauseResult<T> {
        check_may_sleep()?;
        let raw = self.raw.lock();
        if raw.is_released || raw.id.is_null() {
            return Err(Cause::Revoked);
        }
        call(self.borrow(&raw))
    }

    /// `raw.id` is not null.
    fn borrow<'a>(&'a self, raw: &'a Raw) -> IdRef<'a> {
        // INVARIANT: The borrow of `raw` keeps the lock.
        IdRef {
            id: raw.id,
            port: raw.port.as_ref(),
            caller: &self.caller,
            _lock: PhantomData,
        }
    }

    /// Destroys the ID, which sends whatever its peer is owed. If that cannot be sent now, the janitor does
    /// it later. Further calls do nothing. It sleeps.
    pub(super) fn release(this: &Arc<Self>) {
        let mut raw = this.raw.lock();
        if core::mem::replace(&mut raw.is_released, true) {
            return;
        }
        let mut events = this.events.lock();
        (events.is_released, events.observer) = (true, None);
        drop(events);
        this.changed.notify_all();
        if this.may_send(&raw) || Janitor::keep(this).is_err() {
            this.destroy(&mut raw);
        }
    }

    /// For the janitor: destroys the ID if it may send, or if `must`. Returns whether it did.
    pub(super) fn try_destroy(&self, must: bool) -> bool {
        let mut raw = self.raw.lock();
        let is_due = must || self.may_send(&raw);
        if is_due {
            self.destroy(&mut raw);
        }
        is_due
    }

    fn may_send(&self, raw: &Raw) -> bool {
        let events = self.events.lock();
        let is_harmless = events.is_removed || !events.owes_message;
        drop(events);
        raw.id.is_null() || is_harmless || self.borrow(raw).check_egress().is_ok()
    }

    fn destroy(&self, raw: &mut Raw) {
        let id = core::mem::replace(&mut raw.id, ptr::null_mut());
        if !id.is_null() {
            // SAFETY: `id` was valid by the type invariant. We are not in a handler, and no handler takes
            // the lock that we hold.
            unsafe { (self.caller.rdma_destroy_id)(id) };
        }
    }
}

/// A borrowed ID.
///
/// # Invariants
///
/// `id` is valid for `'a`, and nothing else makes calls on it. `port` is as for [`Raw`].
#[derive(Clone, Copy)]
pub(super) struct IdRef<'a> {
    pub(super) id: *mut sys::rdma_cm_id,
    port: Option<&'a Port>,
    pub(super) caller: &'a Caller,
    _lock: PhantomData<&'a Raw>,
}

impl IdRef<'_> {
    /// On Soft-RoCE, fails if the network stack would refuse a CM message. The driver would then stop QP1
    /// permanently. If a QP has just been flushed, it first sleeps for a moment.
    pub(super) fn check_egress(self) -> CauseResult {
        let device = self.port.map(Port::device);
        let Some(device) = device.filter(|it| it.driver().egress_errors_are_fatal) else {
            return Ok(());
        };
        device.cm_backoff().wait();
        self.check_roce_route()
    }

    /// Checks the link, the route and the source address of an ID on a RoCE port.
    pub(super) fn check_roce_route(self) -> CauseResult {
        // SAFETY: The ID is valid. It has a port, so its route no longer changes.
        match to_result(unsafe { sys::cma_roce_route(self.id) }) {
            Ok(()) => Ok(()),
            Err(ENETDOWN) => Err(Cause::LinkDown),
            // SAFETY: As above.
            Err(EHOSTUNREACH) => Err(Cause::NoPath(address_of(unsafe { ends(self.id) }?.1))),
            Err(_) => Err(Cause::AddressChanged),
        }
    }

    pub(super) fn check_port(self, port: &Port) -> CauseResult {
        if self.port != Some(port) {
            return Err(mismatch!(
                "the queue is not on the port that rdma_cm has chosen"
            ));
        }
        Ok(())
    }

    /// See [`Queue::follow_cm`].
    pub(super) fn advance<C: Consumer>(
        self,
        queue: &Queue<C>,
        reads: u8,
        peer_reads: u8,
    ) -> CauseResult {
        let attributes_for = |qp_state| {
            let (mut attr, mut mask) = (
                sys::ib_qp_attr {
                    qp_state,
                    ..Default::default()
                },
                0,
            );
            // SAFETY: The ID is valid, and both are writable.
            match to_result(unsafe {
                (self.caller.rdma_init_qp_attr)(self.id, &mut attr, &mut mask)
            }) {
                Ok(()) => Ok((attr, mask as sys::ib_qp_attr_mask)),
                Err(EINVAL) => Err(Cause::Withdrawn),
                Err(errno) => Err(errno.into()),
            }
        };
        self.check_port(queue.port())?;
        // SAFETY: The attributes point to a GID entry of the ID's, which stays valid during the call.
        unsafe { queue.follow_cm(attributes_for, reads, peer_reads) }
    }

    /// Accepts a request or, without `params`, the peer's acceptance.
    pub(super) fn accept(self, params: Option<&mut Params<'_>>) -> CauseResult {
        self.check_egress()?;
        let params = params.map_or(ptr::null_mut(), |it| &raw mut it.0);
        // SAFETY: The ID is valid, `rdma_cm` checks its state, and it copies the private data.
        let status = unsafe {
            (self.caller.rdma_lock_handler)(self.id);
            let status = (self.caller.rdma_accept)(self.id, params);
            (self.caller.rdma_unlock_handler)(self.id);
            status
        };
        to_result(status).map_err(withdrawn_or)?;
        self.read_socket();
        Ok(())
    }

    /// Makes a driver that overlooks early data read what waits in its socket. Returns how many bytes the
    /// peer has sent, or 0 with other drivers. The handshake must be over.
    pub(super) fn read_socket(self) -> u64 {
        if !(self.port).is_some_and(|port| port.device().driver().overlooks_early_data) {
            return 0;
        }
        // SAFETY: The ID is valid. Its addresses are only compared with those of the sockets.
        unsafe { sys::cma_read_socket(self.id) }
    }
}

/// The cause for a failed answer to the peer. The ID has left the state for it if the peer has given up.
pub(super) fn withdrawn_or(errno: Error) -> Cause {
    match errno {
        EINVAL | rdma_support::compat::errno::ECONNRESET => Cause::Withdrawn,
        _ => errno.into(),
    }
}

/// What we offer in a request or an acceptance.
pub(super) struct Params<'a>(pub(super) sys::rdma_conn_param, PhantomData<&'a [u8]>);

impl<'a> Params<'a> {
    /// `private_data` may have up to `most` bytes, which is less than 256.
    pub(super) fn new<C: Consumer>(
        queue: &Queue<C>,
        private_data: &'a [u8],
        most: usize,
    ) -> CauseResult<Self> {
        Cause::limit(
            phrase!("bytes of private data"),
            private_data.len(),
            0..=most,
        )?;
        let own = queue.params();
        let params = sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: private_data.len() as u8,
            initiator_depth: own.reads,
            responder_resources: own.peer_reads,
            flow_control: 1,
            retry_count: own.retry_count.get(),
            rnr_retry_count: own.rnr_retry.get(),
            qp_num: queue.resources().qpn.get(),
            ..Default::default()
        };
        Ok(Self(params, PhantomData))
    }
}

/// The local address and the peer's.
///
/// # Safety
///
/// `id` is valid, and no resolution or handshake is changing its addresses.
pub(super) unsafe fn ends(id: *const sys::rdma_cm_id) -> CauseResult<(SocketAddr, SocketAddr)> {
    let parse = |storage: *const sys::__kernel_sockaddr_storage| {
        // SAFETY: The storage is larger than any IP address, and `rdma_cm` has zeroed it.
        let bytes = unsafe { storage.cast::<[u8; address::LONGEST]>().read() };
        address::parse(&bytes, false).or_else(|_| address::parse(&bytes, true))
    };
    // SAFETY: `id` is valid.
    let (local, peer) = unsafe {
        (
            &raw const (*id).route.addr.src_addr,
            &raw const (*id).route.addr.dst_addr,
        )
    };
    Ok((parse(local)?, parse(peer)?))
}

pub(super) fn address_of(address: SocketAddr) -> Address {
    Address::Gid(address.ip().into())
}

/// A `sockaddr_in` or `sockaddr_in6` for `rdma_cm`.
#[repr(align(8))]
pub(super) struct Sockaddr([u8; address::LONGEST]);

impl Sockaddr {
    pub(super) fn new(address: SocketAddr) -> CauseResult<Self> {
        match address {
            SocketAddr::V6(it) if it.ip().is_unicast_link_local() && it.scope_id() == 0 => {
                Err(mismatch!("a link-local address needs its interface"))
            }
            _ => Ok(Self(address::encode(address).0)),
        }
    }

    pub(super) fn as_ptr(&mut self) -> *mut sys::sockaddr {
        self.0.as_mut_ptr().cast()
    }
}

/// The object that releases an ID with its device, if no connection does that first.
pub(super) struct Owner(pub(super) Arc<Id>);

impl Owner {
    /// After a failure the ID is still the caller's to release.
    pub(super) fn new(id: Arc<Id>, port: &Port) -> CauseResult<Handle<Self>> {
        let owner = Scope::adopt(port.device().scope(), Self(id))?;
        owner.0.observe(owner.notifier());
        Ok(owner)
    }
}

impl Object for Owner {
    unsafe fn release(&self, _revoked: bool) {
        Id::release(&self.0);
    }

    /// The client hears of a device's removal before `rdma_cm` does, unless `rdma_cm` itself is unloading.
    fn serve(&self) {
        if self.0.is_removed() {
            Id::release(&self.0);
        }
    }
}

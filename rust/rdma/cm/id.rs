// SPDX-License-Identifier: GPL-2.0

//! CM IDs, and how their events find an owner.
//!
//! The CM reports that a message has timed out without holding a reference to the ID, so that callback
//! can run during or after `ib_destroy_cm_id`. Therefore no callback reads an ID's context. The ID's
//! address is only used as a key into [`ID_TABLE`].
//!
//! An ID keeps its first GID table entry, even if that address is removed and added again. When the
//! network stack refuses one of the ID's messages, Soft-RoCE stops QP1 for good, and the node can never
//! connect again. So on that driver an ID sends nothing while its GID, link or route is unusable.

use super::{REJ_PRIVATE_DATA, REP_PRIVATE_DATA};
use crate::{
    device::Device,
    path::Path,
    runtime::{
        code_of, Cause, CauseResult, Event, Gate, Handle, Notifier, Object, RejectReason, Scope,
        Singleton,
    },
};
use core::ptr;
use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use rdma_sys as sys;

/// A borrowed CM ID.
///
/// # Invariants
///
/// The pointer is valid for `'a`.
#[derive(Clone, Copy)]
pub(super) struct IdRef<'a>(*mut sys::ib_cm_id, core::marker::PhantomData<&'a ()>);

impl IdRef<'_> {
    pub(super) fn as_ptr(self) -> *mut sys::ib_cm_id {
        self.0
    }

    pub(super) fn send_rtu(self) -> CauseResult {
        // SAFETY: The ID is valid, and the CM checks its state.
        check_reply(unsafe { sys::ib_send_cm_rtu(self.0, ptr::null(), 0) })
    }

    pub(super) fn send_drep(self) -> CauseResult {
        // SAFETY: The ID is valid, and the CM checks its state.
        check_reply(unsafe { sys::ib_send_cm_drep(self.0, ptr::null(), 0) })
    }

    pub(super) fn send_dreq(self) -> CauseResult {
        // SAFETY: The ID is valid, and the CM checks its state.
        match to_result(unsafe { sys::ib_send_cm_dreq(self.0, ptr::null(), 0) }) {
            Err(EINVAL) => Err(mismatch!("the connection is not established")),
            sent => Ok(sent?),
        }
    }

    /// Sends a REJ. `info` is its additional reject information (ARI).
    pub(super) fn reject(
        self,
        reason: RejectReason,
        info: &[u8],
        private_data: &[u8],
    ) -> CauseResult {
        Cause::limit(
            phrase!("bytes of private data"),
            private_data.len(),
            0..=REJ_PRIVATE_DATA,
        )?;
        // SAFETY: The ID is valid, and the CM checks the lengths and only reads the slices.
        check_reply(unsafe {
            sys::ib_send_cm_rej(
                self.0,
                reason.code(),
                info.as_ptr().cast_mut().cast(),
                info.len() as u8,
                private_data.as_ptr().cast(),
                private_data.len() as u8,
            )
        })
    }
}

/// Converts the status of sending a REP, RTU, REJ or DREP. The CM returns `EINVAL` if the ID is no longer
/// in the state for that reply, because the peer has given up.
pub(super) fn check_reply(status: c_int) -> CauseResult {
    to_result(status).map_err(|errno| match errno {
        EINVAL => Cause::Withdrawn,
        errno => errno.into(),
    })
}

/// A message from the peer, borrowed from the CM.
pub(super) enum Message<'a> {
    Reply(&'a sys::ib_cm_rep_event_param, &'a [u8; REP_PRIVATE_DATA]),
    /// The RTU, or data that arrived before it.
    Established,
    /// The reason, the first byte of additional information, and private data.
    Reject(RejectReason, Option<u8>, &'a [u8; REJ_PRIVATE_DATA]),
    DisconnectRequest,
    DisconnectReply,
}

/// Which message of ours got no answer.
#[derive(Clone, Copy)]
pub(super) enum TimedOut {
    Request,
    Reply,
    DisconnectRequest,
}

/// Handles an ID's events.
pub(super) trait IdOwner: Send + Sync {
    /// A REQ has arrived for a listener, and the CM has created `child` for it. If this fails, the CM
    /// destroys `child`.
    fn request(&self, _child: IdRef<'_>, _event: &sys::ib_cm_event) -> Result {
        Err(EINVAL)
    }

    /// A message has arrived. The call may sleep, and calls for one ID do not overlap.
    fn message(&self, _id: IdRef<'_>, _message: Message<'_>) {}

    /// A message of ours got no answer. The call holds the table's lock, so it must not take the gate.
    fn timed_out(&self, _message: TimedOut) {}

    /// Runs on the scope's worker after [`Id::notifier`] was notified. `id` is `None` if the ID has been
    /// destroyed.
    fn serve(&self, _id: Option<IdRef<'_>>) {}

    /// Runs on the scope's worker when the ID's path has become unusable. Returns `true` if that ends
    /// the connection; the ID is then destroyed.
    fn path_failed(&self, _cause: Cause) -> bool {
        false
    }
}

/// The owner of every CM ID, by the ID's address.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static ID_TABLE: Singleton<IdTable> = unsafe { Singleton::new() };

#[pin_data]
pub(crate) struct IdTable {
    #[pin]
    owners: Mutex<RBTree<usize, Arc<dyn IdOwner>>>,
}

impl IdTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { owners <- new_mutex!(RBTree::new()) })
    }

    fn owner(&self, id: *mut sys::ib_cm_id) -> Option<Arc<dyn IdOwner>> {
        self.owners.lock().get(&id.addr()).cloned()
    }

    /// Holds the table's lock during the call, so that the ID's release waits for it.
    fn timed_out(&self, id: *mut sys::ib_cm_id, message: TimedOut) {
        if let Some(owner) = self.owners.lock().get(&id.addr()) {
            owner.timed_out(message);
        }
    }
}

/// The `cm_handler` of every ID.
///
/// # Safety
///
/// Only the CM calls this. `event` is valid, and so is `id` unless the event reports a timeout.
unsafe extern "C" fn dispatch(id: *mut sys::ib_cm_id, event: *const sys::ib_cm_event) -> c_int {
    // SAFETY: By this function's requirements.
    let (ids, event) = (&*ID_TABLE, unsafe { &*event });
    let timed_out = match event.event {
        sys::IB_CM_REQ_ERROR => Some(TimedOut::Request),
        sys::IB_CM_REP_ERROR => Some(TimedOut::Reply),
        sys::IB_CM_DREQ_ERROR => Some(TimedOut::DisconnectRequest),
        _ => None,
    };
    if let Some(message) = timed_out {
        ids.timed_out(id, message);
        return 0;
    }

    // INVARIANT: The event is not a timeout.
    let valid_id = IdRef(id, core::marker::PhantomData);
    // SAFETY: The event's type says which member of the union is in use, and how much private data
    // it points to. A REJ's `ari` points into the message, whatever its length claims.
    let message = unsafe {
        match event.event {
            sys::IB_CM_REQ_RECEIVED => {
                let listener = ids.owner(event.param.req_rcvd.as_ref().listen_id);
                let taken = listener
                    .ok_or(ENODEV)
                    .and_then(|it| it.request(valid_id, event));
                return taken.map_or_else(Error::to_errno, |()| 0);
            }
            // We do not serve SIDR. The error makes the CM destroy the ID that it created for the request.
            sys::IB_CM_SIDR_REQ_RECEIVED => return EINVAL.to_errno(),
            sys::IB_CM_REP_RECEIVED => {
                Message::Reply(event.param.rep_rcvd.as_ref(), &*event.private_data.cast())
            }
            sys::IB_CM_RTU_RECEIVED | sys::IB_CM_USER_ESTABLISHED => Message::Established,
            sys::IB_CM_REJ_RECEIVED => {
                let reject = event.param.rej_rcvd.as_ref();
                let info = (reject.ari_length != 0).then(|| *reject.ari.cast::<u8>());
                Message::Reject(
                    RejectReason(reject.reason),
                    info,
                    &*event.private_data.cast(),
                )
            }
            sys::IB_CM_DREQ_RECEIVED => Message::DisconnectRequest,
            sys::IB_CM_DREP_RECEIVED => Message::DisconnectReply,
            _ => return 0,
        }
    };
    if let Some(owner) = ids.owner(id) {
        owner.message(valid_id, message);
    }
    0
}

/// The object that the scope owns.
///
/// # Invariants
///
/// `id` is null or valid. It changes only under the gate, or in the release.
#[pin_data]
pub(super) struct RawId {
    id: Atomic<*mut sys::ib_cm_id>,
    /// The path of the ID's messages. A listener has none.
    #[pin]
    path: Mutex<Option<Path>>,
    /// The owner that is in the table. It stays here until the release, even if the ID is destroyed first.
    #[pin]
    owner: Mutex<Option<Arc<dyn IdOwner>>>,
}

impl RawId {
    /// # Safety
    ///
    /// The caller is the scope's worker, without the gate, and has taken `id` out of `self`.
    unsafe fn destroy(&self, id: *mut sys::ib_cm_id) {
        let path = self.path.lock().take();
        if id.is_null() {
            return;
        }
        ID_TABLE.owners.lock().remove(&id.addr());
        // SAFETY: We own the ID, and its device stays registered while the scope's worker runs.
        // Destroying waits for the callbacks that found the owner in the table, and sends the REJ, DREQ
        // or DREP that the ID's state calls for.
        unsafe {
            if path.is_some_and(|path| path.check_cm_egress((*id).device).is_err()) {
                sys::cm_id_silence(id);
            }
            sys::ib_destroy_cm_id(id);
        }
    }
}

impl Object for RawId {
    unsafe fn release(&self, _revoked: bool) {
        // SAFETY: This is the scope's worker, and no handle can reach the ID any more.
        unsafe { self.destroy(self.id.xchg(ptr::null_mut(), Relaxed)) };
        let owner = self.owner.lock().take();
        drop(owner);
    }

    fn serve(&self) {
        let owner = self.owner.lock().clone();
        if let Some(owner) = owner {
            // INVARIANT: Only this worker destroys the ID, so it stays valid during the call.
            let id = self.id.load(Relaxed);
            owner.serve((!id.is_null()).then_some(IdRef(id, core::marker::PhantomData)));
        }
    }

    /// Destroys the ID if its path has failed, since nothing else stops the CM from retransmitting.
    fn port_event(&self, port: u32, _event: Event) {
        let path = self.path.lock().clone();
        let Some(path) = path.filter(|path| path.port().number() == port) else {
            return;
        };
        let owner = self.owner.lock().clone();
        let (Some(owner), Err(error)) = (owner, path.check()) else {
            return;
        };
        if owner.path_failed(error.cause()) {
            let take = |_gate| self.id.xchg(ptr::null_mut(), Relaxed);
            if let Ok(id) = path.port().device().enter().map(take) {
                // SAFETY: This is the scope's worker, and it has released the gate.
                unsafe { self.destroy(id) };
            }
        }
    }
}

/// A handle to a CM ID.
pub(super) struct Id(Handle<RawId>);

impl Id {
    /// Creates an ID to connect along `path` or, without a path, to listen.
    pub(super) fn new(device: &Device, path: Option<&Path>) -> CauseResult<Self> {
        Self::in_scope(device, path, |gate| {
            // SAFETY: The gate keeps the device, and `dispatch` uses no context.
            let id =
                unsafe { sys::ib_create_cm_id(gate.device(), Some(dispatch), ptr::null_mut()) };
            Ok(from_err_ptr(id)?)
        })
    }

    /// Takes over the ID that the CM created for a REQ.
    ///
    /// # Safety
    ///
    /// `child` is new and on the device of `path`. If this succeeds, the REQ's callback returns 0, so
    /// that the CM does not destroy `child`.
    pub(super) unsafe fn adopt(path: &Path, child: IdRef<'_>) -> CauseResult<Self> {
        Self::in_scope(path.port().device(), Some(path), |_| Ok(child.0))
    }

    fn in_scope(
        device: &Device,
        path: Option<&Path>,
        make: impl FnOnce(&Gate<'_>) -> CauseResult<*mut sys::ib_cm_id>,
    ) -> CauseResult<Self> {
        let raw = pin_init!(RawId {
            id: Atomic::new(ptr::null_mut()),
            path <- new_mutex!(path.cloned(), "rdma::cm::Id::path"),
            owner <- new_mutex!(None, "rdma::cm::Id::owner"),
        });
        let raw = Scope::adopt(device.scope(), raw)?;
        let gate = device.enter()?;
        raw.id.store(make(&gate)?, Relaxed);
        Ok(Self(raw))
    }

    pub(super) fn scope(&self) -> &Arc<Scope> {
        self.0.scope()
    }

    /// Makes the scope's worker call [`IdOwner::serve`].
    pub(super) fn notifier(&self) -> Notifier {
        self.0.notifier().clone()
    }

    /// Calls `call` under the gate, which together with `self` keeps the ID valid. Fails if the ID has
    /// been destroyed, or must not send along its path.
    pub(super) fn enter<T>(
        &self,
        call: impl FnOnce(&Gate<'_>, IdRef<'_>) -> CauseResult<T>,
    ) -> CauseResult<T> {
        let gate = self.scope().enter()?;
        let id = self.0.id.load(Relaxed);
        if id.is_null() {
            return Err(mismatch!(
                "the connection has ended because its path failed"
            ));
        }
        if let Some(path) = &*self.0.path.lock() {
            // SAFETY: The gate keeps the device, which is the path's.
            unsafe { path.check_cm_egress(gate.device()) }?;
        }
        call(&gate, IdRef(id, core::marker::PhantomData))
    }

    /// Passes the ID's events to `owner`, until the ID is released. Called once.
    pub(super) fn attach<E: IdOwner + 'static>(&self, owner: E) -> CauseResult {
        self.enter(|_, id| {
            // The code for `E` is in the calling module, which may not be the one that created the QP.
            self.0.set_code(code_of::<E>())?;
            let owner: Arc<dyn IdOwner> = Arc::new(owner, GFP_KERNEL)?;
            *self.0.owner.lock() = Some(owner.clone());
            let mut owners = ID_TABLE.owners.lock();
            owners.try_create_and_insert(id.0.addr(), owner, GFP_KERNEL)?;
            Ok(())
        })
    }
}

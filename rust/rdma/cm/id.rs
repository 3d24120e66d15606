// SPDX-License-Identifier: GPL-2.0

//! CM IDs, and how their events find an owner.
//!
//! The CM reports an unanswered message after it has let go of the ID, so that callback can run
//! during or after `ib_destroy_cm_id`. No callback therefore reads an ID's context: the ID's address
//! is only a key into a table.

use super::{REJ_PRIVATE_DATA, REP_PRIVATE_DATA};
use crate::{
    error::Outcome,
    library::library,
    scope::{Gate, Handle, Object, Scope},
    Cause, Device,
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

/// An ID that is valid for `'a`.
#[derive(Clone, Copy)]
pub(super) struct IdRef<'a>(*mut sys::ib_cm_id, core::marker::PhantomData<&'a ()>);

impl IdRef<'_> {
    pub(super) fn as_ptr(self) -> *mut sys::ib_cm_id {
        self.0
    }

    /// `info` is the additional reject information; `private_data` fits a REJ.
    pub(super) fn reject(
        self,
        reason: crate::RejectReason,
        info: &[u8],
        private_data: &[u8],
    ) -> Outcome {
        Cause::limit(
            "bytes of private data",
            private_data.len(),
            0..=REJ_PRIVATE_DATA,
        )?;
        // SAFETY: The ID is valid, and the CM checks the lengths and only reads the slices.
        answered(unsafe {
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

/// The status of an answer to the peer. The CM refuses one once the peer has moved on.
pub(super) fn answered(status: c_int) -> Outcome {
    to_result(status).map_err(|errno| match errno {
        EINVAL => Cause::Withdrawn,
        errno => errno.into(),
    })
}

/// A message from the peer, borrowed from the CM.
pub(super) enum Message<'a> {
    Reply(&'a sys::ib_cm_rep_event_param, &'a [u8; REP_PRIVATE_DATA]),
    /// The RTU, or data in its place.
    Established,
    /// The reason, the first byte of additional information, and private data.
    Reject(crate::RejectReason, Option<u8>, &'a [u8; REJ_PRIVATE_DATA]),
    DisconnectRequest,
    DisconnectReply,
}

/// Which message of ours got no answer.
#[derive(Clone, Copy)]
pub(super) enum Unanswered {
    Request,
    Reply,
    DisconnectRequest,
}

/// The owner of an ID.
pub(super) trait Events: Send + Sync {
    /// A REQ for a listener has made `child`. Unless this returns `Ok`, the CM destroys that.
    fn request(&self, _child: IdRef<'_>, _event: &sys::ib_cm_event) -> Result {
        Err(EINVAL)
    }

    /// It may sleep; calls for one ID do not overlap.
    fn message(&self, _id: IdRef<'_>, _message: Message<'_>) {}

    /// Called with the table locked, so it must not take the gate.
    fn unanswered(&self, _message: Unanswered) {}

    /// The ID is about to be destroyed.
    fn detach(&self) {}
}

#[pin_data]
pub(crate) struct IdTable {
    #[pin]
    owners: Mutex<RBTree<usize, Arc<dyn Events>>>,
}

impl IdTable {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { owners <- new_mutex!(RBTree::new()) })
    }

    fn owner(&self, id: *mut sys::ib_cm_id) -> Option<Arc<dyn Events>> {
        self.owners.lock().get(&id.addr()).cloned()
    }

    /// The lock is all that makes the ID's release wait for this.
    fn unanswered(&self, id: *mut sys::ib_cm_id, message: Unanswered) {
        if let Some(owner) = self.owners.lock().get(&id.addr()) {
            owner.unanswered(message);
        }
    }
}

/// # Safety
///
/// Only the CM calls this. `event` is valid, and so is `id` unless the event is an error.
unsafe extern "C" fn dispatch(id: *mut sys::ib_cm_id, event: *const sys::ib_cm_event) -> c_int {
    // SAFETY: By this function's requirements.
    let (ids, event) = (&library().ids, unsafe { &*event });
    let unanswered = match event.event {
        sys::IB_CM_REQ_ERROR => Some(Unanswered::Request),
        sys::IB_CM_REP_ERROR => Some(Unanswered::Reply),
        sys::IB_CM_DREQ_ERROR => Some(Unanswered::DisconnectRequest),
        _ => None,
    };
    if let Some(message) = unanswered {
        ids.unanswered(id, message);
        return 0;
    }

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
            // It made a child that nobody wants.
            sys::IB_CM_SIDR_REQ_RECEIVED => return EINVAL.to_errno(),
            sys::IB_CM_REP_RECEIVED => {
                Message::Reply(event.param.rep_rcvd.as_ref(), &*event.private_data.cast())
            }
            sys::IB_CM_RTU_RECEIVED | sys::IB_CM_USER_ESTABLISHED => Message::Established,
            sys::IB_CM_REJ_RECEIVED => {
                let reject = event.param.rej_rcvd.as_ref();
                let info = (reject.ari_length != 0).then(|| *reject.ari.cast::<u8>());
                Message::Reject(
                    crate::RejectReason(reject.reason),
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

/// Null until it is set under the gate.
pub(super) struct RawId(Atomic<*mut sys::ib_cm_id>);

impl Object for RawId {
    unsafe fn release(&self, _revoked: bool) {
        let id = self.0.load(Relaxed);
        if id.is_null() {
            return;
        }
        let owner = library().ids.owners.lock().remove(&id.addr());
        if let Some(owner) = &owner {
            owner.detach();
        }
        // SAFETY: We own it. This waits for the callbacks that found the owner in the table, and
        // sends the REJ or DREQ that its state calls for.
        unsafe { sys::ib_destroy_cm_id(id) };
    }
}

/// An ID, which belongs to a scope.
pub(super) struct Id(Handle<RawId>);

impl Id {
    pub(super) fn new(device: &Device) -> Outcome<Self> {
        Self::with(device, |gate| {
            // SAFETY: The gate keeps the device, and `dispatch` uses no context.
            let id =
                unsafe { sys::ib_create_cm_id(gate.device(), Some(dispatch), ptr::null_mut()) };
            Ok(from_err_ptr(id)?)
        })
    }

    /// # Safety
    ///
    /// `child` is new and on `device`. If this succeeds, its callback returns 0.
    pub(super) unsafe fn adopt(device: &Device, child: IdRef<'_>) -> Outcome<Self> {
        Self::with(device, |_| Ok(child.0))
    }

    fn with(
        device: &Device,
        make: impl FnOnce(&Gate<'_>) -> Outcome<*mut sys::ib_cm_id>,
    ) -> Outcome<Self> {
        let raw = Scope::adopt(device.scope(), RawId(Atomic::new(ptr::null_mut())))?;
        let gate = device.enter()?;
        raw.0.store(make(&gate)?, Relaxed);
        Ok(Self(raw))
    }

    pub(super) fn scope(&self) -> &Arc<Scope> {
        self.0.scope()
    }

    /// Calls `call` under the gate, which together with `self` keeps the ID.
    pub(super) fn enter<T>(
        &self,
        call: impl FnOnce(&Gate<'_>, IdRef<'_>) -> Outcome<T>,
    ) -> Outcome<T> {
        let gate = self.scope().enter()?;
        call(
            &gate,
            IdRef(self.0 .0.load(Relaxed), core::marker::PhantomData),
        )
    }

    /// Sends the ID's events to `owner` until it is released. Called once.
    pub(super) fn attach(&self, owner: Arc<dyn Events>) -> Outcome {
        self.enter(|_, id| {
            library()
                .ids
                .owners
                .lock()
                .try_create_and_insert(id.0.addr(), owner, GFP_KERNEL)?;
            Ok(())
        })
    }
}

/// Tells the CM what has happened to a queue pair. Not from a softirq: `ib_cm` takes a lock that
/// leaves interrupts on under the one that this takes.
///
/// A migration is never told: the CM would copy its alternate address, which a peer's LAP can replace,
/// without counting the GID reference in it, and later release that twice.
///
/// # Invariants
///
/// The ID is valid.
pub(crate) struct Notifier(*mut sys::ib_cm_id);

impl Notifier {
    /// # Safety
    ///
    /// The result is dropped by the time that the ID's owner returns from [`Events::detach`], which is
    /// called on the scope's worker.
    pub(super) unsafe fn new(id: IdRef<'_>) -> Self {
        // INVARIANT: The ID is destroyed only after that call.
        Self(id.0)
    }

    /// Data has arrived, which proves that the peer got our REP even if its RTU is lost. It leads to
    /// [`Message::Established`], unless the RTU has.
    pub(crate) fn established(self) {
        // SAFETY: The ID is valid, by the type invariant. If this fails, the RTU is still awaited.
        unsafe { sys::ib_cm_notify(self.0, sys::IB_EVENT_COMM_EST) };
    }
}

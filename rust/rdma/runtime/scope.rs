// SPDX-License-Identifier: GPL-2.0

//! Who owns what: one scope for each client and device holds every object made there. Each client
//! has one more, without a device, for its work items.
//!
//! An object is in one of these states:
//!
//! 1. *Owned*: it has a [`Handle`], and the scope is open. Its C object is valid for whoever holds
//!    both the handle and the [`Gate`].
//! 2. *Abandoned*: its last handle is gone, or the scope is revoked.
//! 3. *Released*: the scope's worker has destroyed its C object. Handles may still exist.
//!
//! An object that needs another holds a handle to it, and is younger. Revocation releases the
//! youngest first, so both ways of teardown respect that need. The exception is memory that is posted on
//! an older queue pair, so revocation leaves memory and protection domains until last. Work items wait
//! with them, since a run may be waiting for a connection.

use super::{check_may_sleep, may_wait, Cause, CauseResult, Event};
use core::{ops::Deref, ptr::NonNull};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        Arc, Mutex, MutexGuard,
    },
};
use rdma_support::worker::Waker;
use rdma_sys as sys;

/// Something that a scope owns. Its methods run on the scope's worker, without the gate.
pub(crate) trait Object: Send + Sync + 'static {
    /// Destroys the C object, if it was made, and drops every user-supplied value. `revoked` tells
    /// that its owner did not ask for this.
    ///
    /// # Safety
    ///
    /// Called once, on an abandoned object, while the device and all that the object needs exist.
    unsafe fn release(&self, revoked: bool);

    /// Runs user callbacks that may sleep. Called now and then while the object is owned.
    fn serve(&self) {}

    /// Called, while the object is owned, when a port of its device goes down or its GIDs change.
    fn port_event(&self, _port: u32, _event: Event) {}

    /// Called on an abandoned object: keeps it from starting user code elsewhere, and says whether none
    /// is running. If some is, the object wakes the worker when that is over.
    fn try_stop(&self) -> bool {
        true
    }

    /// Waits for the user code that [`Self::try_stop`] found. Not called on the scope's worker.
    fn wait_until_stopped(&self) {}

    /// Whether it is memory, a protection domain or a work item.
    fn outlasts_queue_pairs(&self) -> bool {
        false
    }
}

/// An address in the module that compiles the library's generic code for its type `T`.
#[inline(always)]
pub(crate) fn code_of<T>() -> usize {
    #[inline]
    fn marker<T>() -> usize {
        size_of::<T>()
    }
    marker::<T> as fn() -> usize as usize
}

#[pin_data]
struct Node<T: ?Sized> {
    handles: Atomic<usize>,
    /// An address in the module whose code the object calls, or 0. Changed under the scope's lock.
    code: Atomic<usize>,
    #[pin]
    object: T,
}

impl Node<dyn Object> {
    fn is_owned(&self) -> bool {
        self.handles.load(Acquire) != 0
    }
}

struct Contents {
    is_revoked: bool,
    /// Oldest first.
    objects: KVec<Arc<Node<dyn Object>>>,
    /// Every `code` of an object, present or past: a release may be under way.
    codes: KVec<usize>,
}

impl Contents {
    /// Fails if the scope is revoked.
    fn admit(&mut self, code: usize) -> CauseResult {
        if self.is_revoked {
            return Err(Cause::Revoked);
        }
        if !self.codes.contains(&code) {
            self.codes.push(code, GFP_KERNEL)?;
        }
        Ok(())
    }
}

/// `None` once revoked.
struct Guarded(Option<NonNull<sys::ib_device>>);

// SAFETY: An `ib_device` may be used from any thread.
unsafe impl Send for Guarded {}

/// # Invariants
///
/// While `gate` has a device, that is registered with the scope's client.
#[pin_data]
pub(crate) struct Scope {
    #[pin]
    gate: Mutex<Guarded>,
    /// Apart from the gate, so that callers who queue there to make objects cannot hold up the
    /// worker, which destroys them.
    #[pin]
    contents: Mutex<Contents>,
    /// Objects that asked for [`Object::serve`] are found by asking all of them.
    wants_service: Atomic<bool>,
    waker: Waker,
}

impl Scope {
    /// # Safety
    ///
    /// `device`, if there is one, stays registered until [`Scope::revoke`] has returned.
    pub(crate) unsafe fn new(
        device: Option<NonNull<sys::ib_device>>,
        waker: Waker,
    ) -> Result<Arc<Self>> {
        let contents = Contents {
            is_revoked: false,
            objects: KVec::new(),
            codes: KVec::new(),
        };
        // INVARIANT: By this function's requirement.
        let scope = pin_init!(Self {
            gate <- new_mutex!(Guarded(device), "rdma::Scope::gate"),
            contents <- new_mutex!(contents, "rdma::Scope::contents"),
            wants_service: Atomic::new(false),
            waker,
        });
        Arc::pin_init(scope, GFP_KERNEL)
    }

    /// Holds off revocation, and serialises the control path. No user code sleeps under the gate.
    pub(crate) fn enter(&self) -> CauseResult<Gate<'_>> {
        check_may_sleep()?;
        let guard = self.gate.lock();
        Ok(Gate {
            device: guard.0.ok_or(Cause::Revoked)?,
            _guard: guard,
        })
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.contents.lock().is_revoked
    }

    /// Takes in an object whose C part is yet to be made, so that no later failure can leak that.
    pub(crate) fn adopt<T: Object>(
        this: &Arc<Self>,
        object: impl PinInit<T>,
    ) -> CauseResult<Handle<T>> {
        Self::adopt_calling(this, object, 0)
    }

    /// The same, for an object that calls into the module at `code`, from [`code_of`].
    pub(crate) fn adopt_calling<T: Object>(
        this: &Arc<Self>,
        object: impl PinInit<T>,
        code: usize,
    ) -> CauseResult<Handle<T>> {
        check_may_sleep()?;
        let node =
            pin_init!(Node { handles: Atomic::new(1), code: Atomic::new(code), object <- object });
        let node = Arc::pin_init(node, GFP_KERNEL)?;
        let mut contents = this.contents.lock();
        contents.admit(code)?;
        contents.objects.push(node.clone(), GFP_KERNEL)?;
        Ok(Handle {
            node,
            scope: this.clone(),
        })
    }

    /// Whether an object has called code for which `is_going` holds, since this was last asked.
    pub(crate) fn take_callers(&self, is_going: impl Fn(usize) -> bool) -> bool {
        let codes = &mut self.contents.lock().codes;
        let before = codes.len();
        codes.retain(|code| !is_going(*code));
        codes.len() != before
    }

    /// Waits until every such object that has been abandoned is released. Says whether an owned one is left.
    pub(crate) fn outwait_callers(&self, is_going: impl Fn(usize) -> bool) -> bool {
        let find = |is_owned| {
            let is_wanted = |node: &&Arc<Node<dyn Object>>| {
                is_going(node.code.load(Relaxed)) && node.is_owned() == is_owned
            };
            self.contents.lock().objects.iter().find(is_wanted).cloned()
        };
        loop {
            self.flush();
            if let Some(node) = find(false) {
                node.object.wait_until_stopped();
            } else if find(true).is_some() {
                return true;
            } else if find(false).is_none() {
                // The worker takes an object off the list before it releases it.
                self.flush();
                return false;
            }
        }
    }

    /// Has the worker release what is abandoned. It works in any context.
    pub(crate) fn wake(&self) {
        self.waker.wake();
    }

    /// Has [`Object::serve`] called soon. It works in any context.
    pub(crate) fn request_service(&self) {
        self.wants_service.store(true, Release);
        self.waker.wake();
    }

    /// Releases abandoned objects and serves the others.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn run_pending(&self) {
        while let Some(node) = self.take_youngest(|node| !node.is_owned() && node.object.try_stop())
        {
            // SAFETY: It has no handle and has just left the list. What it needs, it has handles to,
            // and only this worker revokes.
            unsafe { node.object.release(false) };
        }
        if self.wants_service.xchg(false, Full) {
            // SAFETY: By this function's requirement.
            unsafe { self.visit(|object| object.serve()) };
        }
    }

    /// Calls `call` for each owned object.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn visit(&self, call: impl Fn(&dyn Object)) {
        // Only this worker removes objects, so the indices hold.
        for node in (0..).map_while(|index| self.contents.lock().objects.get(index).cloned()) {
            if node.is_owned() {
                call(&node.object);
            }
        }
    }

    /// Closes the gate for good and releases everything.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn revoke(&self) {
        self.gate.lock().0 = None;
        self.contents.lock().is_revoked = true;
        let is_early = |node: &Node<dyn Object>| !node.object.outlasts_queue_pairs();
        while let Some(node) =
            (self.take_youngest(is_early)).or_else(|| self.take_youngest(|_| true))
        {
            // SAFETY: The gate is closed and it has just left the list. What it needs is older or
            // goes last, and the device stays until this returns.
            unsafe { node.object.release(node.is_owned()) };
        }
        self.contents.lock().objects = KVec::new();
    }

    fn take_youngest(
        &self,
        wanted: impl Fn(&Node<dyn Object>) -> bool,
    ) -> Option<Arc<Node<dyn Object>>> {
        let objects = &mut self.contents.lock().objects;
        let index = objects.iter().rposition(|node| wanted(node))?;
        objects.remove(index).ok()
    }

    /// Has the worker do what is due, and waits for that.
    pub(crate) fn flush(&self) {
        self.waker.wake_and_wait();
    }

    /// Drops `handle`, and waits for the teardown unless that would deadlock.
    pub(crate) fn close<T>(this: Arc<Self>, handle: T) {
        drop(handle);
        if may_wait() {
            this.flush();
        }
    }
}

/// Proof that the scope is open.
pub(crate) struct Gate<'a> {
    device: NonNull<sys::ib_device>,
    _guard: MutexGuard<'a, Guarded>,
}

impl Gate<'_> {
    /// The device, which stays registered while `self` lives.
    pub(crate) fn device(&self) -> *mut sys::ib_device {
        self.device.as_ptr()
    }
}

/// Keeps an object owned.
pub(crate) struct Handle<T> {
    node: Arc<Node<T>>,
    scope: Arc<Scope>,
}

impl<T> Handle<T> {
    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    /// Records that an object which was adopted without a `code` will call the module at that address.
    pub(crate) fn set_code(&self, code: usize) -> CauseResult {
        let mut contents = self.scope.contents.lock();
        contents.admit(code)?;
        self.node.code.store(code, Relaxed);
        Ok(())
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.node.object
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        self.node.handles.add(1, Relaxed);
        Self {
            node: self.node.clone(),
            scope: self.scope.clone(),
        }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.node.handles.fetch_sub(1, Full) == 1 {
            self.scope.wake();
        }
    }
}

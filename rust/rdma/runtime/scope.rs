// SPDX-License-Identifier: GPL-2.0

//! Scopes, which own every object that the library makes.
//!
//! There is one scope for each pair of a client and a device. Each client has one more, without a
//! device, for its work items. A scope has one worker, which destroys its objects.
//!
//! An object is in one of these states:
//!
//! 1. *Owned*: it has a [`Handle`], and the scope is open. Its C object is valid for a caller that
//!    holds both the handle and the [`Gate`].
//! 2. *Abandoned*: its last handle has been dropped, or the scope has been revoked.
//! 3. *Released*: the worker has destroyed its C object. Handles may still exist.
//!
//! An object that depends on another holds a handle to it, so the other is not abandoned first.
//! Revocation ignores handles and releases the newest object first, which keeps the same order. There
//! are two exceptions, for which see [`Object::outlasts_queue_pairs`].

use super::{check_may_sleep, may_wait, Cause, CauseResult};
use core::ptr::NonNull;
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex, MutexGuard,
    },
};
use rdma_support::worker::Waker;
use rdma_sys as sys;

mod object;
mod pending;

use object::Node;
pub(crate) use object::{code_of, Handle, Object};
pub(crate) use pending::Notifier;
use pending::Pending;

struct Contents {
    is_revoked: bool,
    /// By serial number, so oldest first.
    objects: RBTree<u64, Arc<Node<dyn Object>>>,
    /// The `code` of every object. It stays after the object has left `objects`, because the release
    /// may still be running that code.
    codes: KVec<usize>,
}

impl Contents {
    /// Records that an object calls `code`. Fails if the scope has been revoked.
    fn add_code(&mut self, code: usize) -> CauseResult {
        if self.is_revoked {
            return Err(Cause::Revoked);
        }
        if !self.codes.contains(&code) {
            self.codes.push(code, GFP_KERNEL)?;
        }
        Ok(())
    }
}

/// The scope's device, or `None` after revocation.
struct DevicePtr(Option<NonNull<sys::ib_device>>);

// SAFETY: An `ib_device` may be used from any thread.
unsafe impl Send for DevicePtr {}

/// # Invariants
///
/// While `gate` holds a device, that device is registered with the scope's client.
#[pin_data]
pub(crate) struct Scope {
    #[pin]
    gate: Mutex<DevicePtr>,
    /// Has its own lock, so that the worker can destroy objects while callers queue at the gate to
    /// make new ones.
    #[pin]
    contents: Mutex<Contents>,
    #[pin]
    pending: Pending,
    next_serial: Atomic<u64>,
    /// A copy of the one in `contents`, whose lock can be held while memory is reclaimed.
    is_revoked: Atomic<bool>,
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
            objects: RBTree::new(),
            codes: KVec::new(),
        };
        // INVARIANT: By this function's requirement.
        let scope = pin_init!(Self {
            gate <- new_mutex!(DevicePtr(device), "rdma::Scope::gate"),
            contents <- new_mutex!(contents, "rdma::Scope::contents"),
            pending <- Pending::new(),
            next_serial: Atomic::new(0),
            is_revoked: Atomic::new(false),
            waker,
        });
        Arc::pin_init(scope, GFP_KERNEL)
    }

    /// Locks the gate, which delays revocation and serialises control calls. User code that may
    /// sleep is never called with the gate locked.
    pub(crate) fn enter(&self) -> CauseResult<Gate<'_>> {
        check_may_sleep()?;
        let guard = self.gate.lock();
        Ok(Gate {
            device: guard.0.ok_or(Cause::Revoked)?,
            _guard: guard,
        })
    }

    #[inline]
    pub(crate) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }

    /// Adds `object` to the scope. Do this before making its C object, so that no later failure can
    /// leak the C object.
    pub(crate) fn adopt<T: Object>(
        this: &Arc<Self>,
        object: impl PinInit<T>,
    ) -> CauseResult<Handle<T>> {
        Self::adopt_calling(this, object, 0)
    }

    /// As [`Self::adopt`], for an object that calls into the module at `code`, from [`code_of`].
    pub(crate) fn adopt_calling<T: Object>(
        this: &Arc<Self>,
        object: impl PinInit<T>,
        code: usize,
    ) -> CauseResult<Handle<T>> {
        Self::adopt_with(this, code, |_| Ok(object))
    }

    /// As [`Self::adopt_calling`], for an object that keeps its own [`Notifier`].
    pub(crate) fn adopt_with<T: Object, I: PinInit<T>>(
        this: &Arc<Self>,
        code: usize,
        make: impl FnOnce(Notifier) -> CauseResult<I>,
    ) -> CauseResult<Handle<T>> {
        check_may_sleep()?;
        let serial = this.next_serial.fetch_add(1, Relaxed);
        let notifier = Notifier::new(this.clone(), serial)?;
        let handle = Handle::new(make(notifier.clone())?, code, notifier)?;
        this.insert(serial, handle.node())?;
        Ok(handle)
    }

    fn insert(&self, serial: u64, node: Arc<Node<dyn Object>>) -> CauseResult {
        let code = node.code();
        let entry = RBTreeNode::new(serial, node, GFP_KERNEL)?;
        let mut contents = self.contents.lock();
        contents.add_code(code)?;
        contents.objects.insert(entry);
        Ok(())
    }

    /// Forgets every recorded address for which `in_module` holds. Returns whether there was any.
    pub(crate) fn forget_code(&self, in_module: impl Fn(usize) -> bool) -> bool {
        let codes = &mut self.contents.lock().codes;
        let before = codes.len();
        codes.retain(|code| !in_module(*code));
        codes.len() != before
    }

    /// Waits for the release of every abandoned object that calls code for which `in_module` holds.
    /// Returns whether an owned object still calls such code.
    pub(crate) fn flush_module(&self, in_module: impl Fn(usize) -> bool) -> bool {
        let find = |is_owned| {
            let contents = self.contents.lock();
            let mut nodes = contents.objects.values();
            nodes
                .find(|node| in_module(node.code()) && node.is_owned() == is_owned)
                .cloned()
        };
        loop {
            self.flush();
            if let Some(node) = find(false) {
                node.object.wait_until_stopped();
            } else if find(true).is_some() {
                return true;
            } else if find(false).is_none() {
                // The worker removes an object from the tree before it releases it.
                self.flush();
                return false;
            }
        }
    }

    /// Releases the objects that have been abandoned, and then serves those that were notified. It
    /// does not look at any other object.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn run_pending(&self) {
        // A release drops handles, and so can add to this queue. Emptying it in one run is what lets
        // `close` wait for all that the closed object held.
        while let Some(serial) = self.pending.next_abandoned() {
            let node = self.get(serial);
            if let Some(node) = node.filter(|node| !node.is_owned() && node.object.try_stop()) {
                self.contents.lock().objects.remove(&serial);
                // SAFETY: It has no handle, and has just left the tree, so this is its only release.
                // It holds handles to what it depends on, and only this worker revokes.
                unsafe { node.object.release(false) };
            }
        }
        // What is notified from here on waits for the next run, so that a busy object cannot keep
        // the worker from a device's removal.
        for serial in self.pending.take_notified() {
            if let Some(node) = self.get(serial).filter(|node| node.is_owned()) {
                node.object.serve();
            }
        }
    }

    fn get(&self, serial: u64) -> Option<Arc<Node<dyn Object>>> {
        self.contents.lock().objects.get(&serial).cloned()
    }

    /// Calls `call` for each owned object, oldest first.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn visit(&self, call: impl Fn(&dyn Object)) {
        let first_from = |serial: u64| {
            let contents = self.contents.lock();
            let cursor = contents.objects.cursor_lower_bound(&serial)?;
            let (serial, node) = cursor.current();
            Some((*serial, node.clone()))
        };
        let mut next = 0;
        while let Some((serial, node)) = first_from(next) {
            next = serial + 1;
            if node.is_owned() {
                call(&node.object);
            }
        }
    }

    /// Makes [`Self::enter`] fail from now on, and releases every object.
    ///
    /// # Safety
    ///
    /// Only the scope's worker calls this.
    pub(crate) unsafe fn revoke(&self) {
        self.gate.lock().0 = None;
        self.is_revoked.store(true, Relaxed);
        self.pending.close();
        let mut objects = {
            let mut contents = self.contents.lock();
            contents.is_revoked = true;
            core::mem::take(&mut contents.objects)
        };
        for goes_last in [false, true] {
            let mut newest = objects.cursor_back_mut();
            while let Some(cursor) = newest {
                let (_, node) = cursor.current();
                if node.object.outlasts_queue_pairs() == goes_last {
                    // SAFETY: The gate is closed. The object has left the scope, and only one of the
                    // two passes selects it. What it depends on is older or goes last, and the device
                    // stays until this function returns.
                    unsafe { node.object.release(node.is_owned()) };
                }
                newest = cursor.move_prev();
            }
        }
    }

    /// Wakes the worker, and waits until it has done all that is pending.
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

/// Proof that the scope is open, and that the caller holds its gate.
pub(crate) struct Gate<'a> {
    device: NonNull<sys::ib_device>,
    _guard: MutexGuard<'a, DevicePtr>,
}

impl Gate<'_> {
    /// The device, which stays registered while `self` lives.
    pub(crate) fn device(&self) -> *mut sys::ib_device {
        self.device.as_ptr()
    }
}

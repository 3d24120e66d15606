// SPDX-License-Identifier: GPL-2.0

//! What a scope owns, and the handles that keep it.

use super::{Notifier, Scope};
use crate::runtime::{CauseResult, Event};
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc,
    },
};

/// Something that a scope owns. Its methods run on the scope's worker, without the gate.
pub(crate) trait Object: Send + Sync + 'static {
    /// Destroys the C object, if it was made, and drops every value that the user supplied.
    /// `revoked` is set if the object still has a handle, so that its user did not ask for this.
    ///
    /// # Safety
    ///
    /// Called once, on an abandoned object, while the device and all that the object depends on exist.
    unsafe fn release(&self, revoked: bool);

    /// Does work that may sleep, such as user callbacks. Called after [`Notifier::notify`], if the
    /// object is still owned.
    fn serve(&self) {}

    /// Called, while the object is owned, when a port of its device goes down or its GIDs change.
    fn port_event(&self, _port: u32, _event: Event) {}

    /// Called on an abandoned object that runs user code on another thread. Keeps that code from
    /// starting again, and returns whether it is idle. If it is not, the object must call
    /// [`Notifier::request_release`] when the code returns.
    fn try_stop(&self) -> bool {
        true
    }

    /// Waits for the user code that made [`Self::try_stop`] fail. Not called on the scope's worker.
    fn wait_until_stopped(&self) {}

    /// Whether revocation must release this object after all queue pairs, whatever their age.
    ///
    /// Memory can be posted on an older queue pair, so memory and protection domains go last. So do
    /// work items, because a running one may be waiting for a connection to end.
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

/// An object, with what its scope and its handles share about it.
#[pin_data]
pub(super) struct Node<T: ?Sized> {
    handles: Atomic<usize>,
    /// An address in the module whose code the object calls, or 0. Changed under the scope's
    /// `contents` lock.
    code: Atomic<usize>,
    #[pin]
    pub(super) object: T,
}

impl Node<dyn Object> {
    pub(super) fn is_owned(&self) -> bool {
        self.handles.load(Acquire) != 0
    }

    pub(super) fn code(&self) -> usize {
        self.code.load(Relaxed)
    }
}

/// A counted reference that keeps an object owned. It can be dropped in any context.
pub(crate) struct Handle<T> {
    node: Arc<Node<T>>,
    notifier: Notifier,
}

impl<T: Object> Handle<T> {
    pub(super) fn new(object: impl PinInit<T>, code: usize, notifier: Notifier) -> Result<Self> {
        let node =
            pin_init!(Node { handles: Atomic::new(1), code: Atomic::new(code), object <- object });
        Ok(Self {
            node: Arc::pin_init(node, GFP_KERNEL)?,
            notifier,
        })
    }

    pub(super) fn node(&self) -> Arc<Node<dyn Object>> {
        self.node.clone()
    }
}

impl<T> Handle<T> {
    pub(crate) fn scope(&self) -> &Arc<Scope> {
        self.notifier.scope()
    }

    pub(crate) fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    /// Records that an object which was adopted without a `code` will call the module at that address.
    pub(crate) fn set_code(&self, code: usize) -> CauseResult {
        let mut contents = self.scope().contents.lock();
        contents.add_code(code)?;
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
            notifier: self.notifier.clone(),
        }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.node.handles.fetch_sub(1, Full) == 1 {
            self.notifier.request_release();
        }
    }
}

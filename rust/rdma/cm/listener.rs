// SPDX-License-Identifier: GPL-2.0

//! Listening for REQs.

use super::{
    id::{Id, IdOwner, IdRef},
    Request, ServiceId,
};
use crate::{
    device::Device,
    runtime::{
        self, check_may_sleep, code_of, Cause, CauseResult, During, Error, Handle, Object, Qpn,
        Scope,
    },
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma_support::new_shared;
use rdma_sys as sys;

/// While this many requests wait for the handler, further REQs are ignored. Their senders retransmit.
const BACKLOG: usize = 256;

/// Handles connection requests, and the end of each connection that it accepted.
pub trait ListenHandler: Send + 'static {
    /// A peer wants to connect. The call may sleep, but that delays this device's other callbacks.
    fn request(&mut self, request: Request);

    /// The accepted connection with this [`super::Connection::number`] is out of service, and its
    /// own handler has been given the same `reason`. Drop the connection to free its queue pair.
    ///
    /// This is called once for each connection, unless the connection or the listener is dropped first
    /// or the device is removed. The call may sleep.
    fn ended(&mut self, _number: Qpn, _reason: Error) {}
}

/// A listener's handler. Accepted connections share it, without keeping the listener open.
#[pin_data]
pub(super) struct SharedHandler {
    #[pin]
    handler: Mutex<Option<KBox<dyn ListenHandler>>>,
}

impl SharedHandler {
    /// Calls `call` with the handler, unless the listener has been released. Only the scope's worker
    /// calls this.
    pub(super) fn call(&self, call: impl FnOnce(&mut dyn ListenHandler)) {
        // The handler is taken out, so that it runs under none of the library's locks.
        let handler = self.handler.lock().take();
        if let Some(mut handler) = handler {
            call(&mut *handler);
            *self.handler.lock() = Some(handler);
        }
    }
}

/// Carries requests from the CM's workqueue to the scope's worker, where the handler runs. In the
/// CM's callback, destroying an ID would deadlock, because it waits for that callback.
#[pin_data]
struct Backlog {
    #[pin]
    requests: Mutex<KVec<Request>>,
    shared: Arc<SharedHandler>,
}

impl Object for Backlog {
    unsafe fn release(&self, _revoked: bool) {
        let requests = core::mem::take(&mut *self.requests.lock());
        let handler = self.shared.handler.lock().take();
        drop((requests, handler));
    }

    fn serve(&self) {
        let requests = core::mem::take(&mut *self.requests.lock());
        for request in requests {
            self.shared.call(|handler| handler.request(request));
        }
    }
}

/// The owner of a listener's CM ID.
struct ListenerEvents {
    device: Device,
    backlog: Handle<Backlog>,
}

impl IdOwner for ListenerEvents {
    fn request(&self, child: IdRef<'_>, event: &sys::ib_cm_event) -> Result {
        // After `ENOMEM`, the CM destroys `child` without sending a REJ.
        if self.backlog.requests.lock().len() >= BACKLOG {
            return Err(ENOMEM);
        }
        let listener = self.backlog.shared.clone();
        // SAFETY: `event` is a REQ on this device. If the call succeeds, we return `Ok`.
        let request = unsafe { Request::receive(&self.device, child, event, listener) }?;
        // A failure drops the request, which rejects it.
        let _ = self.backlog.requests.lock().push(request, GFP_KERNEL);
        self.backlog.notifier().notify();
        Ok(())
    }
}

/// Listens on one service, on all ports of one device. Accepted connections outlive the listener.
pub struct Listener(Id);

impl Listener {
    /// Starts to listen. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::ServiceInUse`] if `service` already has a listener on this device.
    /// - [`Cause::Errno`] if memory runs out or the CM refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "ib_cm_listen")]
    pub fn new(
        device: &Device,
        service: ServiceId,
        handler: impl ListenHandler,
    ) -> runtime::Result<Self> {
        Self::listen(device, service, handler).during(phrase!("listening"))
    }

    fn listen<H: ListenHandler>(
        device: &Device,
        service: ServiceId,
        handler: H,
    ) -> CauseResult<Self> {
        check_may_sleep()?;
        let handler: KBox<dyn ListenHandler> = KBox::new(handler, GFP_KERNEL)?;
        let shared = pin_init!(SharedHandler {
            handler <- new_shared!(Mutex(Some(handler)), "rdma::Listener::handler"),
        });
        let shared = Arc::pin_init(shared, GFP_KERNEL)?;
        let backlog = pin_init!(Backlog {
            requests <- new_shared!(Mutex(KVec::new()), "rdma::Listener::requests"),
            shared,
        });
        let events = ListenerEvents {
            device: device.clone(),
            backlog: Scope::adopt_calling(device.scope(), backlog, code_of::<H>())?,
        };
        let id = Id::new(device, None)?;
        id.attach(events)?;
        id.enter(|_, id| {
            // SAFETY: The ID is valid and idle.
            match to_result(unsafe { sys::ib_cm_listen(id.as_ptr(), service.get().to_be()) }) {
                Err(EBUSY) => Err(Cause::ServiceInUse(service)),
                listening => Ok(listening?),
            }
        })?;
        Ok(Self(id))
    }

    /// Drops the listener, and waits until the service is free and the handler has been dropped.
    pub fn close(self) {
        Scope::close(self.0.scope().clone(), self);
    }
}

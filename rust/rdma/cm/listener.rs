// SPDX-License-Identifier: GPL-2.0

//! Listening for REQs.

use super::{
    id::{Events, Id, IdRef},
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

/// REQs beyond this many undelivered ones are ignored; their senders try again.
const BACKLOG: usize = 256;

/// Hears of requests, and of the end of each connection that came of one.
pub trait ListenHandler: Send + 'static {
    /// A peer wants to connect. The call may sleep, but holds up this device's other callbacks.
    fn request(&mut self, request: Request);

    /// The accepted connection with this [`super::Connection::number`] is out of service, and its
    /// handler has been told the same `reason`. Drop it to free its queue pair. This is called once
    /// for each, unless the connection or the listener was dropped first, or the device goes. It may
    /// sleep.
    fn ended(&mut self, _number: Qpn, _reason: Error) {}
}

/// A listener's handler, which its connections reach without keeping the listener.
#[pin_data]
pub(super) struct SharedHandler {
    #[pin]
    handler: Mutex<Option<KBox<dyn ListenHandler>>>,
}

impl SharedHandler {
    /// Only the scope's worker calls this. After the listener's release it does nothing.
    pub(super) fn call(&self, call: impl FnOnce(&mut dyn ListenHandler)) {
        // Taken out, so that no lock of ours is held in the call.
        let handler = self.handler.lock().take();
        if let Some(mut handler) = handler {
            call(&mut *handler);
            *self.handler.lock() = Some(handler);
        }
    }
}

/// Carries requests from the CM's workqueue to the scope's worker, where the handler can destroy IDs
/// without waiting for itself.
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

struct Receiver {
    device: Device,
    backlog: Handle<Backlog>,
}

impl Events for Receiver {
    fn request(&self, child: IdRef<'_>, event: &sys::ib_cm_event) -> Result {
        // With `ENOMEM` the CM stays silent.
        if self.backlog.requests.lock().len() >= BACKLOG {
            return Err(ENOMEM);
        }
        let listener = self.backlog.shared.clone();
        // SAFETY: We are called for a REQ on this device, and return `Ok` from here on.
        let request = unsafe { Request::receive(&self.device, child, event, listener) }?;
        // A failure drops the request, which rejects it.
        let _ = self.backlog.requests.lock().push(request, GFP_KERNEL);
        self.backlog.scope().request_service();
        Ok(())
    }
}

/// Listens on one service, on all ports of one device. The connections that it gave outlive it.
pub struct Listener(Id);

impl Listener {
    /// Starts to listen. It sleeps.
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
        let receiver = Receiver {
            device: device.clone(),
            backlog: Scope::adopt_calling(device.scope(), backlog, code_of::<H>())?,
        };
        let id = Id::new(device, None)?;
        id.attach(receiver)?;
        id.enter(|_, id| {
            // SAFETY: The ID is valid and idle.
            match to_result(unsafe { sys::ib_cm_listen(id.as_ptr(), service.get().to_be()) }) {
                Err(EBUSY) => Err(Cause::ServiceInUse(service)),
                listening => Ok(listening?),
            }
        })?;
        Ok(Self(id))
    }

    /// Drops it, and waits until the service is free and the handler has been dropped.
    pub fn close(self) {
        Scope::close(self.0.scope().clone(), self);
    }
}

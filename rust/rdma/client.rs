// SPDX-License-Identifier: GPL-2.0

//! Clients: how a module learns of RDMA devices.

use crate::{
    device::{Device, Port},
    runtime::{
        self, may_wait,
        work::{self, Work},
        Cause, During, Event, Phrase, Scope,
    },
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Release},
        Arc,
    },
};

mod binding;
mod reaper;
mod registration;

pub(crate) use binding::{BoundDevice, DEVICES};
pub(crate) use reaper::Reaper;
use registration::Registration;
pub(crate) use registration::{Clients, CLIENTS};

/// The callbacks of a [`Client`]. They may sleep. The calls for one device come one at a time, in order.
pub trait ClientHandler: Send + Sync + 'static {
    /// A device has appeared in the initial network namespace. For devices that exist already, this is
    /// called before [`Client::register`] returns.
    fn added(&self, device: Device);

    /// The device is being removed. Its handles work until this returns. The library then destroys
    /// every object on the device, so the handler need not.
    fn removed(&self, _device: &Device) {}

    /// The device or one of its ports has raised an event. Repeated events can be merged and events can
    /// be lost, so query the port's state instead of tracking it from these calls.
    fn event(&self, _device: &Device, _port: Option<&Port>, _event: Event) {}
}

/// A registered `ib_client`. Dropping it unregisters it, which calls [`ClientHandler::removed`] for
/// every device.
#[doc(alias = "ib_client")]
pub struct Client {
    abandoned: Arc<Atomic<bool>>,
    scope: Arc<Scope>,
}

impl Client {
    /// Registers `handler` under `name`, on behalf of `module`. It sleeps.
    ///
    /// The registration ends when `module` unloads, or the module that makes this call does, even if
    /// the client has been leaked or handed to another module.
    ///
    /// # Errors
    ///
    /// - [`Cause::AtomicContext`] if the caller must not sleep, or is one of the library's callbacks.
    /// - [`Cause::Mismatch`] if a client with a handler of the same type is registered.
    /// - [`Cause::Errno`] if memory runs out, or `ib_core` refuses the client.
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
        let registration = Registration::new(module, name, handler).during(STEP)?;
        // An earlier client of this type may have been dropped and not yet unregistered.
        CLIENTS.reaper.wake_and_wait();
        CLIENTS.insert(registration.clone()).during(STEP)?;
        // If registering fails, dropping this takes the registration off the list again.
        let client = Self {
            abandoned: registration.abandoned.clone(),
            scope: registration.scope.clone(),
        };
        // SAFETY: It is new, and has just been put on the list.
        unsafe { registration.register() }.during(STEP)?;
        Ok(client)
    }

    /// Unregisters, and waits until every callback has returned and every object is destroyed. In a
    /// callback or in atomic context it does not wait.
    #[doc(alias = "ib_unregister_client")]
    pub fn close(self) {
        drop(self);
        if may_wait() {
            CLIENTS.reaper.wake_and_wait();
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.abandoned.store(true, Release);
        CLIENTS.reaper.wake();
    }
}

impl Work {
    /// As [`Work::new`], for a work item that outlives devices and ends with `client`.
    ///
    /// # Errors
    ///
    /// As for [`Work::new`]; [`Cause::Revoked`] means that the client has been unregistered.
    pub fn for_client(client: &Client, handler: impl work::Handler) -> runtime::Result<Self> {
        Self::in_scope(&client.scope, handler)
    }
}

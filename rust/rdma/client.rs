// SPDX-License-Identifier: GPL-2.0

//! Clients: how a module learns of RDMA devices.

use crate::{
    cma,
    device::{Device, DeviceSet, Port},
    runtime::{
        self, may_wait,
        work::{self, Work},
        Cause, During, Event, Phrase, Scope,
    },
};
use core::net::SocketAddr;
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
    fn added(&self, _device: Device) {}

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
    devices: DeviceSet,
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
            devices: registration.devices.clone(),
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

impl cma::Listener {
    /// Starts to listen on `address`, which is one of this node's or the unspecified one, for all of
    /// its family. A link-local IPv6 address needs its scope. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::NotAnRdmaAddress`] if no interface of an RDMA device has the address.
    /// - [`Cause::AddressInUse`] if it has a listener on that port.
    /// - [`Cause::Mismatch`] if it is a loopback address or lacks its scope, or if the port is 0.
    /// - [`Cause::Errno`] if memory runs out or `rdma_cm` refuses.
    /// - [`Cause::Revoked`] if the client has been unregistered.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    // Inlined, so that `Caller::here` is compiled into the caller.
    #[inline(always)]
    #[doc(alias = "rdma_bind_addr", alias = "rdma_listen")]
    pub fn new(
        client: &Client,
        address: SocketAddr,
        handler: impl cma::ListenHandler,
    ) -> runtime::Result<Self> {
        Self::in_scope(
            &client.scope,
            &client.devices,
            cma::Caller::here(),
            address,
            handler,
        )
    }
}

impl cma::Route {
    /// Finds the device, the port and the path that lead to `peer`. With a `source`, the connection will
    /// come from that address of ours. It sleeps, for up to about ten seconds.
    ///
    /// # Errors
    ///
    /// - [`Cause::NoPath`] if there is no IP route or, on InfiniBand, no path record.
    /// - [`Cause::NoNeighbour`] if nobody answers at the address.
    /// - [`Cause::NoRdmaRoute`] if the route's interface has no RDMA device.
    /// - [`Cause::NotAnRdmaAddress`] if no interface of an RDMA device has `source`.
    /// - [`Cause::Mismatch`] if one address is IPv4 and the other IPv6, or a link-local one lacks its scope.
    /// - [`Cause::Errno`] if memory runs out, `rdma_cm` refuses, or a signal arrives (`EINTR`).
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[inline(always)]
    #[doc(alias = "rdma_resolve_addr", alias = "rdma_resolve_route")]
    pub fn resolve(
        client: &Client,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> runtime::Result<Self> {
        Self::among(&client.devices, cma::Caller::here(), source, peer)
    }
}

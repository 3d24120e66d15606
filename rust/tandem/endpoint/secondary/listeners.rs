// SPDX-License-Identifier: GPL-2.0

//! A secondary's CM listeners, one for each device, and the queue of their requests.

use crate::{
    config::Settings,
    connection::context::Context,
    fabric::{self, fault::Fault, Fabric},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{
    cm::{ListenHandler, Listener, Request, ServiceId},
    Device,
};
use rdma_support::worker::Waker;
use tandem_protocol::policy::admission;

/// The requests that wait for a secondary's worker.
#[derive(Clone)]
pub(crate) struct RequestQueue {
    requests: Arc<Mutex<KVec<Request>>>,
    waker: Waker,
}

impl ListenHandler for RequestQueue {
    fn request(&mut self, request: Request) {
        self.push(request);
    }
}

impl RequestQueue {
    pub(crate) fn new(waker: Waker) -> Result<Self> {
        let requests = Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        Ok(Self { requests, waker })
    }

    /// Removes the oldest request.
    pub(super) fn pop(&self) -> Option<Request> {
        self.requests.lock().remove(0).ok()
    }

    pub(crate) fn push(&self, request: Request) {
        let mut requests = self.requests.lock();
        // A request that is not queued is dropped, which rejects it.
        if admission::may_queue(requests.len()) && requests.push(request, GFP_KERNEL).is_ok() {
            self.waker.wake();
        }
    }
}

/// Why a secondary cannot take connections.
pub(super) enum Obstacle {
    /// Other ports still work.
    SomePorts(Fault),
    AllPorts(Fault),
}

pub(super) struct Listeners {
    listeners: KVec<(Device, Listener)>,
    requests: RequestQueue,
}

impl Listeners {
    pub(super) fn new(requests: RequestQueue) -> Self {
        let listeners = KVec::new();
        Self {
            listeners,
            requests,
        }
    }

    /// Listens on exactly the devices that `settings` allow, even if their ports are down.
    pub(super) fn update(
        &mut self,
        context: &Context,
        fabric: &Fabric,
        settings: &Settings,
    ) -> Result<(), Obstacle> {
        let served = fabric.served(settings);
        let ports = served.as_deref().unwrap_or_default();
        self.listeners
            .retain(|(device, _)| ports.iter().any(|port| port.device() == device));
        let mut ports = served.map_err(Obstacle::AllPorts)?;
        let mut fault = fabric::keep_passing(&mut ports, |port| {
            let listening = self.listen_on(context, port.device(), settings.service);
            listening.map_err(|fault| fault.at(port.device()))?;
            fabric::check_cm(port)
        });
        let active = fabric::keep_active(&mut ports);
        if let (Some(pkey), Ok(())) = (settings.path.pkey, &active) {
            let missing = fabric::keep_passing(&mut ports, |port| {
                port.membership(pkey)
                    .map(drop)
                    .map_err(|error| Fault::from(error.cause()).at(port))
            });
            fault = fault.or(missing.filter(|_| ports.is_empty()));
        }
        match (fault, active) {
            (Some(fault), _) if !ports.is_empty() => Err(Obstacle::SomePorts(fault)),
            (Some(fault), _) | (None, Err(fault)) => Err(Obstacle::AllPorts(fault)),
            (None, Ok(())) => Ok(()),
        }
    }

    fn listen_on(&mut self, context: &Context, device: &Device, service: u16) -> Result<(), Fault> {
        if self.listeners.iter().any(|(known, _)| known == device) {
            return Ok(());
        }
        let id = ServiceId::from_port(service);
        let listener = Listener::new(device, id, self.requests.clone())?;
        self.listeners
            .push((device.clone(), listener), GFP_KERNEL)?;
        context.log.step(format_args!(
            "listening on {device}, service {service} (ID {id})"
        ));
        Ok(())
    }
}

impl Drop for Listeners {
    /// Waits until the listeners are destroyed, so that another endpoint can use the service at once.
    fn drop(&mut self) {
        for (_, listener) in self.listeners.drain_all() {
            listener.close();
        }
    }
}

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

type Requests = Arc<Mutex<KVec<Request>>>;

/// Queues a listener's requests for the endpoint's worker.
struct RequestQueue {
    requests: Requests,
    waker: Waker,
}

impl ListenHandler for RequestQueue {
    fn request(&mut self, request: Request) {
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
    requests: Requests,
}

impl Listeners {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            listeners: KVec::new(),
            requests: Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        })
    }

    /// Removes the oldest request from the queue.
    pub(super) fn next_request(&self) -> Option<Request> {
        self.requests.lock().remove(0).ok()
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
        let queue = RequestQueue {
            requests: self.requests.clone(),
            waker: context.waker.clone(),
        };
        let listener = Listener::new(device, id, queue)?;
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

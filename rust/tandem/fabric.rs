// SPDX-License-Identifier: GPL-2.0

//! The devices that exist, and which of their ports an endpoint uses.

pub(crate) mod candidate;
pub(crate) mod fault;

use crate::{
    config::{Selector, Settings},
    fabric::fault::{Code, Fault},
};
use core::fmt;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
    time::Delta,
};
use rdma::{
    work::{self, Scheduler},
    Cause, ClientHandler, Device, Event, GidEntry, Netdev, Port, Text,
};
use rdma_support::worker::Waker;

const QP1_PERIOD: Delta = Delta::from_secs(1);

/// Ports, separated by commas.
pub(crate) struct List<'a>(pub(crate) &'a [Port]);

impl fmt::Display for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("none");
        }
        let mut ports = self.0.iter().enumerate();
        ports
            .try_for_each(|(index, port)| write!(f, "{}{port}", if index == 0 { "" } else { ", " }))
    }
}

struct Known {
    devices: KVec<Device>,
    watchers: KVec<Waker>,
}

#[pin_data]
pub(crate) struct Fabric {
    #[pin]
    known: Mutex<Known>,
    changes: Atomic<u64>,
}

/// The `rdma` client's handler.
pub(crate) struct Observer(pub(crate) Arc<Fabric>);

impl ClientHandler for Observer {
    fn added(&self, device: Device) {
        pr_info!(
            "client ib_tandem: added {}, node GUID {}\n",
            device,
            device.guid()
        );
        self.0.change(|devices| {
            if devices.push(device, GFP_KERNEL).is_err() {
                pr_err!("out of memory; that device will not be used\n");
            }
        });
    }

    fn removed(&self, device: &Device) {
        pr_info!("client ib_tandem: removed {}\n", device);
        self.0
            .change(|devices| devices.retain(|known| known != device));
    }

    fn event(&self, _device: &Device, _port: Option<&Port>, _event: Event) {
        self.0.change(|_| {});
    }
}

/// Looks for a failed QP1, of which no event tells. A secondary would otherwise just hear nothing.
pub(crate) struct Qp1Monitor {
    fabric: Arc<Fabric>,
    failed: usize,
}

impl Qp1Monitor {
    pub(crate) fn new(fabric: Arc<Fabric>) -> Self {
        Self { fabric, failed: 0 }
    }
}

impl work::Handler for Qp1Monitor {
    fn run(&mut self, scheduler: &Scheduler) {
        let ports = self.fabric.all_ports().unwrap_or_default();
        let failed = ports.iter().filter(|port| port.check_cm().is_err()).count();
        if core::mem::replace(&mut self.failed, failed) != failed {
            self.fabric.change(|_| {});
        }
        scheduler.schedule_after(QP1_PERIOD);
    }
}

/// Has a worker woken whenever the fabric changes.
pub(crate) struct Watch {
    pub(crate) fabric: Arc<Fabric>,
    waker: Waker,
    seen: u64,
}

impl Watch {
    pub(crate) fn new(fabric: Arc<Fabric>, waker: Waker) -> Result<Self> {
        fabric
            .known
            .lock()
            .watchers
            .push(waker.clone(), GFP_KERNEL)?;
        Ok(Self {
            fabric,
            waker,
            seen: u64::MAX,
        })
    }

    /// Whether anything changed since the last call.
    pub(crate) fn has_news(&mut self) -> bool {
        let changes = self.fabric.changes.load(Relaxed);
        core::mem::replace(&mut self.seen, changes) != changes
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.fabric
            .known
            .lock()
            .watchers
            .retain(|waker| *waker != self.waker);
    }
}

impl Fabric {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let known = Known {
            devices: KVec::new(),
            watchers: KVec::new(),
        };
        Arc::pin_init(
            pin_init!(Self { known <- new_mutex!(known), changes: Atomic::new(0) }),
            GFP_KERNEL,
        )
    }

    fn change(&self, edit: impl FnOnce(&mut KVec<Device>)) {
        let mut known = self.known.lock();
        edit(&mut known.devices);
        self.changes.add(1, Relaxed);
        known.watchers.iter().for_each(Waker::wake);
    }

    /// The ports that a secondary listens on: at least one.
    pub(crate) fn served(&self, settings: &Settings) -> Result<KVec<Port>, Fault> {
        let mut ports = self.ports(None).unwrap_or_default();
        ports.retain(|port| settings.serves(port));
        if ports.is_empty() {
            self.ports(settings.device)
        } else {
            Ok(ports)
        }
    }

    fn all_ports(&self) -> Result<KVec<Port>> {
        let mut ports = KVec::new();
        for port in self.known.lock().devices.iter().flat_map(Device::ports) {
            ports.push(port, GFP_KERNEL)?;
        }
        Ok(ports)
    }

    /// The ports that `selector` allows: at least one.
    pub(crate) fn ports(&self, selector: Option<Selector>) -> Result<KVec<Port>, Fault> {
        let mut ports = self.all_ports()?;
        ports.retain(|port| port.is_in_another_namespace() != Ok(true));
        let existing = Text::<240>::new(List(&ports));
        ports.retain(|port| selector.is_none_or(|selector| selector.matches(port)));
        match (ports.is_empty(), selector) {
            (false, _) => Ok(ports),
            (true, Some(selector)) if selector.is_netdev() => Err(Code::NoDevice.because(format_args!(
                "device={selector} is a netdev without an RDMA port or without an IP address; the ports that exist: {existing}"
            ))),
            (true, Some(selector)) => Err(Code::NoDevice.because(format_args!(
                "device={selector} matches no RDMA port; those that exist: {existing}"
            ))),
            (true, None) => Err(Code::NoDevice.because(
                "no InfiniBand or RoCE device; those that exist: none; load the adapter's driver",
            )),
        }
    }
}

/// Keeps the ports that can carry traffic, or says why none can.
pub(crate) fn keep_active(ports: &mut KVec<Port>) -> Result<(), Fault> {
    let mut nearest: Option<(Cause, Port)> = None;
    ports.retain(|port| {
        let obstacle = port
            .status()
            .map_or_else(|error| Some(error.cause()), |status| status.obstacle);
        // A port with a link is more likely the one that was meant.
        if let Some(cause) =
            obstacle.filter(|&cause| nearest.is_none() || cause == Cause::NoSubnetManager)
        {
            nearest = Some((cause, port.clone()));
        }
        obstacle.is_none()
    });
    match nearest {
        Some((cause, port)) if ports.is_empty() => Err(Fault::from(cause).at(port)),
        _ => Ok(()),
    }
}

/// Keeps the ports that pass `check`, and gives the last failure.
pub(crate) fn keep_passing(
    ports: &mut KVec<Port>,
    mut check: impl FnMut(&Port) -> Result<(), Fault>,
) -> Option<Fault> {
    let mut failure = None;
    ports.retain(|port| check(port).map_err(|fault| failure = Some(fault)).is_ok());
    failure
}

/// Fails if `port` can no longer carry the CM's messages.
pub(crate) fn check_cm(port: &Port) -> Result<(), Fault> {
    port.check_cm()
        .map_err(|error| Fault::from(error.cause()).at(port))
}

/// One of this node's addresses.
pub(crate) struct OwnAddress {
    pub(crate) port: Port,
    pub(crate) entry: GidEntry,
    /// What `device` confines it to.
    pub(crate) netdev: Option<Netdev>,
}

/// The address for `role=loopback` and `connect=manual`, on one of `ports`.
pub(crate) fn choose_own_address(
    mut ports: KVec<Port>,
    device: Option<Selector>,
) -> Result<OwnAddress, Fault> {
    keep_active(&mut ports)?;
    for port in &ports {
        let (gids, netdev) = (port.gids()?, device.and_then(|device| device.netdev(port)));
        let allowed = gids
            .iter()
            .filter(|own| netdev.is_none_or(|it| it.has_gid(own)));
        // IPv4 sorts first, and link-local addresses last.
        if let Some(&entry) = allowed.min_by_key(|own| own.gid.ip()) {
            let port = port.clone();
            return Ok(OwnAddress {
                port,
                entry,
                netdev,
            });
        }
    }
    Err(Code::NoAddress.because(format_args!(
        "none of {} has an address; check 'ip address'",
        List(&ports)
    )))
}

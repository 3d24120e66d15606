// SPDX-License-Identifier: GPL-2.0

//! The RDMA devices that exist, and notice of changes to them.

use crate::{
    config::{Selector, Settings},
    fabric::{
        fault::{Code, Fault},
        ports::PortList,
    },
};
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
    ClientHandler, Device, Event, Port, Text,
};
use rdma_support::worker::Waker;

const QP1_CHECK_PERIOD: Delta = Delta::from_secs(1);

struct Lists {
    devices: KVec<Device>,
    watchers: KVec<Waker>,
}

/// The node's RDMA devices. All endpoints share this list.
#[pin_data]
pub(crate) struct Fabric {
    #[pin]
    lists: Mutex<Lists>,
    /// Counts device additions, removals and events.
    changes: Atomic<u64>,
}

/// The `rdma` client's handler. It keeps the [`Fabric`] up to date.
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

/// Polls for ports whose QP1 has failed, since no event reports that. A secondary would otherwise
/// receive no more REQs and show no error.
pub(crate) struct Qp1Monitor {
    fabric: Arc<Fabric>,
    /// How many ports had a failed QP1 at the last check.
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
        scheduler.schedule_after(QP1_CHECK_PERIOD);
    }
}

/// Wakes an endpoint's worker whenever the fabric changes.
pub(crate) struct Watch {
    pub(crate) fabric: Arc<Fabric>,
    waker: Waker,
    /// The value of [`Fabric::changes`] that was last seen.
    seen: u64,
}

impl Watch {
    pub(crate) fn new(fabric: Arc<Fabric>, waker: Waker) -> Result<Self> {
        fabric
            .lists
            .lock()
            .watchers
            .push(waker.clone(), GFP_KERNEL)?;
        Ok(Self {
            fabric,
            waker,
            seen: u64::MAX,
        })
    }

    /// Whether the fabric has changed since the last call. The first call returns true.
    pub(crate) fn has_changed(&mut self) -> bool {
        let changes = self.fabric.changes.load(Relaxed);
        core::mem::replace(&mut self.seen, changes) != changes
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.fabric
            .lists
            .lock()
            .watchers
            .retain(|waker| waker.id() != self.waker.id());
    }
}

impl Fabric {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let lists = Lists {
            devices: KVec::new(),
            watchers: KVec::new(),
        };
        Arc::pin_init(
            pin_init!(Self { lists <- new_mutex!(lists), changes: Atomic::new(0) }),
            GFP_KERNEL,
        )
    }

    /// Applies `edit` to the list of devices, and wakes every [`Watch`].
    fn change(&self, edit: impl FnOnce(&mut KVec<Device>)) {
        let mut lists = self.lists.lock();
        edit(&mut lists.devices);
        self.changes.add(1, Relaxed);
        lists.watchers.iter().for_each(Waker::wake);
    }

    /// The ports that a secondary listens on. Fails if there is none.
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
        for port in self.lists.lock().devices.iter().flat_map(Device::ports) {
            ports.push(port, GFP_KERNEL)?;
        }
        Ok(ports)
    }

    /// The ports that `selector` matches; `None` matches all. Fails if there is no such port.
    pub(crate) fn ports(&self, selector: Option<Selector>) -> Result<KVec<Port>, Fault> {
        let mut ports = self.all_ports()?;
        ports.retain(|port| port.is_in_another_namespace() != Ok(true));
        let existing = Text::<240>::new(PortList(&ports));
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

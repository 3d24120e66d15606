// SPDX-License-Identifier: GPL-2.0

//! The devices that exist, and which of their ports an endpoint uses.

use crate::{
    fault::{Code, Fault},
    settings::{Route, Settings},
};
use core::{fmt, str::FromStr};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};
use rdma::{Address, Cause, ClientHandler, Device, Event, Gid, LinkLayer, Port, Text};
use rdma_support::worker::Waker;

/// The `device` setting.
#[derive(Clone, Copy)]
pub(crate) struct Selector {
    name: Text<63>,
    port: Option<u32>,
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a device (mlx5_0), a port (mlx5_0/1) or a netdev (eth0)";
        let (name, port) = match text.rsplit_once(['/', ':']) {
            Some((name, port)) => (
                name,
                Some(port.parse().ok().filter(|&n| n != 0).ok_or(EXPECTED)?),
            ),
            None => (text, None),
        };
        let allowed = |c: char| c.is_ascii_graphic() && !"/:,".contains(c);
        let valid = (1..=63).contains(&name.len()) && name.chars().all(allowed);
        valid
            .then(|| Self {
                name: Text::new(name),
                port,
            })
            .ok_or(EXPECTED)
    }
}

impl Selector {
    pub(crate) fn matches(&self, port: &Port) -> bool {
        self.port.is_none_or(|number| number == port.number())
            && (*port.device().name() == *self.name || port.has_netdev(&self.name) == Ok(true))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)?;
        self.port.map_or(Ok(()), |port| write!(f, "/{port}"))
    }
}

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

    /// The ports that a primary's `route` may start from, and where it ends.
    pub(crate) fn route(
        &self,
        settings: &Settings,
        route: Route,
    ) -> Result<(KVec<Port>, Address), Fault> {
        let (peer, own, other) = match route {
            Route::Main => (settings.peer, settings.device, settings.alt_device),
            Route::Alternate => (settings.alt_peer, settings.alt_device, settings.device),
        };
        let mut ports = self.ports(own)?;
        let is_free = |port: &Port| other.is_none_or(|other| !other.matches(port));
        if ports.iter().any(is_free) {
            ports.retain(|port| is_free(port));
        }
        Ok((ports, peer.ok_or(EINVAL)?))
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

    /// The ports that `selector` allows: at least one.
    pub(crate) fn ports(&self, selector: Option<Selector>) -> Result<KVec<Port>, Fault> {
        let mut ports = KVec::new();
        for port in self.known.lock().devices.iter().flat_map(Device::ports) {
            ports.push(port, GFP_KERNEL)?;
        }
        let existing = Text::<240>::new(List(&ports));
        ports.retain(|port| selector.is_none_or(|selector| selector.matches(port)));
        match (ports.is_empty(), selector) {
            (false, _) => Ok(ports),
            (true, Some(selector)) => Err(Code::NoDevice.because(format_args!(
                "device={selector} matches no RDMA port; those that exist: {existing}"
            ))),
            (true, None) => Err(Code::NoDevice.because(
                "no InfiniBand or RoCE device; those that exist: none; load the adapter's driver, \
                 or try 'rdma link add rxe0 type rxe netdev eth0'",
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
        Some((cause, port)) if ports.is_empty() => Err(Code::from(cause).because(cause).at(port)),
        _ => Ok(()),
    }
}

/// The port from which to make attempt number `attempt` at reaching `peer`.
pub(crate) fn choose(mut ports: KVec<Port>, peer: Address, attempt: u32) -> Result<Port, Fault> {
    let is_infiniband = |port: &Port| port.link_layer() == LinkLayer::InfiniBand;
    let mut leading = KVec::new();
    for port in ports.iter().filter(|port| port.leads_to(peer) == Ok(true)) {
        leading.push(port.clone(), GFP_KERNEL)?;
    }
    // A link-local IPv6 address and a GID with the default prefix look alike.
    if leading.iter().any(is_infiniband) {
        leading.retain(|port| is_infiniband(port));
    }
    if leading.is_empty() {
        if !matches!(peer, Address::Gid(_)) {
            let ports = List(&ports);
            return Err(Code::NoDevice.because(format_args!(
                "{peer} needs an InfiniBand port, but these are RoCE: {ports}"
            )));
        }
        keep_active(&mut ports)?;
        // With one port there is no choice to make, and resolution will say what is wrong.
        if ports.len() > 1 {
            let ports = List(&ports);
            return Err(Code::NoPath.because(format_args!(
                "no route to {peer} goes through one of {ports}; check 'ip route'"
            )));
        }
        leading = ports;
    }
    keep_active(&mut leading)?;
    // GIDs and GUIDs are unique, so each subnet can be asked in turn. LIDs and link-local addresses repeat.
    if leading.len() > 1 && (matches!(peer, Address::Lid(_)) || !leading.iter().all(is_infiniband))
    {
        let ports = List(&leading);
        return Err(Code::AmbiguousDevice.because(format_args!(
            "{peer} could be behind any of {ports}; choose one with device="
        )));
    }
    let turn = (attempt as usize).checked_rem(leading.len());
    Ok(leading[turn.unwrap_or(0)].clone())
}

/// A port, and its own address, for `role=loopback` and `connect=manual`.
pub(crate) fn choose_own_address(mut ports: KVec<Port>) -> Result<(Port, Gid), Fault> {
    keep_active(&mut ports)?;
    for port in &ports {
        let gids = port.gids()?;
        // IPv4 sorts first, and link-local addresses last.
        if let Some(own) = gids.iter().min_by_key(|own| own.gid.ip()) {
            return Ok((port.clone(), own.gid));
        }
    }
    Err(Code::NoAddress.because(format_args!(
        "none of {} has an address; check 'ip address'",
        List(&ports)
    )))
}

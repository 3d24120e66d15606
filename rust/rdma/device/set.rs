// SPDX-License-Identifier: GPL-2.0

//! One client's devices, for code that the core tells only of an `ib_device`.

use super::{Device, Port};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma_sys as sys;

/// Each device with the address of its `ib_device`.
#[derive(Clone)]
pub(crate) struct DeviceSet(Arc<Mutex<KVec<(usize, Device)>>>);

impl DeviceSet {
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(KVec::new(), "rdma::DeviceSet"), GFP_KERNEL).map(Self)
    }

    pub(crate) fn insert(&self, raw: *mut sys::ib_device, device: Device) -> Result {
        Ok(self.0.lock().push((raw.addr(), device), GFP_KERNEL)?)
    }

    pub(crate) fn remove(&self, raw: *mut sys::ib_device) {
        self.0.lock().retain(|(address, _)| *address != raw.addr());
    }

    /// The port of `raw` with this number, if the client has that device and can use the port.
    pub(crate) fn port(&self, raw: *mut sys::ib_device, number: u32) -> Option<Port> {
        let devices = self.0.lock();
        let (_, device) = devices.iter().find(|(address, _)| *address == raw.addr())?;
        let port = device.all_ports().find(|port| port.number() == number);
        port
    }
}

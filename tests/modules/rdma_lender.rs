// SPDX-License-Identifier: GPL-2.0

//! Lends its client's device to other modules.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{Client, ClientHandler, Device};
use rdma_support::global::{Global, Publication};

module! {
    type: Lender,
    name: "rdma_lender",
    description: "Lends an RDMA device",
    license: "GPL",
}

type Shelf = Mutex<Option<Device>>;

static SHELF: Global<Shelf> = Global::empty();

/// The device that was added last.
pub fn device() -> Option<Device> {
    SHELF.get()?.lock().clone()
}

struct Watcher(Arc<Shelf>);

impl ClientHandler for Watcher {
    fn added(&self, device: Device) {
        *self.0.lock() = Some(device);
    }

    fn removed(&self, _device: &Device) {
        pr_info!("the lender lost its device\n");
    }
}

struct Lender {
    _shelf: Publication<Shelf>,
    _client: Client,
}

impl kernel::Module for Lender {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let shelf = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        Ok(Self {
            _client: Client::register(module, c"rdma_lender", Watcher(shelf.clone()))?,
            _shelf: SHELF.publish(shelf),
        })
    }
}

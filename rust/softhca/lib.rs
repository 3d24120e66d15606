// SPDX-License-Identifier: GPL-2.0

//! A software InfiniBand adapter whose cables are Ethernet links. See `Documentation/developer/softhca.rst`.
//!
//! [`adapter`] is the hardware, in safe Rust. [`edge`] connects it to `ib_core` and the network
//! stack, and holds all that is unsafe.

mod adapter;
mod edge;
mod settings;

use kernel::prelude::*;

module! {
    type: SoftHca,
    name: "ib_softhca",
    description: "Software InfiniBand adapter over Ethernet links",
    license: "GPL",
}

struct SoftHca {
    _devices: KVec<edge::Device>,
}

impl kernel::Module for SoftHca {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let limits = settings::chosen_limits()?;
        let dma = settings::chosen_dma()?;
        let mut devices = KVec::new();
        for cabling in settings::cabling()? {
            devices.push(edge::Device::new(&cabling, limits, dma)?, GFP_KERNEL)?;
        }
        Ok(Self { _devices: devices })
    }
}

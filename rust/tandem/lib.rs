// SPDX-License-Identifier: GPL-2.0

//! Tandem: an upper-layer protocol between a primary, which connects, and a secondary, which listens.
//!
//! Operators drive it through module parameters, sysfs, configfs and `/dev/tandem/`. Other modules
//! can use an endpoint's [`Channel`].

#![forbid(unsafe_code)]

use kernel::prelude::*;

#[macro_use]
mod config;

mod channel;
mod check;
mod connection;
mod control;
mod endpoint;
mod fabric;

pub use channel::Channel;
pub use tandem_protocol::wire::MAX_MESSAGE;

module! {
    type: Tandem,
    name: "ib_tandem",
    description: "Checks and a reliable channel between two RDMA nodes",
    license: "GPL",
}

/// Fields drop in order: endpoints go before what they use.
#[pin_data]
struct Tandem {
    #[pin]
    _configfs: kernel::configfs::Subsystem<control::configfs::Root>,
    _endpoint: Option<endpoint::Endpoint>,
    _services: endpoint::Registration,
}

impl kernel::InPlaceModule for Tandem {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        pin_init::pin_init_scope(move || {
            let settings = config::Settings::from_parameters()?;
            let services = endpoint::Registration::new(module)?;
            let endpoint = match settings {
                Some(settings) => Some(endpoint::Endpoint::new(c"tandem0", &settings)?),
                None => {
                    // Without an endpoint there is nothing to refuse, so this only says it.
                    let _ = endpoint::check_namespace(c"loading");
                    pr_info!("no role given, so no endpoint; load with role= or use configfs\n");
                    None
                }
            };
            Ok(try_pin_init!(Self {
                _services: services,
                _endpoint: endpoint,
                _configfs <- control::configfs::subsystem(),
            }))
        })
    }
}

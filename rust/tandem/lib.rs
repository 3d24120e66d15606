// SPDX-License-Identifier: GPL-2.0

//! Tandem: an upper-layer protocol between a primary, which connects, and a secondary, which listens.
//!
//! Operators drive it through module parameters, sysfs, configfs and `/dev/tandem/`. Other modules
//! can use an endpoint's [`Channel`].

#![forbid(unsafe_code)]

use kernel::prelude::*;

#[macro_use]
mod keys;

mod alternate;
mod candidate;
mod channel;
mod configfs;
mod diagnosis;
mod endpoint;
mod fabric;
mod fault;
mod log;
mod manual;
mod names;
mod one_sided;
mod peer;
mod prepare;
mod primary;
mod progress;
mod qp_files;
mod secondary;
mod session;
mod settings;
mod stats;
mod status;
mod sysfs;

pub use channel::Channel;
pub use tandem_protocol::MAX_MESSAGE;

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
    _configfs: kernel::configfs::Subsystem<configfs::Root>,
    _endpoint: Option<endpoint::Endpoint>,
    _services: endpoint::Registration,
}

impl kernel::InPlaceModule for Tandem {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        pin_init::pin_init_scope(move || {
            let settings = settings::Settings::from_parameters()?;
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
                _configfs <- configfs::subsystem(),
            }))
        })
    }
}

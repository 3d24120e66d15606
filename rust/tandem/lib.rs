// SPDX-License-Identifier: GPL-2.0

//! Tandem: an upper-layer protocol between a primary, which connects, and a secondary, which listens.
//!
//! Operators control it through module parameters, sysfs, configfs and `/dev/tandem/`. Other modules
//! can send messages through an endpoint's [`Channel`].
//!
//! # Examples
//!
//! Send a request through the endpoint `tandem0`, which has `mode=channel`, and wait for the reply:
//!
//! ```rust
//! use kernel::prelude::*;
//! use tandem::Channel;
//!
//! fn ask(request: &[u8], reply: &mut [u8]) -> Result<usize> {
//!     let channel = Channel::attach(c"tandem0")?;
//!     channel.send(request)?;
//!     channel.recv(reply)
//! }
//! ```

#![forbid(unsafe_code)]

use kernel::prelude::*;

mod channel;
mod check;
mod config;
mod connection;
mod control;
mod endpoint;
mod fabric;
mod socket;

pub use endpoint::Channel;
pub use tandem_protocol::wire::MAX_MESSAGE;

module! {
    type: Tandem,
    name: "ib_tandem",
    description: "Checks, a reliable channel and sockets between RDMA nodes",
    license: "GPL",
}

/// Fields drop in order: the endpoints are removed before the registry that they use.
#[pin_data]
struct Tandem {
    _protocol: Option<rdma_support::socket::Protocol>,
    #[pin]
    _configfs: kernel::configfs::Subsystem<control::configfs::Root>,
    _endpoint: Option<endpoint::Endpoint>,
    _sockets: Option<socket::Sockets>,
    _registration: endpoint::Registration,
}

impl kernel::InPlaceModule for Tandem {
    fn init(module: &'static ThisModule) -> impl PinInit<Self, Error> {
        pin_init::pin_init_scope(move || {
            let has_sockets = config::has_sockets()?;
            let settings = config::Settings::from_parameters(has_sockets)?;
            let registration = endpoint::Registration::new::<Self>(module, control::sysfs::LAYOUT)?;
            let sockets = has_sockets
                .then(|| socket::Sockets::new(&settings, control::sysfs::SOCKETS_LAYOUT))
                .transpose()?;
            let endpoint = match settings.role {
                Some(_) => Some(endpoint::Endpoint::new(c"tandem0", &settings)?),
                None if has_sockets => None,
                None => {
                    // Without an endpoint, another network namespace is only worth a log line.
                    let _ = endpoint::check_namespace(c"loading");
                    pr_info!("no role given, so no endpoint; load with role= or use configfs\n");
                    None
                }
            };
            Ok(try_pin_init!(Self {
                _registration: registration,
                _sockets: sockets,
                _endpoint: endpoint,
                _configfs <- control::configfs::subsystem(),
                // Last, because loading must not fail once a program can have a socket.
                _protocol: has_sockets.then(socket::register::<Self>).transpose()?,
            }))
        })
    }
}

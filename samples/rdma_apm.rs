// SPDX-License-Identifier: GPL-2.0

//! Automatic path migration, as a client of `rdma_echo.ko`, which needs no change for it.
//!
//! ```text
//! server# insmod rdma_echo.ko
//! client# insmod rdma_apm.ko peer=0x2 alt_peer=0xc
//! ```
//!
//! The client keeps sending a counter to the server through port 1, and checks each echo. If you
//! pull that port's cable, the connection continues through port 2.

#![forbid(unsafe_code)]

use kernel::{new_mutex, prelude::*, sync::Mutex};
use rdma::{
    cm::{self, Connection, ServiceId},
    qp::{self, QueuePair, SendQueue},
    Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain,
};

module! {
    type: ApmModule,
    name: "rdma_apm",
    description: "RDMA client that survives a pulled cable",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The LID, GID or port GUID at which port 1 reaches the server";
    alt_peer = "", "The LID, GID or port GUID at which port 2 reaches the server";
}

struct EchoClient {
    counter: u64,
    /// The path that has just come into use. It is logged when the next echo arrives.
    new_path: Option<Path>,
}

impl qp::Handler for EchoClient {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        if let Err(error) = send.send(&self.counter.to_le_bytes()) {
            pr_err!("{}\n", error);
        }
    }

    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if message != self.counter.to_le_bytes() {
            return pr_err!("message {} was lost or repeated\n", self.counter);
        }
        if let Some(path) = self.new_path.take() {
            pr_info!(
                "message {} came back through {}: {}\n",
                self.counter,
                path.port(),
                path
            );
        }
        self.counter += 1;
        self.ready(send);
    }

    fn migrated(&mut self, _send: &mut SendQueue<'_>, path: &Path) {
        self.new_path = Some(path.clone());
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("server gone: {}\n", reason);
    }
}

impl cm::Handler for EchoClient {}

struct Devices {
    addresses: [Address; 2],
    connection: Pin<KBox<Mutex<Option<Connection<EchoClient>>>>>,
}

impl Devices {
    fn connect(&self, first: &Port, second: &Port) -> rdma::Result {
        let primary = Path::resolve(first, self.addresses[0], Default::default())?;
        let alternate = Path::resolve(second, self.addresses[1], Default::default())?;
        let path = primary.with_alternate(&alternate)?;

        let pd = ProtectionDomain::new(first.device())?;
        let handler = EchoClient {
            counter: 0,
            new_path: Some(primary),
        };
        let qp = QueuePair::new(&pd, first, qp::Config::new(4, 4, 8), handler)?;
        let connection = Connection::connect(qp, &path, ServiceId::from_port(7), &[])?;
        *self.connection.lock() = Some(connection);
        Ok(())
    }
}

impl ClientHandler for Devices {
    fn added(&self, device: Device) {
        if let (Some(first), Some(second)) = (device.port(1), device.port(2)) {
            if let Err(error) = self.connect(&first, &second) {
                pr_err!("{}: {}\n", device, error);
            }
        }
    }
}

struct ApmModule {
    _client: Client,
}

impl kernel::Module for ApmModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let (Some(first), Some(second)) = (peer.parse()?, alt_peer.parse()?) else {
            pr_err!("give both peer= and alt_peer=\n");
            return Err(EINVAL);
        };
        let devices = Devices {
            addresses: [first, second],
            connection: KBox::pin_init(new_mutex!(None), GFP_KERNEL)?,
        };
        let client = Client::register(module, c"rdma_apm", devices)?;
        Ok(Self { _client: client })
    }
}

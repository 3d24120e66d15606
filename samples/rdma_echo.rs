// SPDX-License-Identifier: GPL-2.0

//! An echo server and its client, using only the `rdma` crate.
//!
//! ```text
//! server# insmod rdma_echo.ko
//! client# insmod rdma_echo.ko peer=192.0.2.2
//! ```

#![forbid(unsafe_code)]

use kernel::{new_mutex, prelude::*, sync::Mutex};
use rdma::{
    cm::{self, Connection, ListenHandler, Listener, Request, ServiceId},
    qp::{self, QueuePair, SendQueue},
    Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain, Qpn,
};

module! {
    type: EchoModule,
    name: "rdma_echo",
    description: "RDMA echo server and client",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The server's LID, GID, port GUID or IP address. Leave it out to run the server";
}

const SERVICE: ServiceId = ServiceId::from_port(7);
const CONFIG: qp::Config = qp::Config::new(4, 4, 64);
const WORDS: [&[u8]; 3] = [b"hello", b"over", b"RDMA"];

/// The server's side of one connection.
struct Echo;

impl qp::Handler for Echo {
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if let Err(error) = send.send(message) {
            pr_warn!("cannot echo: {}\n", error);
            send.disconnect();
        }
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("client gone: {}\n", reason);
    }
}

impl cm::Handler for Echo {}

struct Server(KVec<Connection<Echo>>);

impl Server {
    fn accept(request: Request) -> rdma::Result<Connection<Echo>> {
        let port = request.path().port();
        let qp = QueuePair::new(&ProtectionDomain::new(port.device())?, port, CONFIG, Echo)?;
        request.accept(qp, &[])
    }
}

impl ListenHandler for Server {
    fn request(&mut self, request: Request) {
        match Self::accept(request) {
            // If `push` fails, the connection is dropped, which disconnects the client.
            Ok(connection) => drop(self.0.push(connection, GFP_KERNEL)),
            Err(error) => pr_warn!("cannot accept: {}\n", error),
        }
    }

    fn ended(&mut self, number: Qpn, _reason: rdma::Error) {
        self.0.retain(|connection| connection.number() != number);
    }
}

/// The client's side. It sends each word after the previous word has come back.
struct EchoClient {
    echoed: usize,
}

impl qp::Handler for EchoClient {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        match WORDS.get(self.echoed).map(|word| send.send(word)) {
            Some(Ok(())) => {}
            Some(Err(error)) => pr_err!("{}\n", error),
            None => pr_info!("all {} words came back\n", self.echoed),
        }
    }

    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if WORDS.get(self.echoed) != Some(&message) {
            return pr_err!("word {} came back changed\n", self.echoed);
        }
        self.echoed += 1;
        self.ready(send);
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("server gone: {}\n", reason);
    }
}

impl cm::Handler for EchoClient {}

fn connect(port: &Port, server: Address) -> rdma::Result<Connection<EchoClient>> {
    let path = Path::resolve(port, server, Default::default())?;
    let pd = ProtectionDomain::new(port.device())?;
    let qp = QueuePair::new(&pd, port, CONFIG, EchoClient { echoed: 0 })?;
    Connection::connect(qp, &path, SERVICE, &[])
}

/// A listener or a connection, with its device. It works until it is dropped or the device is
/// removed.
type Resource = (Device, KBox<dyn Send>);

struct Devices {
    server: Option<Address>,
    resources: Pin<KBox<Mutex<KVec<Resource>>>>,
}

impl Devices {
    fn keep(&self, device: &Device, created: rdma::Result<impl Send + 'static>) -> Result {
        let created = created.inspect_err(|error| pr_err!("{}: {}\n", device, error))?;
        let created: KBox<dyn Send> = KBox::new(created, GFP_KERNEL)?;
        Ok(self
            .resources
            .lock()
            .push((device.clone(), created), GFP_KERNEL)?)
    }
}

impl ClientHandler for Devices {
    fn added(&self, device: Device) {
        let Some(server) = self.server else {
            let listener = Listener::new(&device, SERVICE, Server(KVec::new()));
            if self.keep(&device, listener).is_ok() {
                pr_info!("listening on {}\n", device);
            }
            return;
        };
        let mut ports = device
            .ports()
            .filter(|port| port.leads_to(server) == Ok(true));
        ports.any(|port| self.keep(&device, connect(&port, server)).is_ok());
    }

    fn removed(&self, device: &Device) {
        self.resources.lock().retain(|(owner, _)| owner != device);
    }
}

struct EchoModule {
    _client: Client,
}

impl kernel::Module for EchoModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = peer.parse()?;
        let resources = KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_echo", Devices { server, resources })?;
        Ok(Self { _client: client })
    }
}

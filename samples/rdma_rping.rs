// SPDX-License-Identifier: GPL-2.0

//! A client and a server for `rping`, the test program of `rdma_cm`. They show RDMA READ and WRITE
//! against another implementation.
//!
//! ```text
//! server# rping -s -V -C 10                client# insmod rdma_rping.ko peer=192.0.2.2
//! server# insmod rdma_rping.ko             client# rping -c -V -C 10 -a 192.0.2.2
//! ```
//!
//! In each round the client sends the address and key of a source region, which the server reads.
//! Then it sends those of a sink region, to which the server writes the same text. After each
//! transfer the server sends a message, whose content is ignored.

#![forbid(unsafe_code)]

use kernel::{new_mutex, prelude::*, sync::Mutex};
use rdma::{
    cm::{self, Connection, IpHeader, ListenHandler, Listener, Request, ServiceId},
    memory::{Buffer, Region, Remote},
    qp::{self, QueuePair, SendQueue},
    Access, Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain, Text,
};

module! {
    type: RpingModule,
    name: "rdma_rping",
    description: "Client and server for rping",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The server's IP address, on RoCE. Leave it out to run the server";
}

const PORT: u16 = 7174;
const ROUNDS: u32 = 10;
const SIZE: usize = 64;
/// The largest size that `rping -S` accepts.
const MAX_SIZE: usize = 65535;
const CONFIG: qp::Config = qp::Config::new(4, 2, Remote::SIZE);

fn report(result: Result<(), impl kernel::fmt::Display>) {
    if let Err(error) = result {
        pr_err!("{}\n", error);
    }
}

/// The server's side of one connection.
struct PingServer {
    /// `None` while the buffer is posted.
    buffer: Option<Buffer>,
    /// The length of the last READ, until that data is written back.
    read_len: Option<usize>,
    transfers: u64,
}

impl PingServer {
    fn transfer(
        &mut self,
        send: &mut SendQueue<'_>,
        buffer: Buffer,
        remote: Remote,
    ) -> rdma::Result {
        match self.read_len.take() {
            Some(len) => send.write(buffer, remote.part(0, len)?)?,
            None => {
                self.read_len = Some(remote.size());
                send.read(buffer, remote)?
            }
        }
        Ok(())
    }
}

impl qp::Handler for PingServer {
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        match (message.try_into(), self.buffer.take()) {
            (Ok(remote), Some(buffer)) => {
                report(self.transfer(send, buffer, Remote::from_bytes(remote)))
            }
            _ => pr_warn!("the client does not speak rping\n"),
        }
    }

    fn transferred(&mut self, send: &mut SendQueue<'_>, buffer: Buffer) {
        self.buffer = Some(buffer);
        self.transfers += 1;
        report(send.send(&[0; Remote::SIZE]));
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!(
            "client gone after {} rounds: {}\n",
            self.transfers / 2,
            reason
        );
    }
}

impl cm::Handler for PingServer {}

struct Server(KVec<Connection<PingServer>>);

impl Server {
    fn accept(request: Request) -> rdma::Result<Connection<PingServer>> {
        let port = request.path().port();
        let pd = ProtectionDomain::new(port.device())?;
        let handler = PingServer {
            buffer: Some(Buffer::new(&pd, MAX_SIZE)?),
            read_len: None,
            transfers: 0,
        };
        let qp = QueuePair::new(&pd, port, CONFIG, handler)?;
        request.accept(qp, &[])
    }
}

impl ListenHandler for Server {
    fn request(&mut self, request: Request) {
        let Some((header, _)) = IpHeader::decode(request.private_data()) else {
            return pr_warn!("refused a peer that does not use rdma_cm\n");
        };
        pr_info!("request from {}\n", Text::<64>::new(header.source.ip()));
        match Self::accept(request) {
            // If `push` fails, the connection is dropped, which disconnects the client.
            Ok(connection) => self.0.push(connection, GFP_KERNEL).unwrap_or(()),
            Err(error) => pr_warn!("cannot accept: {}\n", error),
        }
    }

    fn ended(&mut self, number: rdma::Qpn, _reason: rdma::Error) {
        self.0.retain(|connection| connection.number() != number);
    }
}

/// The client's side of the connection.
struct PingClient {
    source: Region,
    sink: Region,
    /// The addresses and keys of `source` and `sink`, once they are exposed.
    remotes: Option<[Remote; 2]>,
    answers: u32,
}

impl PingClient {
    /// The text for one round. It ends with a NUL, because `rping` writes back only up to the first
    /// NUL.
    fn text(round: u32) -> [u8; SIZE] {
        let mut text = core::array::from_fn(|at| b'a' + ((at as u32 + round) % 26) as u8);
        text[SIZE - 1] = 0;
        text
    }

    fn step(&mut self, send: &mut SendQueue<'_>) -> rdma::Result {
        let [source, sink] = match self.remotes {
            Some(remotes) => remotes,
            None => *self.remotes.insert([
                send.expose(&mut self.source, Access::Read)?,
                send.expose(&mut self.sink, Access::Write)?,
            ]),
        };
        let round = self.answers / 2;
        if self.answers % 2 == 1 {
            return send.send(&sink.to_bytes());
        }
        let mut copy = [0; SIZE];
        self.sink.copy_to(0, &mut copy)?;
        if round != 0 && copy != Self::text(round - 1) {
            pr_err!("round {} came back changed\n", round - 1);
        } else if round == ROUNDS {
            pr_info!("all {} rounds came back\n", ROUNDS);
        } else {
            self.source.copy_from(0, &Self::text(round))?;
            send.send(&source.to_bytes())?;
        }
        Ok(())
    }
}

impl qp::Handler for PingClient {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        report(self.step(send));
    }

    fn received(&mut self, send: &mut SendQueue<'_>, _message: &[u8]) {
        if self.answers < 2 * ROUNDS {
            self.answers += 1;
            report(self.step(send));
        }
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("server gone: {}\n", reason);
    }
}

impl cm::Handler for PingClient {}

fn connect(port: &Port, server: Address) -> rdma::Result<Option<Connection<PingClient>>> {
    let path = Path::resolve(port, server, Default::default())?;
    let Some(header) = IpHeader::for_path(&path, PORT) else {
        pr_err!("{} is not a RoCE port\n", port);
        return Ok(None);
    };
    let pd = ProtectionDomain::new(port.device())?;
    let handler = PingClient {
        source: Region::new(&pd, SIZE)?,
        sink: Region::new(&pd, SIZE)?,
        remotes: None,
        answers: 0,
    };
    let mut config = CONFIG;
    config.remote_access = Access::ReadWrite;
    let qp = QueuePair::new(&pd, port, config, handler)?;
    Connection::connect(qp, &path, ServiceId::from_port(PORT), &header.encode(&[])?).map(Some)
}

/// A listener or a connection.
type Resource = KBox<dyn Send>;

struct Devices {
    server: Option<Address>,
    /// The resources of a removed device stay in this list, but no longer work.
    resources: Pin<KBox<Mutex<KVec<Resource>>>>,
}

impl Devices {
    fn keep(&self, created: rdma::Result<impl Send + 'static>) -> Result {
        let created = created.inspect_err(|error| pr_err!("{}\n", error))?;
        let created: KBox<dyn Send> = KBox::new(created, GFP_KERNEL)?;
        Ok(self.resources.lock().push(created, GFP_KERNEL)?)
    }
}

impl ClientHandler for Devices {
    fn added(&self, device: Device) {
        if let Some(server) = self.server {
            let mut ports = (device.ports()).filter(|port| port.leads_to(server) == Ok(true));
            ports.any(|port| self.keep(connect(&port, server)).is_ok());
            return;
        }
        let listener = Listener::new(&device, ServiceId::from_port(PORT), Server(KVec::new()));
        if self.keep(listener).is_ok() {
            pr_info!("listening on {}\n", device);
        }
    }
}

struct RpingModule {
    _client: Client,
}

impl kernel::Module for RpingModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let server = peer.parse()?;
        let resources = KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_rping", Devices { server, resources })?;
        Ok(Self { _client: client })
    }
}

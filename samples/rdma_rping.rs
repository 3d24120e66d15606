// SPDX-License-Identifier: GPL-2.0

//! A client and a server for `rping`, the test program of `rdma_cm`. They show `rdma::cma` and `rdma::io`
//! against another implementation, on InfiniBand, RoCE and iWARP.
//!
//! ```text
//! server# rping -s -V -C 10                client# insmod rdma_rping.ko peer=192.0.2.2
//! server# insmod rdma_rping.ko             client# rping -c -V -C 10 -a 192.0.2.2
//! ```
//!
//! In each round the client sends the address and key of a source, which the server reads. Then it sends
//! those of a sink, to which the server writes the same text. After each transfer the server sends a
//! message, whose content is ignored.

#![forbid(unsafe_code)]

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use kernel::{page::PAGE_SIZE, prelude::*};
use rdma::{
    cma::{Connection, ConnectionId, ListenHandler, Listener, Request, Route},
    io::{self, Context, Exposure, OwnedPages, Pages, Queue, Received},
    memory::Remote,
    Access, Client, ClientHandler, Text,
};

module! {
    type: RpingModule,
    name: "rdma_rping",
    description: "Client and server for rping",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The server's IP address. Leave it out to run the server";
    address = "", "The server's own address. The default is all";
}

const PORT: u16 = 7174;
const ROUNDS: u32 = 10;
const SIZE: usize = 64;
/// The largest size that `rping -S` accepts.
const MAX_SIZE: usize = 65535;
const CONFIG: io::Config = io::Config::new(8, Remote::SIZE, Remote::SIZE);

fn log(error: impl Into<rdma::Error>) -> Error {
    let error = error.into();
    pr_err!("{}\n", error);
    error.into()
}

/// The server's side of one connection.
#[derive(Default)]
struct PingServer {
    /// What was read last, until it is written back.
    text: Option<OwnedPages>,
    rounds: u64,
}

enum Transfer {
    Read,
    Write,
}

impl PingServer {
    fn transfer(&mut self, io: &mut Context<'_, Self>, message: &[u8]) -> Result {
        let remote = message.try_into().map(Remote::from_bytes);
        let Some(remote) = remote.ok().filter(|it| it.size() <= MAX_SIZE) else {
            pr_warn!("the client does not speak rping\n");
            return Err(EINVAL);
        };
        match self.text.take() {
            None => io.read(OwnedPages::new(remote.size())?, remote, Transfer::Read),
            Some(text) => {
                let sink = remote.part(0, text.size()).map_err(log)?;
                io.write(text, sink, Transfer::Write)
            }
        }
        .map_err(log)
    }
}

impl io::Handler for PingServer {
    type Pages = OwnedPages;
    type Tag = Transfer;
    type Mail = ();

    fn received(&mut self, io: &mut Context<'_, Self>, message: Received) {
        if self.transfer(io, &message).is_err() {
            io.disconnect();
        }
    }

    fn completed(
        &mut self,
        io: &mut Context<'_, Self>,
        tag: Transfer,
        pages: OwnedPages,
        result: rdma::Result,
    ) {
        if result.and_then(|()| io.send(&[0; Remote::SIZE])).is_err() {
            return io.disconnect();
        }
        match tag {
            Transfer::Read => self.text = Some(pages),
            Transfer::Write => self.rounds += 1,
        }
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("client gone after {} rounds: {}\n", self.rounds, reason);
    }
}

struct Server(KVec<Connection<Queue<PingServer>>>);

impl ListenHandler for Server {
    fn request(&mut self, request: Request) {
        pr_info!(
            "request from {}\n",
            Text::<64>::new(request.peer_address().ip())
        );
        let mut config = CONFIG;
        config.transfer_pages = MAX_SIZE.div_ceil(PAGE_SIZE);
        let queue = Queue::new(request.port(), config, PingServer::default());
        match queue.and_then(|queue| request.accept(queue, &[])) {
            // If `push` fails, the connection is dropped, which disconnects the client.
            Ok(connection) => self.0.push(connection, GFP_KERNEL).unwrap_or(()),
            Err(error) => pr_warn!("cannot accept: {}\n", error),
        }
    }

    fn ended(&mut self, id: ConnectionId, _reason: rdma::Error) {
        self.0.retain(|connection| connection.id() != id);
    }
}

fn listen(client: &Client, own: IpAddr) -> Result<Listener> {
    let own = SocketAddr::new(own, PORT);
    let listener = Listener::new(client, own, Server(KVec::new())).map_err(log)?;
    pr_info!("listening on {}\n", Text::<64>::new(own));
    Ok(listener)
}

/// The client's side of the connection. A request's tag is what the server may do with its pages.
#[derive(Default)]
struct PingClient {
    /// The source or the sink, while the server is at work on it.
    exposure: Option<Exposure>,
    round: u32,
}

impl PingClient {
    /// The text for this round. It ends with a NUL, because `rping` writes back only up to the first NUL.
    fn text(&self) -> [u8; SIZE] {
        let mut text = core::array::from_fn(|at| b'a' + ((at as u32 + self.round) % 26) as u8);
        text[SIZE - 1] = 0;
        text
    }

    fn offer(&mut self, io: &mut Context<'_, Self>, access: Access) -> Result {
        let mut pages = OwnedPages::new(SIZE)?;
        if access == Access::Read {
            pages.copy_from(0, &self.text())?;
        }
        let exposure = self
            .exposure
            .insert(io.expose(pages, access, access).map_err(log)?);
        io.send(&exposure.remote().to_bytes()).map_err(log)
    }

    /// Goes on after the server has used `pages`.
    fn step(&mut self, io: &mut Context<'_, Self>, access: Access, pages: OwnedPages) -> Result {
        if access == Access::Read {
            return self.offer(io, Access::Write);
        }
        let mut copy = [0; SIZE];
        pages.copy_to(0, &mut copy)?;
        if copy != self.text() {
            pr_err!("round {} came back changed\n", self.round);
            return Err(EIO);
        }
        self.round += 1;
        if self.round == ROUNDS {
            pr_info!("all {} rounds came back\n", ROUNDS);
            return Ok(());
        }
        self.offer(io, Access::Read)
    }
}

impl io::Handler for PingClient {
    type Pages = OwnedPages;
    type Tag = Access;
    type Mail = ();

    fn ready(&mut self, io: &mut Context<'_, Self>) {
        if self.offer(io, Access::Read).is_err() {
            io.disconnect();
        }
    }

    fn received(&mut self, io: &mut Context<'_, Self>, _message: Received) {
        if self
            .exposure
            .take()
            .is_some_and(|it| io.revoke(it).map_err(log).is_err())
        {
            io.disconnect();
        }
    }

    fn completed(
        &mut self,
        io: &mut Context<'_, Self>,
        access: Access,
        pages: OwnedPages,
        result: rdma::Result,
    ) {
        if result.is_ok() && self.step(io, access, pages).is_err() {
            io.disconnect();
        }
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("server gone: {}\n", reason);
    }
}

fn connect(client: &Client, server: IpAddr) -> rdma::Result<Connection<Queue<PingClient>>> {
    let route = Route::resolve(client, None, SocketAddr::new(server, PORT))?;
    let mut config = CONFIG;
    config.exposure_pages = 1;
    let queue = Queue::new(route.port(), config, PingClient::default())?;
    route.connect(queue, &[], &mut [])
}

/// `rdma_cm` chooses the devices, so there is nothing to do when one comes or goes.
struct Devices;

impl ClientHandler for Devices {}

struct RpingModule {
    _connection: Option<Connection<Queue<PingClient>>>,
    _listeners: [Option<Listener>; 2],
    _client: Client,
}

impl kernel::Module for RpingModule {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::register(module, c"rdma_rping", Devices)?;
        let (mut connection, mut listeners) = (None, [None, None]);
        if let Some(server) = peer.parse()? {
            connection = Some(connect(&client, server).map_err(log)?);
        } else if let Some(own) = address.parse()? {
            listeners[0] = Some(listen(&client, own)?);
        } else {
            listeners[0] = Some(listen(&client, Ipv4Addr::UNSPECIFIED.into())?);
            // Soft-iWARP has one port number for both families.
            listeners[1] = listen(&client, Ipv6Addr::UNSPECIFIED.into()).ok();
        }
        Ok(Self {
            _connection: connection,
            _listeners: listeners,
            _client: client,
        })
    }
}

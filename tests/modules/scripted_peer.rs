// SPDX-License-Identifier: GPL-2.0

//! A test peer. It sends the bytes given in its parameters, and logs
//! the bytes that it receives.

#![forbid(unsafe_code)]

use core::fmt;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{
    cm::{self, Connection, ListenHandler, Listener, Request, ServiceId},
    qp::{self, Init, QueuePair, SendQueue},
    Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain,
};

module! {
    type: ScriptedPeer,
    name: "scripted_peer",
    description: "Test peer that sends given bytes",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The address to connect to (default: listen)";
    service = "7470", "The service number";
    hello = "", "The private data of the REQ or REP, in hexadecimal";
    refusal = "", "Reject each REQ with this private data, in hexadecimal";
    frames = "", "Comma-separated frames in hexadecimal; the next is sent whenever a frame arrives";
    eager = "", "Whether to send the first frame unprompted (default: 1 for a client, 0 for a server)";
    length = "", "Pad or cut every frame to this length";
    attempts = "", "Connect this many times while loading, and drop each connection once it is answered";
}

const BUFFER_SIZE: usize = 256;
const ATTEMPTS_AT_ONCE: usize = 16;

fn service_id() -> Result<ServiceId> {
    Ok(ServiceId::from_port(service.parse()?.ok_or(EINVAL)?))
}

fn from_hex(text: &str) -> Result<KVec<u8>> {
    let mut bytes = KVec::new();
    for pair in text.as_bytes().chunks(2) {
        let byte = u8::from_str_radix(core::str::from_utf8(pair)?, 16);
        bytes.push(byte.map_err(|_| EINVAL)?, GFP_KERNEL)?;
    }
    Ok(bytes)
}

fn log(what: &str, bytes: &[u8]) {
    struct Hex<'a>(&'a [u8]);

    impl fmt::Display for Hex<'_> {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
        }
    }
    pr_info!("heard {} {}\n", what, format_args!("{}", Hex(bytes)));
}

struct Script {
    sends_first: bool,
    /// The frames still to send, in reverse order.
    unsent: KVec<KVec<u8>>,
}

impl Script {
    fn queue_pair(port: &Port, is_client: bool) -> Result<QueuePair<Self, Init>> {
        let (mut unsent, forced) = (KVec::new(), length.parse()?);
        for frame in frames.value()?.to_str()?.rsplit_terminator(',') {
            let mut bytes = from_hex(frame)?;
            bytes.resize(forced.unwrap_or(bytes.len()), 0, GFP_KERNEL)?;
            unsent.push(bytes, GFP_KERNEL)?;
        }
        let config = qp::Config::new(8, 8, forced.unwrap_or(0).max(BUFFER_SIZE));
        let pd = ProtectionDomain::new(port.device())?;
        let script = Self {
            sends_first: eager.parse()?.map_or(is_client, |flag: u8| flag != 0),
            unsent,
        };
        Ok(QueuePair::new(&pd, port, config, script)?)
    }

    fn send_next(&mut self, send: &mut SendQueue<'_>) {
        if let Some(Err(error)) = self.unsent.pop().map(|frame| send.send(&frame)) {
            pr_err!("{}\n", error);
        }
    }
}

impl qp::Handler for Script {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        if self.sends_first {
            self.send_next(send);
        }
    }

    fn received(&mut self, send: &mut SendQueue<'_>, frame: &[u8]) {
        log("frame", frame);
        self.send_next(send);
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!("closed: {}\n", reason);
    }
}

impl cm::Handler for Script {
    fn replied(&mut self, private_data: &[u8; cm::REP_PRIVATE_DATA]) -> Result {
        log("REP", private_data);
        Ok(())
    }

    fn rejected(&mut self, private_data: &[u8; cm::REJ_PRIVATE_DATA]) {
        log("REJ", private_data);
    }
}

struct Server(Option<Connection<Script>>);

impl Server {
    fn answer(&mut self, request: Request) -> Result {
        log("REQ", request.private_data());
        let reason = from_hex(refusal.value()?.to_str()?)?;
        if !reason.is_empty() {
            return Ok(request.reject(&reason)?);
        }
        let qp = Script::queue_pair(request.path().port(), false)?;
        self.0 = Some(request.accept(qp, &from_hex(hello.value()?.to_str()?)?)?);
        Ok(())
    }
}

impl ListenHandler for Server {
    fn request(&mut self, request: Request) {
        if let Err(errno) = self.answer(request) {
            pr_err!("cannot answer: {:?}\n", errno);
        }
    }
}

/// A handler that sends and logs nothing.
struct Silent;

impl qp::Handler for Silent {
    fn received(&mut self, _send: &mut SendQueue<'_>, _frame: &[u8]) {}
}

impl cm::Handler for Silent {}

/// Stores a port for [`flood`], which runs in `init` so that it does not block the client's
/// callbacks.
struct PortFinder(Arc<Mutex<Option<Port>>>);

impl ClientHandler for PortFinder {
    fn added(&self, device: Device) {
        *self.0.lock() = device.port(1);
    }
}

fn flood(port: &Port, count: usize) -> Result {
    let path = &Path::resolve(port, peer.parse()?.ok_or(EINVAL)?, Default::default())?;
    let private_data = &from_hex(hello.value()?.to_str()?)?;
    let (pd, mut accepted) = (ProtectionDomain::new(path.port().device())?, 0);
    for first in (0..count).step_by(ATTEMPTS_AT_ONCE) {
        let mut connections = KVec::new();
        for _ in (first..count).take(ATTEMPTS_AT_ONCE) {
            let qp = QueuePair::new(&pd, path.port(), qp::Config::new(1, 4, BUFFER_SIZE), Silent)?;
            connections.push(
                Connection::connect(qp, path, service_id()?, private_data)?,
                GFP_KERNEL,
            )?;
        }
        accepted += connections.iter().filter(|it| it.wait().is_ok()).count();
    }
    pr_info!("{} of {} attempts were accepted\n", accepted, count);
    Ok(())
}

fn start(device: &Device) -> Result<AnyHandle> {
    let Some(server) = peer.parse::<Address>()? else {
        let listener = Listener::new(device, service_id()?, Server(None))?;
        return Ok(KBox::new(listener, GFP_KERNEL)?);
    };
    let port = device.port(1).ok_or(ENODEV)?;
    let path = Path::resolve(&port, server, Default::default())?;
    let private_data = from_hex(hello.value()?.to_str()?)?;

    let qp = Script::queue_pair(&port, true)?;
    let connection = Connection::connect(qp, &path, service_id()?, &private_data)?;
    Ok(KBox::new(connection, GFP_KERNEL)?)
}

/// Starts the script on each new device, and keeps the latest listener or connection.
struct Runner(Pin<KBox<Mutex<Option<AnyHandle>>>>);

type AnyHandle = KBox<dyn Send>;

impl ClientHandler for Runner {
    fn added(&self, device: Device) {
        let started = start(&device).inspect_err(|errno| pr_err!("cannot start: {:?}\n", errno));
        *self.0.lock() = started.ok();
    }

    fn removed(&self, _device: &Device) {}
}

struct ScriptedPeer {
    _client: Client,
}

impl kernel::Module for ScriptedPeer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        if let Some(count) = attempts.parse()? {
            let found = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
            let client = Client::register(module, c"scripted_peer", PortFinder(found.clone()))?;
            let port = found.lock().take().ok_or(ENODEV)?;
            return flood(&port, count).map(|()| Self { _client: client });
        }
        let runner = Runner(KBox::pin_init(new_mutex!(None), GFP_KERNEL)?);
        let client = Client::register(module, c"scripted_peer", runner)?;
        Ok(Self { _client: client })
    }
}

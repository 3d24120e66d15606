// SPDX-License-Identifier: GPL-2.0

//! A peer on Tandem's default service that says what its parameters tell it to, and logs what it hears.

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
    peer = "", "Whom to connect to. Without it, listen";
    hello = "", "The private data of the REQ or REP, in hexadecimal";
    refusal = "", "Send a REJ with this instead of a REP";
    frames = "", "Comma list of frames: one answers each that arrives, and a client starts with one";
    eager = "", "Whether to start with a frame: by default 1 for a client and 0 for a server";
length = "", "Send every frame with this length, whatever it holds";
    attempts = "", "Connect this often while loading, and drop each connection once it has an answer";
}

const SERVICE: ServiceId = ServiceId::from_port(7470);
const BUFFER_SIZE: usize = 256;
const ATTEMPTS_AT_ONCE: usize = 16;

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
    speaks_first: bool,
    /// The next one is last.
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
            speaks_first: eager.parse()?.map_or(is_client, |flag: u8| flag != 0),
            unsent,
        };
        Ok(QueuePair::new(&pd, port, config, script)?)
    }

    fn speak(&mut self, send: &mut SendQueue<'_>) {
        if let Some(Err(error)) = self.unsent.pop().map(|frame| send.send(&frame)) {
            pr_err!("{}\n", error);
        }
    }
}

impl qp::Handler for Script {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        if self.speaks_first {
            self.speak(send);
        }
    }

    fn received(&mut self, send: &mut SendQueue<'_>, frame: &[u8]) {
        log("frame", frame);
        self.speak(send);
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

/// An end that says and logs nothing.
struct Mute;

impl qp::Handler for Mute {
    fn received(&mut self, _send: &mut SendQueue<'_>, _frame: &[u8]) {}
}

impl cm::Handler for Mute {}

/// Keeps a port for the flood, which must not hold up the client's callbacks.
struct Finder(Arc<Mutex<Option<Port>>>);

impl ClientHandler for Finder {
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
            let qp = QueuePair::new(&pd, path.port(), qp::Config::new(1, 4, BUFFER_SIZE), Mute)?;
            connections.push(
                Connection::connect(qp, path, SERVICE, private_data)?,
                GFP_KERNEL,
            )?;
        }
        accepted += connections.iter().filter(|it| it.wait().is_ok()).count();
    }
    pr_info!("{} of {} attempts were accepted\n", accepted, count);
    Ok(())
}

fn start(device: &Device) -> Result<Anything> {
    let Some(server) = peer.parse::<Address>()? else {
        let listener = Listener::new(device, SERVICE, Server(None))?;
        return Ok(KBox::new(listener, GFP_KERNEL)?);
    };
    let port = device.port(1).ok_or(ENODEV)?;
    let path = Path::resolve(&port, server, Default::default())?;
    let private_data = from_hex(hello.value()?.to_str()?)?;

    let qp = Script::queue_pair(&port, true)?;
    let connection = Connection::connect(qp, &path, SERVICE, &private_data)?;
    Ok(KBox::new(connection, GFP_KERNEL)?)
}

/// The listener or connection of the latest device.
struct Kept(Pin<KBox<Mutex<Option<Anything>>>>);

type Anything = KBox<dyn Send>;

impl ClientHandler for Kept {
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
            let client = Client::register(module, c"scripted_peer", Finder(found.clone()))?;
            let port = found.lock().take().ok_or(ENODEV)?;
            return flood(&port, count).map(|()| Self { _client: client });
        }
        let kept = Kept(KBox::pin_init(new_mutex!(None), GFP_KERNEL)?);
        let client = Client::register(module, c"scripted_peer", kept)?;
        Ok(Self { _client: client })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The verbs of `verbs_peer/`, through the `rdma` crate alone: what the library costs.
//!
//! Both ends are on the port that has the address `local`. Loading returns when the work is done.

#![forbid(unsafe_code)]

use core::str::FromStr;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Completion, Mutex},
    time::{Instant, Monotonic},
};
use rdma::{
    cm::{self, Connection, ListenHandler, Listener, Request, ServiceId},
    memory::Remote,
    qp::{self, QueuePair, SendQueue},
    Access, Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain, TextParam,
};

#[path = "library_peer/write.rs"]
mod write;

#[allow(unreachable_pub)]
#[path = "../../rust/protocol/check/pattern.rs"]
mod pattern;

module! {
    type: LibraryPeer,
    name: "library_peer",
    description: "The benchmark's baseline again, on the rdma crate",
    license: "GPL",
}

rdma::text_params! {
    local = "", "This node's address";
    mode = "ping", "ping (the default), stream or write";
    count = "1000", "Messages, from 1 (default 1000)";
    size = "64", "Bytes a message, up to 1048576 (default 64)";
    poll = "softirq", "Where completions are handled: softirq (the default) or workqueue";
}

const SERVICE: ServiceId = ServiceId::from_port(7473);
const SENDS: usize = 64;
const RECEIVES: u32 = 128;
/// A server grants this many messages at a time.
const BATCH: u32 = 32;
const GRANT: usize = size_of::<u32>();
const ALL_VERIFIED: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Workload {
    streams: bool,
    writes: bool,
    messages: u32,
    len: usize,
    polling: qp::Polling,
}

impl Workload {
    fn queue_pair<H: qp::Handler>(
        &self,
        port: &Port,
        handler: impl FnOnce(&ProtectionDomain) -> Result<H>,
    ) -> Result<QueuePair<H, qp::Init>> {
        let mut config = qp::Config::new(SENDS, RECEIVES as usize, self.len.max(GRANT));
        config.polling = self.polling;
        if self.writes {
            (config.message_size, config.remote_access) = (Remote::SIZE, Access::Write);
        }
        let pd = ProtectionDomain::new(port.device()).map_err(explain)?;
        QueuePair::new(&pd, port, config, handler(&pd)?).map_err(explain)
    }

    /// Whether there was room.
    #[inline(always)]
    fn send(&self, send: &mut SendQueue<'_>, number: u32) -> bool {
        let Some(mut slot) = send.reserve() else {
            return false;
        };
        pattern::fill(number.into(), 0, &mut slot[..self.len]);
        slot.post(self.len).is_ok()
    }

    #[inline]
    fn is_right(&self, message: &[u8], number: u32) -> bool {
        message.len() == self.len && pattern::verify(number.into(), 0, message).is_ok()
    }
}

struct Server {
    work: Workload,
    verified: u32,
    granted: u32,
    done: Arc<Completion>,
}

impl Server {
    fn grant(&mut self, send: &mut SendQueue<'_>, credit: u32) {
        if send.send(&credit.to_le_bytes()).is_ok() {
            self.granted = credit;
        }
    }
}

impl qp::Handler for Server {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        self.grant(send, RECEIVES);
    }

    #[inline]
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if !self.work.is_right(message, self.verified) {
            pr_err!("message {} is wrong\n", self.verified);
            return self.done.complete_all();
        }
        self.verified += 1;
        if !self.work.streams {
            self.work.send(send, self.verified - 1);
        } else if self.verified == self.work.messages {
            self.grant(send, ALL_VERIFIED);
        } else if self.verified + RECEIVES - self.granted >= BATCH {
            self.grant(send, self.verified + RECEIVES);
        }
    }
}

impl cm::Handler for Server {}

struct Acceptor<H: cm::Handler> {
    qp: Option<QueuePair<H, qp::Init>>,
    connection: Option<Connection<H>>,
}

impl<H: cm::Handler> ListenHandler for Acceptor<H> {
    fn request(&mut self, request: Request) {
        if let Some(qp) = self.qp.take() {
            self.connection = request.accept(qp, &[]).ok();
        }
    }
}

struct Caller {
    work: Workload,
    sent: u32,
    verified: u32,
    credit: u32,
    started: Instant<Monotonic>,
    elapsed_ns: Option<i64>,
    done: Arc<Completion>,
}

impl Caller {
    #[inline]
    fn send_what_is_due(&mut self, send: &mut SendQueue<'_>) {
        let limit = match self.work.streams {
            true => self.credit,
            false => self.verified + 1,
        };
        while self.sent < limit.min(self.work.messages) && self.work.send(send, self.sent) {
            self.sent += 1;
        }
    }
}

impl qp::Handler for Caller {
    #[inline]
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if self.work.streams || self.credit == 0 {
            if self.credit == 0 {
                self.started = Instant::now();
            }
            self.credit = message.try_into().map_or(0, u32::from_le_bytes);
        } else if self.work.is_right(message, self.verified) {
            self.verified += 1;
        } else {
            pr_err!("reply {} is wrong\n", self.verified);
            return self.done.complete_all();
        }
        if self.credit == ALL_VERIFIED || self.verified == self.work.messages {
            self.elapsed_ns = Some(self.started.elapsed().as_nanos());
            return self.done.complete_all();
        }
        self.send_what_is_due(send);
    }

    #[inline]
    fn sent(&mut self, send: &mut SendQueue<'_>) {
        self.send_what_is_due(send);
    }

    fn closed(&mut self, reason: rdma::Error) {
        if self.elapsed_ns.is_none() {
            pr_err!("{}\n", reason);
        }
        self.done.complete_all();
    }
}

impl cm::Handler for Caller {}

/// Gives the time that the messages took, if all were right.
fn run(path: &Path, work: Workload, done: &Arc<Completion>) -> Result<Option<i64>> {
    let port = path.port();
    if work.writes {
        let target = work.queue_pair(port, |pd| write::Target::new(pd, work, done.clone()))?;
        let writer = work.queue_pair(port, |pd| write::Writer::new(pd, work, done.clone()))?;
        return meet(path, target, writer, done, |writer| writer.elapsed_ns).map_err(explain);
    }
    let server = Server {
        work,
        verified: 0,
        granted: 0,
        done: done.clone(),
    };
    let caller = Caller {
        work,
        sent: 0,
        verified: 0,
        credit: 0,
        started: Instant::now(),
        elapsed_ns: None,
        done: done.clone(),
    };
    let (server, caller) = (
        work.queue_pair(port, |_| Ok(server))?,
        work.queue_pair(port, |_| Ok(caller))?,
    );
    meet(path, server, caller, done, |caller| caller.elapsed_ns).map_err(explain)
}

/// Connects the two, and waits until either is `done`.
fn meet<S: cm::Handler, C: cm::Handler>(
    path: &Path,
    server: QueuePair<S, qp::Init>,
    client: QueuePair<C, qp::Init>,
    done: &Completion,
    result: impl FnOnce(&mut C) -> Option<i64>,
) -> rdma::Result<Option<i64>> {
    let acceptor = Acceptor {
        qp: Some(server),
        connection: None,
    };
    let _listener = Listener::new(path.port().device(), SERVICE, acceptor)?;
    let connection = Connection::connect(client, path, SERVICE, &[])?;
    done.wait_for_completion();
    connection.with_handler(result)
}

fn explain(error: rdma::Error) -> Error {
    pr_err!("{}\n", error);
    error.into()
}

struct Finder(Address, Arc<Mutex<Option<Port>>>);

impl ClientHandler for Finder {
    fn added(&self, device: Device) {
        let mut ports = device.ports();
        if let Some(port) = ports.find(|port| port.leads_to(self.0) == Ok(true)) {
            *self.1.lock() = Some(port);
        }
    }
}

fn parse<T: FromStr>(parameter: &TextParam) -> Result<T> {
    parameter.value()?.to_str()?.parse().map_err(|_| EINVAL)
}

struct LibraryPeer;

impl kernel::Module for LibraryPeer {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let (streams, writes) = match mode.value()?.to_str()? {
            "ping" => (false, false),
            "stream" => (true, false),
            "write" => (false, true),
            _ => return Err(EINVAL),
        };
        let work = Workload {
            streams,
            writes,
            messages: parse::<core::num::NonZeroU32>(&count)?.get(),
            len: parse(&size)?,
            polling: match poll.value()?.to_str()? {
                "softirq" => qp::Polling::SoftIrq,
                "workqueue" => qp::Polling::Workqueue,
                _ => return Err(EINVAL),
            },
        };
        let address = parse(&local)?;
        let found = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let _client = Client::register(module, c"library_peer", Finder(address, found.clone()))?;
        let port = found.lock().take().ok_or(ENODEV)?;
        let done = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
        let path = Path::resolve(&port, address, Default::default()).map_err(explain)?;
        let elapsed_ns = run(&path, work, &done)?;
        pr_info!("elapsed_ns={}\n", elapsed_ns.ok_or(EIO)?);
        Ok(Self)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! An NVMe over RDMA host that runs a script of commands while it loads, on pages of its own.
//! `tests/guest/nvme_host.py` writes the scripts.
//!
//! Steps are separated by commas. Each is `KIND:QUEUE:BYTES:SEED:COUNT:PATCH`, and sends `COUNT` commands at
//! once, for consecutive ranges of 512-byte blocks. A command starts out as zeros with its ID and its data
//! descriptor, and `PATCH` is XORed onto it: `OFFSET=HEX`, separated by slashes. Offsets from 64 on are in
//! the data. A queue is connected when a step first names it.

#![forbid(unsafe_code)]

use core::net::{IpAddr, SocketAddr};
use kernel::{
    new_condvar, new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{Arc, CondVar, CondVarTimeoutResult, Mutex},
    time::msecs_to_jiffies,
};
use rdma::{
    cma::{Connection, Route},
    io::{self, Context, Exposure, Mailbox, OwnedPages, Pages, Queue, Received, Refused},
    Access, Cause, Client, ClientHandler,
};

module! {
    type: Host,
    name: "nvme_host",
    description: "A scripted NVMe over RDMA host",
    license: "GPL",
}

rdma::text_params! {
    peer = "", "The target's address";
    source = "", "The address to connect from";
    nqn = "tandem", "The subsystem";
    size = "16", "The size that it gives for each queue";
    request = "", "A patch for the private data of each I/O queue's request";
    script = "", "The steps";
}

const DEPTH: usize = 64;
/// What a buffer holds before the target has written to it.
const UNTOUCHED: u8 = 0xaa;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// `n`: no data.
    Plain,
    /// `s`: only the first `BYTES` of the command are sent.
    Short,
    /// `c`: the data follows in the capsule.
    Capsule,
    /// `r` and `w`: the target writes or reads the data, and invalidates its key. `R` and `W`: it is not asked
    /// to. `k` is `w` for the data of a Connect command.
    Keyed { access: Access, invalidates: bool },
}

/// One command, from its step to its end.
struct Job {
    kind: Kind,
    command: [u8; 64],
    len: usize,
    pages: Option<OwnedPages>,
    exposure: Option<Exposure>,
    is_sent: bool,
    is_lent: bool,
    /// The status, and the result.
    answer: Option<(u16, u32)>,
}

#[derive(Default)]
struct Progress {
    done: KVec<Job>,
    closed: bool,
}

#[pin_data]
struct Results {
    #[pin]
    progress: Mutex<Progress>,
    #[pin]
    changed: CondVar,
}

struct Handler {
    results: Arc<Results>,
    /// By command ID.
    jobs: KVec<Job>,
    /// How many requests have been posted, and how many have come back.
    lent: usize,
    returned: usize,
}

impl Handler {
    /// Takes every job as far as it can go, and reports them once all are done.
    fn advance(&mut self, io: &mut Context<'_, Self>) {
        for id in 0..self.jobs.len() {
            match self.post(io, id) {
                Err(error) if error.cause() == Cause::QueueFull => {}
                Err(error) if io.is_open() => {
                    pr_err!("{}\n", error);
                    io.disconnect();
                }
                _ => {}
            }
        }
        if !self.jobs.is_empty()
            && self
                .jobs
                .iter()
                .all(|job| job.answer.is_some() && !job.is_lent)
        {
            self.results.progress.lock().done = core::mem::take(&mut self.jobs);
            self.results.changed.notify_all();
        }
    }

    fn post(&mut self, io: &mut Context<'_, Self>, id: usize) -> rdma::Result {
        let job = &mut self.jobs[id];
        if let Some(exposure) = job.exposure.take_if(|_| job.answer.is_some()) {
            return io.revoke(exposure).map_err(|Refused(error, exposure)| {
                job.exposure = Some(exposure);
                error
            });
        }
        if job.is_sent {
            return Ok(());
        }
        let mut descriptor = [0; 16];
        if let Some(pages) = job.pages.take() {
            let posted = match job.kind {
                Kind::Keyed { access, .. } => io.expose(pages, access, id).map(Some),
                _ => {
                    descriptor[8..12].copy_from_slice(&(job.len as u32).to_le_bytes());
                    descriptor[15] = 0x01;
                    io.send_with_pages(&with_descriptor(job.command, descriptor), pages, id)
                        .map(|()| None)
                }
            };
            job.exposure = posted.map_err(|Refused(error, (pages, _))| {
                job.pages = Some(pages);
                error
            })?;
            (job.is_lent, job.is_sent) = (true, job.exposure.is_none());
            self.lent += 1;
        }
        descriptor[15] = 0x40;
        if let (Some(exposure), Kind::Keyed { invalidates, .. }) = (&job.exposure, job.kind) {
            let remote = exposure.remote();
            descriptor[..8].copy_from_slice(&remote.address().to_le_bytes());
            descriptor[8..12].copy_from_slice(&(remote.size() as u32).to_le_bytes());
            descriptor[11..15].copy_from_slice(&remote.key().to_le_bytes());
            descriptor[15] |= if invalidates { 0xf } else { 0 };
        }
        if !job.is_sent {
            let len = if job.kind == Kind::Short { job.len } else { 64 };
            io.send(&with_descriptor(job.command, descriptor)[..len])?;
            job.is_sent = true;
        }
        Ok(())
    }
}

fn with_descriptor(mut command: [u8; 64], descriptor: [u8; 16]) -> [u8; 64] {
    (command[24..].iter_mut().zip(descriptor)).for_each(|(byte, other)| *byte ^= other);
    command
}

impl io::Handler for Handler {
    type Pages = OwnedPages;
    type Tag = usize;
    type Mail = KVec<Job>;

    fn mail(&mut self, io: &mut Context<'_, Self>, jobs: KVec<Job>) {
        self.jobs = jobs;
        self.advance(io);
    }

    fn received(&mut self, io: &mut Context<'_, Self>, response: Received) {
        let word = |at: usize| {
            response
                .get(at..at + 2)
                .map_or(0, |it| u16::from_le_bytes([it[0], it[1]]))
        };
        if let Some(job) = self.jobs.get_mut(usize::from(word(12))) {
            job.answer = Some((word(14) >> 1, u32::from(word(2)) << 16 | u32::from(word(0))));
        }
        drop(response);
        self.advance(io);
    }

    fn completed(
        &mut self,
        io: &mut Context<'_, Self>,
        id: usize,
        pages: OwnedPages,
        _: rdma::Result,
    ) {
        self.returned += 1;
        (self.jobs[id].pages, self.jobs[id].is_lent) = (Some(pages), false);
        self.jobs[id].is_sent = true;
        self.advance(io);
    }

    fn has_room(&mut self, io: &mut Context<'_, Self>) {
        self.advance(io);
    }

    fn closed(&mut self, reason: rdma::Error) {
        pr_info!(
            "closed with {} of {} requests back: {}\n",
            self.returned,
            self.lent,
            reason
        );
        self.results.progress.lock().closed = true;
        self.results.changed.notify_all();
    }
}

fn pattern(seed: usize, at: usize) -> u8 {
    (seed + at + at / 251) as u8
}

fn apply(patch: &str, mut xor: impl FnMut(usize, u8) -> Option<()>) -> Option<()> {
    for part in patch.split('/').filter(|part| !part.is_empty()) {
        let (offset, hex) = part.split_once('=')?;
        for index in 0..hex.len() / 2 {
            xor(
                offset.parse::<usize>().ok()? + index,
                u8::from_str_radix(&hex[2 * index..][..2], 16).ok()?,
            )?;
        }
    }
    Some(())
}

struct Link {
    id: u16,
    mailbox: Mailbox<KVec<Job>>,
    results: Arc<Results>,
    _connection: Connection<Queue<Handler>>,
}

struct Devices;

impl ClientHandler for Devices {}

struct Host {
    links: KVec<Link>,
    controller: u16,
    client: Client,
}

impl Host {
    fn connect(&self, id: u16) -> Result<Link> {
        let log = |error: &rdma::Error| pr_err!("queue {}: {}\n", id, error);
        let (target, from): (IpAddr, Option<IpAddr>) =
            (peer.parse()?.ok_or(EINVAL)?, source.parse()?);
        let from = from.map(|ip| SocketAddr::new(ip, 0));
        let route =
            Route::resolve(&self.client, from, SocketAddr::new(target, 4420)).inspect_err(log)?;
        let (port, entries) = (route.port(), size.parse::<u16>()?.ok_or(EINVAL)?);
        let limits = port.device().limits();
        let mut config = io::Config::new(DEPTH.min(limits.queue_depth), 64, 16);
        config.exposure_pages = limits.region_size.min(512 << 10) / PAGE_SIZE;
        let results = pin_init!(Results { progress <- new_mutex!(Progress::default()), changed <- new_condvar!() });
        let results = Arc::pin_init(results, GFP_KERNEL)?;
        let handler = Handler {
            results: results.clone(),
            jobs: KVec::new(),
            lent: 0,
            returned: 0,
        };
        let queue = Queue::new(port, config, handler).inspect_err(log)?;

        let (mut data, mut answer) = ([0; 32], [0; 4]);
        for (at, word) in [
            (2, id),
            (4, entries),
            (6, entries - 1),
            (8, self.controller),
        ] {
            data[at..at + 2].copy_from_slice(&word.to_le_bytes());
        }
        if id != 0 {
            apply(request.value()?.to_str()?, |at, byte| {
                data.get_mut(at).map(|it| *it ^= byte)
            })
            .ok_or(EINVAL)?;
        }
        let mailbox = queue.mailbox();
        let connected = route.connect(queue, &data, &mut answer);
        pr_info!("queue {}: the target says {}\n", id, answer[2]);
        Ok(Link {
            id,
            mailbox,
            results,
            _connection: connected.inspect_err(log)?,
        })
    }

    fn job(
        &self,
        kind: &str,
        queue: u16,
        len: usize,
        seed: usize,
        id: usize,
        patch: &str,
    ) -> Result<Job> {
        let keyed = |access, invalidates| Kind::Keyed {
            access,
            invalidates,
        };
        let mut data = KVVec::from_elem(UNTOUCHED, len, GFP_KERNEL)?;
        if matches!(kind, "w" | "W" | "c") {
            data.iter_mut()
                .enumerate()
                .for_each(|(at, byte)| *byte = pattern(seed + id, at));
        } else if kind == "k" {
            let (name, host) = (nqn.value()?, b"nqn.2014-08.org.example:nvme_host");
            data.fill(0);
            data[16..18].copy_from_slice(
                &if queue == 0 {
                    u16::MAX
                } else {
                    self.controller
                }
                .to_le_bytes(),
            );
            data[256..][..name.to_bytes().len()].copy_from_slice(name.to_bytes());
            data[512..][..host.len()].copy_from_slice(host);
        }
        let mut command = [0; 64];
        (command[1], command[2]) = (0x40, id as u8);
        let xor = |at: usize, byte| {
            command
                .get_mut(at)
                .or_else(|| data.get_mut(at - 64))
                .map(|it| *it ^= byte)
        };
        apply(patch, xor).ok_or(EINVAL)?;
        let block = u64::from_le_bytes(core::array::from_fn(|at| command[40 + at]));
        command[40..48].copy_from_slice(&block.wrapping_add((id * len / 512) as u64).to_le_bytes());
        let kind = match kind {
            "n" => Kind::Plain,
            "s" => Kind::Short,
            "c" => Kind::Capsule,
            "r" | "R" => keyed(Access::Write, kind == "r"),
            _ => keyed(Access::Read, kind != "W"),
        };
        let mut pages = OwnedPages::new(len)?;
        pages.copy_from(0, &data)?;
        let pages = (!matches!(kind, Kind::Plain | Kind::Short)).then_some(pages);
        Ok(Job {
            kind,
            command,
            len,
            pages,
            exposure: None,
            is_sent: false,
            is_lent: false,
            answer: None,
        })
    }

    /// Returns `false` if the connection has ended.
    fn step(&mut self, text: &str) -> Result<bool> {
        let mut words = text.split(':');
        let kind = words.next().ok_or(EINVAL)?;
        let mut number = || {
            words
                .next()
                .and_then(|it| it.parse::<usize>().ok())
                .ok_or(EINVAL)
        };
        let (queue, len, seed, count) = (number()? as u16, number()?, number()?, number()?);
        let patch = words.next().unwrap_or_default();
        if self.links.iter().all(|link| link.id != queue) {
            self.links.push(self.connect(queue)?, GFP_KERNEL)?;
        }
        let mut jobs = KVec::new();
        for id in 0..count {
            jobs.push(self.job(kind, queue, len, seed, id, patch)?, GFP_KERNEL)?;
        }
        let link = self
            .links
            .iter()
            .find(|link| link.id == queue)
            .ok_or(EINVAL)?;
        // If it is refused, `closed` is on its way.
        let _ = link.mailbox.send(jobs);
        let mut progress = link.results.progress.lock();
        while progress.done.is_empty() && !progress.closed {
            let waited = link
                .results
                .changed
                .wait_interruptible_timeout(&mut progress, msecs_to_jiffies(50_000));
            if !matches!(waited, CondVarTimeoutResult::Woken { .. }) {
                return Err(ETIMEDOUT);
            }
        }
        let done = core::mem::take(&mut progress.done);
        drop(progress);
        for (id, job) in done.iter().enumerate() {
            let (status, result) = job.answer.ok_or(EINVAL)?;
            if (kind, queue, status) == ("k", 0, 0) {
                self.controller = result as u16;
            }
            pr_info!(
                "answer {:#x} {:#x} {}\n",
                status,
                result,
                describe(job, seed + id)?
            );
        }
        Ok(!done.is_empty())
    }
}

/// What the job's pages hold.
fn describe(job: &Job, seed: usize) -> Result<&'static str> {
    let Some(pages) = &job.pages else {
        return Ok("none");
    };
    let mut data = KVVec::from_elem(0, pages.size(), GFP_KERNEL)?;
    pages.copy_to(0, &mut data)?;
    Ok(match () {
        () if data
            .iter()
            .enumerate()
            .all(|(at, &byte)| byte == pattern(seed, at)) =>
        {
            "pattern"
        }
        () if data.iter().all(|&byte| byte == UNTOUCHED) => "untouched",
        () if data.iter().all(|&byte| byte == 0) => "zeros",
        () => "other",
    })
}

impl kernel::Module for Host {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let client = Client::register(module, c"nvme_host", Devices)?;
        let mut host = Self {
            links: KVec::new(),
            controller: 0,
            client,
        };
        for step in script.value()?.to_str()?.split(',') {
            if !host.step(step)? {
                break;
            }
        }
        Ok(host)
    }
}

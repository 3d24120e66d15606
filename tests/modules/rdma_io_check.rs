// SPDX-License-Identifier: GPL-2.0

//! Checks the promises of `rdma::io`, `rdma::cma` and `rdma_support::block` while it loads, by connecting to
//! itself. It logs one line for each check, and with `leak` it leaves objects to the unloading.

#![forbid(unsafe_code)]

use core::net::{IpAddr, SocketAddr};
use kernel::{
    new_mutex,
    page::PAGE_SIZE,
    prelude::*,
    sync::{rcu, Arc, Mutex},
    time::{delay::fsleep, Delta},
};
use rdma::{
    block::{BlockDevice, Mode, Operation},
    cma::{ListenHandler, Listener, Request, Route},
    io::{self, Context, Exposure, Mailbox, OwnedPages, Queue, Received, Refused},
    memory::{Buffer, Remote},
    qp::{self, QueuePair, SendQueue},
    Access, Address, Cause, Client, ClientHandler, Device, LinkLayer, Path, Port, ProtectionDomain,
};

module! {
    type: Check,
    name: "rdma_io_check",
    description: "Checks of rdma::io and rdma::cma",
    license: "GPL",
}

rdma::text_params! {
    address = "", "An address of this node";
    lid = "", "Instead: the LID of its first port, to connect without rdma_cm";
    leak = "false", "Whether to leak a connection, a route, the listener and the client, or the disk";
    disk = "", "Instead: a slow block device of 512-byte blocks";
}

fn check(name: &str, holds: bool) {
    pr_info!("{}: {}\n", if holds { "ok" } else { "FAILED" }, name);
}

/// What a handler has been told.
#[derive(Default)]
struct Seen {
    messages: KVec<Received>,
    completions: KVec<(u32, OwnedPages, rdma::Result)>,
    exposures: KVec<Exposure>,
    posted: usize,
    rooms: usize,
    expirations: usize,
    errands: usize,
    closed: Option<rdma::Error>,
}

type Errand = KBox<dyn FnMut(&mut Context<'_, Puppet>, &mut Seen) -> Result + Send>;

/// Records its calls, and runs the closures that it is sent.
struct Puppet(Arc<Mutex<Seen>>);

impl io::Handler for Puppet {
    type Pages = OwnedPages;
    type Tag = u32;
    type Mail = Errand;

    fn received(&mut self, _: &mut Context<'_, Self>, message: Received) {
        let _ = self.0.lock().messages.push(message, GFP_KERNEL);
    }

    fn completed(
        &mut self,
        _: &mut Context<'_, Self>,
        tag: u32,
        pages: OwnedPages,
        result: rdma::Result,
    ) {
        let _ = self
            .0
            .lock()
            .completions
            .push((tag, pages, result), GFP_KERNEL);
    }

    fn mail(&mut self, io: &mut Context<'_, Self>, mut errand: Errand) {
        let mut seen = self.0.lock();
        if let Err(errno) = errand(io, &mut seen) {
            pr_err!("FAILED: an errand, with {:?}\n", errno);
        }
        seen.errands += 1;
    }

    fn has_room(&mut self, _: &mut Context<'_, Self>) {
        self.0.lock().rooms += 1;
    }

    fn expired(&mut self, _: &mut Context<'_, Self>) {
        self.0.lock().expirations += 1;
    }

    fn closed(&mut self, reason: rdma::Error) {
        self.0.lock().closed = Some(reason);
    }
}

fn wait_until(mut holds: impl FnMut() -> bool) -> Result {
    for _ in 0..4000 {
        if holds() {
            return Ok(());
        }
        fsleep(Delta::from_millis(5));
    }
    Err(ETIMEDOUT)
}

#[derive(Clone)]
struct End {
    seen: Arc<Mutex<Seen>>,
    mailbox: Mailbox<Errand>,
}

impl End {
    fn new(port: &Port, depth: usize) -> Result<(Self, Queue<Puppet>)> {
        let seen = Arc::pin_init(new_mutex!(Seen::default()), GFP_KERNEL)?;
        let mut config = io::Config::new(depth, 16, 64);
        (config.sends, config.transfer_pages, config.exposure_pages) = (4, 4, 4);
        let queue = Queue::new(port, config, Puppet(seen.clone()))?;
        let mailbox = queue.mailbox();
        Ok((Self { seen, mailbox }, queue))
    }

    fn run(
        &self,
        errand: impl FnMut(&mut Context<'_, Puppet>, &mut Seen) -> Result + Send + 'static,
    ) -> Result {
        let before = self.seen.lock().errands;
        let errand: Errand = KBox::new(errand, GFP_KERNEL)?;
        self.mailbox.send(errand).map_err(errno)?;
        self.wait(|seen| seen.errands != before)
    }

    fn wait(&self, holds: impl Fn(&Seen) -> bool) -> Result {
        wait_until(|| holds(&self.seen.lock()))
    }

    fn completion(&self) -> Result<(u32, OwnedPages, rdma::Result)> {
        self.wait(|seen| !seen.completions.is_empty())?;
        self.seen.lock().completions.pop().ok_or(EINVAL)
    }

    fn expose(&self, fill: u8, access: Access, tag: u32) -> Result<Remote> {
        self.run(move |io, seen| {
            Ok(seen.exposures.push(
                io.expose(filled(fill)?, access, tag).map_err(errno)?,
                GFP_KERNEL,
            )?)
        })?;
        // The registration is posted after the errand, and a message would follow it.
        self.run(|io, _| Ok(io.send(b"")?))?;
        self.seen
            .lock()
            .exposures
            .last()
            .map(Exposure::remote)
            .ok_or(EINVAL)
    }

    fn revoke(&self) -> Result {
        self.run(|io, seen| {
            io.revoke(seen.exposures.pop().ok_or(EINVAL)?)
                .map_err(errno)
        })
    }

    fn take_message(&self) -> Result<Received> {
        self.wait(|seen| !seen.messages.is_empty())?;
        self.seen.lock().messages.remove(0).map_err(|_| EINVAL)
    }
}

fn errno<T>(refused: Refused<T>) -> Error {
    pr_err!("{}\n", refused.0);
    refused.0.into()
}

fn cause<T, U>(result: Result<T, Refused<U>>) -> Option<Cause> {
    result.err().map(|refused| refused.0.cause())
}

const SIZE: usize = 2 * PAGE_SIZE + 100;

fn filled(byte: u8) -> Result<OwnedPages> {
    let mut pages = OwnedPages::new(SIZE)?;
    pages.copy_from(0, &KVec::from_elem(byte, SIZE, GFP_KERNEL)?)?;
    Ok(pages)
}

fn holds(pages: &OwnedPages, byte: u8) -> bool {
    let bytes = KVec::from_elem(!byte, SIZE, GFP_KERNEL);
    bytes.is_ok_and(|mut bytes| {
        pages.copy_to(0, &mut bytes).is_ok() && bytes.iter().all(|&it| it == byte)
    })
}

struct Echo(bool);

impl qp::Handler for Echo {
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        self.0 = message == b"pong";
        if message == b"ping" {
            let _ = send.send(b"pong");
        }
    }
}

fn echo_qp(port: &Port) -> rdma::Result<QueuePair<Echo, qp::Init>> {
    QueuePair::new(
        &ProtectionDomain::new(port.device())?,
        port,
        qp::Config::new(4, 4, 16),
        Echo(false),
    )
}

/// The request's first byte says what to do.
struct Server(Arc<Mutex<Option<End>>>, KVec<KBox<dyn Send>>);

impl Server {
    fn keep(&mut self, connection: impl Send + 'static) -> Result {
        let connection: KBox<dyn Send> = KBox::new(connection, GFP_KERNEL)?;
        Ok(self.1.push(connection, GFP_KERNEL)?)
    }

    fn answer(&mut self, request: Request) -> Result {
        match request.private_data()[0] {
            b'q' => {
                self.keep(echo_qp(request.port()).and_then(|qp| request.accept(qp, b"yes"))?)?
            }
            b'i' => {
                let (end, queue) = End::new(request.port(), request.private_data()[1].into())?;
                self.keep(request.accept(queue, &[])?)?;
                *self.0.lock() = Some(end);
            }
            _ => request.reject(b"no")?,
        }
        Ok(())
    }
}

impl ListenHandler for Server {
    fn request(&mut self, request: Request) {
        if let Err(errno) = self.answer(request) {
            pr_err!("FAILED: answering, with {:?}\n", errno);
        }
    }
}

/// Keeps the first port.
struct Devices(Arc<Mutex<Option<Port>>>);

impl ClientHandler for Devices {
    fn added(&self, device: Device) {
        let mut first = self.0.lock();
        *first = first.take().or(device.ports().next());
    }
}

struct Lab {
    client: Client,
    address: SocketAddr,
    /// To connect by hand instead.
    path: Option<Path>,
    accepted: Arc<Mutex<Option<End>>>,
}

impl Lab {
    fn route(&self) -> rdma::Result<Route> {
        Route::resolve(&self.client, None, self.address).inspect_err(|error| pr_err!("{}\n", error))
    }

    /// The last value keeps the connection, until it is called.
    fn pair(&self, depth: u8) -> Result<(End, End, impl FnOnce())> {
        let (near, far, connection, queues);
        if let Some(path) = &self.path {
            let [one, other] = [(); 2].map(|()| End::new(path.port(), depth.into()));
            let ((one, first), (other, second)) = (one?, other?);
            let (number, psn) = (first.number(), first.psn());
            let first = first.connect(path, second.number(), second.psn())?;
            (near, far, connection) = (one, other, None);
            queues = Some((first, second.connect(path, number, psn)?));
        } else {
            let route = self.route()?;
            let (end, queue) = End::new(route.port(), depth.into())?;
            connection = Some(route.connect(queue, &[b'i', depth], &mut [])?);
            wait_until(|| self.accepted.lock().is_some())?;
            (near, far, queues) = (end, self.accepted.lock().take().ok_or(EINVAL)?, None);
        }
        Ok((near, far, move || drop((connection, queues))))
    }

    /// Posts READs and WRITEs until the table or the send queue is full, again and again.
    fn pressure(&self) -> Result {
        let (near, far, _connection) = self.pair(24)?;
        let [source, sink] = [
            near.expose(5, Access::Read, 0)?,
            near.expose(0, Access::Write, 0)?,
        ];
        let mut is_right = true;
        for round in 1..=3 {
            far.run(move |io, seen| loop {
                let posted = match seen.posted % 3 {
                    0 => io.read(filled(0)?, source, 5),
                    1 if seen.posted < 4 => io.write_unsignalled(filled(6)?, sink, 6),
                    _ => io.write(filled(6)?, sink, 6),
                };
                match cause(posted) {
                    None => seen.posted += 1,
                    refusal => {
                        return (refusal == Some(Cause::QueueFull))
                            .then_some(())
                            .ok_or(EINVAL)
                    }
                }
            })?;
            far.wait(|seen| seen.completions.len() == seen.posted && seen.rooms == round)?;
            let seen = far.seen.lock();
            is_right &= seen.posted >= 8 * round;
            is_right &= (seen.completions.iter())
                .all(|(tag, pages, result)| result.is_ok() && holds(pages, *tag as u8));
        }
        // Exposures could fill the rest of the table, so this must end by itself.
        far.run(move |io, _| io.write_unsignalled(filled(6)?, sink, 6).map_err(errno))?;
        far.wait(|seen| seen.completions.len() > seen.posted)?;
        near.revoke()?;
        check(
            "a full queue loses nothing",
            is_right && holds(&near.completion()?.1, 6),
        );
        Ok(())
    }

    fn handshakes(&self) -> Result {
        let again = Listener::new(
            &self.client,
            self.address,
            Server(self.accepted.clone(), KVec::new()),
        );
        check(
            "a port has one listener",
            again.is_err_and(|it| it.cause() == Cause::AddressInUse(self.address)),
        );

        let (route, mut answer) = (self.route()?, [1; 4]);
        let qp = echo_qp(route.port())?;
        let refused = route.connect(qp, b"x", &mut answer);
        check(
            "a rejection has its data",
            matches!(
                refused.map(drop).map_err(|it| it.cause()),
                Err(Cause::Rejected(_))
            ) && answer == *b"no\0\0",
        );

        let route = self.route()?;
        let port = route.port().clone();
        let connection = route.connect(echo_qp(&port)?, b"q", &mut answer)?;
        let qp = connection.queue_pair()?.ok_or(EINVAL)?;
        qp.send_with(|_, send| send.send(b"ping"))??;
        wait_until(|| qp.with_handler(|echo| echo.0) == Ok(true))?;
        check("a queue pair connects through rdma_cm", answer == *b"yes\0");
        if port.link_layer() == LinkLayer::Iwarp {
            let buffer = Buffer::new(&ProtectionDomain::new(port.device())?, 8)?;
            let read = qp.send_with(|_, send| cause(send.read(buffer, Remote::new(0, 0, 8))))?;
            check(
                "iWARP refuses an unregistered READ",
                matches!(read, Some(Cause::Mismatch(why)) if why.contains("iWARP")),
            );
        }
        Ok(())
    }

    fn transfers(&self) -> Result {
        let (near, far, _connection) = self.pair(2)?;
        let remote = near.expose(1, Access::ReadWrite, 10)?;
        drop(far.take_message()?);
        far.run(move |io, _| io.read(filled(0)?, remote, 20).map_err(errno))?;
        let (tag, pages, result) = far.completion()?;
        check(
            "a READ fetches the exposed pages",
            tag == 20 && result.is_ok() && holds(&pages, 1),
        );
        far.run(move |io, _| {
            io.write(filled(2)?, remote, 21).map_err(errno)?;
            Ok(io.send_invalidating(b"done", remote.key())?)
        })?;
        check(
            "a message has its bytes",
            *near.take_message()? == *b"done" && far.completion()?.0 == 21,
        );
        check(
            "exposed pages stay until they are revoked",
            near.seen.lock().completions.is_empty(),
        );
        near.revoke()?;
        let (tag, pages, result) = near.completion()?;
        check(
            "revoked pages have what was written",
            tag == 10 && result.is_ok() && holds(&pages, 2),
        );

        let remote = near.expose(3, Access::Write, 11)?;
        drop(far.take_message()?);
        near.revoke()?;
        let (_, pages, _) = near.completion()?;
        far.run(move |io, _| io.write(filled(4)?, remote, 22).map_err(errno))?;
        far.wait(|seen| seen.closed.is_some())?;
        check(
            "a revoked key is dead",
            holds(&pages, 3) && far.completion()?.0 == 22,
        );
        Ok(())
    }

    fn refusals(&self) -> Result {
        let (near, far, connection) = self.pair(2)?;
        near.run(|io, _| {
            let is_limit = |it| matches!(it, Some(Cause::Limit { .. }));
            check(
                "sizes must agree",
                is_limit(cause(io.write(filled(0)?, Remote::new(0, 0, 5), 0))),
            );
            let many = Remote::new(0, 0, 5 * PAGE_SIZE as u32);
            check(
                "a transfer has a limit",
                is_limit(cause(io.read(OwnedPages::new(many.size())?, many, 0))),
            );
            check(
                "no pages, no exposure",
                is_limit(cause(io.expose(OwnedPages::default(), Access::Read, 0))),
            );
            check(
                "a message has a limit",
                is_limit(io.send(&[0; 17]).err().map(|it| it.cause())),
            );
            io.set_timer(Some(Delta::from_millis(20)));
            Ok(())
        })?;
        near.wait(|seen| seen.expirations == 1)?;
        for tag in [1, 2] {
            near.expose(0, Access::Read, tag)?;
        }
        near.run(|io, _| {
            let refused = io.expose(filled(7)?, Access::Read, 3).err().ok_or(EINVAL)?;
            let Refused(error, (pages, tag)) = refused;
            check(
                "a full table gives the pages back",
                error.cause() == Cause::QueueFull && tag == 3 && holds(&pages, 7),
            );
            Ok(())
        })?;
        let mut foreign = near.seen.lock().exposures.pop();
        let owner = near.clone();
        far.run(move |io, _| {
            let Refused(error, exposure) = io
                .revoke(foreign.take().ok_or(EINVAL)?)
                .err()
                .ok_or(EINVAL)?;
            check(
                "an exposure belongs to its queue",
                matches!(error.cause(), Cause::Mismatch(_)),
            );
            owner
                .mailbox
                .send(KBox::new(give_back(Some(exposure)), GFP_KERNEL)?)
                .map_err(errno)
        })?;
        near.wait(|seen| seen.rooms == 1)?;
        check(
            "room follows the end of a request",
            near.completion()?.0 == 2,
        );

        // The far end holds both of its receives.
        far.wait(|seen| seen.messages.len() == 2)?;
        drop(far.take_message()?);
        far.run(|io, _| Ok(io.send(b"reposted")?))?;
        drop(near.take_message()?);
        near.run(|io, _| Ok(io.send(b"third")?))?;
        far.wait(|seen| seen.messages.len() == 2)?;

        connection();
        near.wait(|seen| seen.closed.is_some())?;
        let (tag, _, result) = near.completion()?;
        check(
            "the teardown returns exposed pages, once",
            tag == 1 && result.is_err() && near.seen.lock().completions.is_empty(),
        );
        check(
            "a closed queue refuses mail",
            cause(near.mailbox.send(KBox::new(give_back(None), GFP_KERNEL)?))
                == Some(Cause::Disconnected),
        );
        far.wait(|seen| seen.closed.is_some())?;
        drop(far.take_message()?);
        check(
            "a message outlives its queue",
            *far.take_message()? == *b"third",
        );
        Ok(())
    }

    /// Leaves a connection with exposed pages, and a route, to the unloading.
    fn leak(&self) -> Result {
        let (near, far, connection) = self.pair(2)?;
        near.expose(0, Access::ReadWrite, 0)?;
        drop(far.take_message()?);
        near.seen.lock().exposures.clear();
        core::mem::forget((
            connection,
            self.path.is_none().then(|| self.route()).transpose()?,
        ));
        Ok(())
    }
}

fn give_back(
    mut exposure: Option<Exposure>,
) -> impl FnMut(&mut Context<'_, Puppet>, &mut Seen) -> Result {
    move |io, _| io.revoke(exposure.take().ok_or(EINVAL)?).map_err(errno)
}

/// The last bio is still with the disk when the disk is dropped or leaked.
fn check_disk(path: &CStr) -> Result {
    let expect = |name, wanted| move |_, result: Result| check(name, result == Err(wanted));
    let device = BlockDevice::open(path, Mode::ReadOnly)?;
    check(
        "a disk is opened exclusively",
        BlockDevice::open(path, Mode::ReadOnly).err() == Some(EBUSY),
    );
    device.submit(
        Operation::Write,
        0,
        OwnedPages::new(512)?,
        expect("a read-only disk takes no write", EROFS),
    );
    device.submit(
        Operation::Read,
        1,
        OwnedPages::new(512)?,
        expect("an offset is whole blocks", EINVAL),
    );
    device.submit(
        Operation::Read,
        0,
        OwnedPages::new(511)?,
        expect("a length is whole blocks", EINVAL),
    );
    device.submit(
        Operation::Read,
        0,
        OwnedPages::default(),
        expect("a bio has pages", EINVAL),
    );
    device.submit(
        Operation::Read,
        device.size(),
        OwnedPages::new(512)?,
        expect("a bio is within the disk", EINVAL),
    );
    let (block, atomic) = (OwnedPages::new(512)?, rcu::read_lock());
    let refusal = expect(
        "no bio starts in atomic context",
        Error::from_errno(-(kernel::bindings::EDEADLK as i32)),
    );
    device.submit(Operation::Read, 0, block, refusal);
    drop(atomic);
    device.submit(Operation::Read, 0, OwnedPages::new(512)?, |_, result| {
        check("the last bio has ended", result.is_ok())
    });
    if leak.parse()? == Some(true) {
        core::mem::forget(device);
    }
    Ok(())
}

struct Check;

impl kernel::Module for Check {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let (ip, own) = (address.parse::<IpAddr>()?, lid.parse::<Address>()?);
        if ip.is_none() && own.is_none() {
            return check_disk(&disk.value()?).map(|()| Self);
        }
        let port = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_io_check", Devices(port.clone()))?;
        let ends = port.lock().take().zip(own);
        let lab = Lab {
            client,
            address: SocketAddr::new(ip.unwrap_or([0; 4].into()), 7001),
            path: ends
                .map(|(port, own)| Path::resolve(&port, own, Default::default()))
                .transpose()?,
            accepted: Arc::pin_init(new_mutex!(None), GFP_KERNEL)?,
        };
        let run = |name, result: Result| {
            check(
                name,
                result.inspect_err(|errno| pr_err!("{:?}\n", errno)).is_ok(),
            )
        };
        let mut listener = None;
        if ip.is_some() {
            listener = Some(Listener::new(
                &lab.client,
                lab.address,
                Server(lab.accepted.clone(), KVec::new()),
            )?);
            run("handshakes", lab.handshakes());
        }
        run("transfers", lab.transfers());
        run("pressure", lab.pressure());
        run("refusals", lab.refusals());
        if leak.parse()? == Some(true) {
            run("leaks", lab.leak());
            core::mem::forget((listener, lab.client));
        }
        Ok(Self)
    }
}

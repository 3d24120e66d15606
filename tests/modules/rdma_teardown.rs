// SPDX-License-Identifier: GPL-2.0

//! Shows that a failed destroy leaks memory and does not free it under the adapter.
//!
//! Loading connects two QPs without the CM. The test then makes a destroy verb fail with the
//! software adapter's `fail_verb`. Unloading tries to destroy one QP or its region, fills free
//! memory with a pattern, and lets the other QP SEND and WRITE. The pattern must stay intact.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Completion, Mutex},
};
use rdma::{
    memory::{Buffer, Region, Remote},
    qp::{self, QueuePair, SendQueue},
    Access, AckTimeout, Address, Client, ClientHandler, Device, Path, Port, ProtectionDomain,
};

module! {
    type: Teardown,
    name: "rdma_teardown",
    description: "Sends to RDMA objects whose destruction may have failed",
    license: "GPL",
}

rdma::text_params! {
    case = "", "close, revoke or region";
}

const SIZE: usize = 4096;
const PATTERN: u8 = 0x11;

/// Completes when this end's WRITE has succeeded or failed.
struct End(Arc<Completion>);

impl qp::Handler for End {
    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}

    fn transferred(&mut self, _send: &mut SendQueue<'_>, _buffer: Buffer) {
        pr_info!("the WRITE landed\n");
        self.0.complete_all();
    }

    fn closed(&mut self, _reason: rdma::Error) {
        self.0.complete_all();
    }
}

/// Stores the first device. `N` gives each client the distinct handler type that it needs.
struct DeviceFinder<const N: u8>(Arc<Mutex<Option<Device>>>);

impl<const N: u8> ClientHandler for DeviceFinder<N> {
    fn added(&self, device: Device) {
        self.0.lock().get_or_insert(device);
    }
}

struct Side {
    client: Client,
    port: Port,
    pd: ProtectionDomain,
    path: Path,
    done: Arc<Completion>,
}

impl Side {
    #[inline(never)]
    fn new<const N: u8>(module: &'static ThisModule) -> Result<KBox<Self>> {
        let found = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_teardown", DeviceFinder::<N>(found.clone()))?;
        let port = found
            .lock()
            .as_ref()
            .and_then(|device| device.port(1))
            .ok_or(ENODEV)?;
        let own = port.gids()?.first().ok_or(ENODEV)?.gid;
        let side = Self {
            client,
            pd: ProtectionDomain::new(port.device())?,
            path: Path::resolve(&port, Address::Gid(own), Default::default())?,
            port,
            done: Arc::pin_init(Completion::new(), GFP_KERNEL)?,
        };
        Ok(KBox::new(side, GFP_KERNEL)?)
    }

    #[inline(never)]
    fn queue_pair(&self) -> Result<QueuePair<End, qp::Init>> {
        let mut config = qp::Config::new(4, 4, SIZE);
        config.remote_access = Access::Write;
        config.ack_timeout = AckTimeout::new(12).ok_or(EINVAL)?;
        Ok(QueuePair::new(
            &self.pd,
            &self.port,
            config,
            End(self.done.clone()),
        )?)
    }
}

struct Objects {
    ours: KBox<Side>,
    theirs: KBox<Side>,
    sender: QueuePair<End>,
    victim: QueuePair<End>,
    region: Region,
    remote: Remote,
    buffer: Buffer,
}

impl Objects {
    fn new(module: &'static ThisModule) -> Result<Self> {
        let (ours, theirs) = (Side::new::<0>(module)?, Side::new::<1>(module)?);
        let (sender, victim) = (ours.queue_pair()?, theirs.queue_pair()?);
        let (a, b) = (
            (sender.number(), sender.psn()),
            (victim.number(), victim.psn()),
        );
        let sender = sender
            .ready_to_receive(&ours.path, b.0)?
            .ready_to_send(b.1)?;
        let victim = victim
            .ready_to_receive(&theirs.path, a.0)?
            .ready_to_send(a.1)?;
        let mut region = Region::new(&theirs.pd, SIZE)?;
        let remote = victim.send_with(|_, send| send.expose(&mut region, Access::Write))??;
        let buffer = Buffer::new(&ours.pd, SIZE)?;
        Ok(Self {
            ours,
            theirs,
            sender,
            victim,
            region,
            remote,
            buffer,
        })
    }

    fn tear_down_and_send(self) -> Result {
        let Side { client, .. } = KBox::into_inner(self.theirs);
        let mut _kept = None;
        match case.value()?.to_str()? {
            "close" => self.victim.close(),
            "revoke" => client.close(),
            _ => {
                drop(self.region);
                // Closing any object waits until all objects dropped earlier have been destroyed.
                rdma::work::Work::new(self.victim.port().device(), Idle)?.close();
                _kept = Some(self.victim);
            }
        }
        let mut canaries = KVec::new();
        for _ in 0..500 {
            canaries.push(KVec::from_elem(PATTERN, SIZE, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        self.sender.send_with(|_, send| {
            send.reserve().map(|slot| slot.post(SIZE)).transpose()?;
            Ok::<_, rdma::Error>(send.write(self.buffer, self.remote)?)
        })??;
        self.ours.done.wait_for_completion();
        let bytes = canaries.iter().flat_map(|canary| canary.iter());
        pr_info!(
            "{} bytes overwritten\n",
            bytes.filter(|&&byte| byte != PATTERN).count()
        );
        Ok(())
    }
}

struct Idle;

impl rdma::work::Handler for Idle {
    fn run(&mut self, _scheduler: &rdma::work::Scheduler) {}
}

struct Teardown(Pin<KBox<Mutex<Option<Objects>>>>);

impl kernel::Module for Teardown {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let this = Self(KBox::pin_init(new_mutex!(None), GFP_KERNEL)?);
        let objects = Objects::new(module)?;
        *this.0.lock() = Some(objects);
        Ok(this)
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        let objects = self.0.lock().take();
        if let Some(Err(errno)) = objects.map(Objects::tear_down_and_send) {
            pr_err!("{:?}\n", errno);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Lends its client, device and queue pairs to other modules, and keeps what they hand back.

#![forbid(unsafe_code)]

use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{
    cm::{self, Connection},
    qp::{self, QueuePair, SendQueue},
    Address, Client, ClientHandler, Device, Path, ProtectionDomain,
};
use rdma_support::global::{Global, Publication};

module! {
    type: Lender,
    name: "rdma_lender",
    description: "Lends an RDMA device",
    license: "GPL",
}

/// The lender's own handler.
pub struct Quiet;

impl qp::Handler for Quiet {
    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}
}

impl cm::Handler for Quiet {}

/// What a borrower can hand back. No type in here is the borrower's.
#[allow(missing_docs)]
pub enum Kept {
    Connection(Connection<Quiet>),
    Client(Client),
    Errors([rdma::Error; 2]),
}

#[derive(Default)]
struct Things {
    device: Option<Device>,
    client: Option<Client>,
    kept: Option<Kept>,
}

type Shelf = Mutex<Things>;

static SHELF: Global<Shelf> = Global::empty();

/// The device that was added last.
#[inline(never)]
pub fn device() -> Option<Device> {
    SHELF.get()?.lock().device.clone()
}

/// Calls `borrow` with the lender's client.
#[inline(never)]
pub fn with_client(borrow: &mut dyn FnMut(&Client) -> Result) -> Result {
    borrow(
        SHELF
            .get()
            .ok_or(ENODEV)?
            .lock()
            .client
            .as_ref()
            .ok_or(ENODEV)?,
    )
}

/// A queue pair that the lender made, and a path to its own port.
#[inline(never)]
pub fn queue_pair() -> Result<(QueuePair<Quiet, qp::Init>, Path)> {
    let port = device().and_then(|device| device.port(1)).ok_or(ENODEV)?;
    let own = port
        .gids()?
        .iter()
        .map(|own| own.gid)
        .min_by_key(|gid| gid.ip());
    let path = Path::resolve(&port, Address::Gid(own.ok_or(ENODEV)?), Default::default())?;
    let pd = ProtectionDomain::new(port.device())?;
    Ok((
        QueuePair::new(&pd, &port, qp::Config::new(1, 1, 8), Quiet)?,
        path,
    ))
}

/// The lender's module.
#[inline(never)]
pub fn module() -> &'static ThisModule {
    kernel::module::this_module::<Lender>()
}

/// Keeps `kept` until the lender unloads.
#[inline(never)]
pub fn keep(kept: Kept) -> Result {
    SHELF.get().ok_or(ENODEV)?.lock().kept = Some(kept);
    Ok(())
}

struct Watcher(Arc<Shelf>);

impl ClientHandler for Watcher {
    fn added(&self, device: Device) {
        self.0.lock().device = Some(device);
    }

    fn removed(&self, _device: &Device) {
        pr_info!("the lender lost its device\n");
    }
}

struct Lender {
    shelf: Arc<Shelf>,
    _publication: Publication<Shelf>,
}

impl kernel::Module for Lender {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let shelf = Arc::pin_init(new_mutex!(Things::default()), GFP_KERNEL)?;
        let client = Client::register(module, c"rdma_lender", Watcher(shelf.clone()))?;
        shelf.lock().client = Some(client);
        Ok(Self {
            _publication: SHELF.publish(shelf.clone()),
            shelf,
        })
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        let things = core::mem::take(&mut *self.shelf.lock());
        if let Some(Kept::Errors([limit, mismatch])) = things.kept {
            pr_info!("kept errors: {}; {}\n", limit, mismatch);
        }
    }
}

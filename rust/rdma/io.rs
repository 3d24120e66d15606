// SPDX-License-Identifier: GPL-2.0

//! Requests over the caller's pages, for storage protocols.
//!
//! A [`Queue`] is an RC queue pair with its own completion queue and a fixed table of requests. Its
//! [`Handler`] runs on a workqueue, may sleep, and posts through its [`Context`]:
//!
//! - A *target* moves data with [`Context::read`] and [`Context::write`].
//! - A *host* lets the target do that with [`Context::expose`], and ends it with [`Context::revoke`].
//! - Both send messages, and get each message of the peer's as a [`Received`].
//!
//! Posting moves the [`Pages`] into the table, with a tag of yours. They come back exactly once, when
//! the adapter can no longer reach them: at once if the request is [`Refused`], and otherwise in
//! [`Handler::completed`]. Only if the driver fails to destroy the queue pair are they leaked instead.
//!
//! Other code, such as a bio's completion in an interrupt, reaches the handler through a [`Mailbox`].
//! Connect the queue with [`crate::cma`], or by hand with [`Queue::connect`].
//! `samples/nvme_target/` is a complete target.
//!
//! # Examples
//!
//! A target that fetches each range that its peer names, and then acknowledges it.
//!
//! ```
//! use kernel::prelude::*;
//! use rdma::io::{self, Context, OwnedPages, Pages, Queue, Received};
//! use rdma::{memory::Remote, Port};
//!
//! struct Fetcher;
//!
//! impl Fetcher {
//!     fn fetch(io: &mut Context<'_, Self>, message: &[u8]) -> Result {
//!         let remote = Remote::from_bytes(message.try_into().map_err(|_| EINVAL)?);
//!         if remote.size() > 1 << 16 {
//!             return Err(EINVAL);
//!         }
//!         let pages = OwnedPages::new(remote.size())?;
//!         Ok(io.read(pages, remote, remote.address()).map_err(rdma::Error::from)?)
//!     }
//! }
//!
//! impl io::Handler for Fetcher {
//!     type Pages = OwnedPages;
//!     type Tag = u64;
//!     type Mail = ();
//!
//!     fn received(&mut self, io: &mut Context<'_, Self>, message: Received) {
//!         if Self::fetch(io, &message).is_err() {
//!             io.disconnect();
//!         }
//!     }
//!
//!     fn completed(&mut self, io: &mut Context<'_, Self>, tag: u64, pages: OwnedPages, result: rdma::Result) {
//!         match result.and_then(|()| io.send(&tag.to_be_bytes())) {
//!             Ok(()) => pr_info!("fetched {} bytes\n", pages.size()),
//!             Err(error) => pr_warn!("{}\n", error),
//!         }
//!     }
//! }
//!
//! fn create(port: &Port) -> rdma::Result<Queue<Fetcher>> {
//!     // 8 requests at a time, messages of 8 bytes out and 16 bytes in.
//!     let mut config = io::Config::new(8, 8, Remote::SIZE);
//!     config.transfer_pages = 16;
//!     Queue::new(port, config, Fetcher)
//! }
//! ```
//!
//! C header: [`include/rdma/rw.h`](srctree/include/rdma/rw.h)

use crate::{
    device::Port,
    memory::ProtectionDomain,
    path::Path,
    queue::{self, CmWork, Managed, Params},
    runtime::{
        check_may_sleep, code_of, work::Work, Cause, CauseResult, During, Error, Notifier, Phrase,
        Psn, Qpn, Result, Scope,
    },
};
use kernel::sync::Arc;

mod config;
mod context;
mod inbox;
mod mailbox;
mod receive;
mod request;
mod runner;
mod send;
mod shared;
mod table;

pub use crate::queue::Resources;
pub use crate::runtime::Refused;
pub use config::Config;
pub use context::{Context, Exposure};
pub use mailbox::Mailbox;
pub use rdma_support::pages::{OwnedPages, Pages, Segment};
pub use receive::{Payload, Received};
use runner::Runner;
use shared::{Completions, Shared};
use table::TableMemory;

/// Handles a [`Queue`]'s messages and completions.
///
/// The calls come one at a time, and may sleep. Their allocations never wait for I/O, as under
/// `memalloc_noio_save`, so an open queue can serve memory reclaim. The requests of successive calls are
/// posted as one chain, when no further call is due or after 64 calls.
///
/// When the queue goes out of service or is dropped, the library destroys the queue pair. Then it
/// delivers all that is left, while refusing new requests, and ends with [`Self::closed`]. Those last
/// calls run on the thread that tears down the device's other queues, so they must not wait for one.
pub trait Handler: Sized + Send + 'static {
    /// The memory of a request.
    type Pages: Pages;
    /// What the handler wants to know of a request when it completes.
    type Tag: Send + 'static;
    /// What comes through the queue's [`Mailbox`].
    type Mail: Send + 'static;

    /// Both ends are ready. If the handshake succeeds, this is the first call.
    fn ready(&mut self, _io: &mut Context<'_, Self>) {}

    /// A message has arrived. Its receive is posted again when it is dropped, ahead of every later send.
    fn received(&mut self, io: &mut Context<'_, Self>, message: Received);

    /// A request has ended, and returns its pages. Requests need not end in the order of posting. After
    /// a failure, which ends the connection, any part of the transfer may have happened.
    fn completed(
        &mut self,
        io: &mut Context<'_, Self>,
        tag: Self::Tag,
        pages: Self::Pages,
        result: Result,
    );

    /// Something was put in the queue's [`Mailbox`].
    fn mail(&mut self, _io: &mut Context<'_, Self>, _mail: Self::Mail) {}

    /// A request was refused with [`Cause::QueueFull`], and an earlier one has ended since.
    fn has_room(&mut self, _io: &mut Context<'_, Self>) {}

    /// The time of [`Context::set_timer`] is up.
    fn expired(&mut self, _io: &mut Context<'_, Self>) {}

    /// The queue is out of service, and every request has come back. If several things went wrong,
    /// `reason` is the first. The handler is dropped next.
    fn closed(&mut self, _reason: Error) {}
}

/// A queue pair with a table of requests, and the handler `H`. Give it to [`crate::cma`] to connect it.
#[doc(alias = "ib_qp")]
pub struct Queue<H: Handler> {
    queue: queue::Queue<Completions>,
    mailbox: Mailbox<H::Mail>,
}

impl<H: Handler> Queue<H> {
    /// Creates the queue pair, its completion queue, its buffers and its MRs on `port`. It sleeps.
    ///
    /// The queue gets a protection domain of its own, so no other peer can reach what it exposes.
    ///
    /// # Errors
    ///
    /// - [`Cause::Limit`] if a value in `config` is out of range, or more than the adapter allows.
    /// - [`Cause::Errno`] if memory runs out or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    // Not inlined: its copies of the handler would add to the stack frame of every caller.
    #[inline(never)]
    #[doc(alias = "ib_create_qp", alias = "ib_mr_pool_init")]
    pub fn new(port: &Port, config: Config, handler: H) -> Result<Self> {
        const STEP: Phrase = phrase!("creating the queue");
        let sizes = config.checked(port).during(STEP)?;
        check_may_sleep().during(STEP)?;
        // Allocating and zeroing can take long, so it happens before the device's gate is taken.
        let memory = TableMemory::new(&config, &sizes).during(STEP)?;
        let pd = &ProtectionDomain::new(port.device())?;
        let mut mailbox = None;
        let work = Work::for_reclaim(port.device().scope(), |scheduler| {
            let shared = Shared::new(&config, scheduler.clone())?;
            let mailbox = mailbox.insert(Mailbox::new(shared, config.mail)?);
            Runner::new(handler, mailbox.clone(), &config)
        });
        let work = work.during(STEP)?;
        let mailbox = mailbox.ok_or(Cause::Revoked).during(STEP)?;
        let shared = mailbox.shared().clone();
        let queue = queue::Queue::new(pd, port, sizes.params, code_of::<H>(), |parts| {
            // SAFETY: The QP was created in `pd` for these sizes, and the result becomes its consumer.
            unsafe { Completions::new(shared, work, parts, pd, memory) }.during(STEP)
        })?;
        mailbox.shared().start().during(STEP)?;
        Ok(Self { queue, mailbox })
    }

    /// The way to the handler from outside. Mail waits until the queue is connected.
    pub fn mailbox(&self) -> Mailbox<H::Mail> {
        self.mailbox.clone()
    }

    /// The queue pair's number.
    pub fn number(&self) -> Qpn {
        self.resources().qpn
    }

    /// What the adapter granted.
    pub fn resources(&self) -> Resources {
        self.queue.resources()
    }

    /// The port that it was created on.
    pub fn port(&self) -> &Port {
        self.queue.port()
    }

    /// The sequence number that it expects on the first packet from the peer, for [`Self::connect`].
    pub fn psn(&self) -> Psn {
        self.queue.psn()
    }

    /// Connects the queue without a connection manager, as where InfiniBand has no IPoIB. The peer is the
    /// queue pair `remote` at the end of `path`, which expects `psn` first. Give both ends the same
    /// [`Config::reads`]. What is sent before the peer has connected too is retransmitted. It sleeps.
    ///
    /// # Errors
    ///
    /// As for [`crate::qp::QueuePair::ready_to_receive`].
    #[doc(alias = "ib_modify_qp")]
    pub fn connect(self, path: &Path, remote: Qpn, psn: Psn) -> Result<Self> {
        let Params {
            reads, rnr_retry, ..
        } = *self.queue.params();
        (self.queue.enter_rtr(path, remote)).during(phrase!("moving the QP to RTR"))?;
        (self.allow_reads(reads))
            .and_then(|()| self.queue.enter_rts(psn, rnr_retry, reads))
            .during(phrase!("moving the QP to RTS"))?;
        self.open();
        Ok(self)
    }

    /// Drops the queue, and waits until the queue pair is destroyed.
    pub fn close(self) {
        Scope::close(self.queue.scope().clone(), self);
    }

    fn shared(&self) -> &Arc<Shared> {
        self.mailbox.shared()
    }
}

impl<H: Handler> Managed for Queue<H> {
    type Consumer = Completions;

    fn queue(&self) -> &queue::Queue<Completions> {
        &self.queue
    }

    fn status(&self) -> Result<bool> {
        self.shared().inbox.lock().status()
    }

    fn attach_cm(&self, notifier: Notifier, is_accepted: bool) -> CauseResult {
        self.shared().inbox.lock().attach_cm(notifier, is_accepted);
        Ok(())
    }

    fn take_cm_work(&self) -> CmWork {
        self.shared().inbox.lock().cm.take_work()
    }

    fn allow_reads(&self, reads: u8) -> CauseResult {
        self.shared().inbox.lock().may_read = reads != 0;
        Ok(())
    }

    fn open(&self) {
        self.shared().update(inbox::Inbox::open);
    }

    fn start_draining(&self, _reason: Error) -> bool {
        self.status().is_ok()
    }

    fn fail(&self, reason: Error) {
        self.shared().inbox.lock().close(reason);
    }
}

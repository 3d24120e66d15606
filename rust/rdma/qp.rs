// SPDX-License-Identifier: GPL-2.0

//! Reliable-connected queue pairs.
//!
//! A [`QueuePair`] owns its completion queue, a ring of send buffers and a ring of receive buffers. So
//! nothing is allocated per message, and a posted buffer is out of your reach. Receives are reposted
//! for you. The queue pair also holds your [`Handler`], and calls it under a spin lock.
//!
//! Large messages need no copy. A [`Gather`] sends from memory that you keep, and [`Arrival::keep`] takes
//! a message out of the ring.
//!
//! # Examples
//!
//! A queue pair that counts the messages it receives, and a function that sends from outside the
//! handler. See [`crate::cm`] or [`crate::cma`] for how to connect the queue pair.
//!
//! ```rust
//! use kernel::prelude::*;
//! use rdma::qp::{Config, Handler, Init, QueuePair, SendQueue};
//! use rdma::{Port, ProtectionDomain};
//!
//! struct Counter {
//!     received: u64,
//! }
//!
//! impl Handler for Counter {
//!     fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {
//!         self.received += 1;
//!     }
//!
//!     fn closed(&mut self, reason: rdma::Error) {
//!         pr_info!("closed after {} messages: {}\n", self.received, reason);
//!     }
//! }
//!
//! fn create(port: &Port) -> rdma::Result<QueuePair<Counter, Init>> {
//!     let pd = ProtectionDomain::new(port.device())?;
//!     // 16 sends and 16 receives, of up to 4 KiB each.
//!     QueuePair::new(&pd, port, Config::new(16, 16, 4096), Counter { received: 0 })
//! }
//!
//! /// Tells the peer how many messages have arrived.
//! fn report(qp: &QueuePair<Counter>) -> rdma::Result {
//!     qp.send_with(|counter, send| send.send(&counter.received.to_be_bytes()))?
//! }
//! ```
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::{
    device::Port,
    memory::{Buffer, Invalidation, ProtectionDomain, Region},
    path::Path,
    queue::{CmWork, Consumer, Managed, Queue},
    runtime::{
        check_may_sleep, code_of, Cause, CauseResult, During, Error, Notifier, Phrase, Psn, Qpn,
        Result, RetryCount, Scope,
    },
};
use core::marker::PhantomData;

mod config;
mod engine;
mod gather;
mod message;
mod one_sided;
mod receive;
mod ring;
mod send;

pub use crate::memory::dma::MAX_MESSAGE_SIZE;
pub use crate::queue::{Attributes, Grh, Migration, PathAttributes, Polling, Resources, State};
pub use crate::runtime::Refused;
pub use config::Config;
pub(crate) use engine::Engine;
pub use gather::Gather;
pub use message::Message;
pub use receive::Arrival;
use receive::ReceiveRing;
use ring::RingMemory;
use send::SendRing;
pub use send::{SendQueue, Slot};

/// Handles a queue pair's messages and completions.
///
/// Every call holds the queue pair's spin lock, usually in softirq context, and must not sleep. For
/// work that sleeps, schedule a [`crate::work::Work`]. The requests that a call puts in the
/// [`SendQueue`] are posted as one chain when the call returns.
pub trait Handler: Send + 'static {
    /// Both ends are ready. This call comes before any message.
    fn ready(&mut self, _send: &mut SendQueue<'_>) {}

    /// A message has arrived. Its buffer is reused after the call.
    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}

    /// Implement this instead of [`Self::received`] to change messages in place, or to keep them.
    #[inline(always)]
    fn arrived(&mut self, send: &mut SendQueue<'_>, message: Arrival<'_>) {
        self.received(send, &message);
    }

    /// Follows [`SendQueue::call_again`], unless the queue pair closes first. Other calls may come in
    /// between, and one call answers all requests before it.
    fn resumed(&mut self, _send: &mut SendQueue<'_>) {}

    /// The peer's adapter has acknowledged some sends, so their slots are free. This call always
    /// follows a full queue or a [`Slot::post_signalled`]. Other sends may complete without it.
    fn sent(&mut self, _send: &mut SendQueue<'_>) {}

    /// The peer has sent immediate data or invalidated a key; see [`Notice`].
    fn notified(&mut self, _send: &mut SendQueue<'_>, _notice: Notice) {}

    /// An RDMA READ or WRITE has completed, and returns its buffer. Transfers complete in order. After
    /// a failure, the buffers that are still posted are freed with the queue pair.
    fn transferred(&mut self, _send: &mut SendQueue<'_>, _buffer: Buffer) {}

    /// A [`SendQueue::revoke`] has completed, and returns its region.
    fn revoked(&mut self, _send: &mut SendQueue<'_>, _region: Region) {}

    /// The connection has moved to `path`, its former alternate.
    fn migrated(&mut self, _send: &mut SendQueue<'_>, _path: &Path) {}

    /// The queue pair is out of service. If several things went wrong, `reason` is the first. This is
    /// the last call, and follows every message that had arrived. Dropping the queue pair does not
    /// cause it.
    fn closed(&mut self, _reason: Error) {}
}

/// What a receive completion carries besides a message, for [`Handler::notified`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// The next message came with this immediate data.
    Immediate(u32),
    /// The next message invalidated a key.
    Invalidated(Invalidation),
    /// An RDMA WRITE with immediate data has arrived in full. No message belongs to it.
    Written {
        /// The immediate data.
        immediate: u32,
        /// How many bytes were written.
        len: usize,
    },
}

/// The state of a new [`QueuePair`]: its receives are posted, and it has no peer.
pub enum Init {}

/// The state of a [`QueuePair`] that receives its peer's messages, but does not yet deliver them to
/// the handler.
#[doc(alias = "RTR")]
pub enum ReadyToReceive {}

/// The state of a [`QueuePair`] that can send, until it fails.
#[doc(alias = "RTS")]
pub enum ReadyToSend {}

/// A queue pair with handler `H`, in state `S`.
///
/// Give it to [`crate::cm`] or [`crate::cma`] to connect it. Or exchange [`Self::number`] and [`Self::psn`] with the
/// peer by other means, and call [`Self::ready_to_receive`] and [`Self::ready_to_send`].
#[doc(alias = "ib_qp")]
pub struct QueuePair<H: Handler, S = ReadyToSend> {
    queue: Queue<Engine<H>>,
    config: Config,
    state: PhantomData<fn() -> S>,
}

impl<H: Handler> QueuePair<H, Init> {
    /// Creates the queue pair, its completion queue and its buffers on `port`. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] if `pd` and `port` are on different devices.
    /// - [`Cause::Limit`] if a size or count in `config` is 0, or more than the adapter allows.
    /// - [`Cause::Errno`] if memory runs out or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    // Not inlined: its copies of the handler would add to the stack frame of every caller.
    #[inline(never)]
    #[doc(alias = "ib_create_qp", alias = "ib_alloc_cq", alias = "ib_post_recv")]
    pub fn new(pd: &ProtectionDomain, port: &Port, config: Config, handler: H) -> Result<Self> {
        const STEP: Phrase = phrase!("creating the QP");
        const SEND_STEP: Phrase = phrase!("allocating the send buffers");
        const RECEIVE_STEP: Phrase = phrase!("allocating the receive buffers");
        let (limits, driver) = (port.device().limits(), port.device().driver());
        let config = config.checked(&limits, driver).during(STEP)?;
        let params = config.params(&limits, driver);
        check_may_sleep().during(STEP)?;

        // Allocating and zeroing can take long, so it happens before the device's gate is taken.
        let size = config.message_size;
        let sends = RingMemory::new(config.sends, size).during(SEND_STEP)?;
        let receives = RingMemory::new(params.max_recv_wr, size).during(RECEIVE_STEP)?;
        // The closure only borrows the handler, so that a failure does not drop it under the gate.
        let mut handler = Some(handler);
        let queue = Queue::new(pd, port, params, code_of::<H>(), |parts| {
            // SAFETY: The QP was created in `pd` for these sizes. The rings go into the queue's
            // consumer. If we fail first, they are dropped under the gate with nothing posted.
            let (send, receive) = unsafe {
                (
                    SendRing::new(&parts, pd, &config, sends).during(SEND_STEP)?,
                    ReceiveRing::new(&parts, pd, &config, receives).during(RECEIVE_STEP)?,
                )
            };
            let handler = handler.take().ok_or(Cause::Revoked).during(STEP)?;
            Ok(Engine::new(handler, send, receive, parts.notifier))
        })?;
        queue.with_consumer(Engine::start).during(STEP)??;
        Ok(Self {
            queue,
            config,
            state: PhantomData,
        })
    }

    /// Connects the queue pair to the peer's queue pair `remote`, at the end of `path`. It sleeps.
    ///
    /// # Errors
    ///
    /// After a failure, the queue pair is dropped.
    ///
    /// - [`Cause::Mismatch`] if `path` does not start at [`Self::port`].
    /// - [`Cause::StalePath`] or [`Cause::MissingPKey`] if the port has lost the path's GID or P_Key.
    /// - [`Cause::Errno`] if the core or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "ib_modify_qp")]
    pub fn ready_to_receive(
        self,
        path: &Path,
        remote: Qpn,
    ) -> Result<QueuePair<H, ReadyToReceive>> {
        self.enter_rtr(path, remote)?;
        Ok(self.clone_as())
    }
}

impl<H: Handler> QueuePair<H, ReadyToReceive> {
    /// Enables sending, and calls [`Handler::ready`]. `remote` is the peer's [`Self::psn`]. Call this
    /// once the peer is ready to receive. It sleeps.
    ///
    /// # Errors
    ///
    /// After a failure, the queue pair is dropped.
    ///
    /// - [`Cause::StalePath`] or [`Cause::MissingPKey`] if the path has an alternate, whose port has
    ///   lost its GID or P_Key.
    /// - [`Cause::Errno`] if the core or the driver refuses, as for a queue pair that has failed. On
    ///   Soft-RoCE such a queue pair can also give [`Cause::Mismatch`].
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    pub fn ready_to_send(self, remote: Psn) -> Result<QueuePair<H>> {
        self.enter_rts(remote, self.config.rnr_retry, self.config.reads)?;
        self.with_engine(Engine::open)
            .during(phrase!("moving the QP to RTS"))?;
        Ok(self.clone_as())
    }
}

impl<H: Handler> QueuePair<H> {
    /// Sends from outside a callback: calls `fill` under the queue pair's lock, and posts the requests
    /// that it queued. It works in task and softirq context.
    ///
    /// # Errors
    ///
    /// - If the queue pair is out of service: the reason, as for [`Handler::closed`].
    /// - [`Cause::Errno`] if the driver refuses the requests. The queue pair then closes.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] inside any queue pair's handler, in a hard interrupt, or with
    ///   interrupts off.
    #[doc(alias = "ib_post_send")]
    pub fn send_with<R>(&self, fill: impl FnOnce(&mut H, &mut SendQueue<'_>) -> R) -> Result<R> {
        self.with_engine(|engine| engine.send_with(fill))
            .during(phrase!("sending"))?
    }
}

/// Automatic path migration moves a live InfiniBand connection to an alternate path, without losing a
/// message.
///
/// Connect along a path from [`Path::with_alternate`]. The queue pairs become armed once a message has
/// crossed. They migrate when the retries run out, when a port in use goes down, or on
/// [`Self::migrate`]. Each end then gets [`Handler::migrated`].
///
/// After a migration the connection has no spare path. Linux cannot send the CM's LAP message, so agree
/// on the next alternate in your own messages, and call [`Self::load_alternate`] on both ends.
///
/// The CM's own messages stay on the first path, so after a migration a DREQ may be lost.
impl<H: Handler> QueuePair<H> {
    /// The path in use, with its alternate if one is loaded.
    ///
    /// # Errors
    ///
    /// As for [`Self::with_handler`].
    pub fn path(&self) -> Result<Path> {
        self.queue.path().during(phrase!("looking up the path"))
    }

    /// Loads `alternate` as the path to migrate to. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] if an alternate is already loaded, if the MTU of `alternate` is below the
    ///   connection's, or if [`Path::with_alternate`] refuses it.
    /// - [`Cause::StalePath`] or [`Cause::MissingPKey`] if its port has lost its GID or P_Key.
    /// - [`Cause::Errno`] if memory runs out or the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "ib_send_cm_lap", alias = "IB_MIG_REARM")]
    pub fn load_alternate(&self, alternate: &Path) -> Result {
        self.queue.load_alternate(alternate)
    }

    /// Moves to the alternate path now, and the peer follows. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::Mismatch`] if the queue pair is not [`Migration::Armed`].
    /// - [`Cause::Errno`] if the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "IB_MIG_MIGRATED")]
    pub fn migrate(&self) -> Result {
        self.queue.migrate().during(phrase!("migrating"))
    }
}

impl<H: Handler> Clone for QueuePair<H> {
    fn clone(&self) -> Self {
        self.clone_as()
    }
}

impl<H: Handler, S> QueuePair<H, S> {
    /// The queue pair's number.
    pub fn number(&self) -> Qpn {
        self.resources().qpn
    }

    /// The sequence number that it expects on the first packet from the peer.
    pub fn psn(&self) -> Psn {
        self.queue.psn()
    }

    /// The port that it was created on.
    pub fn port(&self) -> &Port {
        self.queue.port()
    }

    /// What the adapter granted.
    pub fn resources(&self) -> Resources {
        self.queue.resources()
    }

    /// Queries the adapter. This also works when the queue pair is out of service. It sleeps.
    ///
    /// # Errors
    ///
    /// - [`Cause::Errno`] if the driver refuses.
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    #[doc(alias = "ib_query_qp")]
    pub fn attributes(&self) -> Result<Attributes> {
        self.queue.attributes().during(phrase!("querying the QP"))
    }

    /// The attributes as the library asked for them, with the sequence numbers that the connection
    /// started with. Some drivers round their answer to [`Self::attributes`], or leave parts of it out,
    /// so these are the values to compare between two ends. It does not sleep.
    ///
    /// # Errors
    ///
    /// As for [`Self::with_handler`].
    pub fn requested_attributes(&self) -> Result<Attributes> {
        (self.queue.requested_attributes()).during(phrase!("locking the QP"))
    }

    /// Calls `call` with the handler, under the queue pair's lock. This also works when the queue pair
    /// is out of service.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] inside any queue pair's handler, in a hard interrupt, or with
    ///   interrupts off.
    pub fn with_handler<R>(&self, call: impl FnOnce(&mut H) -> R) -> Result<R> {
        self.with_engine(|engine| call(engine.handler()))
            .during(phrase!("locking the QP"))
    }

    /// Drops this handle, and waits until the queue pair is destroyed. If a clone or a connection still
    /// holds the queue pair, it stays.
    #[doc(alias = "ib_destroy_qp")]
    pub fn close(self) {
        Scope::close(self.queue.scope().clone(), self);
    }

    /// Another handle, of state `T`. The caller gives it to users only once the QP is in that state.
    pub(crate) fn clone_as<T>(&self) -> QueuePair<H, T> {
        QueuePair {
            queue: self.queue.clone(),
            config: self.config,
            state: PhantomData,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub(crate) fn with_engine<R>(&self, run: impl FnOnce(&mut Engine<H>) -> R) -> CauseResult<R> {
        self.queue.with_consumer(run)
    }

    pub(crate) fn enter_rtr(&self, path: &Path, remote: Qpn) -> Result {
        (self.queue.enter_rtr(path, remote)).during(phrase!("moving the QP to RTR"))
    }

    /// `reads` is how many outstanding RDMA READs the peer accepts.
    pub(crate) fn enter_rts(&self, remote: Psn, rnr_retry: RetryCount, reads: u8) -> Result {
        const STEP: Phrase = phrase!("moving the QP to RTS");
        let reads = reads.min(self.config.reads);
        (self.with_engine(|engine| engine.allow_reads(reads))).during(STEP)?;
        self.queue.enter_rts(remote, rnr_retry, reads).during(STEP)
    }
}

impl<H: Handler, S: 'static> Managed for QueuePair<H, S> {
    type Consumer = Engine<H>;

    fn queue(&self) -> &Queue<Engine<H>> {
        &self.queue
    }

    fn status(&self) -> Result<bool> {
        let status = self.with_engine(|engine| engine.status().map(|()| !engine.is_connecting()));
        status.during(phrase!("connecting"))?
    }

    fn attach_cm(&self, notifier: Notifier, is_accepted: bool) -> CauseResult {
        self.with_engine(|engine| engine.attach_cm(notifier, is_accepted))
    }

    fn take_cm_work(&self) -> CmWork {
        self.with_engine(Engine::take_cm_work).unwrap_or_default()
    }

    fn allow_reads(&self, reads: u8) -> CauseResult {
        self.with_engine(|engine| engine.allow_reads(reads))
    }

    fn open(&self) {
        // If the scope is revoked, the handler has already been closed.
        let _ = self.with_engine(Engine::open);
    }

    fn start_draining(&self, reason: Error) -> bool {
        self.with_engine(|engine| engine.start_draining(reason)) == Ok(true)
    }

    fn fail(&self, reason: Error) {
        // As for `open`.
        let _ = self.with_engine(|engine| engine.close(reason));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Reliable-connected queue pairs.
//!
//! A [`QueuePair`] owns its completion queue, a ring of send buffers and a ring of receive buffers,
//! so nothing is allocated per message and no posted buffer can be touched. Receives are reposted for
//! you. Your [`Handler`] lives inside, under the queue pair's lock.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use crate::{
    device::Port,
    memory::{Buffer, Invalidation, ProtectionDomain, Region},
    path::Path,
    runtime::{
        code_of, Access, AckTimeout, Cause, CauseResult, During, Error, Gate, Handle, Phrase, Psn,
        Qpn, Result, RetryCount, Scope,
    },
};
use core::marker::PhantomData;
use rdma_sys as sys;

mod attributes;
mod engine;
mod events;
mod migration;
mod one_sided;
mod raw;
mod receive;
mod send;
mod teardown;

pub use crate::memory::dma::MAX_MESSAGE_SIZE;
pub use attributes::{Attributes, Grh, Migration, PathAttributes, State};
pub(crate) use engine::Engine;
use events::Events;
pub use one_sided::Refused;
use raw::RawQp;
pub use raw::Resources;
pub use send::{SendQueue, Slot};

/// Wait 0.64 ms after "receiver not ready". The CM's default would be 655 ms.
const MIN_RNR_TIMER: u8 = 12;

/// What a queue pair does with its completions.
///
/// Every call holds the queue pair's spin lock, usually in softirq context, and must not sleep; for
/// that, it schedules a [`crate::work::Work`]. What it puts in the [`SendQueue`] is posted as one chain
/// when it returns.
pub trait Handler: Send + 'static {
    /// Both ends are ready. This comes before any message.
    fn ready(&mut self, _send: &mut SendQueue<'_>) {}

    /// A message arrived. Its buffer is reused after the call.
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]);

    /// The peer's adapter acknowledged some sends, so their slots are free. A full queue always leads
    /// to this call; otherwise only [`Slot::post_signalled`] makes sure of it.
    fn sent(&mut self, _send: &mut SendQueue<'_>) {}

    /// The peer sent something besides a message, or along with the next one.
    fn notified(&mut self, _send: &mut SendQueue<'_>, _notice: Notice) {}

    /// An RDMA READ or WRITE is complete. They complete in order. After a failure, the buffers that
    /// are still posted are freed with the queue pair.
    fn transferred(&mut self, _send: &mut SendQueue<'_>, _buffer: Buffer) {}

    /// [`SendQueue::revoke`] is complete.
    fn revoked(&mut self, _send: &mut SendQueue<'_>, _region: Region) {}

    /// The connection has moved to `path`, its former alternate.
    fn migrated(&mut self, _send: &mut SendQueue<'_>, _path: &Path) {}

    /// The queue pair is out of service, for the first `reason` that arose. It is the last call, and
    /// follows every message that had arrived. Dropping the queue pair does not cause it.
    fn closed(&mut self, _reason: Error) {}
}

/// What [`Handler::notified`] is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// The next message came with this immediate data.
    Immediate(u32),
    /// The next message invalidated a key.
    Invalidated(Invalidation),
    /// An RDMA WRITE with immediate data has arrived in full.
    Written {
        /// Its immediate data.
        immediate: u32,
        /// How many bytes it wrote.
        len: usize,
    },
}

/// Where a queue pair's completions are collected. The [`Handler`] must not sleep in either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// Straight after the interrupt, for the shortest round trip.
    #[doc(alias = "IB_POLL_SOFTIRQ")]
    SoftIrq,
    /// In a worker thread, which wakes later and takes more at a time. That can suit a stream.
    #[doc(alias = "IB_POLL_WORKQUEUE")]
    Workqueue,
}

/// The sizes, rights and patience of a queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How many sends can be in flight.
    pub sends: usize,
    /// How many receives are posted whenever the handler's sends go out: the credit for the peer.
    pub receives: usize,
    /// The size of every buffer, 1 to [`MAX_MESSAGE_SIZE`]. Above 32 KiB, allocation can fail on a
    /// machine whose memory is fragmented.
    pub message_size: usize,
    /// When to send again. Default: 17, about half a second.
    pub ack_timeout: AckTimeout,
    /// How often. Default: 6.
    pub retry_count: RetryCount,
    /// How often to send again to a full receiver. Under the CM it applies to the peer. Default: 7.
    pub rnr_retry: RetryCount,
    /// The most that a region exposed on it can allow. Default: nothing.
    pub remote_access: Access,
    /// How many RDMA READs can be under way, each way; further ones wait their turn. The adapter and,
    /// under the CM, the peer can lower it. Without the CM, give both ends the same. Default: 4.
    pub reads: u8,
    /// The most segments of a [`Buffer`] that is posted on it. Default: 1.
    pub segments: usize,
    /// Default: [`Polling::SoftIrq`].
    pub polling: Polling,
}

impl Config {
    /// These sizes, and defaults for the rest.
    pub const fn new(sends: usize, receives: usize, message_size: usize) -> Self {
        Self {
            sends,
            receives,
            message_size,
            ack_timeout: AckTimeout::masked(17),
            retry_count: RetryCount::masked(6),
            rnr_retry: RetryCount::MAX,
            remote_access: Access::None,
            reads: 4,
            segments: 1,
            polling: Polling::SoftIrq,
        }
    }

    /// How many of the peer's READs can be under way.
    pub(crate) fn peer_reads(&self) -> u8 {
        if self.remote_access.includes(Access::Read) {
            self.reads
        } else {
            0
        }
    }
}

/// The state of a new [`QueuePair`]: its receives are posted, and it has no peer.
pub enum Init {}

/// The state of a [`QueuePair`] that takes its peer's messages, and holds them back for now.
#[doc(alias = "RTR")]
pub enum ReadyToReceive {}

/// The state of a [`QueuePair`] that can send, until it fails.
#[doc(alias = "RTS")]
pub enum ReadyToSend {}

/// A queue pair with handler `H`, in state `S`.
///
/// Hand it to [`crate::cm`] to connect it, or swap [`Self::number`] and [`Self::psn`] with the peer
/// by other means and step through the states yourself.
#[doc(alias = "ib_qp")]
pub struct QueuePair<H: Handler, S = ReadyToSend> {
    raw: Handle<RawQp<H>>,
    port: Port,
    config: Config,
    resources: Resources,
    psn: Psn,
    state: PhantomData<fn() -> S>,
}

impl<H: Handler> QueuePair<H, Init> {
    /// Makes the queue pair, its completion queue and its buffers on `port`. It sleeps.
    #[doc(alias = "ib_create_qp", alias = "ib_alloc_cq", alias = "ib_post_recv")]
    pub fn new(pd: &ProtectionDomain, port: &Port, mut config: Config, handler: H) -> Result<Self> {
        const STEP: Phrase = phrase!("creating the QP");
        let device = port.device();
        if pd.device() != device {
            return Err(mismatch!("the PD and the port are on different devices").during(STEP));
        }
        let depth = device.limits().queue_depth;
        Cause::limit(phrase!("sends"), config.sends, 1..=depth).during(STEP)?;
        Cause::limit(phrase!("receives"), config.receives, 1..=depth).during(STEP)?;
        Cause::limit(
            phrase!("bytes a message"),
            config.message_size,
            1..=MAX_MESSAGE_SIZE,
        )
        .during(STEP)?;
        Cause::limit(
            phrase!("segments"),
            config.segments,
            1..=device.limits().segments,
        )
        .during(STEP)?;
        config.reads = config.reads.min(device.limits().reads);

        let events = Events::new(device.scope().clone()).during(STEP)?;
        let raw = RawQp::new(pd.clone(), events);
        let raw = Scope::adopt_calling(device.scope(), raw, code_of::<H>()).during(STEP)?;
        // Outside the gate, so that a failure drops it outside too.
        let mut handler = Some(handler);
        let gate = device.enter().during(STEP)?;
        let resources = RawQp::create(&raw, &gate, port, &config, &mut handler)?;
        Ok(Self {
            raw,
            port: port.clone(),
            config,
            resources,
            psn: Psn::random(),
            state: PhantomData,
        })
    }

    /// Ties the queue pair to the peer's queue pair `remote`, at the end of `path`. It sleeps.
    #[doc(alias = "ib_modify_qp")]
    pub fn ready_to_receive(
        self,
        path: &Path,
        remote: Qpn,
    ) -> Result<QueuePair<H, ReadyToReceive>> {
        self.enter_rtr(path, remote)?;
        Ok(self.share())
    }
}

impl<H: Handler> QueuePair<H, ReadyToReceive> {
    /// Starts to send, from the peer's [`Self::psn`]. Call it once the peer is ready to receive. It
    /// sleeps, and calls [`Handler::ready`].
    pub fn ready_to_send(self, remote: Psn) -> Result<QueuePair<H>> {
        self.enter_rts(remote, self.config.rnr_retry, self.config.reads)?;
        self.engine(Engine::open)
            .during(phrase!("moving the QP to RTS"))?;
        Ok(self.share())
    }
}

impl<H: Handler> QueuePair<H> {
    /// Sends from outside a callback: calls `fill` under the queue pair's lock, and posts what it
    /// queued. It works in task and softirq context with interrupts on, but not from any queue pair's handler.
    /// Once the queue pair is out of service, it fails with the reason.
    #[doc(alias = "ib_post_send")]
    pub fn send_with<R>(&self, fill: impl FnOnce(&mut H, &mut SendQueue<'_>) -> R) -> Result<R> {
        self.engine(|engine| engine.send_with(fill))
            .during(phrase!("sending"))?
    }
}

impl<H: Handler> Clone for QueuePair<H> {
    fn clone(&self) -> Self {
        self.share()
    }
}

impl<H: Handler, S> QueuePair<H, S> {
    /// Its number.
    pub fn number(&self) -> Qpn {
        self.resources.qpn
    }

    /// The sequence number that it expects on the first packet from the peer.
    pub fn psn(&self) -> Psn {
        self.psn
    }

    /// The port that it was made on.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// What the adapter granted.
    pub fn resources(&self) -> Resources {
        self.resources
    }

    /// Asks the adapter, in or out of service. It sleeps.
    #[doc(alias = "ib_query_qp")]
    pub fn attributes(&self) -> Result<Attributes> {
        let gate = self.port.device().enter();
        gate.and_then(|gate| RawQp::query(&self.raw, &gate))
            .during(phrase!("querying the QP"))
    }

    /// Calls `look` with the handler, under the queue pair's lock, in or out of service.
    pub fn with_handler<R>(&self, look: impl FnOnce(&mut H) -> R) -> Result<R> {
        self.engine(|engine| look(engine.handler()))
            .during(phrase!("reaching the handler"))
    }

    /// Drops it, and waits until it is destroyed, unless a clone or a connection still holds it.
    #[doc(alias = "ib_destroy_qp")]
    pub fn close(self) {
        Scope::close(self.raw.scope().clone(), self);
    }

    /// Another handle, in a state for which the caller vouches.
    pub(crate) fn share<T>(&self) -> QueuePair<H, T> {
        QueuePair {
            raw: self.raw.clone(),
            port: self.port.clone(),
            config: self.config,
            resources: self.resources,
            psn: self.psn,
            state: PhantomData,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    #[inline]
    pub(crate) fn engine<R>(&self, run: impl FnOnce(&mut Engine<H>) -> R) -> CauseResult<R> {
        self.raw.engine(run)
    }

    /// Sleeps until the queue pair has opened or closed, the time is up or a signal comes.
    pub(crate) fn wait_until_settled(&self, limit_ms: u32) -> CauseResult {
        self.raw.wait_until_settled(limit_ms)
    }

    pub(crate) fn check_port(&self, path: &Path) -> CauseResult {
        if *path.port() != self.port {
            return Err(mismatch!("the path starts at another port than the QP's"));
        }
        Ok(())
    }

    fn modify(&self, step: Phrase, change: impl FnOnce(&Gate<'_>) -> CauseResult) -> Result {
        self.port
            .device()
            .enter()
            .and_then(|gate| change(&gate))
            .during(step)
    }

    pub(crate) fn enter_rtr(&self, path: &Path, remote: Qpn) -> Result {
        self.modify(phrase!("moving the QP to RTR"), |gate| {
            self.check_port(path)?;
            let vector = path.address_vector(gate)?;
            let _source = vector.source;
            let attr = sys::ib_qp_attr {
                qp_state: sys::IB_QPS_RTR,
                ah_attr: vector.attr,
                pkey_index: self.port.pkey_index(gate, path.pkey())?,
                path_mtu: path.mtu().code().into(),
                dest_qp_num: remote.get(),
                rq_psn: self.psn.get(),
                min_rnr_timer: MIN_RNR_TIMER,
                max_dest_rd_atomic: self.config.peer_reads(),
                ..Default::default()
            };
            let mask = sys::IB_QP_AV
                | sys::IB_QP_PKEY_INDEX
                | sys::IB_QP_PATH_MTU
                | sys::IB_QP_DEST_QPN
                | sys::IB_QP_RQ_PSN
                | sys::IB_QP_MAX_DEST_RD_ATOMIC
                | sys::IB_QP_MIN_RNR_TIMER;
            RawQp::modify(&self.raw, gate, attr, mask)?;
            self.engine(|engine| engine.path = Some(path.clone()))
        })
    }

    /// `reads` is how many READs the peer takes.
    pub(crate) fn enter_rts(&self, remote: Psn, rnr_retry: RetryCount, reads: u8) -> Result {
        let reads = reads.min(self.config.reads);
        self.modify(phrase!("moving the QP to RTS"), |gate| {
            let path = self.engine(|engine| {
                engine.allow_reads(reads);
                engine.path.clone()
            })?;
            let attr = sys::ib_qp_attr {
                qp_state: sys::IB_QPS_RTS,
                sq_psn: remote.get(),
                timeout: self.config.ack_timeout.get(),
                retry_cnt: self.config.retry_count.get(),
                rnr_retry: rnr_retry.get(),
                max_rd_atomic: reads,
                ..Default::default()
            };
            let mask = sys::IB_QP_SQ_PSN
                | sys::IB_QP_TIMEOUT
                | sys::IB_QP_RETRY_CNT
                | sys::IB_QP_RNR_RETRY
                | sys::IB_QP_MAX_QP_RD_ATOMIC;
            self.modify_and_arm(gate, attr, mask, &path.ok_or(Cause::Revoked)?)
        })
    }

    /// Takes the queue pair out of service for `reason`, after the messages that have arrived.
    pub(crate) fn drain(&self, reason: Error) {
        let flushing = self.engine(|engine| engine.start_draining(reason)) == Ok(true);
        let flush = |gate: &Gate<'_>| RawQp::flush(&self.raw, gate, reason);
        if flushing && self.modify(phrase!("stopping the QP"), flush).is_err() {
            self.fail(reason);
        }
    }

    /// Takes the queue pair out of service at once. It does not sleep.
    pub(crate) fn fail(&self, reason: Error) {
        // If the scope is revoked, the handler has been told that.
        let _ = self.engine(|engine| engine.close(reason));
    }
}

// SPDX-License-Identifier: GPL-2.0

//! An RC queue pair with its own completion queue: its creation, its states and its teardown.
//!
//! This layer posts nothing. A [`Consumer`], which lives under the queue's spin lock, posts the work
//! requests, owns their memory and gets their completions. The message rings of `qp` are a consumer,
//! and so is the table of requests of `io`.

use crate::{
    device::Port,
    memory::ProtectionDomain,
    path::Path,
    runtime::{
        Access, AckTimeout, CauseResult, During, Error, Gate, Handle, Notifier, Phrase, Psn, Qpn,
        Result, RetryCount, Scope,
    },
};
use kernel::sync::Arc;
use rdma_sys as sys;

mod attributes;
mod drain;
mod events;
mod managed;
mod migration;
mod raw;
mod states;
mod teardown;

pub use attributes::{Attributes, Grh, Migration, PathAttributes, State};
pub(crate) use managed::{CmLink, CmWork, Managed};
use raw::RawQueue;

/// Where a queue pair's completion queue is polled. In both cases the
/// [`Handler`](crate::qp::Handler) must not sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// In a softirq, straight after the interrupt. This gives the shortest round trip. On
    /// `PREEMPT_RT`, where the kernel's softirq poller is not safe, it acts as [`Self::Workqueue`].
    #[doc(alias = "IB_POLL_SOFTIRQ")]
    SoftIrq,
    /// On a workqueue, which starts later and handles more completions at a time. This can suit a
    /// stream.
    #[doc(alias = "IB_POLL_WORKQUEUE")]
    Workqueue,
}

/// What the adapter granted a queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resources {
    /// The queue pair's number.
    pub qpn: Qpn,
    /// The number of entries in its completion queue.
    pub completions: u32,
    /// The interrupt vector of its completion queue.
    pub completion_vector: u32,
    /// Sends up to this size are inline.
    pub inline_size: usize,
}

/// A queue's sizes, access rights and timeouts, already checked against the device's limits.
#[derive(Clone, Copy)]
pub(crate) struct Params {
    pub(crate) max_send_wr: usize,
    pub(crate) max_recv_wr: usize,
    pub(crate) max_send_sge: usize,
    /// How many `rdma_rw_ctx`s can exist at once, and how many pages each can have.
    pub(crate) transfers: (usize, usize),
    pub(crate) polling: Polling,
    /// The CQ's completion vector. With `None` the core chooses.
    pub(crate) vector: Option<u32>,
    pub(crate) remote_access: Access,
    /// How many of our RDMA READs can be outstanding, if the peer accepts as many.
    pub(crate) reads: u8,
    /// How many of the peer's RDMA READs can be outstanding.
    pub(crate) peer_reads: u8,
    pub(crate) ack_timeout: AckTimeout,
    pub(crate) retry_count: RetryCount,
    pub(crate) rnr_retry: RetryCount,
}

/// What a [`Consumer`] needs in order to post on its queue.
pub(crate) struct Parts {
    /// Valid while the consumer is being built, and then whenever it is called until it has closed.
    pub(crate) qp: *mut sys::ib_qp,
    /// The `wr_cqe` of every request on the send queue. Valid as long as `qp`.
    pub(crate) send_cqe: *mut sys::ib_cqe,
    /// Instead of `send_cqe`, for a consumer that counts its READs apart. Valid as long as `qp`.
    pub(crate) read_cqe: *mut sys::ib_cqe,
    /// The `wr_cqe` of every receive. Valid as long as `qp`.
    pub(crate) receive_cqe: *mut sys::ib_cqe,
    /// Sends up to this size can be inline.
    pub(crate) inline_size: usize,
    pub(crate) is_iwarp: bool,
    /// Makes the scope's worker call [`Consumer::take_stop_request`].
    pub(crate) notifier: Notifier,
}

/// Posts on a queue and handles its completions. The methods up to [`Self::take_stop_request`] are called
/// under the queue's spin lock. The others belong to the teardown, and may sleep.
///
/// The queue drops its consumer after the QP is destroyed, and before the device is unregistered.
///
/// # Safety
///
/// - The consumer never has more requests posted than [`Params`] allows, and posts none once
///   [`Self::stop_posting`] has returned. With [`Self::STOP_DESTROYS`] unset, it posts none once it has
///   closed.
/// - It keeps the memory of each posted request until the request completes or the consumer is dropped.
/// - After [`Self::leak`], dropping it frees none of that memory.
/// - [`Self::take_stop_request`] returns `true` at most once, and only after the consumer has closed.
pub(crate) unsafe trait Consumer: Send + 'static {
    /// Whether a stop is the whole teardown, which ends by dropping the consumer.
    const STOP_DESTROYS: bool = false;

    /// The oldest signalled request that has [`Parts::send_cqe`] has succeeded.
    fn send_completed(&mut self);

    /// The oldest signalled request that has [`Parts::read_cqe`] has succeeded.
    fn read_completed(&mut self) {}

    /// The oldest posted receive has succeeded.
    fn receive_completed(&mut self, wc: &sys::ib_wc);

    /// Whether it has put off work, so that the lock is released in between.
    fn has_more(&self) -> bool {
        false
    }

    /// Does the next part of that work. It is called only while [`Self::has_more`].
    fn resume(&mut self) {}

    /// The adapter has moved to `path`, the former alternate.
    fn migrated(&mut self, _path: &Path) {}

    /// Takes the consumer out of service. Further calls do nothing.
    fn close(&mut self, reason: Error);

    /// Whether [`Queue::wait_while_connecting`] must go on waiting.
    fn is_connecting(&self) -> bool {
        false
    }

    /// Whether the QP must stop answering the peer now, rather than when it is destroyed.
    fn take_stop_request(&mut self) -> bool;

    /// The teardown begins. Returns whether the consumer has any `rdma_rw_ctx`.
    fn stop_posting(&mut self) -> bool {
        false
    }

    /// Destroys every `rdma_rw_ctx`, which needs the QP.
    ///
    /// # Safety
    ///
    /// The QP exists. Either it has stopped, or it has neither DMA mappings nor MRs for its transfers.
    unsafe fn end_transfers(&mut self) {}

    /// The QP could not be destroyed, so all memory that the adapter can reach must stay for ever.
    /// The consumer is dropped next.
    fn leak(&mut self);
}

/// A handle to a queue pair, its completion queue and their consumer.
///
/// # Invariants
///
/// [`RawQueue::create`] has succeeded for `raw`, which is in the scope of its port's device.
pub(crate) struct Queue<C: Consumer> {
    raw: Handle<RawQueue<C>>,
    resources: Resources,
    psn: Psn,
}

impl<C: Consumer> Queue<C> {
    /// Creates the CQ and the QP, moves the QP to INIT, and installs the consumer that `build` returns.
    /// `code` is an address in the module that holds the consumer's code.
    ///
    /// `build` runs under the device's gate. It must post nothing, run no user code, and leave slow
    /// work such as large allocations to the caller.
    pub(crate) fn new(
        pd: &ProtectionDomain,
        port: &Port,
        params: Params,
        code: usize,
        build: impl FnOnce(Parts) -> Result<C>,
    ) -> Result<Self> {
        const STEP: Phrase = phrase!("creating the QP");
        if pd.device() != port.device() {
            return Err(mismatch!("the PD and the port are on different devices").during(STEP));
        }
        let raw = RawQueue::new(pd, port, params, code).during(STEP)?;
        let gate = port.device().enter().during(STEP)?;
        // SAFETY: `raw` is new, this is its gate, and we hold a handle to it.
        let resources = unsafe { raw.create(&gate, pd, build) }?;
        // INVARIANT: Created above.
        Ok(Self {
            raw,
            resources,
            psn: Psn::random(),
        })
    }

    pub(crate) fn port(&self) -> &Port {
        &self.raw.port
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        self.raw.scope()
    }

    pub(crate) fn params(&self) -> &Params {
        &self.raw.params
    }

    pub(crate) fn resources(&self) -> Resources {
        self.resources
    }

    /// The PSN that the QP expects on the peer's first packet.
    pub(crate) fn psn(&self) -> Psn {
        self.psn
    }

    /// Calls `run` under the queue's lock. Fails inside a handler, with interrupts off, and once the
    /// scope is revoked.
    #[inline]
    pub(crate) fn with_consumer<R>(&self, run: impl FnOnce(&mut C) -> R) -> CauseResult<R> {
        self.raw.with_active(|active| run(&mut active.consumer))
    }

    /// Sleeps until the consumer has entered service or closed, the time is up or a signal arrives.
    pub(crate) fn wait_while_connecting(&self, limit_ms: u32) -> CauseResult {
        self.raw.wait_while_connecting(limit_ms)
    }

    /// Queries the adapter.
    pub(crate) fn attributes(&self) -> CauseResult<Attributes> {
        let gate = self.enter()?;
        // SAFETY: This is the queue's gate, and we hold a handle.
        unsafe { self.raw.query(&gate) }
    }

    pub(crate) fn requested_attributes(&self) -> CauseResult<Attributes> {
        self.raw.with_active(|active| *active.requested)
    }

    fn enter(&self) -> CauseResult<Gate<'_>> {
        self.port().device().enter()
    }
}

impl<C: Consumer> Clone for Queue<C> {
    fn clone(&self) -> Self {
        // INVARIANT: As for `self`.
        Self {
            raw: self.raw.clone(),
            resources: self.resources,
            psn: self.psn,
        }
    }
}

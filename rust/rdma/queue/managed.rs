// SPDX-License-Identifier: GPL-2.0

//! What a connection manager needs of a queue, whichever consumer it has.

use super::{states::MIN_RNR_TIMER, Consumer, Queue, State};
use crate::{
    device::LinkLayer,
    runtime::{Cause, CauseResult, Error, Notifier, Result},
};
use rdma_sys as sys;

/// Events that the CM must act on. That can sleep, so they wait here for the scope's worker.
#[derive(Default)]
pub(crate) struct CmWork {
    /// A message arrived before the RTU.
    pub(crate) early_data: bool,
    /// The peer must be told that the connection has ended.
    pub(crate) disconnect: bool,
    /// A connection that a listener accepted has ended.
    pub(crate) ended: Option<Error>,
}

/// A consumer's way to its CM. A queue that was connected without one is never attached.
#[derive(Default)]
pub(crate) struct CmLink {
    notifier: Option<Notifier>,
    /// Whether a listener accepted the connection.
    is_accepted: bool,
    work: CmWork,
}

impl CmLink {
    /// From now on, `notifier` is notified when there is [`CmWork`].
    pub(crate) fn attach(&mut self, notifier: Notifier, is_accepted: bool) {
        (self.notifier, self.is_accepted) = (Some(notifier), is_accepted);
    }

    pub(crate) fn take_work(&mut self) -> CmWork {
        core::mem::take(&mut self.work)
    }

    /// A message has arrived during the handshake.
    #[cold]
    pub(crate) fn received_early(&mut self) {
        self.work.early_data = self.is_accepted;
        self.notify(self.is_accepted);
    }

    #[cold]
    pub(crate) fn closed(&mut self, reason: Error, tells_peer: bool) {
        self.work.disconnect |= tells_peer;
        self.work.ended = self.is_accepted.then_some(reason);
        self.notify(tells_peer || self.is_accepted);
    }

    fn notify(&self, has_work: bool) {
        if let (Some(notifier), true) = (&self.notifier, has_work) {
            notifier.notify();
        }
    }
}

/// A user's handle to a queue, as a connection manager drives it. No method sleeps but [`Self::drain`].
pub(crate) trait Managed: Send + Sync + 'static {
    type Consumer: Consumer;

    fn queue(&self) -> &Queue<Self::Consumer>;

    /// Whether the handshake is over. If the queue is out of service, fails with the reason.
    fn status(&self) -> Result<bool>;

    /// See [`CmLink::attach`]. If the queue has already closed, that is reported too.
    fn attach_cm(&self, notifier: Notifier, is_accepted: bool) -> CauseResult;

    fn take_cm_work(&self) -> CmWork;

    /// Sets how many RDMA READs the connection allows us to have outstanding.
    fn allow_reads(&self, reads: u8) -> CauseResult;

    /// Enters service, unless it has closed: the QP is in RTS, and the peer is ready.
    fn open(&self);

    /// Starts to go out of service. Returns whether the QP must be flushed for that to finish.
    fn start_draining(&self, reason: Error) -> bool;

    /// Takes the queue out of service at once.
    fn fail(&self, reason: Error);

    /// Delivers the messages that have arrived, and then takes the queue out of service.
    fn drain(&self, reason: Error) {
        if self.start_draining(reason) && self.queue().flush(reason).is_err() {
            self.fail(reason);
        }
    }
}

/// A QP's attributes and their mask, as `rdma_init_qp_attr` gives them.
type CmAttributes = (sys::ib_qp_attr, sys::ib_qp_attr_mask);

impl<C: Consumer> Queue<C> {
    /// Calls `run`, during which the QP keeps its number. iWARP's CM looks a QP up by that number, and
    /// would find another QP if this one had been destroyed. Only a revocation does not wait.
    pub(crate) fn hold<R>(&self, run: impl FnOnce() -> CauseResult<R>) -> CauseResult<R> {
        let gate = self.enter()?;
        let mut locked = self.raw.locked.lock();
        if locked.active.is_none() {
            return Err(Cause::Disconnected);
        }
        locked.is_held = true;
        drop((locked, gate));
        let result = run();
        self.raw.locked.lock().is_held = false;
        self.raw.notifier().notify();
        result
    }

    /// Sends the peer a packet that its program does not see.
    ///
    /// # Safety
    ///
    /// It is called at most `Driver::nudges` times for a QP.
    pub(crate) unsafe fn nudge(&self) -> CauseResult {
        let gate = self.enter()?;
        // SAFETY: This is the queue's gate, and we hold a handle. The caller keeps the count.
        unsafe { self.raw.post_empty_write(&gate) }
    }

    /// Moves from INIT as far as `rdma_cm` leaves it to the ULP: to RTS, or on iWARP to RTR.
    /// `attributes_for` asks `rdma_cm`. `reads` and `peer_reads` have been agreed with the peer.
    ///
    /// # Safety
    ///
    /// What the attributes point to stays valid during the call.
    pub(crate) unsafe fn follow_cm(
        &self,
        attributes_for: impl Fn(sys::ib_qp_state) -> CauseResult<CmAttributes>,
        reads: u8,
        peer_reads: u8,
    ) -> CauseResult {
        let (gate, params) = (self.enter()?, self.params());
        let (mut attr, mut mask) = attributes_for(sys::IB_QPS_RTR)?;
        // The CM would give the peer more rights than the configuration does.
        attr.qp_access_flags = params.remote_access.flags();
        if self.port().link_layer() == LinkLayer::Iwarp {
            // SAFETY: This is the queue's gate, and we hold a handle.
            unsafe { self.raw.modify(&gate, attr, mask) }?;
            // The driver makes the last step itself.
            return (self.raw).with_active(|active| active.reached = State::ReadyToSend);
        }
        attr.pkey_index = attributes_for(sys::IB_QPS_INIT)?.0.pkey_index;
        (attr.min_rnr_timer, attr.max_dest_rd_atomic) = (MIN_RNR_TIMER, peer_reads);
        // `rdma_cm` has no way to use an alternate path, though a peer's REQ can name one.
        mask = mask & !sys::IB_QP_ALT_PATH | sys::IB_QP_PKEY_INDEX;
        // SAFETY: As above.
        unsafe { self.raw.modify(&gate, attr, mask) }?;

        let (mut attr, mask) = attributes_for(sys::IB_QPS_RTS)?;
        (attr.timeout, attr.retry_cnt) = (params.ack_timeout.get(), params.retry_count.get());
        attr.max_rd_atomic = self.raw.driver.fit_reads(reads);
        // SAFETY: As above.
        unsafe {
            self.raw
                .modify(&gate, attr, mask & !sys::IB_QP_PATH_MIG_STATE)
        }
    }
}

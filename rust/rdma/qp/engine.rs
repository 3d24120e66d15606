// SPDX-License-Identifier: GPL-2.0

//! The state machine under a queue pair's lock: which completions reach the handler, and when.

use super::{
    receive::ReceiveRing,
    send::{PostedMemory, SendRing},
    Handler, Notice, SendQueue,
};
use crate::{
    memory::Invalidation,
    path::Path,
    queue::{CmLink, CmWork, Consumer},
    runtime::{Access, Cause, During, Error, Notifier, Result},
};
use rdma_sys as sys;

/// A phase that is out of service holds the reason for [`Handler::closed`].
#[derive(Clone, Copy)]
enum Phase {
    /// The handshake is not over. Messages that arrive wait in the ring.
    Connecting,
    Open,
    /// The QP is being flushed. Messages that arrived before the flush are still delivered.
    Draining(Error),
    /// The handler has asked to disconnect, and its last sends are in flight.
    Disconnecting(Error),
    Closed(Error),
}

/// A queue pair's handler, its rings and its phase.
///
/// # Invariants
///
/// The rings post only in a phase other than [`Phase::Closed`], and that phase is final.
pub(crate) struct Engine<H> {
    handler: H,
    phase: Phase,
    send: SendRing,
    receive: ReceiveRing,
    /// The engine has closed, and the QP must stop: the peer could still reach exposed regions, or
    /// would be kept waiting.
    must_stop: bool,
    /// Notified when `must_stop` is set.
    queue_notifier: Notifier,
    cm: CmLink,
}

// SAFETY: `H` is `Send`, and the QP and the buffers that the rings point to may be used from any thread.
unsafe impl<H: Send> Send for Engine<H> {}

impl<H: Handler> Engine<H> {
    pub(super) fn new(
        handler: H,
        send: SendRing,
        receive: ReceiveRing,
        queue_notifier: Notifier,
    ) -> Self {
        Self {
            handler,
            phase: Phase::Connecting,
            send,
            receive,
            must_stop: false,
            queue_notifier,
            cm: CmLink::default(),
        }
    }

    /// From now on, `notifier` is notified when there is [`CmWork`]. If the connection was accepted and
    /// has already ended, that counts too.
    pub(crate) fn attach_cm(&mut self, notifier: Notifier, is_accepted: bool) {
        self.cm.attach(notifier, is_accepted);
        if let Phase::Closed(reason) = self.phase {
            self.cm.closed(reason, false);
        }
    }

    pub(crate) fn take_cm_work(&mut self) -> CmWork {
        self.cm.take_work()
    }

    pub(crate) fn handler(&mut self) -> &mut H {
        &mut self.handler
    }

    /// If the queue pair is out of service, fails with the reason.
    #[inline]
    pub(crate) fn status(&self) -> Result {
        match self.phase {
            Phase::Connecting | Phase::Open => Ok(()),
            Phase::Draining(reason) | Phase::Disconnecting(reason) | Phase::Closed(reason) => {
                Err(reason)
            }
        }
    }

    /// Posts the first receives of a new queue pair.
    pub(super) fn start(&mut self) -> Result {
        self.status()?;
        self.post_receives()
    }

    /// Enters service: the QP is in RTS, and the peer is ready.
    pub(crate) fn open(&mut self) {
        if let Phase::Connecting = self.phase {
            self.phase = Phase::Open;
            self.handler.ready(&mut self.send.queue());
            self.post();
        }
    }

    /// Sets how many RDMA READs the connection allows us to have outstanding.
    pub(super) fn allow_reads(&mut self, reads: u8) {
        self.send.reads = reads;
    }

    #[inline]
    pub(super) fn send_with<R>(
        &mut self,
        fill: impl FnOnce(&mut H, &mut SendQueue<'_>) -> R,
    ) -> Result<R> {
        self.status()?;
        let result = fill(&mut self.handler, &mut self.send.queue());
        self.post();
        match self.status() {
            Err(reason) if reason.cause() != Cause::Disconnected => Err(reason),
            // We hold the lock, so a disconnect is `fill`'s own request and not a failure.
            _ => Ok(result),
        }
    }

    /// Starts to go out of service. If it returns `true`, the caller must flush the QP, and the engine
    /// closes after the messages that have arrived.
    pub(super) fn start_draining(&mut self, reason: Error) -> bool {
        match self.phase {
            Phase::Open => self.phase = Phase::Draining(reason),
            Phase::Connecting | Phase::Disconnecting(_) => self.close(reason),
            _ => return false,
        }
        matches!(self.phase, Phase::Draining(_))
    }

    /// Gives the handler back the memory of a completed request.
    fn return_memory(&mut self, memory: PostedMemory) {
        match memory {
            PostedMemory::Transfer(mut buffer) => {
                buffer.sync_for_cpu();
                self.handler.transferred(&mut self.send.queue(), buffer);
            }
            PostedMemory::Invalidation(region) => {
                self.handler.revoked(&mut self.send.queue(), region);
            }
            PostedMemory::Registration(_) => {}
        }
    }

    #[inline]
    fn is_delivering(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Draining(_))
    }

    /// Handles a receive that has a notice, that must wait its turn, or that comes out of service.
    #[inline(never)]
    fn receive_slowly(&mut self, wc: &sys::ib_wc) {
        let notice = notice_of(wc);
        let len = match notice {
            // `byte_len` is the length of the RDMA WRITE, and the receive buffer is untouched.
            Some(Notice::Written { .. }) => 0,
            _ => wc.byte_len as usize,
        };
        self.receive.complete(len, notice);
        match self.phase {
            Phase::Open | Phase::Draining(_) => {
                self.deliver();
                self.post();
            }
            Phase::Connecting => self.cm.received_early(),
            Phase::Disconnecting(_) => self.discard_messages(),
            Phase::Closed(_) => {}
        }
    }

    /// Passes the oldest waiting message to the handler, which has not asked to disconnect.
    #[inline(never)]
    fn deliver(&mut self) {
        let Some((notice, message)) = self.receive.next_message() else {
            return;
        };
        if let Some(notice) = notice {
            self.handler.notified(&mut self.send.queue(), notice);
            if self.send.wants_disconnect || matches!(notice, Notice::Written { .. }) {
                return;
            }
        }
        self.handler.arrived(&mut self.send.queue(), message);
    }

    /// Posts the receives first, because the sends may give the peer credits for them.
    #[inline(always)]
    fn post(&mut self) {
        if self.send.wants_disconnect {
            return self.start_disconnecting();
        }
        let posted = self.post_receives();
        if let Err(error) = posted.and_then(|()| self.post_sends()) {
            self.close(error);
        }
    }

    #[inline]
    fn post_receives(&mut self) -> Result {
        self.receive.refill().during(phrase!("posting receives"))
    }

    #[inline(always)]
    fn post_sends(&mut self) -> Result {
        self.send.post().during(phrase!("posting sends"))
    }

    /// Posts the handler's last sends, whose completion closes the engine. If there are none, the
    /// engine closes at once.
    #[cold]
    fn start_disconnecting(&mut self) {
        let reason = Cause::Disconnected.during(phrase!("disconnecting from the handler"));
        if !matches!(self.phase, Phase::Open) || !self.send.signal_newest() {
            return self.close(reason);
        }
        match self.post_sends() {
            Ok(()) => {
                self.phase = Phase::Disconnecting(reason);
                self.discard_messages();
            }
            Err(error) => self.close(error),
        }
    }

    /// Drops the waiting messages but reposts their receives, since the peer may also be waiting for
    /// its last send to complete.
    #[cold]
    fn discard_messages(&mut self) {
        while self.receive.next_message().is_some() {}
        if let Err(error) = self.post_receives() {
            self.close(error);
        }
    }
}

// SAFETY: The QP has room for the requests of every entry of a ring. A ring keeps an entry's
// memory while it is posted. By the type invariant, a closed engine posts nothing. `leak` covers both
// rings. `must_stop` is set only on the transition to `Phase::Closed`.
unsafe impl<H: Handler> Consumer for Engine<H> {
    #[inline]
    fn send_completed(&mut self) {
        let memory = self.send.complete();
        match self.phase {
            Phase::Open => {
                if let Some(memory) = memory {
                    self.return_memory(memory);
                }
                self.handler.sent(&mut self.send.queue());
                self.post();
            }
            Phase::Disconnecting(reason) if self.send.is_idle() => self.close(reason),
            _ => {}
        }
    }

    #[inline(always)]
    fn receive_completed(&mut self, wc: &sys::ib_wc) {
        let is_plain = matches!(self.phase, Phase::Open)
            && !self.receive.has_message()
            && wc.wc_flags as sys::ib_wc_flags & NOTICE_FLAGS == 0;
        if !is_plain {
            return self.receive_slowly(wc);
        }
        if let Some(message) = self.receive.complete_and_take(wc.byte_len as usize) {
            self.handler.arrived(&mut self.send.queue(), message);
        }
        self.post();
    }

    /// Messages that came before the handshake was over are delivered one at a time.
    #[inline(always)]
    fn has_more(&self) -> bool {
        (self.send.wants_call || self.receive.has_message()) && self.is_delivering()
    }

    fn resume(&mut self) {
        if self.receive.has_message() {
            self.deliver();
        } else {
            self.send.wants_call = false;
            self.handler.resumed(&mut self.send.queue());
        }
        self.post();
    }

    fn migrated(&mut self, path: &Path) {
        if let Phase::Open = self.phase {
            self.handler.migrated(&mut self.send.queue(), path);
            self.post();
        }
    }

    fn close(&mut self, reason: Error) {
        if matches!(self.phase, Phase::Closed(_)) {
            return;
        }
        while self.receive.has_message() && self.is_delivering() && !self.send.wants_disconnect {
            self.deliver();
        }
        // The first reason counts.
        let reason = self.status().err().unwrap_or(reason);
        self.phase = Phase::Closed(reason);
        self.must_stop = self.send.remote_access != Access::None || self.send.wants_disconnect;
        if self.must_stop {
            self.queue_notifier.notify();
        }
        self.cm.closed(reason, self.send.wants_disconnect);
        self.handler.closed(reason);
    }

    #[inline]
    fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Connecting)
    }

    fn take_stop_request(&mut self) -> bool {
        core::mem::take(&mut self.must_stop)
    }

    fn leak(&mut self) {
        self.send.leak();
        self.receive.leak();
    }
}

const NOTICE_FLAGS: sys::ib_wc_flags = sys::IB_WC_WITH_IMM | sys::IB_WC_WITH_INVALIDATE;

/// What a successful receive completion carries besides a message.
#[inline]
fn notice_of(wc: &sys::ib_wc) -> Option<Notice> {
    let (flags, extra) = (wc.wc_flags as sys::ib_wc_flags, wc.ex.bindgen_union_field);
    if flags & NOTICE_FLAGS == 0 {
        return None;
    }
    Some(if flags & sys::IB_WC_WITH_INVALIDATE != 0 {
        Notice::Invalidated(Invalidation(extra))
    } else if wc.opcode == sys::IB_WC_RECV_RDMA_WITH_IMM {
        Notice::Written {
            immediate: u32::from_be(extra),
            len: wc.byte_len as usize,
        }
    } else {
        Notice::Immediate(u32::from_be(extra))
    })
}

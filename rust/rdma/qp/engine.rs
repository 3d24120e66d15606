// SPDX-License-Identifier: GPL-2.0

//! All that happens under a queue pair's lock: which completion reaches the handler, and when.

use super::{
    receive::ReceiveRing,
    send::{Loan, SendRing},
    Handler, Notice, SendQueue,
};
use crate::{
    path::Path,
    runtime::{Access, Cause, During, Error, Result},
};

#[derive(Clone, Copy)]
enum Phase {
    /// The handshake is not over. Messages wait in the ring.
    Holding,
    Open,
    /// Out of service once the flush has pushed out the messages that arrived.
    Draining(Error),
    /// The handler has disconnected, and its last sends are in flight.
    Finishing(Error),
    Closed(Error),
}

/// What the CM has yet to hear of, from the scope's worker.
#[derive(Default)]
pub(crate) struct CmNotices {
    /// A message has overtaken the RTU.
    pub(crate) early_data: bool,
    /// The handler has disconnected.
    pub(crate) disconnect: bool,
    /// An accepted connection has ended.
    pub(crate) ended: Option<Error>,
}

pub(crate) struct Engine<H> {
    handler: H,
    phase: Phase,
    send: SendRing,
    receive: ReceiveRing,
    /// It belongs to a connection that a listener accepted.
    is_accepted: bool,
    pub(crate) notices: CmNotices,
    /// It has closed, and the adapter would still let the peer reach exposed regions, or keep it waiting.
    pub(super) must_stop: bool,
    /// From RTR on: the path in use, with the alternate that is loaded.
    pub(super) path: Option<Path>,
}

impl<H: Handler> Engine<H> {
    pub(super) fn new(handler: H, send: SendRing, receive: ReceiveRing) -> Self {
        Self {
            handler,
            phase: Phase::Holding,
            send,
            receive,
            is_accepted: false,
            notices: CmNotices::default(),
            must_stop: false,
            path: None,
        }
    }

    /// Keeps all that the adapter can reach for ever. Afterwards the engine is only to be dropped.
    pub(super) fn leak(&mut self) {
        self.send.leak();
        self.receive.leak();
    }

    /// From now on the listener is to hear of the end, even if that has come already.
    pub(crate) fn mark_accepted(&mut self) {
        self.is_accepted = true;
        if let Phase::Closed(reason) = self.phase {
            self.notices.ended = Some(reason);
            self.request_service();
        }
    }

    pub(crate) fn handler(&mut self) -> &mut H {
        &mut self.handler
    }

    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        !matches!(self.phase, Phase::Holding)
    }

    /// Why the queue pair is out of service, if it is.
    #[inline]
    pub(crate) fn status(&self) -> Result {
        match self.phase {
            Phase::Holding | Phase::Open => Ok(()),
            Phase::Draining(reason) | Phase::Finishing(reason) | Phase::Closed(reason) => {
                Err(reason)
            }
        }
    }

    #[inline]
    pub(super) fn post_receives(&mut self) -> Result {
        self.receive.refill().during(phrase!("posting receives"))
    }

    /// The queue pair is in RTS, and the peer is ready.
    pub(crate) fn open(&mut self) {
        if let Phase::Holding = self.phase {
            self.phase = Phase::Open;
            self.handler.ready(&mut self.send.queue());
            self.deliver();
        }
    }

    #[inline(always)]
    pub(super) fn received(&mut self, len: usize, notice: Option<Notice>) {
        self.receive.complete(len, notice);
        match self.phase {
            Phase::Open | Phase::Draining(_) => self.deliver(),
            Phase::Holding => {
                self.notices.early_data = self.is_accepted;
                self.request_service();
            }
            Phase::Finishing(_) => self.discard_messages(),
            Phase::Closed(_) => {}
        }
    }

    #[cold]
    fn request_service(&self) {
        self.send.pd.device().scope().request_service();
    }

    #[inline]
    pub(super) fn sent(&mut self) {
        let loan = self.send.retire();
        match self.phase {
            Phase::Open => {
                if let Some(loan) = loan {
                    self.give_back(loan);
                }
                self.handler.sent(&mut self.send.queue());
                self.post();
            }
            Phase::Finishing(reason) if self.send.is_idle() => self.close(reason),
            _ => {}
        }
    }

    fn give_back(&mut self, loan: Loan) {
        match loan {
            Loan::Buffer(mut buffer) => {
                buffer.reclaim();
                self.handler.transferred(&mut self.send.queue(), buffer);
            }
            Loan::Region(region) => self.handler.revoked(&mut self.send.queue(), region),
            Loan::Held(_) => {}
        }
    }

    pub(super) fn allow_reads(&mut self, reads: u8) {
        self.send.reads = reads;
    }

    /// The adapter has moved to the alternate path.
    pub(super) fn migrated(&mut self) {
        let Some(path) = self.path.as_ref().and_then(Path::alternate) else {
            return;
        };
        let path = self.path.insert(path);
        if let Phase::Open = self.phase {
            self.handler.migrated(&mut self.send.queue(), path);
            self.post();
        }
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
            // Under the lock, only `fill` can have disconnected.
            _ => Ok(result),
        }
    }

    #[inline(always)]
    fn deliver(&mut self) {
        while !self.send.is_ending {
            let Some((notice, message)) = self.receive.next_message() else {
                break;
            };
            if let Some(notice) = notice {
                self.handler.notified(&mut self.send.queue(), notice);
                if self.send.is_ending || matches!(notice, Notice::Written { .. }) {
                    continue;
                }
            }
            self.handler.received(&mut self.send.queue(), message);
        }
        self.post();
    }

    /// Receives go first: the sends may give the peer credit for them.
    #[inline(always)]
    fn post(&mut self) {
        if self.send.is_ending {
            return self.post_last();
        }
        let posted = self.post_receives();
        if let Err(error) = posted.and_then(|()| self.post_sends()) {
            self.close(error);
        }
    }

    #[inline(always)]
    fn post_sends(&mut self) -> Result {
        self.send.flush().during(phrase!("posting sends"))
    }

    #[cold]
    fn post_last(&mut self) {
        let reason = Cause::Disconnected.during(phrase!("disconnecting from the handler"));
        if !matches!(self.phase, Phase::Open) || !self.send.signal_newest() {
            return self.close(reason);
        }
        match self.post_sends() {
            Ok(()) => {
                self.phase = Phase::Finishing(reason);
                self.discard_messages();
            }
            Err(error) => self.close(error),
        }
    }

    /// Keeps receives posted, since the peer may be waiting for its own last send too.
    #[cold]
    fn discard_messages(&mut self) {
        while self.receive.next_message().is_some() {}
        if let Err(error) = self.post_receives() {
            self.close(error);
        }
    }

    /// Whether the caller is to flush the queue pair, so that its end comes as a completion.
    pub(super) fn start_draining(&mut self, reason: Error) -> bool {
        match self.phase {
            Phase::Open => self.phase = Phase::Draining(reason),
            Phase::Holding | Phase::Finishing(_) => self.close(reason),
            _ => return false,
        }
        matches!(self.phase, Phase::Draining(_))
    }

    pub(crate) fn close(&mut self, reason: Error) {
        if !matches!(self.phase, Phase::Closed(_)) {
            let reason = self.status().err().unwrap_or(reason);
            self.phase = Phase::Closed(reason);
            self.must_stop = self.send.remote_access != Access::None || self.send.is_ending;
            self.notices.disconnect = self.send.is_ending;
            self.notices.ended = self.is_accepted.then_some(reason);
            if self.must_stop || self.is_accepted {
                self.request_service();
            }
            self.handler.closed(reason);
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! All that happens under a queue pair's lock: which completion reaches the handler, and when.

use super::{
    receive::ReceiveRing,
    send::{Loan, SendRing},
    Handler, Notice, SendQueue,
};
use crate::{cm::Notifier, error::During, Access, Error, Path, Result};

#[derive(Clone, Copy)]
enum Phase {
    /// The handshake is not over. Messages wait in the ring.
    Holding,
    Open,
    /// Out of service once the flush has pushed out the messages that arrived.
    Draining(Error),
    Closed(Error),
}

pub(crate) struct Engine<H> {
    handler: H,
    phase: Phase,
    send: SendRing,
    receive: ReceiveRing,
    /// Whom to tell of a message that overtakes the RTU.
    pub(crate) early_data: Option<Notifier>,
    /// It has closed, and the adapter would still let the peer reach exposed regions.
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
            early_data: None,
            must_stop: false,
            path: None,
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
            Phase::Draining(reason) | Phase::Closed(reason) => Err(reason),
        }
    }

    #[inline]
    pub(super) fn post_receives(&mut self) -> Result {
        self.receive.refill().during("posting receives")
    }

    /// The queue pair is in RTS, and the peer is ready.
    pub(crate) fn open(&mut self) {
        if let Phase::Holding = self.phase {
            self.phase = Phase::Open;
            self.early_data = None;
            self.handler.ready(&mut self.send.queue());
            self.deliver();
        }
    }

    #[inline(always)]
    pub(super) fn received(&mut self, len: usize, notice: Option<Notice>) {
        self.receive.complete(len, notice);
        match self.phase {
            Phase::Open | Phase::Draining(_) => self.deliver(),
            Phase::Holding => self.request_service(),
            Phase::Closed(_) => {}
        }
    }

    #[cold]
    fn request_service(&self) {
        self.send.pd.device().scope().request_service();
    }

    /// Whom to tell, once a message has overtaken the RTU.
    pub(super) fn take_notifier(&mut self) -> Option<Notifier> {
        self.early_data.take_if(|_| self.receive.has_message())
    }

    #[inline]
    pub(super) fn sent(&mut self) {
        let loan = self.send.retire();
        if let Phase::Open = self.phase {
            if let Some(loan) = loan {
                self.give_back(loan);
            }
            self.handler.sent(&mut self.send.queue());
            self.post();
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
        self.status().map(|()| result)
    }

    #[inline(always)]
    fn deliver(&mut self) {
        while let Some((notice, message)) = self.receive.next_message() {
            if let Some(notice) = notice {
                self.handler.notified(&mut self.send.queue(), notice);
                if let Notice::Written { .. } = notice {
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
        let posted = self.post_receives();
        if let Err(error) = posted.and_then(|()| self.send.flush().during("posting sends")) {
            self.close(error);
        }
    }

    /// Whether the caller is to flush the queue pair, so that its end comes as a completion.
    pub(super) fn start_draining(&mut self, reason: Error) -> bool {
        match self.phase {
            Phase::Open => self.phase = Phase::Draining(reason),
            Phase::Holding => self.close(reason),
            _ => return false,
        }
        matches!(self.phase, Phase::Draining(_))
    }

    pub(crate) fn close(&mut self, reason: Error) {
        if !matches!(self.phase, Phase::Closed(_)) {
            let reason = self.status().err().unwrap_or(reason);
            self.phase = Phase::Closed(reason);
            if self.send.remote_access != Access::None {
                self.must_stop = true;
                self.request_service();
            }
            self.handler.closed(reason);
        }
    }
}

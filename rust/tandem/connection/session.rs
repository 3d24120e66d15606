// SPDX-License-Identifier: GPL-2.0

//! A queue pair's handler. It turns completions and CM events into calls of a [`DataPath`].
//!
//! Everything here runs under the queue pair's spin lock.

use super::{
    context::{CountedQp, Notifier},
    ending::Ending,
    framing::Framing,
    stats::Meter,
    workload::{DataPath, DataReport, Trigger},
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, REJ_PRIVATE_DATA, REP_PRIVATE_DATA},
    memory::Buffer,
    qp::{self, SendQueue},
    Path,
};
use tandem_protocol::{
    check::Verdict,
    flow::{Alternate, Link, LongestFrame},
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
        Side, Violation,
    },
};

/// A snapshot of a session, for the endpoint's worker.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub(super) is_primary: bool,
    /// Whether the handshake has finished.
    pub(super) opened: bool,
    pub(super) theirs: Option<Hello>,
    pub(super) ending: Option<Ending>,
    pub(super) frames_received: u64,
    pub(super) frames_sent: u64,
    pub(super) credits_spent: u64,
    pub(super) credits_returned: u64,
    pub(super) longest_in_doubt: Option<LongestFrame>,
    pub(super) rx_messages: u64,
    pub(super) migrations: u64,
    pub(super) data: DataReport,
}

/// The part of a [`Session`] that is the same for every workload.
pub(crate) struct SessionState {
    pub(crate) framing: Framing,
    side: Side,
    ours: Hello,
    theirs: Option<Hello>,
    opened: bool,
    /// With `connect=manual` there is no RTU, so a secondary must not send until a frame has arrived.
    awaits_first_frame: bool,
    has_verdict: bool,
    migrations: u64,
    ending: Option<Ending>,
    /// The library drops a handler only after it has destroyed the queue pair.
    counted: CountedQp,
}

impl SessionState {
    /// `theirs` is the primary's hello, on a secondary that has received a REQ.
    pub(super) fn new(
        side: Side,
        ours: Hello,
        theirs: Option<Hello>,
        meter: Arc<Meter>,
        notifier: Notifier,
    ) -> Self {
        Self {
            framing: Framing::new(Link::new(&ours, &theirs.unwrap_or(ours)), meter),
            side,
            ours,
            theirs,
            opened: false,
            awaits_first_frame: false,
            has_verdict: false,
            migrations: 0,
            ending: None,
            counted: CountedQp::new(notifier),
        }
    }

    fn notify_worker(&self) {
        self.counted.0.notify();
    }

    fn set_peer_hello(&mut self, theirs: Hello) {
        self.framing.link = Link::new(&self.ours, &theirs);
        self.theirs = Some(theirs);
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// Stops the data path. Only the first ending is kept.
    pub(crate) fn end(&mut self, ending: Ending) {
        if self.ending.is_none() {
            self.ending = Some(ending);
            self.framing.meter.stop_clock();
            self.notify_worker();
        }
    }

    /// Ends the session after a bad frame, and counts the messages that preceded the bad record.
    #[cold]
    pub(crate) fn end_with_violation(&mut self, violation: Violation) {
        self.framing.meter.publish(&self.framing.link.traffic);
        self.end(Ending::Violation(violation));
    }

    /// Acts on a check's verdict. Later calls do nothing.
    #[cold]
    pub(crate) fn conclude(&mut self, verdict: Verdict) {
        if core::mem::replace(&mut self.has_verdict, true) {
            return;
        }
        // A secondary stays connected, so that its verdict reaches the primary.
        match (self.side, verdict) {
            (Side::Primary, _) => self.end(Ending::Verdict(verdict)),
            (Side::Secondary, Verdict::Pass) => self.framing.meter.stop_clock(),
            (Side::Secondary, _) => self.notify_worker(),
        }
    }
}

pub(crate) struct Session<D> {
    pub(crate) data_path: D,
    pub(super) state: SessionState,
}

impl<D: DataPath> Session<D> {
    /// With `connect=manual`: takes the other end's hello. A secondary also passes the data path for
    /// that hello, and gets the old one back, to drop it outside the lock.
    pub(super) fn introduce(&mut self, theirs: Hello, replacement: Option<&mut D>) {
        self.state.set_peer_hello(theirs);
        match replacement {
            Some(replacement) => {
                core::mem::swap(&mut self.data_path, replacement);
                self.state.awaits_first_frame = true;
            }
            None => self.state.framing.link.beat(),
        }
    }

    pub(super) fn report(&self) -> Report {
        let (state, link) = (&self.state, &self.state.framing.link);
        Report {
            is_primary: state.side == Side::Primary,
            opened: state.opened,
            theirs: state.theirs,
            ending: state.ending,
            frames_received: state.framing.frames_received,
            frames_sent: state.framing.frames_sent,
            credits_spent: link.credits_spent(),
            credits_returned: link.credits_returned(),
            longest_in_doubt: link.longest_in_doubt(),
            rx_messages: link.traffic.rx_messages,
            migrations: state.migrations,
            data: self.data_path.report(&link.traffic),
        }
    }

    /// Asks the secondary to load `alternate`.
    pub(super) fn offer_alternate(&mut self, send: &mut SendQueue<'_>, alternate: Alternate) {
        self.state.framing.link.offer(alternate);
        self.kick(send);
    }

    /// Called a few times a second. With `heartbeat`, a frame is sent even if it is empty.
    pub(super) fn tick(&mut self, send: &mut SendQueue<'_>, heartbeat: bool) {
        if heartbeat {
            self.state.framing.link.beat();
        }
        self.data_path.tick();
        self.kick(send);
    }

    /// Sends the frames that have become due outside the queue pair's callbacks.
    pub(crate) fn kick(&mut self, send: &mut SendQueue<'_>) {
        self.advance(send, Trigger::Kick);
    }

    #[inline(always)]
    fn advance(&mut self, send: &mut SendQueue<'_>, trigger: Trigger<'_>) {
        if !self.state.has_ended() {
            self.data_path.advance(&mut self.state, send, trigger);
        }
    }

    /// Returns the hello in a REP, if it answers our REQ.
    fn check_reply(&mut self, private_data: &[u8]) -> Result<Hello, Refusal> {
        let (ours, theirs) = (&self.state.ours, Hello::decode(private_data)?);
        let agrees = (theirs.mode, theirs.count, theirs.size) == (ours.mode, ours.count, ours.size)
            && self.data_path.accept_reply(&theirs);
        agrees.then_some(theirs).ok_or(Reason::Malformed.into())
    }
}

impl<D: DataPath> qp::Handler for Session<D> {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        let state = &mut self.state;
        if state.awaits_first_frame {
            return;
        }
        if !state.has_ended() {
            state.opened = true;
            state.framing.meter.start_clock();
            state.notify_worker();
        }
        self.advance(send, Trigger::Ready);
    }

    fn received(&mut self, send: &mut SendQueue<'_>, sealed: &[u8]) {
        if self.state.awaits_first_frame {
            self.state.awaits_first_frame = false;
            self.ready(send);
        }
        match self.state.framing.seals.open(sealed) {
            Some(frame) => self.advance(send, Trigger::Frame(frame)),
            None => self.state.end(Ending::Damaged),
        }
    }

    /// The library calls `sent` next, which posts further work.
    fn transferred(&mut self, _send: &mut SendQueue<'_>, buffer: Buffer) {
        self.data_path.transferred(&mut self.state, buffer);
    }

    fn migrated(&mut self, _send: &mut SendQueue<'_>, _path: &Path) {
        self.state.migrations += 1;
        self.state.notify_worker();
    }

    fn sent(&mut self, send: &mut SendQueue<'_>) {
        self.advance(send, Trigger::SendCompleted);
    }

    fn closed(&mut self, reason: rdma::Error) {
        self.state.end(Ending::Closed(reason));
    }
}

impl<D: DataPath> cm::Handler for Session<D> {
    fn replied(&mut self, private_data: &[u8; REP_PRIVATE_DATA]) -> Result {
        let theirs = self.check_reply(private_data).map_err(|refusal| {
            self.state.end(Ending::BadReply(refusal));
            EPROTO
        })?;
        self.state.set_peer_hello(theirs);
        Ok(())
    }

    fn rejected(&mut self, private_data: &[u8; REJ_PRIVATE_DATA]) {
        if let Some(refusal) = Refusal::decode(private_data) {
            self.state.end(Ending::Refused(refusal));
        }
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A queue pair's handler. It turns completions and CM events into calls of a [`DataPath`].
//!
//! Everything here runs under the queue pair's spin lock.

use super::{
    authentication::Authentication,
    carrying::LONG,
    context::{CountedQp, Notifier},
    ending::Ending,
    framing::Framing,
    stats::{Meter, Time},
    workload::{DataPath, DataReport, Trigger},
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, REJ_PRIVATE_DATA, REP_PRIVATE_DATA},
    memory::Buffer,
    qp::{self, Arrival, SendQueue},
    Path,
};
use rdma_support::compat::errno::EPROTO;
use tandem_protocol::{
    auth::{Decision, Outcome},
    check::Verdict,
    flow::{Alternate, Link, LongestFrame},
    wire::{
        hello::Hello,
        refusal::{Reason, Refusal},
        seal::Seals,
        Side, Violation,
    },
};

/// A snapshot of a session, for the endpoint's worker.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub(super) is_primary: bool,
    /// Whether the handshake has finished.
    pub(super) opened: bool,
    /// On a secondary with a key: the primary has proved itself, and waits for [`Session::decide`].
    pub(super) is_proven: bool,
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
    /// With a `key`.
    authentication: Option<KBox<Authentication>>,
    opened: bool,
    /// It has opened, and not ended.
    is_running: bool,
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
        authentication: Option<KBox<Authentication>>,
        meter: Arc<Meter>,
        notifier: Notifier,
    ) -> Self {
        let mut state = Self {
            framing: Framing::new(Link::new(&ours, &ours), meter),
            side,
            ours,
            theirs: None,
            authentication,
            opened: false,
            is_running: false,
            awaits_first_frame: false,
            has_verdict: false,
            migrations: 0,
            ending: None,
            counted: CountedQp::new(notifier),
        };
        if let Some(theirs) = theirs {
            state.set_peer_hello(theirs);
        }
        state
    }

    fn notify_worker(&self) {
        self.counted.0.notify();
    }

    fn set_peer_hello(&mut self, theirs: Hello) {
        self.framing.link = Link::new(&self.ours, &theirs);
        self.theirs = Some(theirs);
        if let Some(authentication) = &mut self.authentication {
            authentication.set_peer_hello(theirs);
        }
    }

    fn outcome(&self) -> Option<Outcome> {
        self.authentication.as_ref().map(|it| it.outcome)
    }

    /// On a secondary: the refusal that it sends, or has sent, after the CM's handshake.
    fn denial(&self) -> Option<Refusal> {
        match self.outcome()? {
            Outcome::Failed => Some(Reason::WrongKey.into()),
            Outcome::Decided(decision) => decision.err(),
            Outcome::Pending | Outcome::Proven => None,
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.is_running
    }

    /// The lower of the depths in the two hellos.
    pub(crate) fn agreed_depth(&self) -> u16 {
        self.theirs.map_or(0, |it| it.depth.min(self.ours.depth))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// Stops the data path. Only the first ending is kept.
    pub(crate) fn end(&mut self, ending: Ending) {
        if self.ending.is_none() {
            (self.ending, self.is_running) = (Some(ending), false);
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
    /// Takes the path on which the handshake is about to start.
    pub(super) fn set_path(&mut self, path: &Path) {
        if D::CARRIES_STREAMS {
            self.state.framing.seals = Seals::for_each_packet(path.mtu().bytes() as usize);
        }
        if let Some(authentication) = &mut self.state.authentication {
            authentication.set_gids(path.source().gid.0, path.dgid().0);
        }
    }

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
            is_proven: state.outcome() == Some(Outcome::Proven),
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

    /// Lets a check that was held send. Its time counts from `at`.
    pub(super) fn start(&mut self, send: &mut SendQueue<'_>, at: Time) {
        if self.state.is_running {
            self.state.framing.meter.start_clock_at(at);
            self.data_path.start();
            self.advance(send, Trigger::Ready);
        }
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
        if self.state.is_running {
            self.data_path.advance(&mut self.state, send, trigger);
        }
    }

    /// The handshake is over, and the peer holds the key if there is one.
    #[inline(never)]
    fn open(&mut self, send: &mut SendQueue<'_>) {
        let state = &mut self.state;
        (state.opened, state.is_running) = (true, true);
        state.framing.open();
        state.framing.meter.start_clock();
        state.notify_worker();
        self.advance(send, Trigger::Ready);
    }

    /// Does what is due between the CM's handshake and [`Self::open`].
    #[cold]
    fn advance_handshake(&mut self, send: &mut SendQueue<'_>) {
        let state = &mut self.state;
        if state.opened || state.has_ended() || state.awaits_first_frame {
            return;
        }
        let Some(authentication) = &mut state.authentication else {
            return self.open(send);
        };
        if !authentication.send_due(&mut state.framing, send) {
            return;
        }
        match state.denial() {
            // The session ends once the primary has the refusal.
            Some(_) => send.disconnect(),
            None => self.open(send),
        }
    }

    /// Handles a message of the challenge and response.
    #[cold]
    fn authenticate(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        let state = &mut self.state;
        let (Some(authentication), Some(theirs)) = (&mut state.authentication, state.theirs) else {
            return;
        };
        match (state.side, authentication.receive(message)) {
            (_, Outcome::Proven) => state.notify_worker(),
            (Side::Primary, Outcome::Failed) => state.end(Ending::Denied(Reason::WrongKey.into())),
            (_, Outcome::Decided(Err(refusal))) => state.end(Ending::Declined(refusal)),
            (_, Outcome::Decided(Ok(incarnation))) => {
                let theirs = Hello {
                    incarnation,
                    resumes: state.ours.incarnation,
                    ..theirs
                };
                if !self.data_path.accept_reply(&theirs) {
                    state.end(Ending::Denied(Reason::Malformed.into()));
                }
            }
            (_, Outcome::Pending | Outcome::Failed) => {}
        }
        self.advance_handshake(send);
    }

    /// On a secondary: answers a primary that has proved that it holds the key.
    pub(super) fn decide(&mut self, send: &mut SendQueue<'_>, decision: Decision) {
        if let Some(authentication) = &mut self.state.authentication {
            authentication.decide(decision);
        }
        self.advance_handshake(send);
    }

    /// Handles a frame that arrives while the session is not running. Returns whether it is running
    /// now, and the frame is for the data path.
    #[cold]
    fn receive_early(&mut self, send: &mut SendQueue<'_>, frame: &[u8]) -> bool {
        if core::mem::take(&mut self.state.awaits_first_frame) {
            self.advance_handshake(send);
        }
        let is_running = self.state.is_running;
        if !self.state.opened && !self.state.has_ended() {
            self.authenticate(send, frame);
        }
        is_running
    }

    /// Takes the frame out of the receive ring if it can, so that its data can stay there.
    #[inline(never)]
    fn receive_long(&mut self, send: &mut SendQueue<'_>, sealed: Arrival<'_>, len: usize) {
        let kept = sealed.keep();
        self.state.framing.kept = kept.as_ref().ok().cloned();
        let frame = kept.as_deref().unwrap_or_else(|sealed| sealed);
        self.advance(send, Trigger::Frame(&frame[..len]));
        self.state.framing.kept = None;
    }

    /// Returns the hello in a REP, if it answers our REQ.
    fn check_reply(&mut self, private_data: &[u8]) -> Result<Hello, Refusal> {
        let (ours, theirs) = (&self.state.ours, Hello::decode(private_data)?);
        Hello::match_keys(ours.has_key, theirs.has_key)?;
        // With a key, the data path is asked only once the secondary has proved itself.
        let agrees = (theirs.mode, theirs.count, theirs.size) == (ours.mode, ours.count, ours.size)
            && (ours.has_key || self.data_path.accept_reply(&theirs));
        agrees.then_some(theirs).ok_or(Reason::Malformed.into())
    }
}

impl<D: DataPath> qp::Handler for Session<D> {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        self.advance_handshake(send);
    }

    #[inline(always)]
    fn arrived(&mut self, send: &mut SendQueue<'_>, mut sealed: Arrival<'_>) {
        let Some(len) = self.state.framing.seals.open(&mut sealed) else {
            return self.state.end(Ending::Damaged);
        };
        if D::CARRIES_STREAMS && len >= LONG && self.state.is_running {
            return self.receive_long(send, sealed, len);
        }
        let frame = &sealed[..len];
        if self.state.is_running || self.receive_early(send, frame) {
            self.data_path
                .advance(&mut self.state, send, Trigger::Frame(frame));
        }
    }

    /// The library calls `sent` next, which posts further work.
    fn transferred(&mut self, _send: &mut SendQueue<'_>, buffer: Buffer) {
        self.data_path.transferred(buffer);
    }

    fn migrated(&mut self, _send: &mut SendQueue<'_>, _path: &Path) {
        self.state.migrations += 1;
        self.state.notify_worker();
    }

    fn sent(&mut self, send: &mut SendQueue<'_>) {
        match self.state.is_running {
            true => self.advance(send, Trigger::SendCompleted),
            false => self.advance_handshake(send),
        }
    }

    fn resumed(&mut self, send: &mut SendQueue<'_>) {
        self.kick(send);
    }

    fn closed(&mut self, reason: rdma::Error) {
        let denial = self.state.denial();
        self.state
            .end(denial.map_or(Ending::Closed(reason), Ending::Denied));
        self.data_path.closed();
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
        let Some(refusal) = Refusal::decode(private_data) else {
            return;
        };
        // This reason resets the channel. A secondary that holds the key gives it only with its proof.
        let is_unproven = self.state.ours.has_key && refusal.reason == Reason::Restarted;
        self.state.end(match is_unproven {
            true => Ending::Denied(Reason::WrongKey.into()),
            false => Ending::Refused(refusal),
        });
    }
}

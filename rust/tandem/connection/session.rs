// SPDX-License-Identifier: GPL-2.0

//! The data path of one connection: it runs in the queue pair's callbacks, and moves frames between
//! the queue pair and the protocol.

use crate::{
    channel::Attachment,
    check::one_sided::OneSided,
    connection::stats::{Latency, Meter, Time},
    endpoint::status::QpTicket,
};
use kernel::{prelude::*, sync::Arc};
use rdma::{
    cm::{self, REJ_PRIVATE_DATA, REP_PRIVATE_DATA},
    memory::Buffer,
    qp::{self, SendQueue},
    Path,
};
use rdma_support::trace;
use tandem_protocol::{
    check::{Check, Verdict},
    flow::{Alternate, Link, LongestFrame, Payload},
    wire::{
        frame::Header,
        hello::Hello,
        refusal::{Reason, Refusal},
        seal::{Seals, SEAL},
        Side, Violation,
    },
};

/// What a connection carries.
pub(crate) enum Work {
    Check(Check, Option<Stopwatch>),
    OneSided(KBox<OneSided>),
    Channel(Attachment),
}

/// Times a primary's pings. Each starts when the one before ends.
pub(crate) struct Stopwatch {
    latency: Arc<Latency>,
    started: Time,
}

impl Stopwatch {
    pub(crate) fn new(latency: Arc<Latency>) -> Self {
        Self {
            latency,
            started: Time::now(),
        }
    }

    #[inline(always)]
    fn lap(&mut self) {
        let now = Time::now();
        self.latency
            .record((now - core::mem::replace(&mut self.started, now)).as_nanos() as u64);
    }
}

/// Why a connection is over.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    /// The primary's check is over.
    Verdict(Verdict),
    Violation(Violation),
    /// A frame's seal was wrong.
    Damaged,
    /// The secondary said no.
    Refused(Refusal),
    /// The primary says no to the secondary's answer.
    BadReply(Refusal),
    Closed(rdma::Error),
    /// The endpoint ended it.
    Halted,
}

/// What the endpoint's worker needs to know.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) is_primary: bool,
    pub(crate) opened: bool,
    pub(crate) theirs: Option<Hello>,
    pub(crate) ending: Option<Ending>,
    pub(crate) verdict: Option<Verdict>,
    pub(crate) frames_received: u64,
    pub(crate) frames_sent: u64,
    pub(crate) credits_spent: u64,
    pub(crate) credits_returned: u64,
    pub(crate) longest_in_doubt: Option<LongestFrame>,
    pub(crate) rx_messages: u64,
    /// Whether an RDMA READ or WRITE of ours has completed.
    pub(crate) has_transferred: bool,
    pub(crate) migrations: u64,
}

/// The part of a session that is the same for every payload.
struct Framing {
    link: Link,
    seals: Seals,
    meter: Arc<Meter>,
    qpn: u32,
    frames_received: u64,
    frames_sent: u64,
}

impl Framing {
    #[inline]
    fn trace(&self, sent: bool, header: &Header, len: usize) {
        let (credits, flags) = (header.credits.get(), header.flags.get());
        trace::frame(
            sent,
            self.qpn,
            len as u32,
            credits,
            flags,
            header.sequence.get(),
            header.acknowledged.get(),
        );
    }

    #[inline(always)]
    fn receive(&mut self, frame: &[u8], payload: &mut impl Payload) -> Result<(), Violation> {
        self.frames_received += 1;
        let header = self.link.receive(frame, payload)?;
        self.trace(false, &header, frame.len());
        Ok(())
    }

    /// Sends frames while any is due and there is room. `signal` asks after each whether its
    /// completion is wanted.
    #[inline(always)]
    fn pump<P: Payload>(
        &mut self,
        send: &mut SendQueue<'_>,
        payload: &mut P,
        signal: impl Fn(&mut P) -> bool,
    ) {
        while self.link.is_due(payload) {
            let Some(mut slot) = send.reserve() else {
                break;
            };
            let room = slot.len().min(self.link.frame_size()).saturating_sub(SEAL);
            let Some((header, len)) = self.link.write(&mut slot[..room], payload) else {
                break;
            };
            self.trace(true, &header, len);
            let Some(len) = self.seals.close(&mut slot, len) else {
                break;
            };
            self.frames_sent += 1;
            // Posting fails only for a length beyond the slot, in which the frame was made.
            let _ = if signal(payload) {
                slot.post_signalled(len)
            } else {
                slot.post(len)
            };
        }
        self.meter.publish(&self.link.traffic);
    }
}

pub(crate) struct Session {
    side: Side,
    ours: Hello,
    theirs: Option<Hello>,
    framing: Framing,
    work: Work,
    opened: bool,
    /// Without the CM, only the primary's first frame shows a secondary that it may send.
    dormant: bool,
    concluded: bool,
    has_transferred: bool,
    migrations: u64,
    ending: Option<Ending>,
    /// The library drops a handler once its queue pair is destroyed.
    ticket: QpTicket,
}

/// What has happened, for [`Session::advance`].
#[derive(Clone, Copy)]
enum Trigger<'a> {
    Ready,
    Frame(&'a [u8]),
    SendCompleted,
    /// A user or the clock may have made a frame due.
    Nudge,
}

impl Session {
    /// Under the CM, a secondary has the primary's hello from the start.
    pub(crate) fn new(
        side: Side,
        ours: Hello,
        theirs: Option<Hello>,
        work: Work,
        meter: Arc<Meter>,
        ticket: QpTicket,
    ) -> Self {
        let link = Link::new(&ours, &theirs.unwrap_or(ours));
        Self {
            side,
            ours,
            theirs,
            framing: Framing {
                link,
                seals: Seals::default(),
                meter,
                qpn: 0,
                frames_received: 0,
                frames_sent: 0,
            },
            work,
            opened: false,
            dormant: false,
            concluded: false,
            has_transferred: false,
            migrations: 0,
            ending: None,
            ticket,
        }
    }

    /// Without the CM: takes the other end's hello. A secondary swaps its work for `work`.
    pub(crate) fn introduce(&mut self, theirs: Hello, work: Option<&mut Work>) {
        (self.framing.link, self.theirs) = (Link::new(&self.ours, &theirs), Some(theirs));
        match work {
            Some(work) => {
                core::mem::swap(&mut self.work, work);
                self.dormant = true;
            }
            None => self.framing.link.beat(),
        }
    }

    /// Asks the secondary to load `alternate`.
    pub(crate) fn offer(&mut self, send: &mut SendQueue<'_>, alternate: Alternate) {
        self.framing.link.offer(alternate);
        self.nudge(send);
    }

    pub(crate) fn take_offer(&mut self) -> Option<Alternate> {
        self.framing.link.take_offer()
    }

    /// For the tracepoints.
    pub(crate) fn set_qpn(&mut self, qpn: rdma::Qpn) {
        self.framing.qpn = qpn.get();
    }

    pub(crate) fn report(&self) -> Report {
        Report {
            is_primary: self.side == Side::Primary,
            opened: self.opened,
            theirs: self.theirs,
            ending: self.ending,
            verdict: match &self.work {
                Work::Check(check, _) => check.verdict(),
                Work::OneSided(check) => check.transfer.verdict(),
                Work::Channel(_) => None,
            },
            frames_received: self.framing.frames_received,
            frames_sent: self.framing.frames_sent,
            credits_spent: self.framing.link.credits_spent(),
            credits_returned: self.framing.link.credits_returned(),
            longest_in_doubt: self.framing.link.longest_in_doubt(),
            rx_messages: self.framing.link.traffic.rx_messages,
            has_transferred: self.has_transferred,
            migrations: self.migrations,
        }
    }

    /// Called a few times a second. With `beat`, a frame goes out even if there is nothing to say.
    pub(crate) fn tick(&mut self, send: &mut SendQueue<'_>, beat: bool) {
        if beat {
            self.framing.link.beat();
        }
        if let Work::Channel(attachment) = &self.work {
            attachment.with(|channel| channel.inbox.acknowledge_soon());
        }
        self.nudge(send);
    }

    /// Sends what a channel's user has made due.
    pub(crate) fn nudge(&mut self, send: &mut SendQueue<'_>) {
        self.advance(send, Trigger::Nudge);
    }

    /// Stops the data path, so that the counters are final.
    pub(crate) fn halt(&mut self) {
        self.end(Ending::Halted);
    }

    fn end(&mut self, ending: Ending) {
        if self.ending.is_none() {
            self.ending = Some(ending);
            self.framing.meter.stop_clock();
            self.ticket.waker.wake();
        }
    }

    #[inline(always)]
    fn advance(&mut self, send: &mut SendQueue<'_>, trigger: Trigger<'_>) {
        if self.ending.is_some() {
            return;
        }
        let framing = &mut self.framing;
        let outcome = match &mut self.work {
            Work::Check(check, stopwatch) => {
                let before = (framing.link.traffic.rx_messages, check.verdict().is_some());
                let outcome = match trigger {
                    Trigger::Frame(frame) => framing.receive(frame, check),
                    _ => Ok(()),
                };
                match (stopwatch, trigger) {
                    (Some(stopwatch), Trigger::Ready) => stopwatch.started = Time::now(),
                    (Some(stopwatch), _) if framing.link.traffic.rx_messages != before.0 => {
                        stopwatch.lap()
                    }
                    _ => {}
                }
                if outcome.is_ok() {
                    framing.pump(send, check, |_| false);
                }
                if let (false, Some(verdict)) = (before.1, check.verdict()) {
                    self.conclude(verdict);
                }
                outcome
            }
            Work::OneSided(_) => return self.advance_one_sided(send, trigger),
            Work::Channel(attachment) => {
                let outcome = attachment.with(|channel| {
                    match trigger {
                        Trigger::Ready => channel.connect(framing.link.frame_size()),
                        Trigger::Frame(frame) => framing.receive(frame, channel)?,
                        Trigger::SendCompleted => channel.send_completed(),
                        Trigger::Nudge => {}
                    }
                    framing.pump(send, channel, |channel| channel.take_signal());
                    Ok(())
                });
                outcome.unwrap_or(Ok(()))
            }
        };
        if let Err(violation) = outcome {
            self.framing.meter.publish(&self.framing.link.traffic);
            self.end(Ending::Violation(violation));
        }
    }

    #[inline(never)]
    fn advance_one_sided(&mut self, send: &mut SendQueue<'_>, trigger: Trigger<'_>) {
        let (framing, Work::OneSided(check)) = (&mut self.framing, &mut self.work) else {
            return;
        };
        let mut step = || {
            if let Trigger::Frame(frame) = trigger {
                framing
                    .receive(frame, &mut check.transfer)
                    .map_err(Ending::Violation)?;
            }
            // Frames get the first turn, or transfers could take every slot for ever.
            framing.pump(send, &mut check.transfer, |_| false);
            check.work(send, &mut framing.link.traffic)?;
            framing.pump(send, &mut check.transfer, |_| false);
            Ok(check.transfer.verdict())
        };
        match step() {
            Ok(Some(verdict)) if !core::mem::replace(&mut self.concluded, true) => {
                self.conclude(verdict)
            }
            Ok(_) => {}
            Err(ending) => self.end(ending),
        }
    }

    /// A secondary stays connected, so that its verdict reaches the primary.
    fn conclude(&mut self, verdict: Verdict) {
        match (self.side, verdict) {
            (Side::Primary, _) => self.end(Ending::Verdict(verdict)),
            (Side::Secondary, Verdict::Pass) => self.framing.meter.stop_clock(),
            (Side::Secondary, _) => self.ticket.waker.wake(),
        }
    }

    fn judge_reply(&self, private_data: &[u8]) -> Result<Hello, Refusal> {
        let (ours, theirs) = (&self.ours, Hello::decode(private_data)?);
        let agrees = (theirs.mode, theirs.count, theirs.size) == (ours.mode, ours.count, ours.size)
            && match &self.work {
                Work::Channel(attachment) => attachment.pair_with_reply(&theirs),
                Work::Check(..) | Work::OneSided(_) => true,
            };
        agrees.then_some(theirs).ok_or(Reason::Malformed.into())
    }
}

impl qp::Handler for Session {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        if self.dormant {
            return;
        }
        if self.ending.is_none() {
            self.opened = true;
            self.framing.meter.start_clock();
            self.ticket.waker.wake();
        }
        self.advance(send, Trigger::Ready);
    }

    fn received(&mut self, send: &mut SendQueue<'_>, sealed: &[u8]) {
        if self.dormant {
            self.dormant = false;
            self.ready(send);
        }
        match self.framing.seals.open(sealed) {
            Some(frame) => self.advance(send, Trigger::Frame(frame)),
            None => self.end(Ending::Damaged),
        }
    }

    /// `sent` comes next, and does the rest.
    fn transferred(&mut self, _send: &mut SendQueue<'_>, buffer: Buffer) {
        self.has_transferred = true;
        if let (None, Work::OneSided(check)) = (&self.ending, &mut self.work) {
            check.transferred(buffer, &mut self.framing.link.traffic);
        }
    }

    fn migrated(&mut self, _send: &mut SendQueue<'_>, _path: &Path) {
        self.migrations += 1;
        self.ticket.waker.wake();
    }

    fn sent(&mut self, send: &mut SendQueue<'_>) {
        self.advance(send, Trigger::SendCompleted);
    }

    fn closed(&mut self, reason: rdma::Error) {
        self.end(Ending::Closed(reason));
    }
}

impl cm::Handler for Session {
    fn replied(&mut self, private_data: &[u8; REP_PRIVATE_DATA]) -> Result {
        let theirs = self.judge_reply(private_data).map_err(|refusal| {
            self.end(Ending::BadReply(refusal));
            EPROTO
        })?;
        self.framing.link = Link::new(&self.ours, &theirs);
        self.theirs = Some(theirs);
        Ok(())
    }

    fn rejected(&mut self, private_data: &[u8; REJ_PRIVATE_DATA]) {
        if let Some(refusal) = Refusal::decode(private_data) {
            self.end(Ending::Refused(refusal));
        }
    }
}

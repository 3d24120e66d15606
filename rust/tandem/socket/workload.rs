// SPDX-License-Identifier: GPL-2.0

//! A channel of the sockets as its endpoint's workload.

use super::channel::{SocketChannel, State};
use crate::{
    channel::GOODBYE_MS,
    config::{Route, Settings},
    connection::{
        carrying::{self, LONG},
        ending::Ending,
        prepare::{Prepared, QpSetup},
        session::{Session, SessionState},
        stats::Time,
        workload::{DataPath, DataReport, Persistent, Reset, Trigger, Workload},
    },
    fabric::fault::{Code, Fault},
};
use kernel::{
    sync::{Arc, CondVarTimeoutResult},
    time::{msecs_to_jiffies, Delta},
};
use rdma::qp::{QueuePair, SendQueue};
use rdma_support::random;
use tandem_protocol::{
    channel::Admission,
    flow::{Demand, Payload, Traffic},
    socket::{name_of, Error},
    stream::{Goodbye, Streams, NO_MEMORY},
    wire::{hello::Hello, refusal::Reason, Side},
};

/// How many rounds a new channel makes, if the failure may pass by itself.
const FIRST_ROUNDS: u32 = 5;

/// What `connect` returns if a new channel has failed with `code` in its round number `round`.
fn connect_error(code: Code, round: u32) -> Option<Error> {
    match code {
        Code::NoDevice
        | Code::AmbiguousDevice
        | Code::LinkDown
        | Code::NoSm
        | Code::NoPkey
        | Code::NoAddress
        | Code::Qp1Failed => Some(Error::NoNetwork),
        Code::NoPath | Code::NoAnswer => Some(Error::NoHost),
        Code::NoListener | Code::AuthFailed => Some(Error::Refused),
        _ if round < FIRST_ROUNDS => None,
        Code::NoMemory | Code::Verbs => Some(Error::Exhausted),
        _ => Some(Error::Refused),
    }
}

/// The fault that reports `count` failed connections, if there are any.
pub(super) fn loss(why: impl core::fmt::Display, count: usize) -> Option<Fault> {
    let fault =
        || Code::ChannelReset.because(format_args!("{why}; {count} connections have failed"));
    (count != 0).then(fault)
}

/// Closes a paired `channel` if the peer's answers show that its module is gone, or is another one.
///
/// A node also has no listener for a moment when its adapter comes back. So the answers must last for
/// `patience`.
pub(super) fn close_if_absent(
    channel: &SocketChannel,
    fault: &Fault,
    patience: Delta,
) -> Option<Fault> {
    let mut state = channel.state.lock();
    let is_absent = matches!(fault.code, Code::NoListener | Code::AuthFailed);
    state.absent_since = is_absent.then(|| state.absent_since.unwrap_or_else(Time::now));
    state.absent_since.filter(|it| it.elapsed() >= patience)?;
    drop(state);
    let why = "the peer no longer has sockets=on, or has another key";
    loss(why, channel.close(Error::Reset))
}

pub(super) struct ChannelWorkload {
    pub(super) channel: Arc<SocketChannel>,
    pub(super) peer_timeout: Delta,
}

impl Workload for ChannelWorkload {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        // A secondary with a key tells its incarnation only to a primary that has proved itself.
        if setup.side == Side::Primary || !setup.hello.has_key {
            let pairing = self.channel.state.lock().pairing;
            setup.hello.incarnation = pairing.incarnation();
            setup.hello.resumes = pairing.resumes();
        }
        let address = self.channel.destination.address;
        setup.hello.identity.name = name_of(address);
        self.channel.lane.prepare(&mut setup, address);
        carrying::configure(&mut setup);
        setup.finish(Attachment(self.channel.clone()))
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(self)
    }
}

impl Persistent for ChannelWorkload {
    fn admit(&self, hello: &Hello) -> Admission {
        let state = self.channel.state.lock();
        match state.closed_with.is_some() {
            true => Admission::Refuse(Reason::Restarted),
            false => state.pairing.admit(hello),
        }
    }

    fn is_resumed_by(&self, hello: &Hello) -> bool {
        hello.resumes == self.channel.state.lock().pairing.incarnation()
    }

    fn pair(&self, hello: &Hello) -> u64 {
        let pairing = &mut self.channel.state.lock().pairing;
        pairing.pair(hello);
        pairing.incarnation()
    }

    fn note_connection(&self) -> bool {
        let mut state = self.channel.state.lock();
        (state.failed_rounds, state.absent_since) = (0, None);
        core::mem::replace(&mut state.has_connected, true)
    }

    fn reset(&self, why: Reset) -> Option<Fault> {
        let lost = match why {
            // The primary goes on, since its unanswered requests are for whoever is there now.
            Reset::Restarted(Side::Secondary) => {
                let mut state = self.channel.state.lock();
                state.pairing = state.pairing.successor(random::next_u64());
                (state.has_connected, state.failed_rounds) = (false, 0);
                let before = state.connections.active();
                state.connections.reset(Error::Reset);
                before - state.connections.active()
            }
            Reset::TimedOut => self.channel.close(Error::TimedOut),
            _ => self.channel.close(Error::Reset),
        };
        loss(why, lost)
    }

    /// Only a channel that has had a peer waits for it. A new one tells `connect` at once.
    fn round_failed(&self, fault: &Fault) -> Option<Fault> {
        let mut state = self.channel.state.lock();
        state.failed_rounds = state.failed_rounds.saturating_add(1);
        let (is_paired, round) = (state.pairing.is_paired(), state.failed_rounds);
        drop(state);
        if is_paired || self.channel.lane.keeps_trying(fault.code, round) {
            return close_if_absent(&self.channel, fault, self.peer_timeout);
        }
        self.channel.close(connect_error(fault.code, round)?);
        None
    }

    fn refused(&self, reason: Reason) -> bool {
        self.channel.lane.refused(reason);
        false
    }

    fn steer(&self, settings: &mut Settings, route: Option<Route>) -> Option<Route> {
        self.channel.lane.steer(settings, route)
    }

    fn leave(&self) {
        let mut state = self.channel.state.lock();
        let is_connected = state.qp.is_some();
        match state.connections.streams() {
            Some(streams) if is_connected => streams.say_goodbye(),
            _ => return,
        }
        SocketChannel::unlock_and_send(state);
        let (mut state, mut left) = (self.channel.state.lock(), msecs_to_jiffies(GOODBYE_MS));
        while !state.has_left {
            match self
                .channel
                .left
                .wait_interruptible_timeout(&mut state, left)
            {
                CondVarTimeoutResult::Woken { jiffies } => left = jiffies,
                _ => break,
            }
        }
    }
}

/// A connection's access to the channel.
pub(super) struct Attachment(Arc<SocketChannel>);

/// While this exists, the channel's programs send on the connection's queue pair.
pub(super) struct Binding(Arc<SocketChannel>);

impl Drop for Binding {
    fn drop(&mut self) {
        let qp = self.0.state.lock().qp.take();
        drop(qp);
    }
}

impl Attachment {
    #[inline(always)]
    fn receive(&self, state: &mut State, session: &mut SessionState, frame: &[u8]) {
        match session
            .framing
            .receive_streams(frame, &mut state.connections)
        {
            Ok(()) => {}
            Err(NO_MEMORY) => session.end(Ending::NoMemory),
            Err(violation) => session.end_with_violation(violation),
        }
        SocketChannel::take_requests(&self.0, state);
    }
}

impl DataPath for Attachment {
    type Binding = Binding;

    const CARRIES_STREAMS: bool = true;

    #[inline(never)]
    fn advance(
        &mut self,
        session: &mut SessionState,
        send: &mut SendQueue<'_>,
        trigger: Trigger<'_>,
    ) {
        let state = &mut *self.0.state.lock();
        let (framing, streams) = (&session.framing, state.connections.streams());
        match (trigger, streams) {
            (_, None) => session.end(Ending::Halted),
            (Trigger::Frame(frame), _) => self.receive(state, session, frame),
            (Trigger::Kick, _) => {}
            (Trigger::SendCompleted, Some(streams)) => streams.send_completed(),
            (Trigger::Ready, Some(streams)) => {
                streams.connect(framing.link.frame_size(), Some(LONG));
            }
        }
        if !session.is_running() {
            return;
        }
        let connections = &mut state.connections;
        let is_sent = session.framing.send_streams(send, connections);
        state.is_backlogged = !is_sent && connections.demand() == Demand::Ready;
        match connections.streams().map(|it| it.goodbye()) {
            Some(Goodbye::Sent) => send.disconnect(),
            Some(Goodbye::Received) => session.end(Ending::Left),
            _ => {}
        }
    }

    fn report(&self, _traffic: &Traffic) -> DataReport {
        let mut state = self.0.state.lock();
        DataReport {
            acknowledged: state.connections.streams().map(|it| it.acknowledged()),
            ..DataReport::default()
        }
    }

    fn tick(&mut self) {
        let mut state = self.0.state.lock();
        state.connections.streams().map(Streams::acknowledge_soon);
    }

    fn closed(&mut self) {
        let mut state = self.0.state.lock();
        let goodbye = state.connections.streams().map(|it| it.goodbye());
        if matches!(goodbye, Some(Goodbye::Due | Goodbye::Sent)) {
            state.has_left = true;
            self.0.left.notify_all();
        }
    }

    fn accept_reply(&mut self, theirs: &Hello) -> bool {
        let pairing = &mut self.0.state.lock().pairing;
        let belongs = pairing.is_answered_by(theirs);
        if belongs {
            pairing.pair(theirs);
            self.0.lane.answered(theirs, self.0.destination.address);
        }
        belongs
    }

    fn bind(qp: &Arc<QueuePair<Session<Self>>>) -> Option<Binding> {
        let channel = qp.with_handler(|it| it.data_path.0.clone()).ok()?;
        let mut state = channel.state.lock();
        state.qp = Some(qp.clone());
        SocketChannel::unlock_and_send(state);
        Some(Binding(channel))
    }
}

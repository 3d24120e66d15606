// SPDX-License-Identifier: GPL-2.0

//! The channel as a connection's workload.
//!
//! The endpoint's worker ends the channel's connection before it resets the channel or admits another
//! connection. So at most one connection at a time gets as far as [`DataPath::advance`].

use super::shared::{SharedChannel, SharedQp, State, NOBODY};
use crate::{
    connection::{
        carrying::{self, LONG},
        ending::Ending,
        prepare::{Prepared, QpSetup},
        session::{Session, SessionState},
        workload::{DataPath, DataReport, Persistent, Reset, Trigger, Workload},
    },
    fabric::fault::{Code, Fault},
};
use kernel::{
    sync::{Arc, CondVarTimeoutResult},
    time::msecs_to_jiffies,
};
use rdma::qp::{QueuePair, SendQueue};
use rdma_support::random;
use tandem_protocol::{
    channel::Admission,
    flow::{Demand, Payload, Traffic},
    stream::Goodbye,
    wire::{hello::Hello, Side},
};

/// How long the removal of a primary waits for its goodbye to arrive.
pub(crate) const GOODBYE_MS: u32 = 1000;

impl Workload for Arc<SharedChannel> {
    fn create_qp(&self, mut setup: QpSetup<'_>) -> Result<Prepared, Fault> {
        // A secondary with a key tells its incarnation only to a primary that has proved itself.
        if setup.side == Side::Primary || !setup.hello.has_key {
            let (pairing, hello) = (self.state.lock().pairing, &mut setup.hello);
            (hello.incarnation, hello.resumes) = (pairing.incarnation(), pairing.resumes());
        }
        carrying::configure(&mut setup);
        setup.finish(Attachment(self.clone()))
    }

    fn as_persistent(&self) -> Option<&dyn Persistent> {
        Some(&**self)
    }
}

impl Persistent for SharedChannel {
    fn admit(&self, hello: &Hello) -> Admission {
        self.state.lock().pairing.admit(hello)
    }

    fn is_resumed_by(&self, hello: &Hello) -> bool {
        hello.resumes == self.state.lock().pairing.incarnation()
    }

    fn pair(&self, hello: &Hello) -> u64 {
        let mut state = self.state.lock();
        state.pairing.pair(hello);
        self.writable.notify_all();
        state.pairing.incarnation()
    }

    fn note_connection(&self) -> bool {
        core::mem::replace(&mut self.state.lock().has_connected, true)
    }

    fn is_in_use(&self) -> bool {
        let state = self.state.lock();
        state.pairing.is_paired() || state.protocol.has_users()
    }

    fn reset(&self, why: Reset) -> Option<Fault> {
        let mut state = self.state.lock();
        let lost = state.protocol.unsent().messages;
        state.is_loss_unreported |= lost != 0 && !state.protocol.has_users();
        state.pairing = state.pairing.successor(random::next_u64());
        state.history.generation += 1;
        (state.history.unacknowledged, state.has_connected) = (lost, false);
        state.protocol.reset();
        self.log_drop(&mut state.protocol);
        self.wake_all();
        drop(state);
        Some(Code::ChannelReset.because(format_args!(
            "{why}; {lost} messages were never acknowledged"
        )))
    }

    fn leave(&self) {
        let mut state = self.state.lock();
        if state.qp.is_none() {
            return;
        }
        state.protocol.streams.say_goodbye();
        Self::unlock_and_send(state);
        let (mut state, mut left) = (self.state.lock(), msecs_to_jiffies(GOODBYE_MS));
        while !state.has_left {
            match self.writable.wait_interruptible_timeout(&mut state, left) {
                CondVarTimeoutResult::Woken { jiffies } => left = jiffies,
                _ => break,
            }
        }
    }
}

/// A connection's access to the channel.
#[derive(Clone)]
pub(super) struct Attachment(Arc<SharedChannel>);

impl Attachment {
    /// Sets the queue pair on which users send, and sends what they have already written. It takes the
    /// queue pair's lock.
    fn set_queue_pair(&self, qp: Option<SharedQp>) {
        let mut state = self.0.state.lock();
        state.qp = qp;
        SharedChannel::unlock_and_send(state);
    }

    /// Takes in `frame`, and wakes the users that it unblocks.
    #[inline(always)]
    fn receive(&self, state: &mut State, session: &mut SessionState, frame: &[u8]) {
        let protocol = &mut state.protocol;
        let (was_empty, acknowledged) =
            (protocol.peek().is_none(), protocol.streams.acknowledged());
        if let Err(violation) = session.framing.receive_streams(frame, protocol) {
            session.end_with_violation(violation);
        }
        if was_empty && protocol.peek().is_some() {
            self.0.readable.notify_all();
        }
        let is_awaited = state.wake_at != NOBODY
            && protocol.streams.acknowledged() != acknowledged
            && (state.wake_at == 0 || protocol.has_room(state.wake_at));
        if protocol.take_stop() || is_awaited {
            state.wake_at = NOBODY;
            self.0.writable.notify_all();
        }
        self.0.log_drop(protocol);
    }
}

/// While this exists, the channel's users send on the connection's queue pair.
pub(super) struct Binding(Attachment);

impl Drop for Binding {
    fn drop(&mut self) {
        self.0.set_queue_pair(None);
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
        match trigger {
            Trigger::Frame(frame) => self.receive(state, session, frame),
            Trigger::Kick => {}
            Trigger::SendCompleted => state.protocol.streams.send_completed(),
            Trigger::Ready => {
                let frame_size = session.framing.link.frame_size();
                state.protocol.streams.connect(frame_size, Some(LONG));
            }
        }
        if !session.is_running() {
            return;
        }
        let protocol = &mut state.protocol;
        let is_sent = session.framing.send_streams(send, protocol);
        state.is_backlogged = !is_sent && protocol.demand() == Demand::Ready;
        match protocol.streams.goodbye() {
            Goodbye::None | Goodbye::Due => {}
            Goodbye::Sent => send.disconnect(),
            Goodbye::Received => session.end(Ending::Left),
        }
    }

    fn report(&self, _traffic: &Traffic) -> DataReport {
        DataReport {
            acknowledged: Some(self.0.state.lock().protocol.streams.acknowledged()),
            ..DataReport::default()
        }
    }

    fn tick(&mut self) {
        self.0.state.lock().protocol.streams.acknowledge_soon();
    }

    fn closed(&mut self) {
        let mut state = self.0.state.lock();
        if matches!(
            state.protocol.streams.goodbye(),
            Goodbye::Due | Goodbye::Sent
        ) {
            state.has_left = true;
            self.0.writable.notify_all();
        }
    }

    fn accept_reply(&mut self, theirs: &Hello) -> bool {
        let belongs = self.0.state.lock().pairing.is_answered_by(theirs);
        if belongs {
            self.0.pair(theirs);
        }
        belongs
    }

    fn bind(qp: &Arc<QueuePair<Session<Self>>>) -> Option<Binding> {
        let attachment = qp.with_handler(|session| session.data_path.clone()).ok()?;
        attachment.set_queue_pair(Some(qp.clone()));
        Some(Binding(attachment))
    }
}

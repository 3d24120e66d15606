// SPDX-License-Identifier: GPL-2.0

//! `fsync` and `close`: ending a user's transfer, and waiting for the peer.

use super::{
    shared::{Guard, SharedChannel},
    User,
};
use crate::connection::stats::Time;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, CondVarTimeoutResult},
    time::{delay::fsleep, msecs_to_jiffies, Delta},
};
use rdma_support::task;
use tandem_protocol::channel::{Exit, Mark};

/// How often a close looks again while a signal that must not interrupt it is pending.
const NAP: Delta = Delta::from_millis(20);

/// How long a call waits for the peer's acknowledgement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// Not at all.
    None,
    /// For at most `peer_timeout_ms`: the task is exiting, so no signal can end the wait.
    Bounded,
    /// Until any signal arrives. The call can be restarted.
    Interruptible,
    /// Until a signal arrives that asks the process to end. `close` cannot be restarted, so it must
    /// outlast a stop and the freezer.
    UntilTerminated,
}

impl User {
    /// How the file is closed, if its process leaves with `exit`.
    pub(super) fn exit(&self, exit: Exit) -> Exit {
        match self.has_failed_write.load(Relaxed) {
            true => Exit::Killed,
            false => exit,
        }
    }

    /// Waits until the peer has acknowledged all messages written so far.
    pub(crate) fn sync(&self) -> Result {
        let mut state = self.channel.state.lock();
        self.check(&state)?;
        // A program that goes on like this has taken its failed write into account.
        self.has_failed_write.store(false, Relaxed);
        let mark = state.protocol.await_acknowledgement();
        SharedChannel::unlock_and_send(state);
        self.drain(mark, Wait::Interruptible)?;
        match self.channel.state.lock().protocol.has_lost(self.id) {
            true => Err(EPIPE),
            false => Ok(()),
        }
    }

    /// Closes the file, unless it is closed. If the wait ends early, the messages are still delivered.
    pub(super) fn close(&self, exit: Exit, wait: Wait) -> Result {
        let mut state = self.channel.state.lock();
        let mark = state.protocol.close(self.id, self.exit(exit));
        self.channel.unlock_after_change(state);
        mark.map_or(Ok(()), |mark| self.drain(mark, wait))
    }

    /// Makes the transfer that this user writes end with an abort.
    pub(crate) fn mark_incomplete(&self) {
        self.channel.state.lock().protocol.mark_incomplete(self.id);
    }

    /// Drops the rest of a message of which this user has read a part.
    pub(super) fn skip_rest_of_message(&self) {
        let mut state = self.channel.state.lock();
        state.protocol.skip_rest_of_message(self.id);
        self.channel.unlock_after_change(state);
    }

    fn drain(&self, mark: Mark, wait: Wait) -> Result {
        let (started, mut state) = (Time::now(), self.channel.state.lock());
        loop {
            let is_delivered = state.protocol.is_delivered(self.id, mark);
            if is_delivered.map_err(|error| state.errno(error))? || wait == Wait::None {
                return Ok(());
            }
            self.check_shutdown()?;
            state.wake_at(0);
            state = self.sleep(state, wait, started)?;
        }
    }

    fn sleep<'a>(&'a self, mut state: Guard<'a>, wait: Wait, started: Time) -> Result<Guard<'a>> {
        let event = &self.channel.writable;
        if wait == Wait::Bounded {
            let left = (self.channel.linger - started.elapsed()).as_millis().max(0) as u32;
            return match event.wait_interruptible_timeout(&mut state, msecs_to_jiffies(left)) {
                CondVarTimeoutResult::Woken { .. } => Ok(state),
                // An exiting thread can still have a signal pending, even its siblings' SIGKILL.
                CondVarTimeoutResult::Signal { jiffies: 1.. } => {
                    drop(state);
                    fsleep(NAP);
                    Ok(self.channel.state.lock())
                }
                _ => Err(ETIMEDOUT),
            };
        }
        if !event.wait_interruptible(&mut state) {
            return Ok(state);
        }
        drop(state);
        if wait == Wait::Interruptible || task::is_interrupted() {
            return Err(ERESTARTSYS);
        }
        task::nap(NAP);
        Ok(self.channel.state.lock())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Reading and writing a channel, for a file or a module.
//!
//! Copies happen under the generation's spin lock, a bounded piece at a time, and never fault there.

use super::generation::{Generation, Guard, State};
use crate::connection::stats::Time;
use kernel::{
    fs::File,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        poll::PollTable,
        Arc, CondVar, CondVarTimeoutResult,
    },
    time::{msecs_to_jiffies, Delta},
};
use rdma_support::{
    chardev::{Patience, Readiness},
    usercopy::{Destination, Source},
};
use tandem_protocol::{channel::Next, wire::MAX_MESSAGE};

/// The most bytes to copy without letting softirqs run.
const PIECE: usize = 64 << 10;

/// One user's hold on one generation. The flags change only under the generation's lock.
pub(super) struct User {
    generation: Arc<Generation>,
    linger: Delta,
    is_writer: Atomic<bool>,
    is_reader: Atomic<bool>,
    is_shut_down: Atomic<bool>,
    /// A close has waited in vain, so the release need not wait again.
    gave_up: Atomic<bool>,
}

impl User {
    pub(super) fn new(generation: Arc<Generation>, linger: Delta) -> Self {
        generation.state.lock().users += 1;
        let unset = || Atomic::new(false);
        Self {
            generation,
            linger,
            is_writer: unset(),
            is_reader: unset(),
            is_shut_down: unset(),
            gave_up: unset(),
        }
    }

    #[inline]
    fn check(&self, state: &State) -> Result {
        if self.is_shut_down.load(Relaxed) {
            return Err(ESHUTDOWN);
        }
        state.ended.map_or(Ok(()), Err)
    }

    /// Sleeps until `event`, unless the user should not or need not wait.
    fn wait(&self, event: &CondVar, state: &mut Guard<'_>, nonblocking: bool) -> Result {
        self.check(state)?;
        if nonblocking {
            return Err(EAGAIN);
        }
        if event.wait_interruptible(state) {
            return Err(ERESTARTSYS);
        }
        Ok(())
    }

    /// Has the peer asked to acknowledge soon what has been accepted.
    fn hurry<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        state.protocol.outbox.await_acknowledgement();
        Generation::unlock_and_send(state);
        self.generation.state.lock()
    }

    /// Takes all of `source` as one message, or none of it.
    #[inline]
    pub(super) fn write(&self, source: &mut impl Source, nonblocking: bool) -> Result<usize> {
        let len = source.remaining();
        if len > MAX_MESSAGE {
            return Err(EMSGSIZE);
        }
        let mut state = self.generation.state.lock();
        while state.writing {
            self.wait(&self.generation.writable, &mut state, nonblocking)?;
        }
        self.check(&state)?;
        if len == 0 {
            return Ok(0);
        }
        if !self.is_writer.load(Relaxed) {
            self.is_writer.store(true, Relaxed);
            state.writers += 1;
        }

        let fits = state.pairing.is_paired() && state.protocol.outbox.has_room(len);
        let copied = if fits {
            source.copy_to(state.protocol.outbox.draft(0, len.min(PIECE)))
        } else {
            0
        };
        if copied < len {
            state.writing = true;
            let drafted;
            (state, drafted) = self.draft_slowly(state, source, copied, len, nonblocking);
            state.writing = false;
            self.generation.writable.notify_all();
            drafted?;
        }
        state.protocol.outbox.commit(len);
        (state.mark_due, state.wanted) = (true, 1);
        Generation::unlock_and_send(state);
        Ok(len)
    }

    /// The part of a write that may wait for room, or for pages.
    fn draft_slowly<'a>(
        &'a self,
        mut state: Guard<'a>,
        source: &mut impl Source,
        mut copied: usize,
        len: usize,
        nonblocking: bool,
    ) -> (Guard<'a>, Result) {
        let fits = |state: &State| state.pairing.is_paired() && state.protocol.outbox.has_room(len);
        if !fits(&state) {
            state.wanted = len;
            state = self.hurry(state);
        }
        while !fits(&state) {
            if let Err(error) = self.wait(&self.generation.writable, &mut state, nonblocking) {
                return (state, Err(error));
            }
        }
        loop {
            if let Err(error) = self.check(&state) {
                return (state, Err(error));
            }
            let piece = state.protocol.outbox.draft(copied, PIECE.min(len - copied));
            let (wanted, got) = (piece.len(), source.copy_to(piece));
            copied += got;
            if copied == len {
                return (state, Ok(()));
            }
            drop(state);
            let present = if got < wanted {
                source.fault_in(wanted - got)
            } else {
                Ok(())
            };
            state = self.generation.state.lock();
            if present.is_err() {
                return (state, present);
            }
        }
    }

    /// Gives bytes of one message, or 0 for an end mark. With `whole`, the message must fit.
    #[inline]
    pub(super) fn read(
        &self,
        destination: &mut impl Destination,
        nonblocking: bool,
        whole: bool,
    ) -> Result<usize> {
        let room = destination.remaining();
        let mut state = self.generation.state.lock();
        if !self.is_reader.load(Relaxed) {
            if core::mem::replace(&mut state.has_reader, true) {
                return Err(EBUSY);
            }
            self.is_reader.store(true, Relaxed);
        }
        if self.is_shut_down.load(Relaxed) {
            return Err(ESHUTDOWN);
        }
        if room == 0 && !whole {
            return Ok(0);
        }
        let len = loop {
            match state.protocol.inbox.peek() {
                Some(_) if state.reading => self.wait_for_other_read(&mut state, nonblocking)?,
                Some(Next::Bytes(len)) if whole && len > room => return Err(EMSGSIZE),
                Some(Next::Bytes(len)) => break len.min(room),
                Some(Next::End) => break 0,
                None => self.wait(&self.generation.readable, &mut state, nonblocking)?,
            }
        };

        let mut copied = destination.copy_from(state.protocol.inbox.bytes(0, len.min(PIECE)));
        if copied < len {
            state.reading = true;
            let mut result = Ok(());
            while copied < len && result.is_ok() {
                let piece = state.protocol.inbox.bytes(copied, PIECE.min(len - copied));
                let (wanted, got) = (piece.len(), destination.copy_from(piece));
                copied += got;
                drop(state);
                if got < wanted {
                    result = destination.fault_in(wanted - got);
                }
                state = self.generation.state.lock();
            }
            state.reading = false;
            self.generation.readable.notify_all();
            // Nothing is consumed, so a bad buffer loses nothing.
            result?;
        }
        state.protocol.inbox.consume(len);
        if state.protocol.inbox.has_news() {
            Generation::unlock_and_send(state);
        }
        Ok(len)
    }

    /// Unlike [`Self::wait`], this goes on after a reset, because messages remain to be read.
    fn wait_for_other_read(&self, state: &mut Guard<'_>, nonblocking: bool) -> Result {
        match nonblocking {
            true => Err(EAGAIN),
            false if self.generation.readable.wait_interruptible(state) => Err(ERESTARTSYS),
            false => Ok(()),
        }
    }

    /// How many bytes the next read can give.
    pub(super) fn readable_bytes(&self) -> usize {
        match self.generation.state.lock().protocol.inbox.peek() {
            Some(Next::Bytes(len)) => len,
            _ => 0,
        }
    }

    pub(super) fn poll(&self, file: &File, table: &PollTable<'_>) -> Readiness {
        table.register_wait(file, &self.generation.readable);
        table.register_wait(file, &self.generation.writable);
        let state = self.generation.state.lock();
        let (readable, broken) = (state.protocol.inbox.peek().is_some(), state.ended.is_some());
        let has_room = state.pairing.is_paired() && state.protocol.outbox.has_room(state.wanted);
        Readiness {
            readable: readable || broken,
            writable: (has_room && !state.writing) || broken,
            broken,
        }
    }

    /// Waits until the peer has all that was accepted so far.
    pub(super) fn sync(&self) -> Result {
        self.check(&self.generation.state.lock())?;
        self.drain(Patience::Interruptible)
    }

    fn drain(&self, patience: Patience) -> Result {
        let (started, state) = (Time::now(), self.generation.state.lock());
        let target = state.protocol.outbox.accepted();
        let mut state = self.hurry(state);
        while state.protocol.outbox.acknowledged() < target {
            self.check(&state)?;
            match patience {
                Patience::None => break,
                Patience::Interruptible => {
                    self.wait(&self.generation.writable, &mut state, false)?
                }
                Patience::Bounded => {
                    let left = (self.linger - started.elapsed()).as_millis().max(0) as u32;
                    let woken = self
                        .generation
                        .writable
                        .wait_interruptible_timeout(&mut state, msecs_to_jiffies(left));
                    if !matches!(woken, CondVarTimeoutResult::Woken { .. }) {
                        return Err(ETIMEDOUT);
                    }
                }
            }
        }
        Ok(())
    }

    /// A descriptor is being closed. What is not waited for is still delivered.
    pub(super) fn flush(&self, patience: Patience) -> Result {
        if !self.is_writer.load(Relaxed) {
            return Ok(());
        }
        self.drain(patience)
            .inspect_err(|_| self.gave_up.store(true, Relaxed))
    }

    /// Stops being a writer. The last to do so queues an end mark, and waits for that.
    pub(super) fn finish(&self, patience: Patience) {
        let mut state = self.generation.state.lock();
        if !self.is_writer.xchg(false, Relaxed) {
            return;
        }
        state.writers -= 1;
        // Every write leaves room for the mark, and nobody is drafting, since that is a writer's work.
        if state.writers == 0 && state.ended.is_none() && core::mem::take(&mut state.mark_due) {
            state.protocol.outbox.commit(0);
            drop(state);
            // Nobody is left to hear of a failure.
            let _ = self.drain(if self.gave_up.load(Relaxed) {
                Patience::None
            } else {
                patience
            });
        }
    }

    /// Makes this user's calls fail, also those that are waiting.
    pub(super) fn shut_down(&self) {
        let _locked = self.generation.state.lock();
        self.is_shut_down.store(true, Relaxed);
        self.generation.wake_all();
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.finish(Patience::None);
        let mut state = self.generation.state.lock();
        state.users -= 1;
        state.has_reader &= !self.is_reader.load(Relaxed);
    }
}

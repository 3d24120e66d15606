// SPDX-License-Identifier: GPL-2.0

//! Reading and writing a channel, for a file or a module.
//!
//! Data is copied under the generation's spin lock, in pieces of bounded size and with page faults
//! disabled. If a page is missing, the lock is dropped to fault it in.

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
    chardev::{CloseWait, Readiness},
    usercopy::{Destination, Source},
};
use tandem_protocol::{channel::Next, wire::MAX_MESSAGE};

/// The most bytes to copy in one hold of the lock, which keeps softirqs from running.
const PIECE: usize = 64 << 10;

/// An open file's or a module's handle to one generation. The flags change only under the
/// generation's lock.
pub(crate) struct User {
    generation: Arc<Generation>,
    linger: Delta,
    is_writer: Atomic<bool>,
    is_reader: Atomic<bool>,
    is_shut_down: Atomic<bool>,
    /// The wait in `flush` has failed, so `release` does not wait again.
    flush_failed: Atomic<bool>,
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
            flush_failed: unset(),
        }
    }

    #[inline]
    fn check(&self, state: &State) -> Result {
        if self.is_shut_down.load(Relaxed) {
            return Err(ESHUTDOWN);
        }
        state.ended.map_or(Ok(()), Err)
    }

    /// Sleeps until `event`. Fails instead if the generation has ended or the call must not block.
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

    /// Asks the peer for a prompt acknowledgement of all that was written. It drops and retakes the lock.
    fn request_acknowledgement<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        state.protocol.outbox.await_acknowledgement();
        Generation::unlock_and_send(state);
        self.generation.state.lock()
    }

    /// Writes all of `source` as one message, or nothing.
    #[inline]
    pub(crate) fn write(&self, source: &mut impl Source, nonblocking: bool) -> Result<usize> {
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
            let result;
            (state, result) = self.write_slowly(state, source, copied, len, nonblocking);
            state.writing = false;
            self.generation.writable.notify_all();
            result?;
        }
        state.protocol.outbox.commit(len);
        (state.mark_due, state.wanted) = (true, 1);
        Generation::unlock_and_send(state);
        Ok(len)
    }

    /// The slow path of a write: waits for room, and copies piece by piece, faulting pages in.
    fn write_slowly<'a>(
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
            state = self.request_acknowledgement(state);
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
            let faulted_in = if got < wanted {
                source.fault_in(wanted - got)
            } else {
                Ok(())
            };
            state = self.generation.state.lock();
            if faulted_in.is_err() {
                return (state, faulted_in);
            }
        }
    }

    /// Reads from one message and returns the length, or 0 for an end mark. With `whole`, a message
    /// that does not fit gives `EMSGSIZE`.
    #[inline]
    pub(crate) fn read(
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
            // The message is not consumed yet, so a bad user buffer loses no data.
            result?;
        }
        state.protocol.inbox.consume(len);
        if state.protocol.inbox.is_update_due() {
            Generation::unlock_and_send(state);
        }
        Ok(len)
    }

    /// Unlike [`Self::wait`], this does not fail after a reset, because messages remain to be read.
    fn wait_for_other_read(&self, state: &mut Guard<'_>, nonblocking: bool) -> Result {
        match nonblocking {
            true => Err(EAGAIN),
            false if self.generation.readable.wait_interruptible(state) => Err(ERESTARTSYS),
            false => Ok(()),
        }
    }

    /// How many bytes the next read can return.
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

    /// Waits until the peer has acknowledged all messages written so far.
    pub(crate) fn sync(&self) -> Result {
        self.check(&self.generation.state.lock())?;
        self.drain(CloseWait::Interruptible)
    }

    fn drain(&self, wait: CloseWait) -> Result {
        let (started, state) = (Time::now(), self.generation.state.lock());
        let target = state.protocol.outbox.accepted();
        let mut state = self.request_acknowledgement(state);
        while state.protocol.outbox.acknowledged() < target {
            self.check(&state)?;
            match wait {
                CloseWait::None => break,
                CloseWait::Interruptible => {
                    self.wait(&self.generation.writable, &mut state, false)?
                }
                CloseWait::Bounded => {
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

    /// Called when a descriptor is closed. If the wait ends early, the messages are still delivered.
    pub(super) fn flush(&self, wait: CloseWait) -> Result {
        if !self.is_writer.load(Relaxed) {
            return Ok(());
        }
        self.drain(wait)
            .inspect_err(|_| self.flush_failed.store(true, Relaxed))
    }

    /// Stops being a writer. The last writer queues an end mark, and waits for its acknowledgement.
    pub(super) fn finish(&self, wait: CloseWait) {
        let mut state = self.generation.state.lock();
        if !self.is_writer.xchg(false, Relaxed) {
            return;
        }
        state.writers -= 1;
        // Every write leaves room for the mark. No write is in progress, since no writer is left.
        if state.writers == 0 && state.ended.is_none() && core::mem::take(&mut state.mark_due) {
            state.protocol.outbox.commit(0);
            drop(state);
            // The file is closed, so there is no caller to return an error to.
            let _ = self.drain(if self.flush_failed.load(Relaxed) {
                CloseWait::None
            } else {
                wait
            });
        }
    }

    /// Makes this user's calls fail, including those that are waiting.
    pub(crate) fn shut_down(&self) {
        let _locked = self.generation.state.lock();
        self.is_shut_down.store(true, Relaxed);
        self.generation.wake_all();
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.finish(CloseWait::None);
        let mut state = self.generation.state.lock();
        state.users -= 1;
        state.has_reader &= !self.is_reader.load(Relaxed);
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Reading and writing a channel, for a file or a module.
//!
//! Data is copied under the channel's spin lock, in pieces of bounded size and with page faults
//! disabled. If a page is missing, the lock is dropped to fault it in.

use super::shared::{Guard, SharedChannel, State};
use kernel::{
    fs::File,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        poll::PollTable,
        Arc, CondVar,
    },
};
use rdma_support::{
    chardev::Readiness,
    compat::errno::{ECONNABORTED, ECONNRESET, ENOBUFS, ESHUTDOWN},
    usercopy::{Destination, Source},
};
use tandem_protocol::{
    channel::{self, Access, Exit, FileId, Next},
    wire::MAX_MESSAGE,
};

/// The most bytes to copy in one hold of the lock, which keeps softirqs from running: one frame.
const PIECE: usize = 32 << 10;

/// The length of the next piece. The first may follow a copy under the same hold of the lock.
#[inline]
fn piece_after(copied: usize, len: usize) -> usize {
    (len - copied).min(PIECE - copied % PIECE)
}

/// An open file's or a module's handle to a channel.
pub(crate) struct User {
    pub(super) channel: Arc<SharedChannel>,
    pub(super) id: FileId,
    access: Access,
    /// It changes only under the channel's lock.
    is_shut_down: Atomic<bool>,
    /// The last write was refused or interrupted, so a message is missing if the file is closed now.
    pub(super) has_failed_write: Atomic<bool>,
    /// The length of the last write if it found no room, and otherwise 1. `poll` waits for that much.
    wanted: Atomic<usize>,
}

impl State {
    pub(super) fn errno(&self, error: channel::Error) -> Error {
        match error {
            channel::Error::BrokenPipe => EPIPE,
            channel::Error::Aborted => ECONNABORTED,
            channel::Error::Reset if self.is_removed => ENODEV,
            channel::Error::Reset => ECONNRESET,
            channel::Error::Busy => EBUSY,
            channel::Error::TooManyFiles => ENFILE,
            channel::Error::TooManyTransfers => ENOBUFS,
        }
    }
}

impl User {
    pub(crate) fn open(channel: Arc<SharedChannel>, access: Access) -> Result<Self> {
        let mut state = channel.state.lock();
        if state.is_removed {
            return Err(ENODEV);
        }
        if core::mem::take(&mut state.is_loss_unreported) {
            return Err(ECONNRESET);
        }
        let id = state.protocol.open(access);
        let id = id.map_err(|error| state.errno(error));
        SharedChannel::unlock_and_send(state);
        Ok(Self {
            id: id?,
            channel,
            access,
            is_shut_down: Atomic::new(false),
            has_failed_write: Atomic::new(false),
            wanted: Atomic::new(1),
        })
    }

    #[inline]
    pub(super) fn check_shutdown(&self) -> Result {
        match self.is_shut_down.load(Relaxed) {
            true => Err(ESHUTDOWN),
            false => Ok(()),
        }
    }

    /// Fails if the file can send nothing any more.
    pub(super) fn check(&self, state: &State) -> Result {
        self.check_shutdown()?;
        match state.protocol.is_reset(self.id) {
            true => Err(state.errno(channel::Error::Reset)),
            false => Ok(()),
        }
    }

    /// Sleeps until `event`. Fails instead if the call must not block.
    fn wait(event: &CondVar, state: &mut Guard<'_>, nonblocking: bool) -> Result {
        if nonblocking {
            return Err(EAGAIN);
        }
        if event.wait_interruptible(state) {
            return Err(ERESTARTSYS);
        }
        Ok(())
    }

    /// Writes all of `source` as one message, or nothing.
    #[inline]
    pub(crate) fn write(&self, source: &mut impl Source, nonblocking: bool) -> Result<usize> {
        let len = source.remaining();
        let mut state = self.channel.state.lock();
        let is_plain = (1..=PIECE).contains(&len)
            && !state.is_writing
            && self.check_shutdown().is_ok()
            && state.protocol.is_writer(self.id)
            && state.fits(len);
        let copied = match is_plain {
            true => source.copy_to(state.protocol.draft(0, len)),
            false => 0,
        };
        if copied < len || !is_plain {
            return self.write_slowly(state, source, copied, len, nonblocking);
        }
        state.protocol.commit(self.id, len);
        self.has_failed_write.store(false, Relaxed);
        self.wanted.store(1, Relaxed);
        if state.protocol.streams.is_write_urgent() {
            SharedChannel::unlock_and_send(state);
        }
        Ok(len)
    }

    /// Every write that is not a further short message for which there is room. `copied` of its `len`
    /// bytes are drafted.
    #[inline(never)]
    fn write_slowly<'a>(
        &'a self,
        mut state: Guard<'a>,
        source: &mut impl Source,
        copied: usize,
        len: usize,
        nonblocking: bool,
    ) -> Result<usize> {
        if len == 0 {
            return self.check(&state).map(|()| 0);
        }
        let mut result = self.wait_for_turn(&mut state, len, nonblocking);
        if result.is_ok() {
            state.is_writing = true;
            (state, result) = self.draft(state, source, copied, len, nonblocking);
            state.is_writing = false;
            self.channel.writable.notify_all();
        }
        if result.is_ok() {
            state.protocol.commit(self.id, len);
        }
        let must_retry = result == Err(EAGAIN);
        self.wanted.store(if must_retry { len } else { 1 }, Relaxed);
        self.has_failed_write
            .store(result.is_err() && !must_retry, Relaxed);
        // A file's first message can make it drop old answers.
        self.channel.unlock_after_change(state);
        result.map(|()| len)
    }

    /// Waits until no other write is in the middle of a message.
    fn wait_for_turn(&self, state: &mut Guard<'_>, len: usize, nonblocking: bool) -> Result {
        if len > MAX_MESSAGE {
            return Err(EMSGSIZE);
        }
        while state.is_writing {
            self.prepare_write(state)?;
            Self::wait(&self.channel.writable, state, nonblocking)?;
        }
        Ok(())
    }

    fn prepare_write(&self, state: &mut State) -> Result {
        self.check_shutdown()?;
        let prepared = state.protocol.prepare_write(self.id);
        prepared.map_err(|error| state.errno(error))
    }

    /// Waits for room, and copies piece by piece, faulting pages in.
    fn draft<'a>(
        &'a self,
        mut state: Guard<'a>,
        source: &mut impl Source,
        mut copied: usize,
        len: usize,
        nonblocking: bool,
    ) -> (Guard<'a>, Result) {
        let mut has_asked = false;
        loop {
            let mut result = self.prepare_write(&mut state);
            if result.is_ok() && !state.fits(len) {
                if !core::mem::replace(&mut has_asked, true) {
                    state.protocol.await_acknowledgement();
                    SharedChannel::unlock_and_send(state);
                    state = self.channel.state.lock();
                    continue;
                }
                state.wake_at(len);
                result = Self::wait(&self.channel.writable, &mut state, nonblocking);
            } else if result.is_ok() {
                let piece = state.protocol.draft(copied, piece_after(copied, len));
                let (wanted, got) = (piece.len(), source.copy_to(piece));
                (copied, has_asked) = (copied + got, false);
                if copied == len {
                    return (state, Ok(()));
                }
                drop(state);
                if got < wanted {
                    result = source.fault_in(wanted - got);
                }
                state = self.channel.state.lock();
            }
            if result.is_err() {
                return (state, result);
            }
        }
    }

    /// Reads from one message and returns the length, or 0 at the end of a transfer. With `whole`, a
    /// message that does not fit gives `EMSGSIZE`.
    #[inline]
    pub(crate) fn read(
        &self,
        destination: &mut impl Destination,
        nonblocking: bool,
        whole: bool,
    ) -> Result<usize> {
        let room = destination.remaining();
        let mut state = self.channel.state.lock();
        if !state.protocol.is_reader(self.id) {
            state = self.become_reader(state)?;
        }
        let len = loop {
            self.check_shutdown()?;
            let next = state.protocol.prepare_read(self.id);
            match next.map_err(|error| state.errno(error))? {
                _ if room == 0 && !whole => return Ok(0),
                // Another thread may be reading from the same file.
                Some(Next::Bytes(len)) if !state.protocol.is_pinned() => break len,
                Some(Next::End) => return self.read_end(state),
                _ => Self::wait(&self.channel.readable, &mut state, nonblocking)?,
            }
        };
        if whole && len > room {
            return Err(EMSGSIZE);
        }
        let len = len.min(room);
        let copied = match len <= PIECE {
            true => destination.copy_from(state.protocol.bytes(0, len)),
            false => 0,
        };
        if copied < len {
            return self.read_slowly(state, destination, copied, len);
        }
        if state.protocol.consume(self.id, len) {
            self.channel.log_drop(&mut state.protocol);
            SharedChannel::unlock_and_send(state);
        }
        Ok(len)
    }

    /// A new reader can make the channel drop old answers. The peer must hear of that before the reader
    /// sleeps.
    #[cold]
    fn become_reader<'a>(&'a self, mut state: Guard<'a>) -> Result<Guard<'a>> {
        self.check_shutdown()?;
        let next = state.protocol.prepare_read(self.id);
        let result = next.map_err(|error| state.errno(error));
        self.channel.log_drop(&mut state.protocol);
        SharedChannel::unlock_and_send(state);
        result.map(|_| self.channel.state.lock())
    }

    #[cold]
    fn read_end(&self, mut state: Guard<'_>) -> Result<usize> {
        let ended = state.protocol.consume_end(self.id);
        let result = ended.map_err(|error| state.errno(error));
        self.channel.unlock_after_change(state);
        result.map(|()| 0)
    }

    /// Copies piece by piece, faulting pages in.
    #[inline(never)]
    fn read_slowly<'a>(
        &'a self,
        mut state: Guard<'a>,
        destination: &mut impl Destination,
        mut copied: usize,
        len: usize,
    ) -> Result<usize> {
        state.protocol.pin();
        let mut result = Ok(len);
        while copied < len && result.is_ok() {
            let piece = state.protocol.bytes(copied, piece_after(copied, len));
            let (wanted, got) = (piece.len(), destination.copy_from(piece));
            copied += got;
            drop(state);
            if got < wanted {
                result = destination.fault_in(wanted - got).map(|()| len);
            }
            state = self.channel.state.lock();
        }
        // Nothing is consumed after a failure, so a bad user buffer loses no data.
        state.protocol.unpin(self.id, result.unwrap_or(0));
        self.channel.readable.notify_all();
        self.channel.log_drop(&mut state.protocol);
        SharedChannel::unlock_and_send(state);
        result
    }

    /// How many bytes the next read can return.
    pub(super) fn readable_bytes(&self) -> usize {
        match self.channel.state.lock().protocol.peek_for(self.id) {
            Some(Next::Bytes(len)) => len,
            _ => 0,
        }
    }

    pub(super) fn poll(&self, file: &File, table: &PollTable<'_>) -> Readiness {
        table.register_wait(file, &self.channel.readable);
        table.register_wait(file, &self.channel.writable);
        let (mut state, wanted) = (self.channel.state.lock(), self.wanted.load(Relaxed));
        let (is_reset, is_broken) = (
            state.protocol.is_reset(self.id),
            state.protocol.is_broken(self.id),
        );
        let has_room = state.fits(wanted);
        let readiness = Readiness {
            readable: state.protocol.peek().is_some() || is_reset,
            writable: (has_room && !state.is_writing) || is_reset || is_broken,
            // A file that can also read is of use again after its next request.
            error: is_reset || (is_broken && self.access == Access::Write),
            hangup: is_reset,
        };
        if !has_room && self.access != Access::Read {
            state.wake_at(wanted);
            state.protocol.await_acknowledgement();
            SharedChannel::unlock_and_send(state);
        }
        readiness
    }

    /// Makes this user's calls fail, including those that are waiting.
    pub(crate) fn shut_down(&self) {
        let _locked = self.channel.state.lock();
        self.is_shut_down.store(true, Relaxed);
        self.channel.wake_all();
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let mut state = self.channel.state.lock();
        state.protocol.release(self.id, self.exit(Exit::Clean));
        self.channel.unlock_after_change(state);
    }
}

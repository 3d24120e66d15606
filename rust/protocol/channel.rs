// SPDX-License-Identifier: GPL-2.0

//! A channel's device: a pair of FIFOs over [`stream`](crate::stream)s, in which no failure looks like
//! success.
//!
//! A *transfer* is all that is written from the first writer's start to the last writer's close. It is
//! one stream, or several in a row if its [`Envelope`] changes on the way. Transfers are sent and read
//! one after another, so each direction needs only one buffer at each end.
//!
//! A file that reads and writes is an *asker* once it has written. What a file writes after it has
//! read an asker's request is an *answer*, and is dropped if that asker has gone.
//!
//! [`writing`] and [`reading`] have the rules. Nothing here waits: the caller does, under its lock.

use crate::{
    flow::{Demand, Payload, Traffic},
    stream::{Application, Carrier, Config, End, Gather, Incoming, Label, Outgoing, Streams},
    wire::{
        frame::{Header, Records, Writer},
        seal::Seals,
        Violation, MAX_MESSAGE,
    },
};
use core::ops::{AddAssign, Range, SubAssign};

mod buffers;
mod envelope;
mod files;
mod inbox;
mod outbox;
mod pairing;
mod reading;
mod ring;
mod writing;

pub use buffers::Buffers;
use envelope::Envelope;
pub use files::{Access, FileId, MAX_FILES};
use files::{Files, Role};
use inbox::Inbox;
pub use outbox::Mark;
use outbox::Outbox;
pub use pairing::{Admission, Pairing};
use reading::Head;
pub use reading::{Cause, Dropped, Next};
use writing::Transfer;

/// The size of each direction's buffer. The 128 KiB beyond the largest message let the receiver
/// raise its limit in large steps.
pub const BUFFER: usize = MAX_MESSAGE + (128 << 10);

/// The most streams that can wait for the peer's acknowledgement.
pub const MAX_STREAMS: u16 = 1024;

/// Why a call on a file fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The transfer's reader has left.
    BrokenPipe,
    /// The transfer's writer has failed. The next read starts at the next transfer.
    Aborted,
    /// The channel was reset while the file was open, or while the transfer was arriving.
    Reset,
    /// Another file is the reader.
    Busy,
    /// [`MAX_FILES`] are open.
    TooManyFiles,
    /// [`MAX_STREAMS`] wait for the peer.
    TooManyTransfers,
}

/// How a file is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// In good order.
    Clean,
    /// By a program that has failed, but whose messages may be complete. No other file inherits
    /// its answers.
    Failed,
    /// Before the program had written all that it meant to.
    Killed,
}

/// An amount of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// How many there are.
    pub messages: u64,
    /// The sum of their lengths.
    pub bytes: u64,
}

impl Backlog {
    #[inline]
    fn add(&mut self, len: u64) {
        (self.messages, self.bytes) = (self.messages + 1, self.bytes + len);
    }
}

impl AddAssign for Backlog {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        (self.messages, self.bytes) = (self.messages + other.messages, self.bytes + other.bytes);
    }
}

impl SubAssign for Backlog {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        (self.messages, self.bytes) = (self.messages - other.messages, self.bytes - other.bytes);
    }
}

/// One end of a channel.
pub struct Channel<M: Buffers> {
    /// For the connection. Only the channel itself may open, write, end or stop streams.
    pub streams: Streams<M>,
    fifos: Fifos<M>,
}

/// All that lies above the streams.
struct Fifos<M: Buffers> {
    files: Files<M>,
    /// The number of the newest file or transfer.
    last_number: u64,

    outbox: Outbox<M>,
    transfer: Option<Transfer>,
    /// A user waits until the peer has acknowledged this much.
    awaited: Mark,
    /// A stop has arrived since the caller last asked.
    was_stopped: bool,

    inbox: Inbox<M>,
    head: Head,
    dropped: Dropped,
}

impl<M: Buffers> Channel<M> {
    /// Allocates a channel, or returns `None`.
    ///
    /// `buffer` must be the same at both ends: [`BUFFER`], or in tests a multiple of 72 from 2304 up.
    /// The largest message is 8/9 of it. Numbers start at `random`, so that those of a peer's earlier
    /// life, which may still be in the inbox, mean nothing to its next.
    pub fn new(buffer: usize, random: u64) -> Option<Self> {
        // Streams follow each other, so none needs a window or a turn of its own.
        let config = Config {
            streams: MAX_STREAMS,
            window: u64::MAX,
            quantum: u64::MAX,
            room: buffer as u64,
        };
        let last_number = random >> 1;
        let fifos = Fifos {
            files: Files::new(last_number)?,
            last_number,
            outbox: Outbox::new(buffer, MAX_STREAMS)?,
            transfer: None,
            awaited: Mark::default(),
            was_stopped: false,
            inbox: Inbox::new(buffer)?,
            head: Head::default(),
            dropped: Dropped::default(),
        };
        let streams = Streams::new(config)?;
        Some(Self { streams, fifos })
    }

    /// Opens a file.
    pub fn open(&mut self, access: Access) -> Result<FileId, Error> {
        if access == Access::Write && !self.has_free_stream() {
            self.await_acknowledgement();
            return Err(Error::TooManyTransfers);
        }
        let number = self.fifos.next_number();
        let id = self.fifos.files.add(number, access)?;
        if access == Access::Write {
            self.fifos.join(id);
        }
        Ok(id)
    }

    /// Closes a file, unless it is closed. If it was a writer, returns what the peer must acknowledge
    /// before its close has succeeded: see [`Self::is_delivered`].
    pub fn close(&mut self, id: FileId, exit: Exit) -> Option<Mark> {
        if core::mem::replace(&mut self.fifos.files[id].is_closed, true) {
            return None;
        }
        self.stop_reading(id, exit);
        self.stop_writing(id, exit)
    }

    /// Closes a file if need be, and forgets it.
    pub fn release(&mut self, id: FileId, exit: Exit) {
        self.close(id, exit);
        self.fifos.files.remove(id);
    }

    /// Whether a file is open that has not seen a reset.
    pub fn has_users(&self) -> bool {
        self.fifos.files.iter().any(|it| it.reset_at.is_none())
    }

    /// Whether the channel was reset while the file was open.
    #[inline]
    pub fn is_reset(&self, id: FileId) -> bool {
        self.fifos.files[id].reset_at.is_some()
    }

    /// Starts again without a peer. Open files fail from now on, and unacknowledged messages are
    /// lost. Whole messages that have arrived stay readable.
    pub fn reset(&mut self) {
        let fifos = &mut self.fifos;
        let end = fifos.inbox.cut_off();
        for file in fifos.files.iter_mut().filter(|it| it.reset_at.is_none()) {
            (file.reset_at, file.delivered_at_reset) = (Some(end), fifos.outbox.oldest);
            if file.role == Role::Writer {
                (file.role, file.needed) = (Role::Idle, Some(fifos.outbox.newest));
            }
        }
        fifos.outbox.clear();
        fifos.transfer = None;
        self.streams.reset();
        self.settle();
    }

    /// The messages that were accepted, and that the peer has not acknowledged.
    pub fn unsent(&self) -> Backlog {
        self.fifos.outbox.backlog()
    }

    /// The messages that have arrived, and are not read.
    pub fn unread(&self) -> Backlog {
        self.fifos.inbox.backlog()
    }
}

impl<M: Buffers> Fifos<M> {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl<M: Buffers> Application for Fifos<M> {
    type Chunk = M::Chunk;

    #[inline(always)]
    fn piece(
        &mut self,
        stream: Outgoing,
        offset: u64,
        len: usize,
    ) -> Option<(&mut M::Chunk, Range<usize>)> {
        self.outbox.piece(stream, offset, len)
    }

    #[inline(always)]
    fn sent(&mut self, stream: Outgoing, offset: u64, traffic: &mut Traffic) {
        self.outbox.sent(stream, offset, traffic);
    }

    #[inline(always)]
    fn acknowledged(&mut self, stream: Outgoing, offset: u64) {
        self.outbox.acknowledged(stream, offset);
    }

    fn stopped(&mut self, stream: Outgoing, used: u64) {
        self.break_pipe(stream, used);
    }

    fn finished(&mut self, stream: Outgoing) {
        self.dropped.count_unsent(self.outbox.finished(stream));
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        !self.outbox.oldest.has_reached(&self.awaited)
    }

    #[inline]
    fn room(&self) -> u64 {
        self.inbox.room()
    }

    fn opened(&mut self, stream: Incoming, label: Label) -> Result<(), Violation> {
        self.inbox.opened(stream, label)
    }

    #[inline(always)]
    fn received(
        &mut self,
        stream: Incoming,
        data: &[u8],
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.inbox.received(stream, data, traffic)
    }

    fn ended(&mut self, stream: Incoming, end: End) -> Result<(), Violation> {
        self.inbox.ended(stream, end)
    }
}

impl<M: Buffers> Payload for Channel<M> {
    #[inline(always)]
    fn demand(&self) -> Demand {
        self.streams.demand(&self.fifos)
    }

    #[inline]
    fn fill(&mut self, frame: &mut Writer<'_>, traffic: &mut Traffic) {
        self.streams.fill(&mut self.fifos, frame, traffic);
    }

    #[inline]
    fn acknowledge(&mut self, header: &mut Header) {
        self.streams.acknowledge(&self.fifos, header);
    }

    #[inline(always)]
    fn receive(
        &mut self,
        header: &Header,
        records: Records<'_>,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        let result = self
            .streams
            .receive(&mut self.fifos, header, records, traffic);
        if self.fifos.was_stopped {
            self.end_orphaned_transfer();
        }
        self.settle_if_needed();
        result
    }
}

impl<M: Buffers> Carrier for Channel<M> {
    type Chunk = M::Chunk;
    type Frame = M::Frame;

    #[inline]
    fn take_signal(&mut self) -> bool {
        self.streams.take_signal()
    }

    #[inline]
    fn has_gaps(&self) -> bool {
        self.streams.has_gaps()
    }

    #[inline]
    fn fill_gaps(&mut self, seals: &Seals, out: &mut impl Gather<M::Chunk>) -> usize {
        self.streams.fill_gaps(&mut self.fifos, seals, out)
    }

    #[inline]
    fn lend(&mut self, frame: Option<M::Frame>) {
        self.fifos.inbox.frame = frame;
    }
}

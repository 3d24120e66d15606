// SPDX-License-Identifier: GPL-2.0

//! What [`Streams`](super::Streams) needs from its user.

use crate::{
    flow::Traffic,
    wire::{
        segment::{End, Label},
        Violation,
    },
};
use core::ops::{DerefMut, Range};

/// What a stream takes of its receiver's [room](Application::room), besides its data. The receiver
/// can keep the stream's label and end in that much.
pub const OPEN_COST: u64 = 40;

/// The allocator, which this crate lacks.
pub trait Memory {
    /// A slice on the heap.
    type Array<T>: DerefMut<Target = [T]>;

    /// `len` copies of `value`, or `None` if memory is short.
    fn array<T: Clone>(len: usize, value: T) -> Option<Self::Array<T>>;
}

/// The limits of a channel's streams.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The most streams that each end can have open.
    pub streams: u16,
    /// The bytes that a stream may send before its receiver grants more.
    pub window: u64,
    /// The bytes that a stream may send before the next has its turn.
    pub quantum: u64,
    /// The [room](Application::room) of a receiver that holds nothing. Less than 2 GiB.
    pub room: u64,
}

/// A stream that this end sends. It is valid until [`Application::finished`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing(pub(super) u16);

impl Outgoing {
    /// An index below [`Config::streams`] that no other valid outgoing stream has.
    #[inline]
    pub fn slot(self) -> usize {
        self.0.into()
    }
}

/// A stream that this end receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Incoming {
    pub(super) slot: u16,
    pub(super) number: u64,
}

impl Incoming {
    /// An index below [`Config::streams`] that is this stream's until [`Application::ended`].
    #[inline]
    pub fn slot(self) -> usize {
        self.slot.into()
    }

    /// The number that its sender gave it.
    pub fn number(self) -> u64 {
        self.number
    }
}

/// The owner of the streams' data. Offsets count from the start of a stream.
pub trait Application {
    /// A piece of memory that holds outgoing data.
    type Chunk: DerefMut<Target = [u8]>;

    /// Where the bytes of `stream` from `offset` on are kept: `len` of them, or as many whole words as
    /// that chunk has.
    ///
    /// Words that are sent may be overwritten with seals. They are back when they are reported as
    /// [acknowledged](Self::acknowledged), and the application must not read them in between.
    fn piece(
        &mut self,
        stream: Outgoing,
        offset: u64,
        len: usize,
    ) -> Option<(&mut Self::Chunk, Range<usize>)>;

    /// The bytes before `offset` are about to be sent for the first time.
    fn sent(&mut self, stream: Outgoing, offset: u64, traffic: &mut Traffic);

    /// The peer has the bytes before `offset`, so they need not be kept.
    fn acknowledged(&mut self, stream: Outgoing, offset: u64);

    /// The receiver has used `used` bytes, and wants no more. The stream ends by itself, and sends no
    /// further new byte. It must not be written to again.
    fn stopped(&mut self, stream: Outgoing, used: u64);

    /// The peer has the stream's end.
    fn finished(&mut self, stream: Outgoing);

    /// Whether a user waits for an acknowledgement, which the peer must then not delay.
    fn is_waiting(&self) -> bool;

    /// How many more bytes all incoming streams together may bring. Only those bytes, and
    /// [`OPEN_COST`] for each new stream, may reduce it.
    fn room(&self) -> u64;

    /// The peer has opened `stream`.
    fn opened(&mut self, stream: Incoming, label: Label) -> Result<(), Violation>;

    /// `len` bytes are about to arrive for the stream in `slot`, if the peer keeps the rules. Returns
    /// whether there is memory for them.
    #[inline(always)]
    fn make_room(&mut self, _slot: usize, _len: usize) -> bool {
        true
    }

    /// Takes the next bytes of `stream`.
    fn received(
        &mut self,
        stream: Incoming,
        data: &[u8],
        traffic: &mut Traffic,
    ) -> Result<(), Violation>;

    /// The peer has ended `stream`.
    fn ended(&mut self, stream: Incoming, end: End) -> Result<(), Violation>;
}

// SPDX-License-Identifier: GPL-2.0

//! What has arrived and is not read yet. The streams lie end to end in one ring, each as its envelope,
//! its messages and its end. So a finished stream needs nothing but its place in the ring.

use super::{
    buffers::Flat,
    ring::{footprint, Ring, PREFIX},
    Backlog, Buffers, Envelope,
};
use crate::{
    flow::Traffic,
    stream::{End, Incoming, Loan, Loans, Place, LOANS, OPEN_COST},
    wire::{require, Violation},
};

// These words stand where a message has its length.
const ENVELOPE: u64 = 1 << 32;
const CLEAN: u64 = 2 << 32;
const ABORT: u64 = 3 << 32;
const RESET: u64 = 4 << 32;

const ENVELOPE_SIZE: u64 = OPEN_COST - PREFIX;

/// How a transfer has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Clean,
    Abort,
    /// The channel was reset before the end arrived.
    Reset,
}

/// The oldest thing in the inbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Item {
    /// This many bytes: a message, or the rest of one.
    Bytes(usize),
    /// A stream starts.
    Envelope,
    End(Ending),
}

pub(super) struct Inbox<M: Buffers> {
    /// It has every word that is not a message's content, also where the rest is lent.
    ring: Ring<Flat<M>>,
    loans: Loans<M::Array<Option<Loan<M::Frame>>>>,
    /// The frame that is being received, if it can be kept.
    pub(super) frame: Option<M::Frame>,
    /// The position of the oldest item. If that is a message, `taken` of its bytes have been read.
    oldest: u64,
    taken: usize,
    /// The positions after the newest whole item, and after the newest byte.
    whole: u64,
    filled: u64,
    /// The stream that is arriving, and the position of its first message.
    open: Option<(Incoming, u64)>,
    /// The newest transfer has no end yet, so a word is kept free for that.
    is_end_due: bool,
    /// The free space, without that word.
    room: u64,
}

impl<M: Buffers> Inbox<M> {
    pub(super) fn new(buffer: usize) -> Option<Self> {
        Some(Self {
            ring: Ring::new(Flat(M::bytes(buffer)?), buffer),
            loans: Loans::new(M::array(LOANS, None)?),
            frame: None,
            oldest: 0,
            taken: 0,
            whole: 0,
            filled: 0,
            open: None,
            is_end_due: false,
            room: buffer as u64,
        })
    }

    /// The position of the oldest item.
    #[inline]
    pub(super) fn position(&self) -> u64 {
        self.oldest
    }

    /// Whether part of the oldest message has been read.
    #[inline]
    pub(super) fn is_inside_message(&self) -> bool {
        self.taken != 0
    }

    /// The stream whose first message is at `start`, if it is still arriving.
    pub(super) fn arriving(&self, start: u64) -> Option<Incoming> {
        self.open.filter(|open| open.1 == start).map(|open| open.0)
    }

    /// Whether part of a message has arrived.
    pub(super) fn has_fragment(&self) -> bool {
        self.filled != self.whole
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<Item> {
        (self.oldest != self.whole).then(|| match self.ring.word(self.oldest) {
            len @ ..ENVELOPE => Item::Bytes(len as usize - self.taken),
            ENVELOPE => Item::Envelope,
            CLEAN => Item::End(Ending::Clean),
            ABORT => Item::End(Ending::Abort),
            _ => Item::End(Ending::Reset),
        })
    }

    /// Up to `len` of the bytes that [`Self::peek`] counted, from `offset` on.
    #[inline]
    pub(super) fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        let position = self.oldest + PREFIX + (self.taken + offset) as u64;
        match self.loans.is_empty() {
            true => self.ring.piece(position, len),
            false => match self.loans.find(position, len) {
                Place::Lent(bytes) => bytes,
                Place::Own(len) => self.ring.piece(position, len),
            },
        }
    }

    #[inline]
    fn advance(&mut self, len: u64) {
        (self.oldest, self.room) = (self.oldest + len, self.room + len);
        self.ring.start_at(self.oldest);
        if !self.loans.is_empty() {
            self.loans.release(self.oldest);
        }
    }

    /// Removes `len` of the bytes that [`Self::peek`] counted.
    #[inline(always)]
    pub(super) fn take_bytes(&mut self, len: usize) {
        let message = self.ring.word(self.oldest) as usize;
        self.taken += len;
        if self.taken >= message {
            self.taken = 0;
            self.advance(footprint(message));
        }
    }

    pub(super) fn take_envelope(&mut self) -> Envelope {
        let label = [1, 2, 3].map(|word| self.ring.word(self.oldest + word * PREFIX));
        self.advance(ENVELOPE_SIZE);
        label.into()
    }

    pub(super) fn take_end(&mut self) {
        self.advance(PREFIX);
    }

    pub(super) fn backlog(&self) -> Backlog {
        let (mut position, mut unread) = (self.oldest, Backlog::default());
        while position < self.whole {
            position += match self.ring.word(position) {
                len @ ..ENVELOPE => {
                    unread.add(len);
                    footprint(len as usize)
                }
                ENVELOPE => ENVELOPE_SIZE,
                _ => PREFIX,
            };
        }
        unread.bytes -= self.taken as u64;
        unread
    }

    #[inline]
    pub(super) fn room(&self) -> u64 {
        self.room
    }

    fn recount_room(&mut self) {
        let kept = if self.is_end_due { PREFIX } else { 0 };
        self.room = self.ring.capacity() - (self.filled - self.oldest) - kept;
    }

    fn push(&mut self, word: u64) {
        self.loans.truncate(self.whole);
        self.ring.set_word(self.whole, word);
        self.whole += PREFIX;
        self.filled = self.whole;
    }

    fn push_end(&mut self, word: u64) {
        self.push(word);
        self.is_end_due = false;
        self.recount_room();
    }

    pub(super) fn opened(&mut self, stream: Incoming, label: [u64; 3]) -> Result<(), Violation> {
        require(self.open.is_none(), "two streams of a device overlap")?;
        self.push(ENVELOPE);
        label.into_iter().for_each(|word| self.push(word));
        (self.open, self.is_end_due) = (Some((stream, self.whole)), true);
        self.recount_room();
        Ok(())
    }

    #[inline]
    fn check(&self, stream: Incoming) -> Result<(), Violation> {
        let is_open = self.open.is_some_and(|open| open.0 == stream);
        require(is_open, "a stream that was refused goes on")
    }

    /// Leaves `data` in its frame if that pays, and then copies only its messages' lengths.
    #[inline(never)]
    fn borrow(&mut self, data: &[u8]) -> Option<()> {
        let word = |at: u64| Some(u64::from_le_bytes(*data.get(at as usize..)?.first_chunk()?));
        let (message, mut next) = match self.has_fragment() {
            true => {
                let len = self.ring.word(self.whole) as usize;
                (len, self.whole + footprint(len) - self.filled)
            }
            false => (word(0)? as usize, 0),
        };
        let loan = Loan::of(self.frame.as_ref()?, data, self.filled, message)?;
        self.loans.push(loan).then_some(())?;
        while let Some(len) = word(next) {
            self.ring.set_word(self.filled + next, len);
            // The caller has yet to check the length, which could overflow.
            next += footprint((len as usize).min(data.len()));
        }
        Some(())
    }

    #[inline(always)]
    pub(super) fn received(
        &mut self,
        stream: Incoming,
        mut data: &[u8],
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        self.check(stream)?;
        self.room -= data.len() as u64;
        if self.frame.is_some() && self.borrow(data).is_some() {
            self.filled += data.len() as u64;
        } else {
            loop {
                let piece = self.ring.piece_mut(self.filled, data.len());
                let (now, later) = data.split_at(piece.len());
                piece.copy_from_slice(now);
                (self.filled, data) = (self.filled + now.len() as u64, later);
                if data.is_empty() || now.is_empty() {
                    break;
                }
            }
        }
        while self.whole != self.filled {
            let len = self.ring.word(self.whole);
            if len.wrapping_sub(1) >= self.ring.max_message() as u64 {
                self.filled = self.whole;
                self.loans.truncate(self.whole);
                self.recount_room();
                return Err(Violation("a message is empty or too long"));
            }
            let after = self.whole + footprint(len as usize);
            if after > self.filled {
                break;
            }
            self.whole = after;
            traffic.rx_messages += 1;
            traffic.rx_bytes += len;
        }
        Ok(())
    }

    pub(super) fn ended(&mut self, stream: Incoming, end: End) -> Result<(), Violation> {
        self.check(stream)?;
        let is_cut = self.has_fragment();
        self.open = None;
        match end {
            End::Clean if !is_cut => self.push_end(CLEAN),
            End::Continued if !is_cut => {}
            _ => self.push_end(ABORT),
        }
        require(
            !is_cut || end == End::Abort,
            "a stream ends inside a message",
        )
    }

    /// Ends the transfer that is arriving, because the rest will never come. Returns the position
    /// after all that has arrived.
    pub(super) fn cut_off(&mut self) -> u64 {
        self.open = None;
        if self.is_end_due {
            self.push_end(RESET);
        }
        self.whole
    }
}

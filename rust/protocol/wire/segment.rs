// SPDX-License-Identifier: GPL-2.0

//! Segments are the content of a channel's frames. Each concerns one stream.
//!
//! They consist of 64-bit words, and skip the last word of each packet, which is kept for its
//! [`seal`](super::seal).

use super::{frame::HEADER, require, seal::SEAL, Violation};

/// The size of a word. Every length and offset of a stream is a multiple of it.
pub const WORD: usize = 8;
/// The size of the longest segment, not counting data.
pub const LONGEST: usize = 5 * WORD;

/// What the opener of a stream tells its receiver about it.
pub type Label = [u64; 3];

/// How a stream ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The receiver has all that the sender meant to send.
    Clean = 0,
    /// The sender has failed, or was told to stop.
    Abort = 1,
    /// The stream is whole, and the sender goes on in its next stream.
    Continued = 2,
}

/// A segment's content. A *slot* is a stream's index in its sender's table. A later stream can have
/// the same slot, but never the same *number*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Segment {
    /// Starts a stream.
    Open {
        slot: u16,
        number: u64,
        label: Label,
    },
    /// `len` bytes of the stream follow.
    Data { slot: u16, len: usize },
    /// Ends a stream.
    End { slot: u16, end: End },
    /// From the receiver: it has room up to the offset `limit`.
    Window { slot: u16, number: u64, limit: u64 },
    /// From the receiver: it has used `used` bytes, and wants no more.
    Stop { slot: u16, number: u64, used: u64 },
    /// The sender leaves the channel for good.
    Goodbye,
}

const OPEN: u16 = 1;
const DATA: u16 = 2;
const END: u16 = 3;
const WINDOW: u16 = 4;
const STOP: u16 = 5;
const GOODBYE: u16 = 6;

#[inline]
fn first_word(kind: u16, slot: u16, value: u32) -> u64 {
    u64::from(value) | (u64::from(kind) << 32) | (u64::from(slot) << 48)
}

/// The bytes that segments have in `len` bytes after a frame's header.
#[inline]
fn capacity(len: usize, packet: usize) -> usize {
    len - (HEADER + len + SEAL - 1) / packet * SEAL
}

/// Writes segments into the space after a frame's header.
pub struct Writer<'a> {
    rest: &'a mut [u8],
    /// The bytes before the next seal.
    run: usize,
    packet: usize,
    room: usize,
}

impl<'a> Writer<'a> {
    /// `space` has a whole number of words, and `packet` is the path's MTU.
    #[inline]
    pub fn new(space: &'a mut [u8], packet: usize) -> Self {
        Self {
            room: capacity(space.len(), packet),
            rest: space,
            run: packet - HEADER - SEAL,
            packet,
        }
    }

    /// How many bytes of segments still fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// How much of the space is left over.
    #[inline]
    pub fn finish(self) -> usize {
        self.rest.len()
    }

    /// The space for the next `len` bytes, which must not pass a seal.
    #[inline(always)]
    fn take(&mut self, len: usize) -> &'a mut [u8] {
        let (taken, rest) = core::mem::take(&mut self.rest).split_at_mut(len);
        self.rest = rest;
        taken
    }

    #[inline(always)]
    fn skip_seal(&mut self) {
        if self.run == 0 {
            self.take(SEAL);
            self.run = self.packet - SEAL;
        }
    }

    #[inline(always)]
    fn word(&mut self, word: u64) {
        self.skip_seal();
        self.take(WORD).copy_from_slice(&word.to_le_bytes());
        (self.run, self.room) = (self.run - WORD, self.room - WORD);
    }

    /// Adds `segment`. It must fit in [`Self::room`].
    #[inline(always)]
    pub fn segment(&mut self, segment: Segment) {
        if let Segment::Data { slot, len } = segment {
            return self.word(first_word(DATA, slot, len as u32));
        }
        self.control(segment);
    }

    #[cold]
    fn control(&mut self, segment: Segment) {
        let mut put = |kind, slot, value, more: &[u64]| {
            self.word(first_word(kind, slot, value));
            more.iter().for_each(|&word| self.word(word));
        };
        match segment {
            Segment::Open {
                slot,
                number,
                label: [a, b, c],
            } => put(OPEN, slot, 0, &[number, a, b, c]),
            Segment::Data { slot, len } => put(DATA, slot, len as u32, &[]),
            Segment::End { slot, end } => put(END, slot, end as u32, &[]),
            Segment::Window {
                slot,
                number,
                limit,
            } => put(WINDOW, slot, 0, &[number, limit]),
            Segment::Stop { slot, number, used } => put(STOP, slot, 0, &[number, used]),
            Segment::Goodbye => put(GOODBYE, 0, 0, &[]),
        }
    }

    /// Adds bytes that a [`Segment::Data`] has announced. They must fit in [`Self::room`].
    #[inline(always)]
    pub fn data(&mut self, mut bytes: &[u8]) {
        self.room -= bytes.len();
        if bytes.len() > self.run {
            bytes = self.whole_packets(bytes);
        }
        self.take(bytes.len()).copy_from_slice(bytes);
        self.run -= bytes.len();
    }

    /// Fills the current packet, and every further one that is not the last. Returns the other bytes.
    #[inline(never)]
    fn whole_packets<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let (first, later) = bytes.split_at(self.run);
        self.take(first.len() + SEAL)[..first.len()].copy_from_slice(first);
        self.run = self.packet - SEAL;
        let (run, count) = (self.run, (later.len() - 1) / self.run);
        let (middle, last) = later.split_at(count * run);
        let packets = self.take(count * (run + SEAL));
        for (packet, piece) in packets
            .chunks_exact_mut(run + SEAL)
            .zip(middle.chunks_exact(run))
        {
            packet[..run].copy_from_slice(piece);
        }
        last
    }
}

const CUT_OFF: Violation = Violation("a segment is longer than its frame");

/// Reads the segments after a frame's header.
pub struct Reader<'a> {
    rest: &'a [u8],
    run: usize,
    packet: usize,
    left: usize,
}

impl<'a> Reader<'a> {
    /// `packet` is the path's MTU.
    #[inline]
    pub fn new(content: &'a [u8], packet: usize) -> Result<Self, Violation> {
        require(content.len() % WORD == 0, "a frame ends inside a word")?;
        Ok(Self {
            rest: content,
            run: packet - HEADER - SEAL,
            packet,
            left: capacity(content.len(), packet),
        })
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u64, Violation> {
        self.left = self.left.checked_sub(WORD).ok_or(CUT_OFF)?;
        if self.run == 0 {
            (self.rest, self.run) = (&self.rest[SEAL..], self.packet - SEAL);
        }
        let (word, rest) = self.rest.split_first_chunk().ok_or(CUT_OFF)?;
        (self.rest, self.run) = (rest, self.run - WORD);
        Ok(u64::from_le_bytes(*word))
    }

    /// Removes and returns the next segment, if any. After a [`Segment::Data`], call [`Self::data`].
    #[inline(always)]
    pub fn segment(&mut self) -> Result<Option<Segment>, Violation> {
        if self.left == 0 {
            return Ok(None);
        }
        let word = self.word()?;
        let (value, kind, slot) = (
            word as u32 as usize,
            (word >> 32) as u16,
            (word >> 48) as u16,
        );
        Ok(Some(match kind {
            DATA => {
                require(value <= self.left, CUT_OFF.0)?;
                require(
                    value != 0 && value % WORD == 0,
                    "a stream's data is empty or ends inside a word",
                )?;
                Segment::Data { slot, len: value }
            }
            OPEN => Segment::Open {
                slot,
                number: self.word()?,
                label: [self.word()?, self.word()?, self.word()?],
            },
            END => {
                let end = [End::Clean, End::Abort, End::Continued].get(value).copied();
                let end = end.ok_or(Violation("a stream ends in an unknown way"))?;
                Segment::End { slot, end }
            }
            WINDOW => Segment::Window {
                slot,
                number: self.word()?,
                limit: self.word()?,
            },
            STOP => Segment::Stop {
                slot,
                number: self.word()?,
                used: self.word()?,
            },
            GOODBYE => Segment::Goodbye,
            _ => return Err(Violation("a segment is of an unknown kind")),
        }))
    }

    /// Fills `out` with the next bytes of the [`Segment::Data`] that was just read. The caller must
    /// take exactly that segment's length, in one call or several.
    #[inline(always)]
    pub fn data(&mut self, mut out: &mut [u8]) {
        self.left -= out.len();
        if out.len() > self.run {
            out = self.whole_packets(out);
        }
        let (piece, later) = self.rest.split_at(out.len());
        out.copy_from_slice(piece);
        (self.rest, self.run) = (later, self.run - out.len());
    }

    /// Copies the rest of the current packet, and every further one that is not the last. Returns the
    /// space that is left.
    #[inline(never)]
    fn whole_packets<'b>(&mut self, out: &'b mut [u8]) -> &'b mut [u8] {
        let (first, later) = out.split_at_mut(self.run);
        let (packet, rest) = self.rest.split_at(first.len() + SEAL);
        first.copy_from_slice(&packet[..first.len()]);
        self.run = self.packet - SEAL;
        let (run, count) = (self.run, (later.len() - 1) / self.run);
        let (middle, last) = later.split_at_mut(count * run);
        let packets;
        (packets, self.rest) = rest.split_at(count * (run + SEAL));
        for (piece, packet) in middle
            .chunks_exact_mut(run)
            .zip(packets.chunks_exact(run + SEAL))
        {
            piece.copy_from_slice(&packet[..run]);
        }
        last
    }
}

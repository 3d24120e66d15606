// SPDX-License-Identifier: GPL-2.0

//! Segments are the content of a channel's frames. Each concerns one stream.
//! They consist of 64-bit words.

use super::{require, Violation};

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

/// Writes segments into the space after a frame's header.
pub struct Writer<'a> {
    rest: &'a mut [u8],
}

impl<'a> Writer<'a> {
    /// `space` has a whole number of words.
    #[inline]
    pub fn new(space: &'a mut [u8]) -> Self {
        Self { rest: space }
    }

    /// How many bytes still fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.rest.len()
    }

    /// The space for `len` bytes that a [`Segment::Data`] has announced. They must fit in [`Self::room`].
    #[inline(always)]
    pub fn data(&mut self, len: usize) -> &'a mut [u8] {
        let (taken, rest) = core::mem::take(&mut self.rest).split_at_mut(len);
        self.rest = rest;
        taken
    }

    #[inline(always)]
    fn word(&mut self, word: u64) {
        self.data(WORD).copy_from_slice(&word.to_le_bytes());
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
}

const CUT_OFF: Violation = Violation("a segment is longer than its frame");

/// Reads the segments after a frame's header.
pub struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// Fails unless `content` consists of words.
    #[inline]
    pub fn new(content: &'a [u8]) -> Result<Self, Violation> {
        require(content.len() % WORD == 0, "a frame ends inside a word")?;
        Ok(Self { rest: content })
    }

    #[inline(always)]
    fn word(&mut self) -> Result<u64, Violation> {
        let (word, rest) = self.rest.split_first_chunk().ok_or(CUT_OFF)?;
        self.rest = rest;
        Ok(u64::from_le_bytes(*word))
    }

    /// Removes and returns the next segment, if any. After a [`Segment::Data`], call [`Self::data`].
    #[inline(always)]
    pub fn segment(&mut self) -> Result<Option<Segment>, Violation> {
        if self.rest.is_empty() {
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
                require(value <= self.rest.len(), CUT_OFF.0)?;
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

    /// Removes and returns the `len` bytes of the [`Segment::Data`] that was just read.
    #[inline(always)]
    pub fn data(&mut self, len: usize) -> &'a [u8] {
        let (data, rest) = self.rest.split_at(len);
        self.rest = rest;
        data
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Sending data from where it is kept for replay.
//!
//! A frame is first built with a *gap* in place of each long run of data. The adapter then gathers those
//! runs from the application's chunks. Their packets' [seals](crate::wire::seal) must be in the chunks
//! too, so this remembers the words that they displace, and puts them back before anything reads them.

use super::{deque::Deque, log::Data, Application, Memory, Outgoing};
use crate::wire::seal::{replace, Seals, SEAL};
use core::ops::{DerefMut, Range};

/// The most gaps in a frame.
const GAPS: usize = 4;
/// The most displaced words. That is enough for a channel's window at an MTU of 512.
const DISPLACED: usize = 2048;

/// The buffer of a frame that is being sent, in which chunks of type `C` can stand in for gaps.
pub trait Gather<C>: DerefMut<Target = [u8]> {
    /// Whether a chunk at the offset `at` would be sent without a copy.
    fn has_room(&mut self, at: usize) -> bool;

    /// Sends `chunk[range]` at the offset `at`, or else copies it there. Returns whether it did without
    /// the copy.
    fn attach(&mut self, at: usize, chunk: &C, range: Range<usize>) -> bool;
}

#[derive(Clone, Copy, Default)]
struct Displaced {
    slot: u16,
    offset: u64,
    word: [u8; SEAL],
}

pub(super) struct Gaps<M: Memory> {
    /// Data of at least this length leaves a gap.
    least: usize,
    /// Those of the frame that is being built, each with its offset in the frame.
    open: [(usize, Data); GAPS],
    count: usize,
    /// In the order of the log.
    displaced: Deque<M, Displaced>,
}

/// Fills `out` with the bytes of `stream` from `offset` on.
#[inline(always)]
pub(super) fn copy(app: &mut impl Application, data: Data, mut out: &mut [u8]) {
    let mut offset = data.offset;
    while let Some((chunk, range)) = app.piece(Outgoing(data.slot), offset, out.len()) {
        let (piece, rest) = out.split_at_mut(range.len());
        piece.copy_from_slice(&chunk[range]);
        if rest.is_empty() || piece.is_empty() {
            return;
        }
        (offset, out) = (offset + piece.len() as u64, rest);
    }
}

impl<M: Memory> Gaps<M> {
    pub(super) fn new() -> Option<Self> {
        Some(Self {
            least: usize::MAX,
            open: [(0, Data::default()); GAPS],
            count: 0,
            displaced: Deque::new(DISPLACED, Displaced::default())?,
        })
    }

    /// Forgets the displaced words, whose data is gone.
    pub(super) fn clear(&mut self) {
        self.displaced.clear();
    }

    pub(super) fn allow_from(&mut self, least: usize) {
        (self.least, self.count) = (least, 0);
    }

    /// Leaves a gap for `data` at the frame's offset `at`, if that pays.
    #[inline(always)]
    pub(super) fn leave(&mut self, at: usize, data: Data) -> bool {
        let is_left = data.len >= self.least && self.count < GAPS;
        if is_left {
            self.open[self.count] = (at, data);
            self.count += 1;
        }
        is_left
    }

    #[inline(always)]
    pub(super) fn are_open(&self) -> bool {
        self.count != 0
    }

    /// Returns how many bytes needed no copy.
    pub(super) fn fill<A: Application>(
        &mut self,
        app: &mut A,
        seals: &Seals,
        out: &mut impl Gather<A::Chunk>,
    ) -> usize {
        let mut attached = 0;
        for index in 0..core::mem::take(&mut self.count) {
            let (mut at, mut data) = self.open[index];
            while let Some((chunk, range)) = app.piece(Outgoing(data.slot), data.offset, data.len) {
                let len = range.len();
                let room = DISPLACED - self.displaced.len();
                let pays = len >= self.least / 8 && seals.within(at..at + len).count() <= room;
                if pays && out.has_room(at) {
                    let first = self.displace(chunk, range.clone(), data, at, seals);
                    attached += len * usize::from(out.attach(at, chunk, range));
                    // Closing the frame moves these words to its end.
                    for (index, (at, _)) in (first..).zip(seals.within(at..at + len)) {
                        let displaced = self.displaced.get(index);
                        displaced.and_then(|it| replace(out, at, it.word));
                    }
                } else {
                    out[at..at + len].copy_from_slice(&chunk[range]);
                }
                (at, data.offset, data.len) = (at + len, data.offset + len as u64, data.len - len);
                if data.len == 0 || len == 0 {
                    break;
                }
            }
        }
        attached
    }

    /// Seals `chunk[range]`, which is the start of `data` and goes to the frame's offset `at`. Returns the
    /// index of the first word that this displaces.
    #[inline(always)]
    fn displace(
        &mut self,
        chunk: &mut [u8],
        range: Range<usize>,
        data: Data,
        at: usize,
        seals: &Seals,
    ) -> usize {
        let first = self.displaced.len();
        for (place, seal) in seals.within(at..at + range.len()) {
            self.displaced.push(Displaced {
                slot: data.slot,
                offset: data.offset + (place - at) as u64,
                word: replace(chunk, range.start + (place - at), seal).unwrap_or(seal),
            });
        }
        first
    }

    /// Puts back the words of the stream in `slot` before the offset `end`, if they are the oldest.
    #[inline(always)]
    pub(super) fn restore(&mut self, app: &mut impl Application, slot: u16, end: u64) {
        if self.displaced.len() != 0 {
            self.restore_while(app, |it| it.slot == slot && it.offset < end);
        }
    }

    /// Puts back all words, before a new connection cuts the data into other packets.
    pub(super) fn restore_all(&mut self, app: &mut impl Application) {
        self.restore_while(app, |_| true);
    }

    #[inline(never)]
    fn restore_while(&mut self, app: &mut impl Application, is_due: impl Fn(&Displaced) -> bool) {
        while let Some(&it) = self.displaced.front().filter(|it| is_due(it)) {
            if let Some((chunk, range)) = app.piece(Outgoing(it.slot), it.offset, SEAL) {
                replace(chunk, range.start, it.word);
            }
            self.displaced.pop();
        }
    }
}

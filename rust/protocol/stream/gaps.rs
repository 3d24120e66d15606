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
/// The most displaced words in a [`Run`], and the most runs. That is a channel's window at an MTU of 512.
const RUN: usize = 8;
const RUNS: usize = 256;

/// The buffer of a frame that is being sent, in which chunks of type `C` can stand in for gaps.
pub trait Gather<C>: DerefMut<Target = [u8]> {
    /// Whether a chunk at the offset `at` would be sent without a copy.
    fn has_room(&mut self, at: usize) -> bool;

    /// Sends `chunk[range]` at the offset `at`, or else copies it there. Returns whether the CPU
    /// was spared those bytes.
    fn attach(&mut self, at: usize, chunk: &C, range: Range<usize>) -> bool;
}

/// The first `count` of `words` belong in one chunk, a packet apart, from the stream's `offset` on.
#[derive(Clone, Copy, Default)]
struct Run {
    slot: u16,
    count: u8,
    offset: u64,
    words: [[u8; SEAL]; RUN],
}

impl Run {
    /// Puts the words in `bytes`, the first at the offset `at`.
    #[inline(always)]
    fn put(&self, bytes: &mut [u8], mut at: usize, packet: usize) {
        for &word in self.words.iter().take(self.count.into()) {
            replace(bytes, at, word);
            at = at.wrapping_add(packet);
        }
    }
}

pub(super) struct Gaps<M: Memory> {
    /// Data of at least this length leaves a gap.
    least: usize,
    /// Those of the frame that is being built, each with its offset in the frame.
    open: [(usize, Data); GAPS],
    count: usize,
    /// In the order of the log.
    displaced: Deque<M, Run>,
    /// The MTU with which those were sent.
    packet: usize,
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
            displaced: Deque::new(RUNS, Run::default())?,
            packet: 0,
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
        self.packet = seals.packet();
        for index in 0..core::mem::take(&mut self.count) {
            let (mut at, mut data) = self.open[index];
            while let Some((chunk, range)) = app.piece(Outgoing(data.slot), data.offset, data.len) {
                let len = range.len();
                // How many bytes the free runs can cover.
                let room =
                    (RUNS - self.displaced.len()).saturating_mul(RUN.saturating_mul(self.packet));
                if (self.least / 8..room).contains(&len) && out.has_room(at) {
                    let first = self.displaced.len();
                    self.displace(&mut chunk[range.clone()], data, at, seals);
                    attached += len * usize::from(out.attach(at, chunk, range));
                    // Closing the frame moves the words from here to its end.
                    for run in (first..RUNS).map_while(|index| self.displaced.get(index)) {
                        run.put(out, at + (run.offset - data.offset) as usize, self.packet);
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

    /// Seals `piece`, which is the start of `data` and goes to the frame's offset `at`.
    #[inline(always)]
    fn displace(&mut self, piece: &mut [u8], data: Data, at: usize, seals: &Seals) {
        let mut place = seals.first_from(at) - at;
        loop {
            let (offset, mut count, mut words) = (data.offset + place as u64, 0, [[0; SEAL]; RUN]);
            for word in &mut words {
                let seal = seals.inner(at.wrapping_add(place));
                let Some(displaced) = replace(piece, place, seal) else {
                    break;
                };
                (*word, count, place) = (displaced, count + 1, place.wrapping_add(self.packet));
            }
            if count == 0 {
                return;
            }
            self.displaced.push(Run {
                slot: data.slot,
                count,
                offset,
                words,
            });
        }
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
    fn restore_while(&mut self, app: &mut impl Application, is_due: impl Fn(&Run) -> bool) {
        while let Some(it) = self.displaced.front().filter(|it| is_due(it)) {
            if let Some((chunk, range)) = app.piece(Outgoing(it.slot), it.offset, SEAL) {
                it.put(chunk, range.start, self.packet);
            }
            self.displaced.pop();
        }
    }
}

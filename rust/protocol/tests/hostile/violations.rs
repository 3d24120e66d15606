// SPDX-License-Identifier: GPL-2.0

//! A channel names what is wrong with a frame's segments.

use crate::common::{hello, sender::Sender, Heap};
use tandem_protocol::{
    channel::{Channel, MAX_STREAMS},
    wire::{
        frame::Writer,
        hello::{Hello, Mode},
        segment::{self, End, Segment},
    },
};

const PACKET: usize = 4096;

#[derive(Clone, Copy)]
enum Piece {
    Segment(Segment),
    /// A word of data, or of a segment that [`Segment`] cannot express.
    Word(u64),
    Zeros(usize),
}
use Piece::{Word, Zeros};

const fn open(slot: u16, number: u64) -> Piece {
    let label = [1, 0, 0];
    Piece::Segment(Segment::Open {
        slot,
        number,
        label,
    })
}

const fn data(len: usize) -> Piece {
    Piece::Segment(Segment::Data { slot: 0, len })
}

const fn end(end: End) -> Piece {
    Piece::Segment(Segment::End { slot: 0, end })
}

/// What a new channel says to a frame with these pieces.
fn violation(sequence: u64, pieces: &[Piece]) -> &'static str {
    let hello = Hello {
        frame_size: PACKET as u32,
        ..hello(Mode::Channel)
    };
    let (mut sender, mut channel) = (
        Sender::new(&hello, &hello),
        Channel::<Heap>::new(2304, 0).unwrap(),
    );
    channel.streams.connect(PACKET, None);
    assert!(sender.send(&mut channel));

    let mut buffer = [0; PACKET];
    let mut frame = Writer::new(&mut buffer).unwrap();
    frame.header.sequence = sequence.into();
    let mut out = segment::Writer::new(frame.space());
    for piece in pieces {
        match *piece {
            Piece::Segment(segment) => out.segment(segment),
            Word(word) => out.data(8).copy_from_slice(&word.to_le_bytes()),
            Zeros(len) => out.data(len).fill(0),
        }
    }
    let unused = out.room();
    frame.leave(unused);
    let (_, len) = frame.finish();
    let result = sender.link.receive(&buffer[..len], &mut channel);
    result.map_or_else(|violation| violation.0, |_| "none")
}

#[test]
fn a_channel_names_each_violation_in_a_segment() {
    const OPEN: Piece = open(0, 1);
    let cases: &[(&[Piece], &str)] = &[
        (&[OPEN, data(16), Word(8), Word(0), end(End::Clean)], "none"),
        (&[Word(9 << 32)], "unknown kind"),
        (&[Word(1 << 32)], "longer than its frame"),
        (&[OPEN, Zeros(4)], "frame ends inside a word"),
        (&[OPEN, Word((3 << 32) | 3)], "unknown way"),
        (&[open(MAX_STREAMS, 1)], "does not exist"),
        (&[OPEN, open(0, 2)], "slot is taken"),
        (&[OPEN, open(1, 2)], "overlap"),
        (&[OPEN, end(End::Clean), OPEN], "used again"),
        (&[data(8), Word(8)], "no open stream"),
        (&[end(End::Abort)], "no open stream"),
        (&[OPEN, data(0)], "data is empty"),
        (&[OPEN, data(4), Word(0)], "ends inside a word"),
        (&[OPEN, data(16), Word(8)], "longer than its frame"),
        (
            &[OPEN, data(2272), Zeros(2272)],
            "beyond the advertised limit",
        ),
        (&[OPEN, data(8), Word(0)], "empty or too long"),
        (&[OPEN, data(8), Word(2049)], "empty or too long"),
        (
            &[OPEN, data(8), Word(8), end(End::Clean)],
            "inside a message",
        ),
        (
            &[OPEN, data(8), Word(8), end(End::Continued)],
            "inside a message",
        ),
    ];
    for (pieces, expected) in cases {
        let found = violation(0, pieces);
        assert!(found.contains(expected), "{expected}: {found}");
    }
    assert!(violation(1, &[OPEN]).contains("sequence number"));
}

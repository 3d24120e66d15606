// SPDX-License-Identifier: GPL-2.0

//! Segments come out as they went in, wherever the seals fall, and junk is refused.

use crate::{
    common::{Dice, Seed},
    pair::MTUS,
};
use tandem_protocol::{
    check::pattern,
    wire::{
        frame::HEADER,
        seal::{Seals, SEAL},
        segment::{End, Reader, Segment, Writer, LONGEST, WORD},
        Violation,
    },
};

const OLD: u8 = 0xa5;
const CONTROLS: [Segment; 7] = [
    Segment::Open {
        slot: u16::MAX,
        number: u64::MAX,
        label: [1, 2, 3],
    },
    Segment::End {
        slot: 1,
        end: End::Clean,
    },
    Segment::End {
        slot: 2,
        end: End::Abort,
    },
    Segment::End {
        slot: 3,
        end: End::Continued,
    },
    Segment::Window {
        slot: 4,
        number: 5,
        limit: 6,
    },
    Segment::Stop {
        slot: 7,
        number: 8,
        used: 9,
    },
    Segment::Goodbye,
];

fn data(len: usize) -> Segment {
    Segment::Data { slot: 10, len }
}

/// Writes, seals, opens and reads a frame. Data goes in two pieces, which can split a word. Returns the
/// room that was left.
fn round_trip(segments: &[Segment], space: usize, mtu: usize, dice: &mut Seed) -> usize {
    let mut buffer = vec![OLD; HEADER + space + SEAL];
    let mut out = Writer::new(&mut buffer[HEADER..][..space], mtu);
    for (index, &segment) in (0..).zip(segments) {
        out.segment(segment);
        if let Segment::Data { len, .. } = segment {
            let mut bytes = vec![0; len];
            pattern::fill(index, 0, &mut bytes);
            let (first, second) = bytes.split_at(dice.between(0, len));
            out.data(first);
            out.data(second);
        }
    }
    let (room, len) = (out.room(), HEADER + space - out.finish());
    let len = Seals::for_each_packet(mtu).close(&mut buffer, len).unwrap();
    let frame = Seals::for_each_packet(mtu).open(&buffer[..len]).unwrap();
    assert!(!frame[HEADER..].chunks(WORD).any(|it| it == [OLD; WORD]));

    let mut reader = Reader::new(&frame[HEADER..], mtu).unwrap();
    for (index, &segment) in (0..).zip(segments) {
        assert_eq!(reader.segment(), Ok(Some(segment)));
        if let Segment::Data { len, .. } = segment {
            let mut bytes = vec![0; len];
            let (first, second) = bytes.split_at_mut(dice.between(0, len));
            reader.data(first);
            reader.data(second);
            pattern::verify(index, 0, &bytes).unwrap();
        }
    }
    assert_eq!(reader.segment(), Ok(None));
    room
}

#[test]
fn each_segment_is_read_back_at_every_place_in_a_packet() {
    let dice = &mut Seed(0);
    for mtu in MTUS {
        for before in (WORD..2 * mtu + LONGEST).step_by(WORD) {
            for segment in CONTROLS.into_iter().chain([data(WORD), data(mtu)]) {
                round_trip(&[data(before), segment], 4 * mtu, mtu, dice);
            }
        }
    }
}

#[test]
fn a_frame_of_any_size_can_be_filled_to_its_last_word() {
    let dice = &mut Seed(0);
    for mtu in MTUS {
        for space in (2 * WORD..3 * mtu).step_by(WORD) {
            let room = round_trip(&[], space, mtu, dice);
            assert_eq!(room, space - (HEADER + space) / mtu * SEAL);
            assert_eq!(round_trip(&[data(room - WORD)], space, mtu, dice), 0);
        }
    }
}

fn read_all(content: &[u8], mtu: usize) -> Result<(), Violation> {
    let mut reader = Reader::new(content, mtu)?;
    while let Some(segment) = reader.segment()? {
        if let Segment::Data { len, .. } = segment {
            assert!(len < content.len());
            reader.data(&mut vec![0; len]);
        }
    }
    Ok(())
}

#[test]
fn junk_is_read_or_refused_for_every_reason() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..20_000 {
        let dice = &mut Seed(seed);
        let (mtu, words) = (dice.pick(&[256, 512]), dice.roll(140));
        // Most words are nearly a segment's first, so that the reader gets far.
        let word = |_| {
            let value = [0, 1, dice.roll(9), 8 * dice.roll(words + 1), 0xffff_fff8];
            let value = value[dice.pick(&[0, 1, 2, 3, 3, 3, 3, 4])] as u64;
            let kind = dice.pick(&[1, 1, 2, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 6, 6, 7]);
            (value | (kind << 32)).to_le_bytes()
        };
        let mut content: Vec<u8> = (0..words).flat_map(word).collect();
        content.truncate(content.len().saturating_sub(dice.pick(&[0, 0, 0, 0, 3])));
        outcomes.insert(read_all(&content, mtu).map_err(|it| it.0));
    }
    assert_eq!(outcomes.len(), 6, "{outcomes:?}");
}

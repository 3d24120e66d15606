// SPDX-License-Identifier: GPL-2.0

//! Segments come out as they went in, and junk is refused.

use crate::common::{Dice, Seed};
use tandem_protocol::{
    check::pattern,
    wire::{
        segment::{End, Reader, Segment, Writer, LONGEST, WORD},
        Violation,
    },
};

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

#[test]
fn each_segment_is_read_back_after_data() {
    for segment in CONTROLS {
        let mut buffer = [0xa5; 3 * WORD + LONGEST];
        let mut out = Writer::new(&mut buffer);
        out.segment(data(2 * WORD));
        pattern::fill(1, 0, out.data(2 * WORD));
        out.segment(segment);
        let unused = out.room();

        let mut reader = Reader::new(&buffer[..buffer.len() - unused]).unwrap();
        assert_eq!(reader.segment(), Ok(Some(data(2 * WORD))));
        pattern::verify(1, 0, reader.data(2 * WORD)).unwrap();
        assert_eq!(reader.segment(), Ok(Some(segment)));
        assert_eq!(reader.segment(), Ok(None));
    }
}

fn read_all(content: &[u8]) -> Result<(), Violation> {
    let mut reader = Reader::new(content)?;
    while let Some(segment) = reader.segment()? {
        if let Segment::Data { len, .. } = segment {
            assert!(len < content.len());
            assert_eq!(reader.data(len).len(), len);
        }
    }
    Ok(())
}

#[test]
fn junk_is_read_or_refused_for_every_reason() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..20_000 {
        let dice = &mut Seed(seed);
        let words = dice.roll(140);
        // Most words are nearly a segment's first, so that the reader gets far.
        let word = |_| {
            let value = [0, 1, dice.roll(9), 8 * dice.roll(words + 1), 0xffff_fff8];
            let value = value[dice.pick(&[0, 1, 2, 3, 3, 3, 3, 4])] as u64;
            let kind = dice.pick(&[1, 1, 2, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 6, 6, 7]);
            (value | (kind << 32)).to_le_bytes()
        };
        let mut content: Vec<u8> = (0..words).flat_map(word).collect();
        content.truncate(content.len().saturating_sub(dice.pick(&[0, 0, 0, 0, 3])));
        outcomes.insert(read_all(&content).map_err(|it| it.0));
    }
    assert_eq!(outcomes.len(), 6, "{outcomes:?}");
}

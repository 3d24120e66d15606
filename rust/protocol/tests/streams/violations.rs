// SPDX-License-Identifier: GPL-2.0

//! A peer that breaks the rules is refused before the application holds too much.

use crate::{node::Node, CONFIG};
use tandem_protocol::{
    flow::{Payload, Traffic},
    stream::{Config, End},
    wire::{
        frame::{self, Header},
        segment::{self, Segment},
    },
};

/// Why a new node refuses a frame with `header` and `segments`.
fn violation(mut header: Header, segments: &[Segment]) -> &'static str {
    let config = Config {
        streams: 4,
        window: 64,
        room: 152,
        ..CONFIG
    };
    let mut node: Node = Node::new(0, config);
    node.streams.connect(1024, None);
    node.acknowledge(&mut Header::default());

    let mut buffer = [0; 1024];
    let mut frame = frame::Writer::new(&mut buffer).unwrap();
    let mut out = segment::Writer::new(frame.space());
    for &segment in segments {
        out.segment(segment);
        if let Segment::Data { len, .. } = segment {
            out.data(len).fill(0);
        }
    }
    let unused = out.room();
    frame.leave(unused);
    std::mem::swap(&mut frame.header, &mut header);
    let (_, len) = frame.finish();
    let (header, records) = frame::parse(&buffer[..len]).unwrap();
    let result = node.receive(&header, records, &mut Traffic::default());
    result.unwrap_err().0
}

fn open(slot: u16, number: u64) -> Segment {
    let label = [0; 3];
    Segment::Open {
        slot,
        number,
        label,
    }
}

#[test]
fn a_segment_out_of_place_is_named() {
    let data = |slot, len| Segment::Data { slot, len };
    let end = |slot| Segment::End {
        slot,
        end: End::Clean,
    };
    let cases: [(&[Segment], &str); 10] = [
        (&[data(0, 8)], "no open stream"),
        (&[end(4)], "no open stream"),
        (&[open(0, 1), end(0), data(0, 8)], "no open stream"),
        (&[open(4, 1)], "does not exist"),
        (&[open(0, 1), open(0, 2)], "is taken"),
        (&[open(0, 0)], "used again"),
        (&[open(0, 1), end(0), open(0, 1)], "used again"),
        (&[open(0, 1), data(0, 64), data(0, 8)], "a stream's window"),
        (&[open(0, 1), open(1, 2), data(0, 64), data(1, 16)], "limit"),
        (&[open(0, 1), open(1, 2), open(2, 3), open(3, 4)], "limit"),
    ];
    for (segments, expected) in cases {
        let found = violation(Header::default(), segments);
        assert!(found.contains(expected), "{segments:?}: {found}");
    }
}

#[test]
fn a_wrong_header_is_named() {
    let mut headers = [Header::default(); 3];
    headers[0].sequence = 1.into();
    headers[1].acknowledged = 1.into();
    headers[2].limit = u32::MAX.into();
    let expected = ["sequence number", "before it was sent", "went down"];
    for (header, expected) in headers.into_iter().zip(expected) {
        let found = violation(header, &[open(0, 1)]);
        assert!(found.contains(expected), "{found}");
    }
}

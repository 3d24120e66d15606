// SPDX-License-Identifier: GPL-2.0

//! A peer that breaks the sockets' rules loses only the connection concerned.

use crate::{
    common::pair::Peer,
    node::{Node, Pair},
};
use tandem_protocol::{
    flow::{Payload, Traffic},
    socket::{Error, Kind, State},
    wire::{
        frame::{self, Header},
        segment::{End, Label, Segment, Writer, WORD},
        MAX_MESSAGE,
    },
};

/// Gives `node` a frame with `segments`. Each piece of data is the one `word`.
fn forge(node: &mut Node, segments: &[Segment], word: u64) {
    let (mut buffer, mut theirs) = ([0; 512], Header::default());
    let mut frame = frame::Writer::new(&mut buffer).unwrap();
    let mut out = Writer::new(frame.space());
    for &segment in segments {
        out.segment(segment);
        if let Segment::Data { .. } = segment {
            out.data(8).copy_from_slice(&word.to_le_bytes());
        }
    }
    let unused = out.room();
    frame.leave(unused);
    node.acknowledge(&mut theirs);
    (frame.header.sequence, frame.header.limit) = (theirs.acknowledged, (3 << 29).into());
    frame.header.acknowledged = node.streams().acknowledged().into();
    let (_, len) = frame.finish();
    let (header, records) = frame::parse(&buffer[..len]).unwrap();
    node.receive(&header, records, &mut Traffic::default())
        .unwrap();
    node.after_frame();
}

// A node's first stream has slot 0 and number 1.
const DATA: Segment = Segment::Data { slot: 0, len: WORD };
const END: Segment = Segment::End {
    slot: 0,
    end: End::Clean,
};

fn open(label: Label) -> Segment {
    Segment::Open {
        slot: 0,
        number: 1,
        label,
    }
}

#[test]
fn only_a_well_formed_request_that_waits_for_its_answer_is_passed_on() {
    let request = open([1 | (80 << 32), 0, 0]);
    let cases: [(&[Segment], usize); 6] = [
        (&[request], 1),
        (&[request, DATA], 0),
        (&[request, END], 0),
        (&[open([0x201, 0, 0])], 0),
        (&[open([2, 0, 1])], 0),
        (&[open([3, 0, 0])], 0),
    ];
    for (segments, count) in cases {
        let [_, mut node] = Pair::new().nodes;
        forge(&mut node, segments, 0);
        assert_eq!(node.arrivals.len(), count, "{segments:?}");
    }
}

#[test]
fn an_answer_counts_only_with_its_requests_slot_and_number() {
    for (slot, number, counts) in [
        (0, 1, true),
        (0, 2, false),
        (1, 1, false),
        (1 << 16, 1, false),
    ] {
        let mut pair = Pair::new();
        let [client, _] = pair.ask(Kind::Stream);
        forge(&mut pair.nodes[0], &[open([2, slot, number])], 0);
        assert_eq!(pair.get(&client).was_answered(), counts);
    }
}

#[test]
fn early_data_an_overlong_record_or_an_end_inside_a_record_is_a_reset() {
    let cases: [(bool, &[Segment], usize); 4] = [
        (false, &[DATA], 0),
        (false, &[END], 0),
        (true, &[DATA], MAX_MESSAGE + 1),
        (true, &[DATA, END], 1),
    ];
    for (is_answered, segments, len) in cases {
        let mut pair = Pair::new();
        let [[_, server], [_, other]] = [(); 2].map(|()| pair.ask(Kind::SeqPacket));
        if is_answered {
            pair.at(&server).answer(server.id);
        }
        forge(&mut pair.nodes[1], segments, len as u64);
        pair.attach(&server, true);
        assert_eq!(pair.status(&server), (State::Closed, Some(Error::Reset)));
        assert!(pair.get(&server).peek().is_none() && pair.at(&other).answer(other.id));
    }
}

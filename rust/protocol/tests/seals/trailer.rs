// SPDX-License-Identifier: GPL-2.0

//! A trailer detects a frame that is out of order, or whose length or last packet is wrong.

use tandem_protocol::wire::seal::{Seals, SEAL};

const PACKET: usize = 16;
const FRAME: usize = 4 * PACKET - SEAL;

fn sealed_frames() -> [Vec<u8>; 3] {
    let mut seals = Seals::default();
    [1, 2, 3].map(|content| {
        let mut buffer = vec![content; FRAME + SEAL];
        assert_eq!(seals.close(&mut buffer, FRAME), Some(buffer.len()));
        buffer
    })
}

#[test]
fn frames_in_order_come_out_as_they_went_in() {
    let mut seals = Seals::default();
    for (content, sealed) in (1..).zip(sealed_frames()) {
        assert_eq!(seals.open(&sealed), Some(&[content; FRAME][..]));
    }
}

#[test]
fn a_damaged_frame_is_refused() {
    let [first, second, third] = sealed_frames();
    let cases = [
        ("empty", Vec::new()),
        ("repeated", first.clone()),
        ("skipped", third),
        (
            "a packet twice",
            [&second[..2 * PACKET], &second[PACKET..]].concat(),
        ),
        (
            "the end of another frame",
            [&second[..PACKET], &first[PACKET..]].concat(),
        ),
    ];
    for (case, sealed) in cases {
        let mut seals = Seals::default();
        assert!(seals.open(&first).is_some());
        assert_eq!(seals.open(&sealed), None, "{case}");
    }
}

#[test]
fn a_seal_needs_room() {
    assert_eq!(Seals::default().close(&mut [0; 31], 24), None);
}

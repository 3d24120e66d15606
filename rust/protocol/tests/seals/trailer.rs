// SPDX-License-Identifier: GPL-2.0

//! A trailer detects a frame that is out of order, or whose length or last packet is wrong.

use tandem_protocol::{
    check::pattern,
    wire::seal::{Seals, SEAL},
};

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
    for (content, mut sealed) in (1..).zip(sealed_frames()) {
        assert_eq!(seals.open(&mut sealed), Some(FRAME));
        assert_eq!(sealed[..FRAME], [content; FRAME]);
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
    for (case, mut sealed) in cases {
        let mut seals = Seals::default();
        assert!(seals.open(&mut first.clone()).is_some());
        assert_eq!(seals.open(&mut sealed), None, "{case}");
    }
}

#[test]
fn a_seal_needs_room() {
    assert_eq!(Seals::default().close(&mut [0; 31], 24), None);
}

#[test]
fn a_frame_of_any_length_fits_its_room_and_gets_its_displaced_words_back() {
    for mtu in [256, 1024] {
        let (mut ours, mut theirs) = (Seals::for_each_packet(mtu), Seals::for_each_packet(mtu));
        // At the smallest MTU, the displaced words of the longest frames fill several packets.
        for size in (32..=32 << 10).step_by(SEAL) {
            let (len, mut buffer) = (ours.room(size), vec![0; size]);
            pattern::fill(size as u64, 0, &mut buffer);
            let sent = ours.close(&mut buffer, len).unwrap();
            assert!(sent + SEAL >= size, "{size}");
            assert_eq!(theirs.open(&mut buffer[..sent]), Some(len));
            pattern::verify(size as u64, 0, &buffer[..len]).unwrap();
        }
    }
}

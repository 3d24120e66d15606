// SPDX-License-Identifier: GPL-2.0

//! A check has only the trailer. It finds what that lets through, because it verifies every byte.

use crate::{
    common::{hello, sender::Sender},
    packets::{open, send, Packets},
};
use tandem_protocol::{
    check::{Check, Verdict},
    flow::Link,
    wire::{
        frame::{self, HEADER, RECORD_HEADER},
        hello::{Hello, Mode},
        seal::{Seals, SEAL},
        Side,
    },
};

const MTU: usize = 256;

/// How many messages end within the first `len` bytes of a genuine frame.
fn messages_within(sealed: &[u8], len: usize) -> u64 {
    let (_, mut records) = frame::parse(&sealed[..sealed.len() - SEAL]).unwrap();
    let (mut start, mut count) = (HEADER, 0);
    while let Some(record) = records.take().unwrap() {
        count += u64::from(record.last && start + RECORD_HEADER + record.bytes.len() <= len);
        start += RECORD_HEADER + frame::padded(record.bytes.len());
    }
    count
}

/// Gives a secondary `send` in place of the frame `next`. Returns whether a forgery passed the seal.
fn try_send(hello: &Hello, frames: &[Vec<u8>], next: usize, send: &[u8]) -> bool {
    let (mut seals, mut link) = (Seals::default(), Link::new(hello, hello));
    let earlier: Vec<_> = frames[..next]
        .iter()
        .map(|it| open(&mut seals, it))
        .collect();
    let Some(forged) = open(&mut seals, send).filter(|_| send != frames[next]) else {
        return false;
    };
    let mut check = Check::new(Side::Secondary, hello);
    for frame in earlier {
        link.receive(&frame.unwrap(), &mut check).unwrap();
    }
    let before = link.traffic.rx_messages;
    let result = link.receive(&forged, &mut check);
    assert!(result.is_err() || matches!(check.verdict(), Some(Verdict::Corrupt(..))));
    assert_ne!(check.verdict(), Some(Verdict::Pass));
    let right = send.iter().zip(&frames[next]).take_while(|(a, b)| a == b);
    let counted = link.traffic.rx_messages - before;
    assert!(counted <= messages_within(&frames[next], right.count()));
    true
}

#[test]
fn a_check_neither_passes_nor_counts_a_wrong_byte() {
    let mut forged = 0;
    for size in [1, 8, 24, 100, 224, 248, 504, 728, 2000] {
        for frame_size in [504, 512, 760, 1000] {
            let hello = Hello {
                size,
                count: (3 * frame_size / (size + 15)).max(1).into(),
                frame_size,
                window: 64,
                ..hello(Mode::Stream)
            };
            let (mut sender, mut seals) = (Sender::new(&hello, &hello), Seals::default());
            let mut primary = Check::new(Side::Primary, &hello);
            let frames = std::iter::from_fn(|| send(&mut sender, &mut seals, &mut primary));
            let frames: Vec<_> = frames.collect();
            Packets::of(&frames, MTU).each_send(4, |send| {
                let tries = (0..frames.len()).filter(|&it| try_send(&hello, &frames, it, send));
                forged += tries.count();
            });
        }
    }
    println!("{forged} forgeries passed the trailer");
    assert!(forged > 1000);
}

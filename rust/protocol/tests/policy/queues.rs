// SPDX-License-Identifier: GPL-2.0

//! The queues that `depth` gives both ends, and the memory that they may take.

use crate::common::hello;
use tandem_protocol::{
    channel::BUFFER,
    policy::{
        admission::MAX_CHECKS,
        queues::{Adapter, Queues, Shortfall, MAX_EXTRA_BYTES},
    },
    wire::{
        hello::{Hello, Mode},
        layout::Layout,
    },
};

const LARGE: Adapter = Adapter {
    receives: 32768,
    sends: 32768,
    requests_per_read: 1,
};
const SMALL: Adapter = Adapter {
    receives: 32,
    sends: 32,
    ..LARGE
};
const SIZES: [u32; 6] = [0, 64, 40_000, 128 << 10, (512 << 10) + 1, 1 << 20];

fn hello_of(queues: &Queues, mode: Mode, size: u32) -> Hello {
    Hello {
        count: 0,
        size,
        depth: queues.depth,
        window: queues.window as u16,
        ..hello(mode)
    }
}

/// Both ends' queues, and the primary's shortfall. The secondary has the default `depth`.
fn connect(
    (mode, size, depth): (Mode, u32, usize),
    adapters: [Adapter; 2],
    spent: usize,
) -> (Queues, Queues, Option<Shortfall>) {
    let primary = Queues::of_primary(mode, size, depth, true, adapters[0]);
    let secondary = Queues::of_secondary(&hello_of(&primary, mode, size), 64, spent, adapters[1]);
    let reads = primary.reads.min(secondary.reads).into();
    let shortfall = primary.shortfall(depth, &hello_of(&secondary, mode, size), reads);
    (primary, secondary, shortfall)
}

#[test]
fn every_depth_gets_that_many_sends_and_room_for_them() {
    for depth in 1..=1024 {
        for size in SIZES {
            for mode in [Mode::Stream, Mode::Write, Mode::Read] {
                let (primary, secondary, shortfall) = connect((mode, size, depth), [LARGE; 2], 0);
                assert_eq!((primary.sends, secondary.depth.into()), (depth, depth));
                // The CM has one byte for the number of READs.
                let reads = (mode == Mode::Read && depth > 255).then_some(Shortfall::Reads(255));
                assert_eq!(shortfall, reads, "{mode:?} of {size} at {depth}");
                assert!(mode != Mode::Stream || secondary.window >= depth);
            }
        }
    }
}

#[test]
fn a_ping_needs_room_for_one_message_each_way() {
    for (size, sends, window) in [(64, 64, 18), (1000, 20, 18), (1 << 20, 33, 33)] {
        let (primary, secondary, shortfall) = connect((Mode::Ping, size, 1024), [LARGE; 2], 0);
        for end in [primary, secondary] {
            assert_eq!((end.sends, end.window, shortfall), (sends, window, None));
        }
    }
}

#[test]
fn a_channel_can_have_its_depth_or_its_whole_buffer_in_flight_each_way() {
    for depth in 1..=1024 {
        let (primary, secondary, shortfall) = connect((Mode::Channel, 0, depth), [LARGE; 2], 0);
        // With the smallest MTU, seals and headers take about a thirtieth of a frame.
        let frames = depth.min(BUFFER.div_ceil(primary.frame_size * 29 / 30) + 2);
        for end in [primary, secondary] {
            assert!(end.sends >= frames && end.window >= frames, "{depth}");
        }
        assert_eq!((primary.sends, shortfall), (frames, None));
    }
}

#[test]
fn the_sockets_ignore_depth() {
    let [shallow, deep] = [1, 1024].map(|depth| connect((Mode::Sockets, 0, depth), [LARGE; 2], 0));
    assert_eq!(shallow, deep);
    assert_eq!((deep.0.sends, deep.1.extra_bytes, deep.2), (20, 0, None));
}

#[test]
fn what_lowers_the_depth_is_named() {
    let lowered = |mode, adapters, spent| connect((mode, 64, 200), adapters, spent).2.unwrap();
    assert_eq!(
        lowered(Mode::Write, [SMALL, LARGE], 0),
        Shortfall::Adapter(32)
    );
    assert_eq!(
        lowered(Mode::Stream, [LARGE, SMALL], 0),
        Shortfall::Peer(30)
    );
    assert_eq!(
        lowered(Mode::Write, [LARGE; 2], MAX_EXTRA_BYTES),
        Shortfall::Peer(64)
    );
    assert_eq!(
        lowered(Mode::Stream, [LARGE; 2], MAX_EXTRA_BYTES).to_string(),
        "lowered to 18: the secondary has room for no more"
    );
}

#[test]
fn an_end_that_does_not_know_the_field_gets_one_region_or_the_usual_window() {
    for (mode, room) in [(Mode::Stream, 18), (Mode::Write, 8)] {
        let primary = Queues::of_primary(mode, 1 << 20, 64, true, LARGE);
        let old = Hello {
            depth: 0,
            window: 18,
            ..hello_of(&primary, mode, 1 << 20)
        };
        assert_eq!(primary.shortfall(64, &old, 16), Some(Shortfall::Peer(room)));
        let secondary = Queues::of_secondary(&old, 64, 0, LARGE);
        assert_eq!(
            (secondary.depth, secondary.window, secondary.extra_bytes),
            (0, 18, 0)
        );
    }
}

#[test]
fn a_manual_secondary_makes_room_for_its_own_depth() {
    let secondary = Queues::of_manual_secondary(100, LARGE);
    for (mode, shortfall) in [
        (Mode::Stream, Shortfall::Peer(100)),
        (Mode::Write, Shortfall::Peer(128)),
        (Mode::Read, Shortfall::Reads(16)),
    ] {
        let primary = Queues::of_primary(mode, 64, 500, false, LARGE);
        assert_eq!(primary.reads, secondary.reads);
        let theirs = hello_of(&secondary, mode, 64);
        assert_eq!(primary.shortfall(500, &theirs, 16), Some(shortfall));
    }
}

#[test]
fn greedy_primaries_cannot_take_more_than_the_limit() {
    for &mode in Mode::ALL {
        for size in SIZES {
            let request = Hello {
                count: 0,
                size,
                depth: u16::MAX,
                window: u16::MAX,
                ..hello(mode)
            };
            let (mut spent, mut bytes) = (0, 0);
            for _ in 0..MAX_CHECKS {
                let queues = Queues::of_secondary(&request, 64, spent, LARGE);
                assert!(queues.depth <= 1024 && queues.sends <= 64);
                spent += queues.extra_bytes;
                bytes += queues.window.saturating_sub(18) * queues.frame_size;
                if matches!(mode, Mode::Read | Mode::Write) {
                    let layout = Layout::new(size);
                    bytes += (layout.regions(0, queues.depth) - 1) * layout.region_size();
                }
            }
            assert!(bytes <= spent && spent <= MAX_EXTRA_BYTES, "{mode:?}");
        }
    }
}

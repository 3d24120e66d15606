// SPDX-License-Identifier: GPL-2.0

//! Exact sequences at the start and the end of a stream, and of the channel.

use crate::{
    pair::{Pair, Path},
    sockets::Sockets,
    CONFIG,
};
use tandem_protocol::{
    flow::{Demand, Payload},
    stream::{Config, End, Goodbye},
};

const ONE_SLOT: Config = Config {
    streams: 1,
    window: 64,
    ..CONFIG
};

#[test]
fn a_conversation_takes_one_frame_in_each_direction() {
    let mut pair = Pair::new(CONFIG);
    let request = pair.nodes[0].send(800);
    pair.settle();
    assert_eq!(pair.frames, [1, 0]);

    let server = &mut pair.nodes[1];
    assert!(server.read(request, usize::MAX) == 800 && server.close(request));
    let answer = server.open(Some(request));
    server.write(answer, 80);
    server.end(answer, End::Clean);
    pair.settle();
    assert_eq!(pair.frames, [1, 1]);

    let client = &mut pair.nodes[0];
    assert!(client.read(answer, usize::MAX) == 80 && client.close(answer));
    assert!(client.sockets.sending[request].is_finished);
}

#[test]
fn only_the_first_end_counts() {
    let mut pair = Pair::new(CONFIG);
    let id = pair.nodes[0].open(None);
    pair.nodes[0].end(id, End::Abort);
    pair.nodes[0].end(id, End::Clean);
    pair.settle();
    assert_eq!(pair.nodes[1].sockets.receiving[id].end, Some(End::Abort));
}

#[test]
fn a_stop_aborts_a_stream_that_has_more_to_send() {
    let mut pair = Pair::new(ONE_SLOT);
    let id = pair.nodes[0].send(1000);
    pair.settle();
    pair.nodes[1].read(id, 16);
    pair.nodes[1].stop(id);
    pair.finish();
    let receiver = &pair.nodes[1].sockets.receiving[id];
    assert_eq!((receiver.received, receiver.end), (64, Some(End::Abort)));
    assert_eq!(pair.nodes[0].sockets.sending[id].stopped, Some(16));
    assert_eq!(pair.nodes[0].streams.free(), 1);
}

#[test]
fn an_abort_sends_what_the_window_allows_and_keeps_only_a_whole_streams_clean_end() {
    for is_started in [false, true] {
        for (len, is_ended, end) in [
            (0, false, End::Abort),
            (64, false, End::Abort),
            (64, true, End::Clean),
            (72, true, End::Abort),
            (1000, false, End::Abort),
        ] {
            let mut pair = Pair::new(ONE_SLOT);
            let id = pair.nodes[0].open(None);
            pair.nodes[0].write(id, len);
            if is_ended {
                pair.nodes[0].end(id, End::Clean);
            }
            if is_started {
                pair.settle();
            }
            let node = &mut pair.nodes[0];
            node.streams.abort(node.sockets.sending[id].stream);
            pair.finish();
            assert_eq!(pair.nodes[1].read(id, usize::MAX), len.min(64));
            assert_eq!(pair.nodes[1].sockets.receiving[id].end, Some(end));
            assert_eq!(pair.nodes[0].streams.free(), 1);
            assert_eq!(pair.nodes[0].demand(), Demand::Idle);
        }
    }
}

#[test]
fn data_that_finds_no_memory_comes_again_on_the_next_connection() {
    // The failure falls on the first, a middle and the last piece of a frame.
    for pieces in 0..12 {
        let mut pair = Pair::new(CONFIG);
        pair.nodes[1].sockets.shortage_in = Some(pieces);
        let ids = [(); 4].map(|()| pair.nodes[0].send(3000));
        pair.settle();
        assert_eq!(pair.shortages, 1);
        let node = &mut pair.nodes[1];
        for id in ids {
            assert!(node.read(id, usize::MAX) == 3000 && node.close(id));
        }
    }
}

/// Checks that the second stream has exactly its first window, and is not stopped.
fn assert_second_is_untouched(pair: &mut Pair) {
    pair.finish();
    let sender = &pair.nodes[0].sockets.sending[1];
    assert_eq!((sender.sent, sender.stopped), (64, None));
    assert_eq!(pair.nodes[1].sockets.receiving[1].end, None);
}

/// The reader acts on the first stream: it makes a window or a stop due.
fn act(pair: &mut Pair, stops: bool) {
    match stops {
        true => pair.nodes[1].stop(0),
        false => assert_eq!(pair.nodes[1].read(0, 64), 64),
    }
}

#[test]
fn a_window_or_stop_for_an_ended_stream_spares_the_next_in_its_slot() {
    for (stops, is_late) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut pair = Pair::new(ONE_SLOT);
        pair.nodes[0].open(None);
        pair.nodes[0].write(0, 64);
        pair.settle();
        pair.nodes[0].end(0, End::Clean);
        if !is_late {
            act(&mut pair, stops);
        }
        pair.flush(0);
        pair.finish();
        pair.nodes[0].send(1000);
        pair.settle();
        if is_late {
            act(&mut pair, stops);
        }
        assert_second_is_untouched(&mut pair);
    }
}

#[test]
fn a_window_or_stop_that_is_resent_spares_the_next_stream_in_its_slot() {
    for stops in [false, true] {
        let mut pair = Pair::new(ONE_SLOT);
        pair.nodes[0].open(None);
        pair.nodes[0].write(0, 64);
        pair.settle();
        act(&mut pair, stops);
        assert!(pair.send(1));
        pair.nodes[0].end(0, End::Clean);
        pair.flush(0);

        // The segment is lost, and the new connection's first frame frees the slot.
        pair.reconnect(Path::USUAL);
        pair.flush(1);
        pair.nodes[0].send(1000);
        pair.flush(0);
        assert_eq!(pair.nodes[1].sockets.receiving.len(), 2);
        assert_second_is_untouched(&mut pair);
    }
}

#[test]
fn a_stop_that_crosses_the_end_still_reaches_its_own_stream() {
    let mut pair = Pair::new(ONE_SLOT);
    pair.nodes[0].open(None);
    pair.nodes[0].write(0, 64);
    pair.settle();
    pair.nodes[0].end(0, End::Clean);
    pair.nodes[1].stop(0);
    assert!(pair.send(0) && pair.send(1));
    pair.finish();
    assert_eq!(pair.nodes[0].sockets.sending[0].stopped, Some(0));
    pair.nodes[0].send(1000);
    assert_second_is_untouched(&mut pair);
}

#[test]
fn full_logs_at_both_ends_recover() {
    // The credits would allow all 2,000 streams at once, so only the log can stop them.
    let path = Path {
        frame_size: 32 << 10,
        credits: [64; 2],
        ..Path::USUAL
    };
    for is_cut in [false, true] {
        let streams = 2000;
        let mut pair: Pair = Pair::on(path, Config { streams, ..CONFIG });
        for side in 0..2 {
            (0..streams).for_each(|_| _ = pair.nodes[side].send(8));
            while pair.send(side) {}
            let sending = &pair.nodes[side].sockets.sending;
            let sent = sending.iter().filter(|it| it.sent != 0).count();
            assert!((1..500).contains(&sent), "{sent}");
        }
        if is_cut {
            pair.reconnect(path);
        }
        println!("{} round trips", pair.settle());
        for node in &mut pair.nodes {
            assert!((0..streams.into()).all(|id| node.read(id, 8) == 8 && node.close(id)));
        }
    }
}

#[test]
fn the_goodbye_arrives_when_idle_or_busy_or_just_connected() {
    for credits in [1, 2, 8] {
        for (len, is_new) in [(0, false), (0, true), (1 << 20, false), (1 << 20, true)] {
            let path = Path {
                credits: [credits; 2],
                ..Path::USUAL
            };
            let mut pair: Pair = Pair::on(path, CONFIG);
            for side in 0..2 {
                pair.nodes[side].send(len);
                while pair.send(side) {}
            }
            while pair.deliver(1) {}
            if is_new {
                pair.reconnect(path);
            }
            pair.nodes[0].streams.say_goodbye();
            pair.settle();
            let goodbyes = [0, 1].map(|side| pair.nodes[side].streams.goodbye());
            assert_eq!(goodbyes, [Goodbye::Sent, Goodbye::Received]);
        }
    }
}

#[test]
fn a_reset_forgets_every_stream() {
    let mut pair = Pair::new(CONFIG);
    for side in 0..2 {
        (0..100).for_each(|_| _ = pair.nodes[side].send(20_000));
        pair.flush(side);
    }
    for node in &mut pair.nodes {
        node.stop(0);
        node.streams.reset();
        node.sockets = Sockets::new(CONFIG);
        assert_eq!(node.streams.free(), CONFIG.streams.into());
        node.send(800);
    }
    pair.reconnect(Path::USUAL);
    pair.settle();
    for node in &mut pair.nodes {
        assert!(node.read(0, usize::MAX) == 800 && node.close(0));
        assert_eq!(node.sockets.held, 0);
    }
}

#[test]
fn a_reader_that_waits_for_eight_ninths_of_a_window_gets_them() {
    let (window, wanted) = (72 * 16, 64 * 16);
    for first in (0..=window).step_by(8) {
        let mut pair = Pair::new(Config {
            window: window as u64,
            ..CONFIG
        });
        let id = pair.nodes[0].send(4 * window);
        pair.settle();
        pair.nodes[1].read(id, first);
        pair.settle();
        assert_eq!(pair.nodes[1].read(id, wanted), wanted, "after {first}");
    }
}

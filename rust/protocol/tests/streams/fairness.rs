// SPDX-License-Identifier: GPL-2.0

//! No stream holds up another.

use crate::{
    pair::{Pair, Path},
    CONFIG,
};
use tandem_protocol::stream::{Config, End, OPEN_COST};

const QUANTUM: usize = CONFIG.quantum as usize;

/// A pair whose first node has `count` streams of `len` bytes to send, and no window to wait for.
fn bulk(count: usize, len: usize) -> Pair {
    let mut pair = Pair::new(Config {
        window: len as u64,
        ..CONFIG
    });
    for _ in 0..count {
        pair.nodes[0].send(len);
    }
    pair
}

/// The round trips that a new stream of `len` bytes needs, if its reader keeps up.
fn trips_to_send(pair: &mut Pair, len: usize) -> usize {
    let id = pair.nodes[0].send(len);
    let trips = (1..1000).find(|_| {
        pair.flush(0);
        pair.nodes[1].read(id, len);
        pair.flush(1);
        pair.nodes[1].close(id)
    });
    trips.expect("the stream is stuck")
}

#[test]
fn readers_that_do_not_read_delay_no_other_stream() {
    let (len, mut pair) = (1 << 20, Pair::new(CONFIG));
    for _ in 0..200 {
        pair.nodes[0].send(4 * CONFIG.window as usize);
    }
    pair.finish();
    assert_eq!(
        pair.nodes[1].sockets.held,
        200 * (CONFIG.window + OPEN_COST)
    );
    let alone = trips_to_send(&mut Pair::new(CONFIG), len);
    assert!(trips_to_send(&mut pair, len) <= alone);
}

/// The windows can add up to more than the room. Then the room is the limit, until 1/18 of it is free.
#[test]
fn streams_wait_while_unread_streams_fill_the_room() {
    let room = 4 * CONFIG.window;
    let mut pair = Pair::new(Config { room, ..CONFIG });
    for _ in 0..5 {
        pair.nodes[0].send(CONFIG.window as usize);
    }
    pair.finish();
    let late = pair.nodes[0].send(8);
    pair.finish();
    assert_eq!(pair.nodes[1].sockets.held, room);
    assert_eq!(pair.nodes[1].sockets.receiving.len(), late);

    pair.nodes[1].read(0, usize::MAX);
    pair.settle();
    assert_eq!(pair.nodes[1].sockets.receiving[late].end, Some(End::Clean));
}

#[test]
fn no_busy_stream_is_ever_more_than_a_quantum_ahead_of_another() {
    let mut pair = bulk(50, 64 << 10);
    for (mtu, frame_size) in [(256, 256), (4096, 32 << 10), (512, 1000), (1024, 4096)] {
        pair.send(0);
        pair.reconnect(Path {
            mtu,
            frame_size,
            ..Path::USUAL
        });
        for _ in 0..4 {
            pair.flush(0);
            pair.flush(1);
        }
    }
    pair.settle();
    let mut totals = [0; 50];
    for &(id, len) in &pair.nodes[1].sockets.arrivals {
        totals[id] += len;
        assert!(totals[id] - totals.iter().min().unwrap() <= QUANTUM);
    }
    assert_eq!(totals, [64 << 10; 50]);
}

/// The bound does not count the frames that were already in flight.
#[test]
fn a_small_message_waits_for_one_quantum_of_each_busy_stream() {
    for (count, delay) in [1, 10, 100].into_iter().flat_map(|it| [(it, 1), (it, 5)]) {
        let mut pair = bulk(count, 4 << 20 >> count.ilog2());
        for _ in 0..delay {
            pair.flush(0);
            pair.flush(1);
        }
        pair.nodes[1].sockets.arrivals.clear();
        let small = pair.nodes[0].send(64);
        pair.settle();
        let mut arrivals = pair.nodes[1].sockets.arrivals.iter();
        let earlier = arrivals.by_ref().take_while(|it| it.0 != small);
        let waited: usize = earlier.map(|it| it.1).sum();
        println!("{count} busy streams: waited for {waited} bytes");
        assert!(waited <= count * QUANTUM && arrivals.len() > count);
    }
}

#[test]
fn a_window_does_not_wait_behind_data() {
    let mut pair = bulk(100, 64 << 10);
    let id = pair.nodes[1].send(128 << 10);
    while pair.flush(1) && pair.nodes[1].sockets.sending[id].sent < 64 << 10 {
        pair.flush(0);
    }
    pair.nodes[0].read(id, usize::MAX);
    assert!(pair.send(0) && pair.deliver(0) && pair.send(1));
    assert!(pair.nodes[1].sockets.sending[id].sent > 64 << 10);
    assert!(pair.nodes[0]
        .sockets
        .sending
        .iter()
        .all(|it| it.sent < it.written));
}

// SPDX-License-Identifier: GPL-2.0

//! What streams cost in memory and time.

use crate::{
    pair::{Pair, Path},
    CONFIG,
};
use std::{cell::Cell, time::Instant};
use tandem_protocol::stream::{Config, Memory, Streams};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Counts the bytes that this thread allocates. The crate has no other way to allocate.
enum Metered {}

impl Memory for Metered {
    type Array<T> = Vec<T>;

    fn array<T: Clone>(len: usize, value: T) -> Option<Vec<T>> {
        ALLOCATED.set(ALLOCATED.get() + len * size_of::<T>());
        (ALLOCATED.get() <= LIMIT.get()).then(|| vec![value; len])
    }
}

#[test]
fn all_memory_is_allocated_at_the_start() {
    let streams = 10_000;
    let mut pair = Pair::<Metered>::on(Path::USUAL, Config { streams, ..CONFIG });
    let each = ALLOCATED.take() / 2;
    println!("{each} bytes for {streams} streams in each direction");
    assert!(each <= 160 * usize::from(streams));
    for id in 0..streams.into() {
        pair.nodes[id % 2].send(64);
    }
    pair.flush(0);
    pair.reconnect(Path::USUAL);
    pair.finish();
    assert_eq!(pair.nodes[0].streams.free(), streams.into());
    pair.nodes[0].streams.reset();
    assert_eq!(ALLOCATED.get(), 0);
}

#[test]
fn a_failed_allocation_is_reported() {
    assert!(Streams::<Metered>::new(CONFIG).is_some());
    for limit in (0..ALLOCATED.take()).step_by(256) {
        LIMIT.set(limit);
        assert!(Streams::<Metered>::new(CONFIG).is_none());
        ALLOCATED.set(0);
    }
}

/// The nanoseconds for a stream with one message, beside `idle` others. Half of those have nothing to
/// send, and half have no window.
fn time_beside(idle: u16) -> u128 {
    let mut pair = Pair::new(Config {
        streams: idle + 100,
        window: 64,
        ..CONFIG
    });
    for id in 0..idle.into() {
        pair.nodes[0].open(None);
        pair.nodes[0].write(id, id % 2 * 128);
    }
    pair.finish();
    let batch = |_| {
        let start = Instant::now();
        for _ in 0..20 {
            let id = pair.nodes[0].send(64);
            pair.finish();
            assert!(pair.nodes[1].read(id, 64) == 64 && pair.nodes[1].close(id));
        }
        start.elapsed().as_nanos() / 20
    };
    // The fastest batch is one that nothing interrupted.
    (0..200).map(batch).min().unwrap()
}

/// A walk over the idle streams would take dozens of times as long as the message.
#[test]
fn idle_streams_add_no_work() {
    let (alone, crowded) = (time_beside(0), time_beside(60_000));
    println!("{alone} ns alone, {crowded} ns beside 60,000 idle streams");
    assert!(crowded < 5 * alone);
}

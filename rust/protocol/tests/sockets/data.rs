// SPDX-License-Identifier: GPL-2.0

//! Messages, windows and buffers at their limits.

use crate::{
    common::{owner::Odds, pair::Path},
    node::{Pair, Socket, BUFFER, KINDS},
    program::content,
};
use tandem_protocol::{
    socket::{Error, Kind, MIN_BUFFER, PAGE},
    wire::MAX_MESSAGE,
};

const ALL: usize = usize::MAX;
const NO_GROWTH: Odds = Odds {
    allocate: 0,
    reserve: 100,
    insist: 0,
};

fn bytes(len: usize) -> Vec<u8> {
    content(len, 0, len)
}

/// Writes until the buffers at both ends are full.
fn fill(pair: &mut Pair, socket: &Socket) {
    for _ in 0..2 {
        while pair.write(socket, &[0; 5000]).is_some() {}
        pair.settle();
    }
    assert!(!pair.at(socket).poll_room(socket.id, BUFFER));
}

#[test]
fn a_message_of_any_size_arrives_whole_even_if_no_buffer_may_grow() {
    for odds in [Odds::default(), NO_GROWTH] {
        let mut pair = Pair::new();
        let [a, b] = pair.establish(Kind::SeqPacket);
        pair.set_odds(odds);
        let edges = [8, PAGE, MIN_BUFFER, MAX_MESSAGE - 8];
        for len in edges
            .into_iter()
            .flat_map(|it| [it - 8, it - 7, it - 1, it, it + 1, it + 8])
        {
            assert_eq!(pair.write(&a, &bytes(len)), Some(len));
            pair.settle();
            assert!(pair.get(&b).is_readable(ALL) && pair.get(&b).unread() == len);
            assert!(pair.read(&b, ALL) == Some(bytes(len)) && pair.get(&b).peek().is_none());
            pair.finish();
            pair.tick(0);
            assert_eq!(a.account.reserved.get(), 0);
        }
    }
}

#[test]
fn a_message_beyond_the_buffer_fails_when_the_node_is_out_of_memory() {
    let mut pair = Pair::new();
    let [a, _] = pair.establish(Kind::SeqPacket);
    pair.set_odds(Odds {
        insist: 100,
        ..NO_GROWTH
    });
    assert_eq!(pair.room(&a, MIN_BUFFER + 1, BUFFER), Err(Error::Exhausted));
    assert_eq!(pair.write(&a, &bytes(MIN_BUFFER)), Some(MIN_BUFFER));
}

#[test]
fn a_socket_that_nobody_has_accepted_takes_only_its_first_window() {
    let mut pair = Pair::new();
    let [a, b] = pair.ask(Kind::SeqPacket);
    pair.at(&b).answer(b.id);
    pair.settle();
    pair.write(&a, &bytes(MAX_MESSAGE));
    pair.finish();
    assert_eq!(b.account.pages.get(), MIN_BUFFER / PAGE);
    pair.attach(&b, true);
    pair.settle();
    assert!(pair.read(&b, ALL) == Some(bytes(MAX_MESSAGE)));
}

#[test]
fn a_low_water_mark_above_the_window_is_reached() {
    for least in [MIN_BUFFER - 7, MIN_BUFFER + 1, 100_001, MAX_MESSAGE, ALL] {
        // Short records spend most of the window on their lengths and padding.
        for record in [if least < MAX_MESSAGE { 1 } else { 333 }, 5000] {
            let mut pair = Pair::new();
            let [a, b] = pair.establish(Kind::Stream);
            pair.set_odds(NO_GROWTH);
            pair.at(&b).want(b.id, least);
            while !pair.get(&b).is_readable(least) {
                assert!(
                    pair.write(&a, &bytes(record)).is_some(),
                    "{least} in {record}s"
                );
                while pair.write(&a, &bytes(record)).is_some() {}
                pair.settle();
            }
            fill(&mut pair, &a);
            assert!(pair.get(&b).unread() <= least.min(MAX_MESSAGE) + PAGE);
        }
    }
}

#[test]
fn a_socket_is_small_again_after_bulk_data_however_that_was_read() {
    for last in [0, 1] {
        let mut pair = Pair::new();
        let [a, b] = pair.establish(Kind::Stream);
        pair.at(&b).want(b.id, BUFFER);
        let len = pair.write(&a, &bytes(BUFFER - 100)).unwrap();
        pair.finish();
        assert_eq!(pair.read(&b, len - last).unwrap().len(), len - last);
        pair.read(&b, last);
        pair.tick(0);
        a.assert_is_small();
        b.assert_is_small();
    }
}

#[test]
fn a_stopped_reader_costs_other_sockets_no_frame_and_no_round_trip() {
    let cost = |kind, stopped| {
        let mut pair = Pair::new();
        for index in 0..stopped {
            let ends = pair.establish(KINDS[index % 2]);
            ends.iter().for_each(|it| fill(&mut pair, it));
        }
        let [a, b] = pair.establish(kind);
        // Both runs start with all their credits.
        pair.reconnect(Path::USUAL);
        pair.settle();
        pair.frames = [0; 2];
        let mut trips = 0;
        for len in [64; 100].into_iter().chain([100_000; 3]) {
            for (from, to) in [(&a, &b), (&b, &a)] {
                let mut left = pair.write(from, &bytes(len)).unwrap();
                while left != 0 {
                    trips += pair.settle();
                    left -= pair.read(to, ALL).unwrap().len();
                }
            }
        }
        (pair.frames, trips)
    };
    for kind in KINDS {
        let (beside, alone) = (cost(kind, 4), cost(kind, 0));
        assert!(
            beside.0 == alone.0 && beside.1 <= alone.1,
            "{beside:?} {alone:?}"
        );
    }
}

#[test]
fn a_small_message_and_its_reply_take_one_frame_each() {
    for kind in KINDS {
        let mut pair = Pair::new();
        let [a, b] = pair.establish(kind);
        pair.frames = [0; 2];
        for (from, to) in [(&a, &b), (&b, &a)].repeat(500) {
            pair.write(from, &bytes(64));
            pair.settle();
            assert_eq!(pair.read(to, ALL), Some(bytes(64)));
        }
        assert!(
            pair.frames.iter().all(|it| (500..510).contains(it)),
            "{:?}",
            pair.frames
        );
    }
}

#[test]
fn small_writes_share_frames_also_beside_a_stopped_reader() {
    let frames = |has_stopped| {
        let mut pair = Pair::new();
        let ([stopped, _], [a, _]) = (pair.establish(Kind::Stream), pair.establish(Kind::Stream));
        if has_stopped {
            fill(&mut pair, &stopped);
        }
        pair.reconnect(Path::USUAL);
        pair.settle();
        pair.frames = [0; 2];
        for _ in 0..20 {
            // Each write sends what is due, and a send completes only after several.
            for _ in 0..8 {
                pair.write(&a, &bytes(64));
                while pair.send(0) {}
            }
            pair.flush(0);
            pair.flush(1);
        }
        pair.frames
    };
    assert_eq!(frames(true), frames(false));
}

#[test]
fn a_message_beyond_the_window_is_reserved_at_its_receiver_or_waits() {
    let mut pair = Pair::new();
    let [a, b] = pair.establish(Kind::SeqPacket);
    pair.write(&a, &bytes(MAX_MESSAGE));
    pair.set_odds(Odds {
        insist: 100,
        ..NO_GROWTH
    });
    pair.finish();
    assert_eq!(b.account.pages.get(), MIN_BUFFER / PAGE);

    pair.set_odds(NO_GROWTH);
    pair.tick(0);
    pair.finish();
    assert!(b.account.reserved.get() >= MAX_MESSAGE - MIN_BUFFER);
    assert!(pair.read(&b, ALL) == Some(bytes(MAX_MESSAGE)));
    assert_eq!(b.account.reserved.get(), 0);
}

#[test]
fn a_message_that_is_given_up_keeps_nothing_reserved() {
    let mut pair = Pair::new();
    let [a, _] = pair.establish(Kind::SeqPacket);
    assert_eq!(pair.room(&a, MAX_MESSAGE, BUFFER), Ok(Some(MAX_MESSAGE)));
    assert_ne!(a.account.reserved.get(), 0);
    pair.at(&a).discard_draft(a.id);
    assert_eq!(a.account.reserved.get(), 0);
}

#[test]
fn a_message_stays_reserved_while_it_waits_for_its_first_page() {
    let mut pair = Pair::new();
    let [a, _] = pair.establish(Kind::SeqPacket);
    pair.tick(0);
    assert_eq!(pair.room(&a, MAX_MESSAGE, BUFFER), Ok(Some(MAX_MESSAGE)));
    pair.set_odds(Odds {
        allocate: 100,
        ..NO_GROWTH
    });
    assert_eq!(pair.at(&a).draft(a.id, PAGE, |it| it.len()), None);
    pair.tick(0);
    assert!(a.account.reserved.get() >= MAX_MESSAGE - MIN_BUFFER);
}

#[test]
fn a_writer_that_polls_first_can_fill_its_whole_buffer() {
    let mut pair = Pair::new();
    let ([a, _], mut written) = (pair.establish(Kind::Stream), 0);
    while pair.at(&a).poll_room(a.id, BUFFER) {
        written += pair.write(&a, &bytes(1000)).unwrap();
    }
    assert!(written > BUFFER / 2, "{written}");
}

// SPDX-License-Identifier: GPL-2.0

//! Exact sequences at the start and the end of a connection, with the states and errors of TCP.

use crate::{
    common::{owner::Odds, pair::Path},
    node::{request, Pair, Socket, CLOSED_PORT, KINDS},
};
use tandem_protocol::socket::{
    Error::{self, *},
    Kind::{SeqPacket, Stream},
    Request,
    State::*,
    MAX_PER_CHANNEL, MIN_BUFFER,
};

const ALL: usize = usize::MAX;

#[test]
fn either_end_can_close_first_through_tcps_states() {
    for first in 0..2 {
        let mut pair = Pair::new();
        let ends = pair.ask(Stream);
        let states = |pair: &Pair, ends: [&Socket; 2]| ends.map(|it| pair.get(it).state());
        assert_eq!(states(&pair, ends.each_ref()), [SynSent, SynReceived]);
        assert!(pair.at(&ends[1]).answer(ends[1].id));
        pair.attach(&ends[1], true);
        pair.settle();
        let [a, b] = [&ends[first], &ends[1 - first]];
        assert_eq!(states(&pair, [a, b]), [Established; 2]);
        pair.shut_write(a);
        assert_eq!(states(&pair, [a, b]), [FinWait1, Established]);
        pair.finish();
        assert_eq!(states(&pair, [a, b]), [FinWait2, CloseWait]);
        pair.write(b, b"late");
        pair.shut_write(b);
        assert_eq!(states(&pair, [a, b]), [FinWait2, LastAck]);
        pair.finish();
        assert_eq!([pair.status(a), pair.status(b)], [(Closed, None); 2]);
        assert_eq!(pair.read(a, ALL).unwrap(), b"late");
        ends.iter().for_each(|it| pair.close(it));
        pair.assert_is_empty();
    }
}

#[test]
fn a_request_arrives_as_it_was_made() {
    let mut pair = Pair::new();
    for kind in KINDS {
        let client = "[102:304:506:708:90a:b0c:d0e:f10]:65534".parse().unwrap();
        let request = Request {
            kind,
            client,
            port: 0x8001,
        };
        pair.connect(request).unwrap();
        pair.settle();
        assert_eq!(pair.nodes[1].arrivals.pop_front().unwrap().0, request);
    }
}

#[test]
fn a_request_is_refused_by_a_closed_port_a_shortage_or_a_listener_that_closes() {
    for (port, allocate) in [(CLOSED_PORT, 0), (80, 100), (80, 0)] {
        let mut pair = Pair::new();
        let client = pair.connect(request(Stream, 1, port)).unwrap();
        pair.set_odds(Odds {
            allocate,
            ..Odds::default()
        });
        pair.settle();
        if let Some(server) = pair.nodes[1].arrivals.pop_front().unwrap().1 {
            pair.close(&server);
            pair.settle();
        }
        assert_eq!(pair.status(&client), (Closed, Some(Refused)));
        pair.close(&client);
        pair.assert_is_empty();
    }
}

#[test]
fn a_request_that_is_given_up_resets_its_server_even_if_the_answer_crosses() {
    for crosses in [false, true] {
        let mut pair = Pair::new();
        let [client, server] = pair.ask(Stream);
        pair.close(&client);
        if !crosses {
            pair.settle();
        }
        assert_eq!(pair.at(&server).answer(server.id), crosses);
        pair.settle();
        // The error waits for `accept`.
        assert_eq!(pair.status(&server), (Closed, None));
        pair.attach(&server, true);
        assert_eq!(pair.status(&server), (Closed, Some(Reset)));
        pair.close(&server);
        pair.assert_is_empty();
    }
}

#[test]
fn a_reset_gives_tcps_error_and_leaves_what_has_arrived() {
    type Act = fn(&mut Pair, &Socket);
    let cases: [(Act, Error); 4] = [
        (|pair, it| pair.at(it).abort(it.id, None), Reset),
        // With unread data.
        (|pair, it| pair.close(it), Reset),
        (
            |pair, it| {
                pair.read(it, ALL);
                pair.close(it)
            },
            BrokenPipe,
        ),
        (
            |pair, it| pair.at(it).shut_down(it.id, true, true),
            BrokenPipe,
        ),
    ];
    for (act, error) in cases {
        let mut pair = Pair::new();
        let [a, b] = pair.establish(Stream);
        pair.write(&a, b"ask");
        pair.settle();
        pair.write(&b, b"reply");
        act(&mut pair, &b);
        pair.settle();
        // After a clean end, only the next write finds out.
        if error == BrokenPipe {
            assert_eq!(pair.status(&a), (CloseWait, None));
            pair.write(&a, b"more");
            pair.settle();
        }
        assert_eq!(pair.status(&a), (Closed, Some(error)));
        assert_eq!(pair.read(&a, ALL).unwrap(), b"reply");
    }
}

#[test]
fn a_writer_that_waits_for_the_window_of_a_socket_that_is_shut_both_ways_is_reset() {
    let mut pair = Pair::new();
    let [a, b] = pair.establish(Stream);
    pair.write(&a, &[0; 2 * MIN_BUFFER]);
    pair.settle();
    pair.at(&b).shut_down(b.id, true, true);
    pair.read(&b, ALL);
    pair.settle();
    assert_eq!(pair.status(&a), (Closed, Some(BrokenPipe)));
}

#[test]
fn a_closed_socket_delivers_its_data_unless_the_node_is_out_of_memory() {
    for (insist, outcome) in [(0, (CloseWait, None)), (100, (Closed, Some(Reset)))] {
        let mut pair = Pair::new();
        let [a, b] = pair.establish(Stream);
        assert_eq!(pair.write(&a, &[7; 100_000]), Some(100_000));
        pair.set_odds(Odds {
            insist,
            ..Odds::default()
        });
        pair.close(&a);
        assert_eq!(pair.nodes[0].counts(), [1; 3]);
        let mut read = 0;
        while let Some(bytes) = (pair.settle(), pair.read(&b, ALL)).1 {
            read += bytes.len();
        }
        assert_eq!((pair.status(&b), read == 100_000), (outcome, insist == 0));
        pair.close(&b);
        pair.assert_is_empty();
    }
}

#[test]
fn a_restarted_server_resets_connections_and_gets_the_unanswered_requests() {
    let mut pair = Pair::new();
    let ([open, old], [asking, _]) = (pair.establish(SeqPacket), pair.ask(Stream));
    pair.write(&old, b"whole");
    pair.write(&old, &[0; 2 * MIN_BUFFER]);
    pair.flush(1);
    pair.nodes[0].connections.reset(Reset);
    [_, pair.nodes[1]] = Pair::new().nodes;
    pair.reconnect(Path::USUAL);
    pair.settle();
    assert_eq!(pair.status(&open), (Closed, Some(Reset)));
    assert_eq!(
        [pair.read(&open, ALL), pair.read(&open, ALL)],
        [Some(b"whole".into()), None]
    );
    let server = pair.arrival();
    assert!(pair.at(&server).answer(server.id));
    pair.settle();
    assert_eq!(pair.status(&asking), (Established, None));
}

#[test]
fn a_closed_channel_fails_every_connection_and_takes_no_more() {
    for (error, for_request) in [(Reset, Refused), (TimedOut, TimedOut), (NoHost, NoHost)] {
        let mut pair = Pair::new();
        let ([open, _], [orphan, _]) = (pair.establish(Stream), pair.establish(Stream));
        let [asking, _] = pair.ask(Stream);
        pair.close(&orphan);
        drop(pair.nodes[0].connections.close(error));
        assert_eq!(pair.status(&open), (Closed, Some(error)));
        assert_eq!(pair.status(&asking), (Closed, Some(for_request)));
        assert!(pair.connect(request(Stream, 1, 80)).is_none());
        assert_eq!(
            (pair.nodes[0].counts(), orphan.account.boxes.get()),
            ([0; 3], 0)
        );
    }
}

#[test]
fn a_channel_takes_its_most_connections_and_then_one_for_each_that_ends() {
    let mut pair = Pair::new();
    let request = request(Stream, 1, 80);
    let clients: Vec<_> = std::iter::from_fn(|| pair.connect(request)).collect();
    assert_eq!(clients.len(), MAX_PER_CHANNEL);
    pair.settle();
    let servers: Vec<_> = clients.iter().map(|_| pair.arrival()).collect();
    assert!(servers.iter().all(|it| pair.at(it).answer(it.id)));
    pair.settle();
    for client in &clients {
        assert_eq!(
            (pair.status(client).0, client.account.pages.get()),
            (Established, 0)
        );
    }
    pair.close(&servers[0]);
    assert!(pair.connect(request).is_none());
    pair.finish();
    let last = pair.establish(Stream);
    assert!(pair.connect(request).is_none());
    (clients.iter().chain(&servers[1..]).chain(&last)).for_each(|it| pair.close(it));
    pair.assert_is_empty();
}

/// The first of the times at which `socket` ends, if the timers look every 100 ms for 100 s.
fn expiry(
    pair: &mut Pair,
    socket: &Socket,
    is_connected: bool,
    mut between: impl FnMut(&mut Pair, u64),
) -> Option<u64> {
    (0..100_000).step_by(100).find(|&now| {
        between(pair, now);
        pair.settle();
        pair.at(socket).tick(socket.id, now, is_connected);
        pair.get(socket).state() == Closed
    })
}

#[test]
fn the_user_timeout_counts_only_time_without_progress() {
    // Whether it is answered and connected, what it writes, until when its peer reads, and its end.
    for (is_answered, is_connected, len, reads_until, expected) in [
        (false, true, 0, 0, Some(1000)),
        (true, false, 0, 0, Some(1000)),
        (true, true, 0, 0, None),
        (true, true, 100, 0, None),
        (true, true, 500_000, 0, Some(1000)),
        (true, true, 500_000, 1700, Some(2600)),
    ] {
        let mut pair = Pair::new();
        let [a, b] = if is_answered {
            pair.establish(Stream)
        } else {
            pair.ask(Stream)
        };
        pair.at(&a).set_timeout(a.id, 1000);
        assert!(pair.at(&a).has_timeouts());
        if len != 0 {
            pair.write(&a, &vec![0; len]);
        }
        let read = |pair: &mut Pair, now| {
            if now < reads_until && now % 800 == 0 {
                pair.read(&b, ALL);
            }
        };
        assert_eq!(expiry(&mut pair, &a, is_connected, read), expected);
        assert_eq!(pair.status(&a).1, expected.map(|_| TimedOut));
    }
}

#[test]
fn only_a_closed_socket_stops_waiting_for_its_peers_end() {
    let mut pair = Pair::new();
    let [a, b] = pair.establish(Stream);
    pair.shut_write(&a);
    pair.finish();
    assert_eq!(expiry(&mut pair, &a, false, |_, _| ()), None);
    pair.close(&a);
    for (now, orphans) in [(200_000, 1), (259_999, 1), (260_000, 0)] {
        pair.at(&a).tick(a.id, now, true);
        assert_eq!(pair.at(&a).orphans(), orphans);
    }
    pair.settle();
    assert_eq!(pair.status(&b), (Closed, Some(BrokenPipe)));
}

// SPDX-License-Identifier: GPL-2.0

//! QPs that take their receives from a shared receive queue.

mod common;

use common::host::{Host, Segment, PD, RC, UD};
use common::network::{Connection, Faults, Network, QKEY};
use common::random::{for_each_seed, Generator};
use softhca_model::completion::WcError;
use softhca_model::memory::{Access, Pd};
use softhca_model::profile::{Profile, Quirks};
use softhca_model::qp::attributes::QpState;
use softhca_model::work::{Destination, ReceiveRequest, SendOp};
use softhca_model::{error::Error, event::Event, sge::SgeList};
use softhca_wire::{GlobalRoute, SendExtension};

const SEND: SendOp = SendOp::Send(SendExtension::None);
const SIZE: u32 = 16;
/// Several packets at any MTU.
const LONG: usize = 9000;

/// Host 1 has an SRQ in `pd`.
fn with_srq(random: &mut Generator, pd: Pd) -> Network {
    let mut hosts = [0, 1].map(|index| Host::new(index, &Profile::NONE, Quirks::default()));
    hosts[1].use_srq(pd, SIZE);
    Network::between(hosts, random.fork(), &Connection::random(random))
}

fn post_receives(network: &mut Network, count: u32, len: usize) -> Vec<(u64, Segment)> {
    let host = &mut network.hosts[1];
    let post = |_| {
        let buffer = host.segment(&vec![0; len]);
        (host.post_receive(RC, &[buffer]).unwrap(), buffer)
    };
    (0..count).map(post).collect()
}

fn send(network: &mut Network, op: SendOp, data: &[u8]) {
    let segment = network.hosts[0].segment(data);
    network.hosts[0].post(op, &[segment]).unwrap();
}

fn datagram(network: &Network) -> SendOp {
    let destination = Destination {
        address: network.path(0, 0, false).address,
        qp: network.hosts[1].qps[UD].id,
        qkey: QKEY,
        pkey_index: 0,
    };
    SendOp::Datagram(destination, None)
}

#[test]
fn messages_wait_for_a_receive_and_take_one_each() {
    for_each_seed(100, |random| {
        let mut network = with_srq(random, PD);
        network.cables[0] = Faults::MIXED;
        let messages = [(); SIZE as usize].map(|()| random.bytes(LONG));
        for message in &messages {
            send(&mut network, SEND, message);
        }
        for _ in 0..50 {
            network.step();
        }
        let receives = post_receives(&mut network, SIZE, LONG);
        network.run();

        let host = &network.hosts[1];
        assert_eq!(host.qps[RC].receive_results(), [Ok(()); SIZE as usize]);
        for ((_, buffer), message) in receives.iter().zip(&messages) {
            assert!(host.contents(&[*buffer]) == *message);
        }
    });
}

#[test]
fn a_datagram_does_not_take_the_receive_of_an_unfinished_message() {
    for_each_seed(20, |random| {
        let mut network = with_srq(random, PD);
        let receives = post_receives(&mut network, 2, LONG);
        let (message, op) = (random.bytes(LONG), datagram(&network));
        send(&mut network, SEND, &message);
        send(&mut network, op, b"between two packets");
        network.run();

        let host = &network.hosts[1];
        let ids = [RC, UD].map(|qp| host.qps[qp].receive_completions[0].id);
        assert_eq!(ids, [receives[0].0, receives[1].0]);
        assert!(host.contents(&[receives[0].1]) == message);
        assert!(host.contents(&[receives[1].1])[GlobalRoute::LEN..].starts_with(b"between"));
    });
}

#[test]
fn a_datagram_that_does_not_fit_leaves_the_receive_to_other_qps() {
    let mut network = with_srq(&mut Generator::new(0), PD);
    post_receives(&mut network, 1, GlobalRoute::LEN);
    for op in [datagram(&network), SEND] {
        send(&mut network, op, b"x");
        network.run();
    }
    assert_eq!(network.hosts[1].qps[UD].receive_results(), []);
    assert_eq!(network.hosts[1].qps[RC].receive_results(), [Ok(())]);
}

#[test]
fn a_failed_qp_flushes_only_the_receive_that_it_has_taken_and_says_so_once() {
    let mut network = with_srq(&mut Generator::new(0), PD);
    post_receives(&mut network, 3, 1 << 20);
    send(&mut network, SEND, &[1; 1 << 20]);
    while network.hosts[1].ram.borrow().written == 0 {
        network.step();
    }
    let host = &mut network.hosts[1];
    for _ in 0..2 {
        host.set_state(RC, QpState::Error);
        assert_eq!(host.qps[RC].receive_results(), [Err(WcError::Flushed)]);
        assert_eq!(host.qps[RC].events, [Event::LastWqeReached]);
    }
    assert_eq!(host.shared_receives.len(), 2);
}

#[test]
fn the_keys_of_a_receive_are_those_of_the_srqs_pd() {
    for (pd, result) in [(Pd(2), Ok(())), (PD, Err(WcError::LocalProtection))] {
        let mut network = with_srq(&mut Generator::new(0), Pd(2));
        let host = &mut network.hosts[1];
        let region = host.new_user_region(pd, 1, Access::LOCAL_WRITE).unwrap();
        host.post_receive(RC, &[region.segment(0, 1)]).unwrap();
        send(&mut network, SEND, b"x");
        network.run();
        assert_eq!(network.hosts[1].qps[RC].receive_results(), [result]);
    }
}

#[test]
fn the_limit_raises_one_event_and_is_then_zero() {
    let mut network = with_srq(&mut Generator::new(0), PD);
    post_receives(&mut network, 5, 1);
    network.hosts[1].modify_srq(None, Some(3)).unwrap();
    let events = [(); 5].map(|()| {
        send(&mut network, SEND, b"x");
        network.run();
        let host = &network.hosts[1];
        let attributes = host.adapter.shared.srqs.attributes(host.srq.unwrap().srq);
        (host.srq_limit_events, attributes.unwrap().limit)
    });
    assert_eq!(events, [(0, 3), (0, 3), (1, 0), (1, 0), (1, 0)]);
}

#[test]
fn resizing_keeps_the_receives_and_a_refused_change_does_nothing() {
    let mut network = with_srq(&mut Generator::new(0), PD);
    let mut receives = post_receives(&mut network, SIZE, 1);
    let host = &mut network.hosts[1];
    assert_eq!(host.post_receive(RC, &[]), Err(Error::NoMemory));
    let attributes = |host: &Host| host.adapter.shared.srqs.attributes(host.srq.unwrap().srq);
    let before = attributes(host);
    for (max_wr, limit) in [
        (Some(SIZE - 1), Some(1)),
        (None, Some(SIZE + 1)),
        (Some(SIZE + 1), Some(SIZE + 2)),
    ] {
        assert!(matches!(
            host.modify_srq(max_wr, limit),
            Err(Error::Invalid(_))
        ));
        assert_eq!(attributes(host), before);
    }
    host.modify_srq(Some(SIZE + 1), None).unwrap();
    receives.extend(post_receives(&mut network, 1, 1));

    for _ in &receives {
        send(&mut network, SEND, b"x");
    }
    network.run();
    let completions = &network.hosts[1].qps[RC].receive_completions;
    assert!(completions
        .iter()
        .map(|it| it.id)
        .eq(receives.iter().map(|it| it.0)));
}

#[test]
fn a_qp_with_an_srq_has_no_receive_queue() {
    let host = &mut with_srq(&mut Generator::new(0), PD).hosts[1];
    let request = ReceiveRequest {
        id: 0,
        buffers: SgeList::default(),
    };
    assert!(matches!(
        host.adapter.post_receive(host.qps[RC].id, request),
        Err(Error::Invalid(_))
    ));
}

// SPDX-License-Identifier: GPL-2.0

//! A request that cannot succeed gets the right status, flushes those after it, and touches no
//! memory that it has no right to.

mod common;

use common::host::{Flags, Host, Region, Segment, ALL_RIGHTS, PD, QUEUE_DEPTH, RC};
use common::network::{Connection, Faults, Network, ACK_TIMEOUT};
use common::random::{for_each_seed, Generator, Random};
use softhca_model::completion::WcError::{self, *};
use softhca_model::memory::{Access, Pd};
use softhca_model::qp::attributes::{Changes, QpState};
use softhca_model::work::{RemoteAddress, SendOp};
use softhca_model::{error::Error, event::Event};
use softhca_wire::SendExtension;

const SEEDS: u64 = 20;
const SEND: SendOp = SendOp::Send(SendExtension::None);
const REGION_LEN: usize = 10_000;
const OTHER_PD: Pd = Pd(2);

fn connected(random: &mut Generator) -> Network {
    Network::new(random.fork(), &Connection::random(random))
}

/// Posts a request on host 0, followed by an unsignalled SEND and a receive, and runs the network.
/// Checks that the request fails with `error`, and that the other two are flushed.
#[track_caller]
fn assert_fails(network: &mut Network, op: SendOp, segments: &[Segment], error: WcError) {
    let host = &mut network.hosts[0];
    let unsignaled = Flags {
        unsignaled: true,
        ..Flags::default()
    };
    host.post(op, segments).unwrap();
    host.post_with(SEND, &[], unsignaled).unwrap();
    host.post_receive(RC, &[]).unwrap();
    network.run();

    let host = &network.hosts[0];
    assert_eq!(host.qps[RC].send_results(), [Err(error), Err(Flushed)]);
    assert_eq!(host.qps[RC].receive_results(), [Err(Flushed)]);
    assert_eq!(host.attributes(RC).state, QpState::Error);
}

#[track_caller]
fn assert_nothing_written(network: &Network) {
    assert_eq!(
        [0, 1].map(|host| network.hosts[host].ram.borrow().written),
        [0, 0]
    );
}

/// The times at which host 0 sent its first packet.
fn attempts(network: &Network) -> Vec<u64> {
    let psn = network.capture[0].header.transport.psn;
    let copies = network
        .sent_by(0)
        .filter(|sent| sent.header.transport.psn == psn);
    copies.map(|sent| sent.time).collect()
}

#[test]
fn a_dead_cable_uses_exactly_the_retry_count() {
    for_each_seed(SEEDS, |random| {
        for retry_count in 0..=7 {
            let connection = Connection {
                retry_count,
                ..Connection::random(random)
            };
            let mut network = Network::new(random.fork(), &connection);
            network.cables[0] = Faults::DEAD;
            assert_fails(&mut network, SEND, &[], RetriesExceeded);
            let expected: Vec<_> = (0..=retry_count.into())
                .map(|retry: u64| retry * ACK_TIMEOUT)
                .collect();
            assert_eq!(attempts(&network), expected);
        }
    });
}

#[test]
fn a_missing_receive_uses_exactly_the_rnr_retry_count() {
    // Some of the specification's timer codes, with their delays in microseconds.
    let delays = [
        (1, 10),
        (2, 20),
        (3, 30),
        (13, 960),
        (14, 1280),
        (31, 491_520),
        (0, 655_360),
    ];
    for_each_seed(SEEDS, |random| {
        for rnr_retry in 0..7 {
            let (rnr_timer, delay) = random.pick(&delays);
            let connection = Connection {
                retry_count: 0,
                rnr_retry,
                rnr_timer,
                ..Connection::random(random)
            };
            let mut network = Network::new(random.fork(), &connection);
            assert_fails(&mut network, SEND, &[], RnrRetriesExceeded);

            let times = attempts(&network);
            assert_eq!(times.len(), usize::from(rnr_retry) + 1);
            for pair in times.windows(2) {
                // The round trip takes 10 µs.
                let waited = (pair[1] - pair[0]) / 1000 - 10;
                assert!((delay..delay + 5).contains(&waited), "waited {waited} µs");
            }
            assert_eq!(network.hosts[1].attributes(RC).state, QpState::ReadyToSend);
        }
    });
}

#[test]
fn a_cable_that_dies_under_traffic_fails_one_request_and_flushes_the_rest() {
    for_each_seed(200, |random| {
        let mut network = connected(random);
        network.cables[0] = Faults::MIXED;
        let messages: Vec<_> = (0..20)
            .map(|_| {
                let len = random.below(6000);
                random.bytes(len)
            })
            .collect();
        let mut buffers = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let [sender, receiver] = &mut network.hosts;
            let (from, to) = (
                sender.segment(message),
                receiver.segment(&vec![0; message.len()]),
            );
            receiver.post_receive(RC, &[to]).unwrap();
            sender.post(SEND, &[from]).unwrap();
            buffers.push(to);
            for _ in 0..random.below(5) {
                network.step();
            }
            if index == 18 || random.percent(10) {
                network.cables[0] = Faults::DEAD;
            }
        }
        network.run();

        let [sender, receiver] = &network.hosts;
        let results = sender.qps[RC].send_results();
        let succeeded = results.iter().take_while(|result| result.is_ok()).count();
        assert_eq!(results[succeeded], Err(RetriesExceeded));
        assert_eq!(results[succeeded + 1..], vec![Err(Flushed); 19 - succeeded]);
        // A message may have arrived although its acknowledgement did not.
        let received = receiver.qps[RC].receive_results();
        assert!(received.len() >= succeeded && received.iter().all(Result::is_ok));
        for (&buffer, message) in buffers.iter().zip(&messages).take(received.len()) {
            assert!(receiver.contents(&[buffer]) == *message);
        }
    });
}

fn assert_denied(spoil: impl Fn(&mut Network, &mut Region, Access) -> RemoteAddress) {
    assert_refused(RemoteAccess, Event::AccessViolation, spoil);
}

/// Lets `spoil` make a valid READ or WRITE of a whole region invalid, and checks how the responder
/// refuses it. `spoil` also gets the right that the request needs.
fn assert_refused(
    error: WcError,
    event: Event,
    spoil: impl Fn(&mut Network, &mut Region, Access) -> RemoteAddress,
) {
    for_each_seed(SEEDS, |random| {
        for right in [Access::REMOTE_READ, Access::REMOTE_WRITE] {
            let mut network = connected(random);
            let mut region = network.register(1, REGION_LEN, ALL_RIGHTS);
            let remote = spoil(&mut network, &mut region, right);
            for host in &mut network.hosts {
                host.qps[RC].send_completions.clear();
            }
            // From here on, even reading the responder's memory panics.
            network.hosts[1].ram.borrow_mut().grants.clear();
            let op = match right {
                Access::REMOTE_READ => SendOp::Read(remote),
                _ => SendOp::Write(remote, None),
            };
            let segment = network.hosts[0].segment(&[1; REGION_LEN]);
            assert_fails(&mut network, op, &[segment], error);

            assert_nothing_written(&network);
            assert_eq!(network.hosts[1].qps[RC].events, [event]);
            assert_eq!(network.hosts[1].attributes(RC).state, QpState::Error);
        }
    });
}

#[test]
fn a_wrong_remote_key_is_denied() {
    for flipped in [1, 1 << 8, 1 << 31] {
        assert_denied(|_, region, _| {
            region.registration.key ^= flipped;
            region.at(0)
        });
    }
}

#[test]
fn a_range_that_leaves_the_region_is_denied() {
    assert_denied(|_, region, _| region.at(1));
    assert_denied(|_, region, _| RemoteAddress {
        address: region.at(0).address - 1,
        ..region.at(0)
    });
    assert_denied(|_, region, _| RemoteAddress {
        address: u64::MAX - 1,
        ..region.at(0)
    });
}

#[test]
fn a_region_without_the_right_is_denied() {
    assert_denied(|network, _, right| {
        network
            .register(1, REGION_LEN, Access(ALL_RIGHTS.0 & !right.0))
            .at(0)
    });
}

#[test]
fn a_qp_without_the_right_finds_the_request_invalid() {
    assert_refused(
        RemoteInvalidRequest,
        Event::InvalidRequest,
        |network, region, right| {
            let access = Access(ALL_RIGHTS.0 & !right.0);
            network.connect(&Connection {
                access,
                ..Connection::random(&mut Generator::new(0))
            });
            region.at(0)
        },
    );
}

#[test]
fn a_region_of_another_pd_is_denied() {
    assert_denied(|network, region, _| {
        network.hosts[1].create_qp(RC, OTHER_PD);
        network.connect(&Connection::random(&mut Generator::new(0)));
        region.at(0)
    });
}

#[test]
fn the_local_dma_key_is_denied_to_the_peer() {
    assert_denied(|network, _, _| {
        let Segment { buffer, key } = network.hosts[1].segment(&[0; REGION_LEN]);
        RemoteAddress {
            address: buffer.address,
            key,
        }
    });
}

#[test]
fn a_region_that_is_not_registered_is_denied() {
    assert_denied(|network, _, _| network.hosts[1].new_region(REGION_LEN, ALL_RIGHTS).at(0));
    assert_denied(|network, region, _| {
        network.hosts[1].deregister(region);
        region.at(0)
    });
}

#[test]
fn a_region_that_either_end_has_invalidated_is_denied() {
    assert_denied(|network, region, _| {
        network.hosts[1]
            .post(SendOp::Invalidate(region.registration.key), &[])
            .unwrap();
        network.run();
        region.at(0)
    });
    assert_denied(|network, region, _| {
        let extension = SendExtension::Invalidate(region.registration.key);
        network.hosts[1].post_receive(RC, &[]).unwrap();
        network.hosts[0].post(SendOp::Send(extension), &[]).unwrap();
        network.run();
        let received = network.hosts[1].qps[RC].receive_completions[0].result;
        assert_eq!(received.unwrap().extension, extension);
        region.at(0)
    });
}

#[test]
fn a_send_that_invalidates_a_bad_key_fails_its_receive() {
    let mut network = connected(&mut Generator::new(0));
    let key = network.register(1, 1, ALL_RIGHTS).registration.key;
    for _ in 0..2 {
        network.hosts[1].post_receive(RC, &[]).unwrap();
    }
    let op = SendOp::Send(SendExtension::Invalidate(key ^ 1));
    assert_fails(&mut network, op, &[], RemoteInvalidRequest);
    assert_eq!(
        network.hosts[1].qps[RC].receive_results(),
        [Err(RemoteInvalidRequest), Err(Flushed)]
    );
}

#[test]
fn a_qp_is_drained_once_its_work_is_flushed_and_polled() {
    let mut network = connected(&mut Generator::new(0));
    let host = &mut network.hosts[0];
    let left = |host: &Host| {
        let qp = host.adapter.qp(host.qps[RC].id).unwrap();
        let left = qp.undrained();
        left.map(|left| (left.unflushed, left.unpolled))
    };
    assert_eq!(left(host), None);
    host.post(SEND, &[]).unwrap();
    host.post_receive(RC, &[]).unwrap();
    assert_eq!(left(host), Some((2, 0)));
    let flush = Changes {
        state: QpState::Error,
        ..Changes::default()
    };
    host.adapter.modify_qp(host.qps[RC].id, &flush).unwrap();
    assert_eq!(left(host), Some((0, 2)));
    host.poll();
    assert_eq!(left(host), None);
}

/// SGEs on `host` that the adapter must not write. It must not read them either, except the first.
fn bad_segments(network: &mut Network, host: usize) -> [Segment; 6] {
    let region = network.register(host, 100, ALL_RIGHTS);
    let host = &mut network.hosts[host];
    let good = host.segment(&[1; 100]);
    let mut unreachable = good;
    unreachable.buffer.address = 1 << 40;
    let with_key = |key| Segment { key, ..good };
    [
        with_key(host.new_dma_key(PD, Access::LOCAL_READ)),
        with_key(host.new_dma_key(OTHER_PD, Access::LOCAL_WRITE)),
        with_key(good.key | 1),
        with_key(0),
        region.segment(1, 100),
        unreachable,
    ]
}

#[test]
fn a_send_from_a_bad_sge_sends_nothing() {
    for_each_seed(SEEDS, |random| {
        for case in 1..6 {
            let mut network = connected(random);
            let segment = bad_segments(&mut network, 0)[case];
            assert_fails(&mut network, SEND, &[segment], LocalProtection);
            assert!(network.capture.is_empty());
        }
    });
}

#[test]
fn a_read_into_a_bad_sge_writes_nothing() {
    for_each_seed(SEEDS, |random| {
        for case in 0..6 {
            let mut network = connected(random);
            let segment = bad_segments(&mut network, 0)[case];
            let read = SendOp::Read(network.register(1, 100, ALL_RIGHTS).at(0));
            assert_fails(&mut network, read, &[segment], LocalProtection);
            assert_nothing_written(&network);
        }
    });
}

#[test]
fn a_receive_into_a_bad_sge_fails_at_both_ends() {
    for_each_seed(SEEDS, |random| {
        for case in 0..6 {
            let mut network = connected(random);
            let to = bad_segments(&mut network, 1)[case];
            network.hosts[1].post_receive(RC, &[to]).unwrap();
            network.hosts[1].post_receive(RC, &[]).unwrap();
            let from = network.hosts[0].segment(&[2; 100]);
            assert_fails(&mut network, SEND, &[from], RemoteOperation);
            assert_eq!(
                network.hosts[1].qps[RC].receive_results(),
                [Err(LocalProtection), Err(Flushed)]
            );
            assert_nothing_written(&network);
        }
    });
}

#[test]
fn a_receive_that_is_too_short_fails_at_both_ends() {
    for_each_seed(SEEDS, |random| {
        let mut network = connected(random);
        let len = 1 + random.below(10_000);
        let from = network.hosts[0].segment(&random.bytes(len));
        let to = network.hosts[1].segment(&vec![0; len - 1]);
        network.hosts[1].post_receive(RC, &[to]).unwrap();
        assert_fails(&mut network, SEND, &[from], RemoteInvalidRequest);
        assert_eq!(
            network.hosts[1].qps[RC].receive_results(),
            [Err(LocalLength)]
        );
    });
}

#[test]
fn a_bad_registration_fails() {
    for_each_seed(1, |random| {
        for case in 0..4 {
            let mut network = connected(random);
            let mut registration = network.hosts[0].new_region(100, ALL_RIGHTS).registration;
            match case {
                0 => registration.len = 4096,
                1 => registration.key += 1 << 8,
                2 => registration.access = Access::REMOTE_WRITE,
                _ => registration = network.register(0, 100, ALL_RIGHTS).registration,
            }
            assert_fails(
                &mut network,
                SendOp::Register(registration),
                &[],
                MemoryManagement,
            );
        }
    });
}

#[test]
fn requests_before_a_faulty_one_still_succeed() {
    for_each_seed(SEEDS, |random| {
        let mut network = connected(random);
        network.cables[0] = Faults::MIXED;
        let region = network.register(1, REGION_LEN, ALL_RIGHTS);
        let (data, host) = (random.bytes(REGION_LEN), &mut network.hosts[0]);
        let good = host.segment(&data);
        for segment in [good, Segment { key: 0, ..good }, good] {
            host.post(SendOp::Write(region.at(0), None), &[segment])
                .unwrap();
        }
        network.run();
        assert_eq!(
            network.hosts[0].qps[RC].send_results(),
            [Ok(()), Err(LocalProtection), Err(Flushed)]
        );
        assert!(network.hosts[1].region_contents(&region) == data);
        assert_eq!(network.hosts[1].ram.borrow().written, REGION_LEN);
    });
}

#[test]
fn a_full_queue_refuses_a_request_and_the_error_state_flushes_the_rest() {
    let mut network = connected(&mut Generator::new(0));
    let host = &mut network.hosts[0];
    for _ in 0..QUEUE_DEPTH {
        host.post(SEND, &[]).unwrap();
        host.post_receive(RC, &[]).unwrap();
    }
    assert_eq!(host.post(SEND, &[]), Err(Error::NoMemory));
    assert_eq!(host.post_receive(RC, &[]), Err(Error::NoMemory));

    host.set_state(RC, QpState::Error);
    host.post(SEND, &[]).unwrap();
    host.post_receive(RC, &[]).unwrap();
    let flushed = [Err(Flushed); QUEUE_DEPTH as usize + 1];
    assert_eq!(host.qps[RC].send_results(), flushed);
    assert_eq!(host.qps[RC].receive_results(), flushed);
}

// SPDX-License-Identifier: GPL-2.0

//! A program reaches only its own regions, and cannot take the adapter from the kernel's consumers.

mod common;

use common::host::{Host, ALL_RIGHTS, PD, RC, UD};
use common::network::{no_crc, Connection, Network};
use common::ram::TestBus;
use common::random::{for_each_seed, Generator, Random};
use softhca_model::adapter::{McastAttachment, Upcall, EVENTS_IN_A_ROW, QPS_PER_CALL};
use softhca_model::completion::{Completion, WcError};
use softhca_model::cq::{Arming, CqBuffer, MAX_MOVED, SWEEP_BATCH};
use softhca_model::limits::{Limits, MAX_CQS, MAX_MCAST_ATTACHMENTS, MAX_QPS};
use softhca_model::memory::{Access, Pd};
use softhca_model::path::Address;
use softhca_model::qp::attributes::{Changes, InitAttributes, QpState};
use softhca_model::qp::{Qp, FLUSH_BATCH};
use softhca_model::sge::{Payload, SgeList};
use softhca_model::srq::SrqBuffer;
use softhca_model::work::{Destination, ReceiveRequest, SendOp, SendRequest};
use softhca_model::{error::Error, owner::Owner, profile::Profile};
use softhca_wire::{Lid, Packet, PacketBuffer, SendExtension, MAX_PACKET};
use std::{collections::VecDeque, iter, time::Instant};

const LEN: usize = 10_000;
const SEND: SendOp = SendOp::Send(SendExtension::None);

fn connected() -> Network {
    let random = &mut Generator::new(0);
    Network::new(random.fork(), &Connection::random(random))
}

/// Adds an RC QP to host 0 that is ready to send, to a peer that never answers.
fn add_qp(network: &mut Network, owner: Owner, cq: u32, depth: u32) -> Option<u32> {
    let (path, host) = (network.path(0, 0, false), &mut network.hosts[0]);
    let init = InitAttributes {
        owner,
        send_cq: cq,
        receive_cq: cq,
        max_send_wr: depth,
        max_recv_wr: depth,
        ..host.adapter.qp(host.qps[RC].id).unwrap().init
    };
    let qp = Qp::new(RC, init, &Limits::NORMAL, &Profile::NONE).unwrap();
    let id = host.adapter.add_qp(Box::new(qp)).ok()?;
    let changes = Changes {
        state: QpState::ReadyToSend,
        address: Some(path.address),
        timeout: Some(path.timeout),
        peer_qp: Some(0xdead),
        ..Changes::default()
    };
    host.adapter.modify_qp(id, &changes).unwrap();
    Some(id)
}

fn to_state(state: QpState) -> Changes {
    Changes {
        state,
        ..Changes::default()
    }
}

fn empty_send(id: u64) -> SendRequest<TestBus> {
    SendRequest {
        id,
        op: SEND,
        payload: Payload::Sges(SgeList::default()),
        signaled: true,
        solicited: false,
        fenced: false,
    }
}

fn fill_queues(host: &mut Host, qp: u32, depth: u32) {
    for id in 0..depth.into() {
        host.adapter.post_send(qp, empty_send(id)).unwrap();
        let buffers = SgeList::default();
        host.adapter
            .post_receive(qp, ReceiveRequest { id, buffers })
            .unwrap();
    }
}

fn drain(host: &mut Host, cq: u32) -> usize {
    iter::from_fn(|| host.adapter.poll(cq)).count()
}

#[test]
fn data_moves_between_the_regions_of_two_programs() {
    for_each_seed(50, |random| {
        let mut network = Network::new(random.fork(), &Connection::random(random));
        let [source, target, back] = [
            (0, Access::LOCAL_READ),
            (1, ALL_RIGHTS),
            (0, Access::LOCAL_WRITE),
        ]
        .map(|(host, access)| {
            network.hosts[host]
                .new_user_region(PD, LEN, access)
                .unwrap()
        });
        let (data, len) = (random.bytes(LEN), random.below(LEN));
        let host = &mut network.hosts[0];
        host.fill_region(&source, &data);
        host.post(
            SendOp::Write(target.at(LEN - len), None),
            &[source.segment(0, len)],
        )
        .unwrap();
        host.post(SendOp::Read(target.at(LEN - len)), &[back.segment(0, len)])
            .unwrap();
        network.run();
        assert_eq!(network.hosts[0].qps[RC].send_results(), [Ok(()), Ok(())]);
        assert!(network.hosts[0].region_contents(&back)[..len] == data[..len]);
    });
}

#[test]
fn a_request_beyond_its_region_or_its_rights_completes_with_an_error() {
    // The PD and the rights of the READ's own buffer, its offset, and what to flip in its key.
    let write = Access::LOCAL_WRITE;
    for (pd, access, offset, flip) in [
        (Pd(2), write, 0, 0),
        (PD, Access::REMOTE_READ, 0, 0),
        (PD, write, LEN, 0),
        (PD, write, 0, 1),
    ] {
        let mut network = connected();
        let remote = network.hosts[1]
            .new_user_region(PD, LEN, ALL_RIGHTS)
            .unwrap();
        let host = &mut network.hosts[0];
        let mut segment = host
            .new_user_region(pd, LEN, access)
            .unwrap()
            .segment(offset, 1);
        segment.key ^= flip;
        host.post(SendOp::Read(remote.at(0)), &[segment]).unwrap();
        network.run();
        assert_eq!(
            network.hosts[0].qps[RC].send_results(),
            [Err(WcError::LocalProtection)]
        );
    }
}

#[test]
fn a_peer_cannot_invalidate_a_programs_region() {
    let mut network = connected();
    let key = network.hosts[1]
        .new_user_region(PD, LEN, ALL_RIGHTS)
        .unwrap()
        .registration
        .key;
    network.hosts[1].post_receive(RC, &[]).unwrap();
    network.hosts[0]
        .post(SendOp::Send(SendExtension::Invalidate(key)), &[])
        .unwrap();
    network.run();
    assert_eq!(
        network.hosts[0].qps[RC].send_results(),
        [Err(WcError::RemoteInvalidRequest)]
    );
}

#[test]
fn a_peer_may_change_only_what_the_adapter_may_write() {
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        let region = connected().hosts[0].new_user_region(PD, LEN, access);
        assert!(matches!(region, Err(Error::Invalid(_))));
    }
}

#[test]
fn programs_and_the_kernel_each_have_their_share_of_objects() {
    let mut network = connected();
    let mut fill = |owner| {
        let cqs: Vec<_> = iter::from_fn(|| network.hosts[0].create_cq(owner, 1)).collect();
        let qps: Vec<_> = iter::from_fn(|| add_qp(&mut network, owner, cqs[0], 1)).collect();
        let (gid, lid) = ([0xff; 16], Lid(0xc001));
        let attach = |&&qp: &&u32| {
            network.hosts[0]
                .adapter
                .attach(McastAttachment { qp, gid, lid })
                .is_ok()
        };
        let attached = qps.iter().take_while(attach).count();
        (
            [cqs.len(), qps.len(), attached].map(|count| count as u32),
            qps[0],
            cqs[0],
        )
    };
    let (counts, qp, cq) = fill(Owner::Program);
    assert_eq!(counts, [MAX_CQS, MAX_QPS, MAX_MCAST_ATTACHMENTS]);
    // The host itself has four CQs and two QPs.
    assert_eq!(
        fill(Owner::Kernel).0,
        [MAX_CQS - 4, MAX_QPS - 2, MAX_MCAST_ATTACHMENTS]
    );

    network.hosts[0].adapter.remove_qp(qp);
    assert!(add_qp(&mut network, Owner::Kernel, cq, 1).is_none());
    assert!(add_qp(&mut network, Owner::Program, cq, 1).is_some());
}

#[test]
fn the_kernels_packet_does_not_wait_behind_those_of_programs() {
    let mut network = connected();
    network.run();
    let cq = network.hosts[0].create_cq(Owner::Program, 1).unwrap();
    while let Some(qp) = add_qp(&mut network, Owner::Program, cq, 1) {
        fill_queues(&mut network.hosts[0], qp, 1);
    }
    let (peer, host) = (network.hosts[1].qps[RC].id, &mut network.hosts[0]);
    host.post(SEND, &[]).unwrap();
    let mut bytes = [0; MAX_PACKET];
    let destinations = [(); 2].map(|()| {
        let mut buffer = PacketBuffer::new(&mut bytes);
        host.adapter.transmit(&mut buffer, 0).unwrap();
        let packet = Packet::decode(buffer.finish(no_crc), no_crc);
        packet.unwrap().header.transport.destination_qp
    });
    assert!(destinations.contains(&peer));
}

#[test]
fn the_kernels_completion_does_not_wait_behind_the_events_of_programs() {
    let mut network = connected();
    network.hosts[0].use_srq(PD, 1);
    let cq = network.hosts[0].create_cq(Owner::Program, 1).unwrap();
    let failed = to_state(QpState::Error);
    while let Some(qp) = add_qp(&mut network, Owner::Program, cq, 1) {
        network.hosts[0].adapter.modify_qp(qp, &failed).unwrap();
    }
    let Host { adapter, qps, .. } = &mut network.hosts[0];
    adapter
        .shared
        .cqs
        .arm(qps[RC].send_cq, Arming::Next)
        .unwrap();
    adapter.modify_qp(qps[RC].id, &failed).unwrap();
    adapter.post_send(qps[RC].id, empty_send(0)).unwrap();

    let upcalls: Vec<_> = iter::from_fn(|| adapter.next_upcall()).collect();
    assert!(upcalls.len() > MAX_QPS as usize);
    assert!(matches!(upcalls[EVENTS_IN_A_ROW], Upcall::Cq(_)));
}

#[test]
fn a_send_succeeds_although_the_receiver_leaves_as_soon_as_it_has_the_message() {
    for destroys in [false, true] {
        let mut network = connected();
        network.hosts[1].post_receive(RC, &[]).unwrap();
        network.hosts[0].post(SEND, &[]).unwrap();
        while network.hosts[1].qps[RC].receive_completions.is_empty() {
            network.step();
        }
        match destroys {
            true => network.hosts[1].create_qp(RC, PD),
            false => network.hosts[1].set_state(RC, QpState::Reset),
        }
        network.run();
        assert_eq!(network.hosts[0].qps[RC].send_results(), [Ok(())]);
    }
}

/// The driver holds its lock, with interrupts off, for one call.
#[test]
fn when_many_full_qps_time_out_at_once_each_call_flushes_only_a_few_requests() {
    const QPS: usize = 4 * QPS_PER_CALL;
    const DEPTH: u32 = 500;
    let mut network = connected();
    let cq = network.hosts[0]
        .create_cq(Owner::Program, Limits::NORMAL.completions)
        .unwrap();
    for _ in 0..QPS {
        let qp = add_qp(&mut network, Owner::Program, cq, DEPTH).unwrap();
        fill_queues(&mut network.hosts[0], qp, DEPTH);
    }
    let (host, mut bytes) = (&mut network.hosts[0], [0; MAX_PACKET]);
    let mut flushed = Vec::new();
    for now in [network.now, u64::MAX / 2] {
        host.adapter.expire_timers(now);
        flushed.push(drain(host, cq));
        while host.adapter.has_work() {
            host.adapter
                .transmit(&mut PacketBuffer::new(&mut bytes), now);
            flushed.push(drain(host, cq));
        }
    }
    assert_eq!(flushed.iter().sum::<usize>(), QPS * 2 * DEPTH as usize);
    assert!(flushed
        .iter()
        .all(|&count| count <= QPS_PER_CALL * (2 * FLUSH_BATCH + 1)));
}

#[test]
fn the_datagrams_behind_a_failed_one_are_flushed_although_the_qp_has_recovered() {
    const DEPTH: u32 = (4 * QPS_PER_CALL * FLUSH_BATCH) as u32;
    let mut network = connected();
    let address = network.path(0, 0, false).address;
    let host = &mut network.hosts[0];
    let cq = host.create_cq(Owner::Program, DEPTH).unwrap();
    let init = InitAttributes {
        send_cq: cq,
        max_send_wr: DEPTH,
        ..host.adapter.qp(host.qps[UD].id).unwrap().init
    };
    let (adapter, ready) = (&mut host.adapter, to_state(QpState::ReadyToSend));
    let qp = Qp::new(UD, init, &Limits::NORMAL, &Profile::NONE).unwrap();
    let qp = adapter.add_qp(Box::new(qp)).ok().unwrap();
    let datagram = |port| SendRequest {
        op: SendOp::Datagram(
            Destination {
                address: Address { port, ..address },
                qp: 0xdead,
                qkey: 0,
                pkey_index: 0,
            },
            None,
        ),
        ..empty_send(0)
    };
    adapter.modify_qp(qp, &ready).unwrap();
    let wrong_port = adapter.shared.ports.id(2).unwrap();
    adapter.post_send(qp, datagram(wrong_port)).unwrap();
    for _ in 2..DEPTH {
        adapter.post_send(qp, datagram(address.port)).unwrap();
    }
    while adapter.qp(qp).unwrap().attributes.state != QpState::SendError {
        adapter.transmit(&mut PacketBuffer::new(&mut [0; MAX_PACKET]), 0);
    }
    adapter.modify_qp(qp, &ready).unwrap();
    adapter.post_send(qp, datagram(address.port)).unwrap();
    let mut results: Vec<_> = iter::from_fn(|| adapter.poll(cq))
        .map(|(it, _)| it.result.err())
        .collect();
    assert!(results.len() < DEPTH as usize / 2);
    while adapter.has_work() {
        adapter.transmit(&mut PacketBuffer::new(&mut [0; MAX_PACKET]), 0);
    }
    results.extend(iter::from_fn(|| adapter.poll(cq)).map(|(it, _)| it.result.err()));
    let flushed = [Some(WcError::Flushed); DEPTH as usize - 2];
    assert_eq!(
        results,
        [&[Some(WcError::LocalOperation)][..], &flushed, &[None]].concat()
    );
}

fn add_failed_qp(network: &mut Network, cq: u32, depth: u32) -> u32 {
    let qp = add_qp(network, Owner::Program, cq, depth).unwrap();
    network.hosts[0]
        .adapter
        .modify_qp(qp, &to_state(QpState::Error))
        .unwrap();
    qp
}

#[test]
fn a_cq_stays_in_use_while_the_completions_of_reset_qps_leave_it_in_steps() {
    const DEPTH: u32 = 1500;
    for_each_seed(30, |random| {
        let mut network = connected();
        let cq = network.hosts[0]
            .create_cq(Owner::Program, 3 * DEPTH)
            .unwrap();
        let qps = [(); 3].map(|()| add_failed_qp(&mut network, cq, DEPTH));
        let adapter = &mut network.hosts[0].adapter;
        let mut expected = VecDeque::new();
        for id in 0..DEPTH.into() {
            let qp = random.pick(&qps);
            adapter.post_send(qp, empty_send(id)).unwrap();
            expected.extend((qp == qps[2]).then_some(id));
        }
        // Until a reset is over, the consumer may still get that QP's completions.
        let check = |(completion, _): (Completion, _), expected: &mut VecDeque<u64>| {
            assert!(completion.qp != qps[2] || expected.pop_front() == Some(completion.id));
        };
        let mut steps = 0;
        adapter.reset_qp(qps[0]);
        while adapter.discard_completions(qps[0]) {
            steps += 1;
            match random.below(4) {
                0 => adapter.reset_qp(qps[1]),
                1 => check(adapter.poll(cq).unwrap(), &mut expected),
                2 => {
                    let mut buffer =
                        CqBuffer::new(Owner::Program, 3 * DEPTH + steps as u32, &Limits::NORMAL)
                            .unwrap();
                    adapter.shared.cqs.resize(cq, &mut buffer).unwrap();
                }
                _ => {
                    adapter
                        .post_send(qps[2], empty_send(u64::MAX - steps))
                        .unwrap();
                    expected.push_back(u64::MAX - steps);
                }
            }
        }
        assert!(steps as usize >= DEPTH as usize / SWEEP_BATCH);
        adapter.remove_qp(qps[1]);
        let left = iter::from_fn(|| adapter.poll(cq))
            .map(|(completion, _)| (completion.qp, completion.id));
        assert!(left.eq(expected.into_iter().map(|id| (qps[2], id))));

        // All of the QP's slots are free again, and so is all of the CQ.
        adapter
            .modify_qp(qps[0], &to_state(QpState::Error))
            .unwrap();
        fill_queues(&mut network.hosts[0], qps[0], DEPTH);
        assert_eq!(drain(&mut network.hosts[0], cq), 2 * DEPTH as usize);
    });
}

#[test]
fn a_cq_grows_but_does_not_shrink_under_work_that_is_posted() {
    let mut network = connected();
    let cq = network.hosts[0].create_cq(Owner::Program, 3).unwrap();
    let qp = add_qp(&mut network, Owner::Program, cq, 3).unwrap();
    let host = &mut network.hosts[0];
    let resize = |host: &mut Host, size| {
        let mut buffer = CqBuffer::new(Owner::Program, size, &Limits::NORMAL).unwrap();
        host.adapter.shared.cqs.resize(cq, &mut buffer).ok()
    };
    fill_queues(host, qp, 3);
    assert_eq!([resize(host, 6), resize(host, 1)], [Some(6), Some(6)]);
    host.adapter
        .modify_qp(qp, &to_state(QpState::Error))
        .unwrap();
    assert_eq!((resize(host, 5), drain(host, cq)), (None, 6));
}

/// These are the longest calls. With `--release -- --nocapture`, the test shows how long they take.
#[test]
fn the_fullest_queues_that_can_be_resized() {
    let depth = Limits::NORMAL.work_requests;
    let mut network = connected();
    let cq = network.hosts[0]
        .create_cq(Owner::Program, 3 * depth)
        .unwrap();
    for requests in [depth, 1] {
        let qp = add_failed_qp(&mut network, cq, depth);
        fill_queues(&mut network.hosts[0], qp, requests);
    }
    let host = &mut network.hosts[0];
    let mut buffer = CqBuffer::new(Owner::Program, 4 * depth, &Limits::NORMAL).unwrap();
    for _ in 0..2 {
        assert!(host.adapter.shared.cqs.resize(cq, &mut buffer).is_err());
        host.adapter.poll(cq).unwrap();
    }
    let start = Instant::now();
    host.adapter.shared.cqs.resize(cq, &mut buffer).unwrap();
    println!("CQ: {:?}", start.elapsed());
    assert_eq!(drain(host, cq), MAX_MOVED);

    host.use_srq(PD, depth);
    let (srqs, srq) = (&mut host.adapter.shared.srqs, host.srq.unwrap().srq);
    let receive = || ReceiveRequest {
        id: 0,
        buffers: SgeList::default(),
    };
    assert_eq!(
        iter::from_fn(|| srqs.post(srq, receive()).ok()).count(),
        depth as usize
    );
    let mut buffer = SrqBuffer::new(Owner::Program, depth, &Limits::NORMAL).unwrap();
    let start = Instant::now();
    srqs.modify(srq, Some(&mut buffer), None).unwrap();
    println!("SRQ: {:?}", start.elapsed());
    assert_eq!(srqs.post(srq, receive()), Err(Error::NoMemory));
}

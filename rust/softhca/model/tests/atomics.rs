// SPDX-License-Identifier: GPL-2.0

//! An atomic is executed exactly once, whatever the cable does, and only where it has the right.

mod common;

use common::host::{Flags, Region, Segment, ALL_RIGHTS, PD, QUEUE_DEPTH, RC};
use common::network::{Connection, Faults, Network};
use common::random::{for_each_seed, Generator, Random};
use softhca_model::completion::{WcError, WcOpcode};
use softhca_model::{memory::Access, work::RemoteAddress, work::SendOp};
use softhca_wire::{Atomic, AtomicOp, Operation};

/// The offset of the first aligned word in a region.
const WORD: usize = 5;
const LEN: usize = WORD + Atomic::LEN;

fn atomic(region: &Region, offset: usize, op: AtomicOp) -> SendOp {
    let RemoteAddress { address, key } = region.at(offset);
    SendOp::Atomic(Atomic { address, key, op })
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.last_chunk().unwrap())
}

/// Posts atomics and READs of one word, and checks each result. Returns how many atomic requests
/// the cable carried more than once.
fn count_up(random: &mut Generator, faults: Faults) -> usize {
    let mut network = Network::new(random.fork(), &Connection::random(random));
    let region = match random.percent(50) {
        true => network.register(1, LEN, ALL_RIGHTS),
        false => network.hosts[1]
            .new_user_region(PD, LEN, ALL_RIGHTS)
            .unwrap(),
    };
    let mut value = word(&network.hosts[1].region_contents(&region));
    network.cables[0] = faults;

    let mut expected: Vec<(WcOpcode, Segment, u64)> = Vec::new();
    for _ in 0..QUEUE_DEPTH {
        let (operand, found) = (u64::from(random.word()) << 31, value);
        let (opcode, op) = match random.below(3) {
            0 => {
                value = value.wrapping_add(operand);
                (
                    WcOpcode::FetchAdd,
                    atomic(&region, WORD, AtomicOp::FetchAdd(operand)),
                )
            }
            1 => {
                let compare = random.pick(&[value, value, !value]);
                value = if compare == value { operand } else { value };
                let op = AtomicOp::CompareSwap {
                    compare,
                    swap: operand,
                };
                (WcOpcode::CompareSwap, atomic(&region, WORD, op))
            }
            _ => (WcOpcode::Read, SendOp::Read(region.at(WORD))),
        };
        // Without a fence, an earlier READ may see what this request does.
        let fenced = expected.last().is_some_and(|last| last.0 == WcOpcode::Read);
        let result = network.hosts[0].segment(&[0; Atomic::LEN]);
        let flags = Flags {
            fenced,
            ..Flags::default()
        };
        network.hosts[0].post_with(op, &[result], flags).unwrap();
        expected.push((opcode, result, found));
        for _ in 0..random.pick(&[0, 0, 0, 5]) {
            network.step();
        }
    }
    network.run();

    let host = &network.hosts[0];
    assert_eq!(host.qps[RC].send_completions.len(), expected.len());
    for (completion, &(opcode, result, found)) in
        host.qps[RC].send_completions.iter().zip(&expected)
    {
        let success = completion.result.unwrap();
        assert_eq!((success.opcode, success.len), (opcode, Atomic::LEN));
        assert_eq!(word(&host.contents(&[result])), found);
    }
    assert_eq!(word(&network.hosts[1].region_contents(&region)), value);
    let sent = network
        .sent_by(0)
        .filter(|sent| matches!(sent.header.operation, Operation::Atomic(_)));
    sent.count() - expected.iter().filter(|it| it.0 != WcOpcode::Read).count()
}

#[test]
fn each_atomic_finds_what_the_one_before_it_left() {
    for_each_seed(100, |random| assert_eq!(count_up(random, Faults::NONE), 0));
}

#[test]
fn a_repeated_atomic_is_not_executed_again() {
    let mut repeated = 0;
    for_each_seed(300, |random| repeated += count_up(random, Faults::MIXED));
    assert_ne!(repeated, 0);
}

#[test]
fn a_faulty_atomic_fails_and_changes_nothing() {
    let (all, no_atomics) = (ALL_RIGHTS, Access::READ_WRITE);
    // The QP's rights, the region's rights, the word's offset, the buffer's length, the READ depth.
    let cases = [
        ((no_atomics, all, WORD, 8, 1), WcError::RemoteInvalidRequest),
        ((all, no_atomics, WORD, 8, 1), WcError::RemoteAccess),
        ((all, all, WORD - 1, 8, 1), WcError::RemoteInvalidRequest),
        ((all, all, WORD + 8, 8, 1), WcError::RemoteAccess),
        ((all, all, WORD, 7, 1), WcError::LocalLength),
        ((all, all, WORD, 9, 1), WcError::LocalLength),
        ((all, all, WORD, 8, 0), WcError::LocalOperation),
    ];
    for ((access, rights, offset, len, reads), error) in cases {
        let random = &mut Generator::new(0);
        let connection = Connection {
            access,
            reads,
            ..Connection::random(random)
        };
        let mut network = Network::new(random.fork(), &connection);
        let region = network.register(1, LEN + 7, rights);
        let result = network.hosts[0].segment(&vec![0; len]);
        let op = atomic(&region, offset, AtomicOp::FetchAdd(1));
        network.hosts[0].post(op, &[result]).unwrap();
        network.run();
        assert_eq!(network.hosts[0].qps[RC].send_results(), [Err(error)]);
        assert!(network
            .hosts
            .iter()
            .all(|host| host.ram.borrow().written == 0));
    }
}

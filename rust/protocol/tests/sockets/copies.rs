// SPDX-License-Identifier: GPL-2.0

//! Long data is sent from the outbox and read from its frames, until a slow reader would hold those.

use crate::{
    common::{adapter::Abilities, pair::Path},
    node::{Pair, Socket, KINDS},
    program::content,
};

const LEN: usize = 64 << 10;
const PATH: Path = Path {
    mtu: 4096,
    frame_size: 32 << 10,
    credits: [26; 2],
    abilities: Abilities::ALL,
};

fn write(pair: &mut Pair, socket: &Socket, number: usize) {
    assert_eq!(pair.write(socket, &content(number, 0, LEN)), Some(LEN));
}

fn read(pair: &mut Pair, socket: &Socket, number: usize) {
    pair.at(socket).want(socket.id, LEN);
    pair.settle();
    assert!(pair.read(socket, LEN) == Some(content(number, 0, LEN)));
}

/// Two sockets whose window has grown to its limit.
fn busy(pair: &mut Pair, kind: tandem_protocol::socket::Kind) -> [Socket; 2] {
    let [writer, reader] = pair.establish(kind);
    for number in 0..40 {
        write(pair, &writer, number);
        read(pair, &reader, number);
    }
    pair.finish();
    [writer, reader]
}

#[test]
fn long_messages_leave_the_outbox_without_a_copy_and_wait_in_their_frames() {
    for kind in KINDS {
        let pair = &mut Pair::on(PATH, 0);
        let [writer, reader] = busy(pair, kind);
        let before = pair.adapter(0).attached;
        (0..4).for_each(|number| write(pair, &writer, number));
        pair.settle();
        assert!(pair.adapter(0).attached - before > 4 * LEN * 99 / 100);
        assert!(pair.adapter(1).kept() >= 4 * LEN / PATH.frame_size);
        (0..4).for_each(|number| read(pair, &reader, number));
        assert_eq!(pair.adapter(1).kept(), 0);
    }
}

#[test]
fn a_reader_that_leaves_frames_for_a_whole_tick_gets_copies() {
    for kind in KINDS {
        let pair = &mut Pair::on(PATH, 0);
        let [writer, reader] = busy(pair, kind);
        (0..4).for_each(|number| write(pair, &writer, number));
        read(pair, &reader, 0);
        pair.tick(0);
        assert_ne!(pair.adapter(1).kept(), 0);
        pair.tick(1);
        assert_eq!(pair.adapter(1).kept(), 0);
        (1..4).for_each(|number| read(pair, &reader, number));
    }
}

#[test]
fn a_replay_at_another_mtu_has_none_of_the_old_seals() {
    for kind in KINDS {
        let pair = &mut Pair::on(PATH, 0);
        let [writer, reader] = busy(pair, kind);
        (0..4).for_each(|number| write(pair, &writer, number));
        for mtu in [256, 1024] {
            while pair.send(0) {}
            pair.deliver(0);
            pair.reconnect(Path { mtu, ..PATH });
            pair.flush(1);
        }
        (0..4).for_each(|number| read(pair, &reader, number));
    }
}

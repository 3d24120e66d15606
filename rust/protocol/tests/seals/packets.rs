// SPDX-License-Identifier: GPL-2.0

//! The SENDs that a faulty network can make of the packets that were sent in one direction.
//!
//! A SEND is any sequence of those packets in which all but the last are of the full MTU. Adapters
//! enforce that much.

use crate::common::{sender::Sender, Dice};
use tandem_protocol::{flow::Payload, wire::seal::Seals};

/// Returns the frame that is due, if any, with its seals.
pub fn send(sender: &mut Sender, seals: &mut Seals, payload: &mut impl Payload) -> Option<Vec<u8>> {
    sender.send(payload);
    let mut frame = sender.frames.pop_front()?;
    let len = frame.len();
    frame.resize(2 * len, 0);
    let len = seals.close(&mut frame, len).unwrap();
    frame.truncate(len);
    Some(frame)
}

/// Returns the frame in `send`, if its seals are right.
pub fn open(seals: &mut Seals, send: &[u8]) -> Option<Vec<u8>> {
    let mut frame = send.to_vec();
    let len = seals.open(&mut frame)?;
    frame.truncate(len);
    Some(frame)
}

pub struct Packets<'a> {
    mtu: usize,
    all: Vec<&'a [u8]>,
    full: Vec<&'a [u8]>,
}

impl<'a> Packets<'a> {
    pub fn of(frames: &'a [Vec<u8>], mtu: usize) -> Self {
        let all: Vec<_> = frames.iter().flat_map(|it| it.chunks(mtu)).collect();
        let full = all.iter().copied().filter(|it| it.len() == mtu).collect();
        Self { mtu, all, full }
    }

    /// Visits every SEND of at most `count` packets.
    pub fn each_send(&self, count: usize, mut visit: impl FnMut(&[u8])) {
        self.extend(&mut Vec::new(), count, &mut visit);
    }

    fn extend(&self, send: &mut Vec<u8>, count: usize, visit: &mut impl FnMut(&[u8])) {
        let len = send.len();
        for packet in &self.all {
            send.extend_from_slice(packet);
            visit(send);
            if count > 1 && packet.len() == self.mtu {
                self.extend(send, count - 1, visit);
            }
            send.truncate(len);
        }
    }

    /// `frame` after a few random faults. `other` is another frame.
    pub fn damage(&self, frame: &[u8], other: &[u8], dice: &mut impl Dice) -> Vec<u8> {
        let mut send: Vec<_> = frame.chunks(self.mtu).collect();
        let other: Vec<_> = other.chunks(self.mtu).collect();
        for _ in 0..dice.pick(&[1, 1, 2, 4]) {
            let [at, second] = [(); 2].map(|()| dice.between(0, send.len() - 1));
            let same = at.min(other.len() - 1);
            match dice.roll(8) {
                0 => send.insert(at, send[second]),
                1 if send.len() > 1 => drop(send.remove(at)),
                2 => send.swap(at, second),
                3 => send[at] = dice.pick(&self.all),
                4 => send[at] = other[same],
                5 => send = [&other[..same], &send[at..]].concat(),
                6 => send = [&send[..at], &other[same..]].concat(),
                _ => send.push(dice.pick(&self.all)),
            }
        }
        let last = send.len() - 1;
        for packet in send[..last].iter_mut().filter(|it| it.len() < self.mtu) {
            *packet = dice.pick(&self.full);
        }
        send.concat()
    }
}

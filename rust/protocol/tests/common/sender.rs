// SPDX-License-Identifier: GPL-2.0

//! One end's link, with a queue that stands in for the network.

use std::collections::VecDeque;
use tandem_protocol::{
    flow::{Link, Payload, FREE_FRAMES},
    wire::hello::Hello,
};

pub struct Sender {
    pub link: Link,
    /// The frames in flight: sent, but not yet received by the peer.
    pub frames: VecDeque<Vec<u8>>,
    peer_receives: usize,
}

impl Sender {
    pub fn new(ours: &Hello, theirs: &Hello) -> Self {
        Self {
            link: Link::new(ours, theirs),
            frames: VecDeque::new(),
            peer_receives: usize::from(theirs.window) + FREE_FRAMES,
        }
    }

    /// Sends one frame, if one is due.
    pub fn send(&mut self, payload: &mut impl Payload) -> bool {
        self.send_within(payload, usize::MAX)
    }

    /// The same, in at most `room` bytes.
    pub fn send_within(&mut self, payload: &mut impl Payload, room: usize) -> bool {
        if !self.link.is_due(payload) {
            return false;
        }
        // A real send buffer holds old data, and may be larger than the peer's receive buffers.
        let mut buffer = vec![0xa5; room.min(self.link.frame_size() + 16)];
        let (_, len) = self.link.write(&mut buffer, payload).unwrap();
        assert!(len <= self.link.frame_size());
        buffer.truncate(len);
        self.frames.push_back(buffer);
        assert!(
            self.frames.len() <= self.peer_receives,
            "a frame would find no receive"
        );
        true
    }
}

// SPDX-License-Identifier: GPL-2.0

//! One end of a connection, with the frames that it has sent.

use std::collections::VecDeque;
use tandem_protocol::{
    flow::{Link, Payload, FREE_FRAMES},
    wire::hello::Hello,
};

pub struct Wire {
    pub link: Link,
    /// Sent, and not yet taken in by the peer.
    pub frames: VecDeque<Vec<u8>>,
    peer_receives: usize,
}

impl Wire {
    pub fn new(ours: &Hello, theirs: &Hello) -> Self {
        Self {
            link: Link::new(ours, theirs),
            frames: VecDeque::new(),
            peer_receives: usize::from(theirs.window) + FREE_FRAMES,
        }
    }

    /// Sends one frame, if one is due.
    pub fn send(&mut self, payload: &mut impl Payload) -> bool {
        if !self.link.is_due(payload) {
            return false;
        }
        // A send buffer is never clean, and may be larger than the peer's receives.
        let mut buffer = vec![0xa5; self.link.frame_size() + 16];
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

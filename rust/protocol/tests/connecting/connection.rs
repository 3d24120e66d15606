// SPDX-License-Identifier: GPL-2.0

//! A simulated connection, whose ends run the real keep-alive and progress code.

use crate::fabric::{Fabric, Ms, Path};
use std::{cell::RefCell, rc::Rc, time::Duration};
use tandem_protocol::{
    policy::{Counts, Instant, Keepalive, Progress},
    wire::{hello::Hello, refusal::Refusal, Side},
};

pub fn instant(time: Ms) -> Instant {
    Instant::from_nanos(time * 1_000_000)
}

/// When a worker wakes if it asks for `delay` at `now`.
pub fn after(now: Ms, delay: Duration) -> Ms {
    now + delay.as_nanos().div_ceil(1_000_000) as Ms
}

/// The answer to a REQ.
#[derive(Clone, Copy)]
pub enum Reply {
    Accepted(Hello),
    Refused(Refusal),
    NoListener,
    QueueFull,
    Mtu(u32),
    BadAlternate,
}

/// What the two ends share. Each array is indexed by [`Side`].
pub struct Connection {
    pub path: Path,
    pub alternate: Option<Path>,
    pub reply: Option<Reply>,
    pub is_rtu_sent: bool,
    /// A DREQ or a REJ has got through.
    pub is_closed: bool,
    /// How many ends have a QP for it.
    ends: usize,
    sent: [u64; 2],
    delivered: [u64; 2],
    credits_returned: [u64; 2],
    /// Whether any of the primary's frames has arrived.
    pub has_carried_data: bool,
}

pub type Shared = Rc<RefCell<Connection>>;

impl Connection {
    pub fn new(path: Path, alternate: Option<Path>) -> Shared {
        Rc::new(RefCell::new(Self {
            path,
            alternate,
            reply: None,
            is_rtu_sent: false,
            is_closed: false,
            ends: 0,
            sent: [0; 2],
            delivered: [0; 2],
            credits_returned: [0; 2],
            has_carried_data: false,
        }))
    }

    pub fn is_working(&self, fabric: &Fabric) -> bool {
        self.is_rtu_sent && self.ends == 2 && fabric.carries_data(self.path)
    }

    /// RC resends, so frames wait while the path is broken. Each frame returns the credits for all
    /// that its sender has received.
    fn deliver(&mut self, fabric: &Fabric) {
        let flows = [fabric.carries_data(self.path), fabric.is_up(self.path)];
        for (from, to) in [(0, 1), (1, 0)] {
            if self.ends == 2 && flows[from] && self.delivered[from] != self.sent[from] {
                self.delivered[from] = self.sent[from];
                self.credits_returned[to] = self.delivered[to];
            }
        }
        self.has_carried_data |= self.delivered[Side::Primary as usize] != 0;
    }
}

/// Why an end gives up its connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Closed,
    Silent,
    HandshakeOverdue,
}

/// One end of a connection.
pub struct End {
    pub connection: Shared,
    side: usize,
    pub keepalive: Keepalive,
    pub progress: Progress,
}

impl End {
    pub fn new(now: Ms, connection: Shared, side: Side, timeout_ms: u32) -> Self {
        connection.borrow_mut().ends += 1;
        Self {
            connection,
            side: side as usize,
            keepalive: Keepalive::new(instant(now), Duration::from_millis(timeout_ms.into())),
            progress: Progress::new(instant(now), 0),
        }
    }

    /// Ends the handshake, and sends the first frame.
    pub fn establish(&mut self, now: Ms, theirs: &Hello) {
        self.keepalive.establish(instant(now), theirs.timeout_ms);
        self.progress.establish(instant(now));
        self.connection.borrow_mut().sent[self.side] += 1;
    }

    pub fn poll(&mut self, fabric: &Fabric) -> Option<Ending> {
        let (now, mut connection) = (instant(fabric.now), self.connection.borrow_mut());
        if connection.is_closed {
            return Some(Ending::Closed);
        }
        if !self.keepalive.is_established() {
            let is_overdue = self.keepalive.is_handshake_overdue(now);
            return is_overdue.then_some(Ending::HandshakeOverdue);
        }
        connection.deliver(fabric);
        let counts = Counts {
            frames_received: connection.delivered[1 - self.side],
            credits_spent: connection.sent[self.side],
            credits_returned: connection.credits_returned[self.side],
            ..Counts::default()
        };
        self.progress.update(now, counts);
        if self.keepalive.is_peer_silent(now, counts.frames_received) {
            return Some(Ending::Silent);
        }
        let progress = Some(&self.progress);
        if (self.keepalive).is_heartbeat_due(now, counts.credits_spent, progress) {
            connection.sent[self.side] += 1;
        }
        None
    }

    /// Tells the other end, if the path allows.
    pub fn close(self, fabric: &Fabric) {
        let mut connection = self.connection.borrow_mut();
        connection.is_closed |= fabric.is_up(connection.path);
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.connection.borrow_mut().ends -= 1;
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A receiver's view of a window: that of one stream, or that of all streams together.

use crate::wire::segment::WORD;

/// When a window's sender is told of more room.
///
/// The limit normally rises by half the window at a time. If the sender may be stuck, a step of 1/18 is
/// enough. So it can always finish a message of 8/9 of the window.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    usual: u64,
    small: u64,
    /// A sender with less than this left may be stuck.
    least: u64,
}

impl Steps {
    pub(super) fn new(window: u64, least: u64) -> Self {
        Self {
            usual: window / 2,
            small: window / 18,
            least,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// The limit that the sender was last given, and how much of that it has left.
    advertised: u64,
    left: u64,
}

impl Allowance {
    pub(super) fn new(window: u64) -> Self {
        Self {
            advertised: window,
            left: window,
        }
    }

    /// Counts `len` received bytes, if the sender was allowed to send them.
    #[inline]
    pub(super) fn spend(&mut self, len: u64) -> bool {
        self.left
            .checked_sub(len)
            .map(|left| self.left = left)
            .is_some()
    }

    /// Whether the sender cannot send another word.
    #[inline]
    pub(super) fn is_used_up(&self) -> bool {
        self.left < WORD as u64
    }

    /// Whether to tell the sender that the receiver can take `room` more bytes.
    #[inline]
    pub(super) fn is_due(&self, room: u64, steps: &Steps) -> bool {
        let freed = room.saturating_sub(self.left);
        freed >= steps.small && (freed >= steps.usual || self.left < steps.least)
    }

    /// Allows `room` more bytes, and returns the limit to send. It never goes down.
    #[inline]
    pub(super) fn advertise(&mut self, room: u64) -> u64 {
        let freed = room.saturating_sub(self.left);
        (self.advertised, self.left) = (self.advertised.wrapping_add(freed), self.left + freed);
        self.advertised
    }
}

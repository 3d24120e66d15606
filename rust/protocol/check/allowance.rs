// SPDX-License-Identifier: GPL-2.0

//! Limits how much a check generates or verifies before it lets go of its spin lock.

use crate::wire::frame::MAX_FRAME;

/// Even an empty message takes some work.
const LEAST_COST: usize = 64;

/// What is left of one frame's worth of bytes.
pub struct Allowance {
    left: usize,
    has_refused: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            left: MAX_FRAME,
            has_refused: false,
        }
    }
}

impl Allowance {
    /// Whether `len` more bytes may be handled now. A new allowance has room for [`MAX_FRAME`].
    #[inline]
    pub fn take(&mut self, len: usize) -> bool {
        match self.left.checked_sub(len.max(LEAST_COST)) {
            Some(left) if !self.has_refused => self.left = left,
            _ => self.has_refused = true,
        }
        !self.has_refused
    }

    /// Whether work was put off, so that the caller must come back with a new allowance.
    #[inline]
    pub fn has_refused(&self) -> bool {
        self.has_refused
    }
}

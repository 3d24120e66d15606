// SPDX-License-Identifier: GPL-2.0

//! Tandem's wire protocol, as state machines over byte slices: no kernel call, no clock and no I/O.
//!
//! After a [`hello::Hello`] each way, a [`link::Link`] exchanges [`frame`]s under credits, on behalf of
//! a [`link::Payload`]: a [`check::Check`], a [`transfer::Transfer`] or a [`channel::Channel`].
//! `Documentation/developer/protocol.rst` gives the formats.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

pub mod card;
pub mod channel;
pub mod check;
pub mod frame;
pub mod hello;
pub mod link;
pub mod number;
pub mod pattern;
pub mod refusal;
pub mod seal;
pub mod transfer;

/// The largest message.
pub const MAX_MESSAGE: usize = 1 << 20;

/// Something that a correct peer never sends. It ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

impl core::fmt::Display for Violation {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str(self.0)
    }
}

/// Fails with `complaint` unless `condition` holds.
#[inline]
fn require(condition: bool, complaint: &'static str) -> Result<(), Violation> {
    condition.then_some(()).ok_or(Violation(complaint))
}

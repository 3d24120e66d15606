// SPDX-License-Identifier: GPL-2.0

//! Checks: traffic with a known [`pattern`], every byte of which the receiver verifies.
//!
//! [`Check`] implements the modes `ping` and `stream`, and [`transfer::Transfer`] the modes `read`
//! and `write`. Each is a [`Payload`](crate::flow::Payload) that ends with a [`Verdict`].
//!
//! A new mode needs a number and a name in [`Mode`](crate::wire::hello::Mode), its state machine
//! here, and its buffers and verbs in `rust/tandem/check/`.

pub mod pattern;
pub mod transfer;
mod two_sided;
mod verdict;

pub use two_sided::Check;
pub use verdict::Verdict;

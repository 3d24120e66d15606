// SPDX-License-Identifier: GPL-2.0

//! Checks: traffic with a known [`pattern`], every byte of which the receiver verifies.
//!
//! [`Check`] implements the modes `ping` and `stream`, and [`transfer::Transfer`] the modes `read`
//! and `write`. Each is a [`Payload`](crate::flow::Payload) that ends with a [`Verdict`].
//!
//! `rust/tandem/check.rs` lists the steps to add a mode.

mod allowance;
pub mod pattern;
pub mod transfer;
mod two_sided;
mod verdict;

pub use allowance::Allowance;
pub use two_sided::Check;
pub use verdict::Verdict;

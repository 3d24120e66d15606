// SPDX-License-Identifier: GPL-2.0

//! The channel's device: two ends with real credits and seals, and the programs that use them.
//!
//! A seeded test that fails prints its seed. `SEED=n` repeats only that seed, and prints each
//! event.

mod answers;
#[path = "../common/mod.rs"]
mod common;
mod limits;
mod rig;
mod seeded;
mod simulation;
mod transfers;

// SPDX-License-Identifier: GPL-2.0

//! The sockets' connections, driven as the kernel drives them.
//!
//! Only `Pair::finish` and `expire` stand for timers, so elsewhere a missing window, acknowledgement or
//! wake-up shows as a deadlock. The tests in `hostile` add a peer that breaks the rules at random.

mod addresses;
#[path = "../common/mod.rs"]
mod common;
mod copies;
mod crowd;
mod data;
mod lifecycle;
mod node;
mod program;
mod violations;

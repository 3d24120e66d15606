// SPDX-License-Identifier: GPL-2.0

//! Flow control: credits keep a sender from overrunning the peer's posted receives.
//!
//! Each end starts with the peer's *window* of credits. Sending a frame costs one credit, and any
//! frame can return credits. A receiver handles each frame at once, so credits always come back.
//!
//! A receiver may have nothing to send, or no credit to send it with. Once it owes half its window
//! or more, it then returns the credits in a [`FREE`](crate::wire::frame::FREE) frame, which costs none. At
//! most [`FREE_FRAMES`] such frames can be in flight.
//!
//! A [`Link`] does this accounting for one end, and a [`Payload`] supplies the frames' content.

mod link;
mod payload;

pub use link::{Alternate, Link, LongestFrame, FREE_FRAMES};
pub use payload::{Demand, Payload, Traffic};

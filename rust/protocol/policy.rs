// SPDX-License-Identifier: GPL-2.0

//! An endpoint's decisions: which path to try and when, whom to admit, and when to give up.
//!
//! Nothing here allocates, reads a clock or draws a random number. The caller supplies all three, so
//! the same code runs in the kernel and in a simulation on the host.
//!
//! | Who | Decides with |
//! |---|---|
//! | A primary | [`ports`], and [`Connector`], which combines [`Backoff`], the rotation of [`Candidate`]s and `connect_timeout_ms` |
//! | A check with several connections | [`Spread`] |
//! | A secondary | [`admission`] and [`ReconnectDeadline`] |
//! | Each connection | [`queues`], [`Keepalive`], [`Progress`] and [`Arming`] |
//! | The sockets | [`lanes`] |

pub mod admission;
mod arming;
mod backoff;
mod candidate;
mod connector;
mod deadline;
mod keepalive;
pub mod lanes;
mod list;
pub mod ports;
mod progress;
pub mod queues;
mod round;
mod spread;
mod time;

pub use arming::Arming;
pub use backoff::Backoff;
pub use candidate::{Candidate, Route};
pub use connector::{Connector, Failure, Next, Platform};
pub use deadline::ReconnectDeadline;
pub use keepalive::Keepalive;
pub use list::{List, OutOfMemory};
pub use progress::{Counts, Progress};
pub use round::Stage;
pub use spread::{Preference, Spread};
pub use time::Instant;

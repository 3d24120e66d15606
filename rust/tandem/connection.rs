// SPDX-License-Identifier: GPL-2.0

//! One connection, whatever it carries.
//!
//! [`workload`] has the traits that checks and channels implement. [`prepare`] makes a queue pair and
//! starts its handshake. From then on a [`session::Session`] runs in the queue pair's callbacks, and
//! a [`supervisor::Supervisor`] watches the connection from the endpoint's worker.

pub(crate) mod alternate;
pub(crate) mod authentication;
pub(crate) mod carrying;
pub(crate) mod context;
mod diagnosis;
pub(crate) mod ending;
mod framing;
pub(crate) mod latency;
pub(crate) mod log;
pub(crate) mod prepare;
pub(crate) mod ready;
pub(crate) mod session;
pub(crate) mod stats;
pub(crate) mod supervisor;
pub(crate) mod transport;
pub(crate) mod view;
pub(crate) mod workload;

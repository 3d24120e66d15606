// SPDX-License-Identifier: GPL-2.0

//! Tandem's wire protocol, as state machines over byte slices: no kernel call, no clock and no I/O.
//!
//! After a [`wire::hello::Hello`] each way, a [`flow::Link`] exchanges [`wire::frame`]s under credits, on behalf of
//! a [`flow::Payload`]: a [`check::Check`], a [`check::transfer::Transfer`] or a [`channel::Channel`].
//! `Documentation/developer/protocol.rst` gives the formats.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

pub mod channel;
pub mod check;
pub mod flow;
pub mod policy;
pub mod settings;
pub mod wire;

// SPDX-License-Identifier: GPL-2.0

//! Tandem's protocol and decisions. This crate makes no kernel call, reads no clock and does no
//! I/O, so it is also built and tested on the host.
//!
//! The modules form layers. Each may import only from the layers above it in this list:
//!
//! - [`wire`]: the formats of the handshake and of frames.
//! - [`flow`]: flow control, which decides when a frame is sent.
//! - [`stream`]: many streams over one connection after another.
//! - Side by side, without importing each other: [`check`], [`channel`] and [`socket`] fill and
//!   read frames, [`auth`] proves that both ends hold a key,
//!   [`policy`] decides when and where to connect, and [`settings`] parses the configuration.
//!
//! `Documentation/developer/protocol.rst` specifies the wire protocol.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

pub mod auth;
pub mod channel;
pub mod check;
pub mod flow;
pub mod policy;
pub mod settings;
pub mod socket;
pub mod stream;
pub mod wire;

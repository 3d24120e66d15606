// SPDX-License-Identifier: GPL-2.0

//! No way of repeating, dropping or splicing a connection's packets gets wrong bytes through.

mod channel;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod packets;
mod trailer;

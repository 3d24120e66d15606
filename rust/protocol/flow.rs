// SPDX-License-Identifier: GPL-2.0

//! Flow control.

mod link;

pub use link::*;

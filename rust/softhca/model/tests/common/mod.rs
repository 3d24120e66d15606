// SPDX-License-Identifier: GPL-2.0

//! A simulation of two hosts with an adapter each, for the tests and the fuzz target.
//!
//! Every run checks two things, whatever else it tests. `ram` panics if an adapter accesses memory
//! that no work request or region grants to it. `host` panics if a work request completes twice or
//! out of order.

// Each test uses only a part.
#![allow(dead_code)]

pub mod host;
pub mod junk;
pub mod network;
pub mod ram;
pub mod random;

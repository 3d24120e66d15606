// SPDX-License-Identifier: GPL-2.0

//! One connection: its set-up, its data path and its supervision.

pub(crate) mod alternate;
pub(crate) mod diagnosis;
pub(crate) mod prepare;
pub(crate) mod progress;
pub(crate) mod session;
pub(crate) mod stats;
pub(crate) mod supervisor;

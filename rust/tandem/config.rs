// SPDX-License-Identifier: GPL-2.0

//! An endpoint's settings.

#[macro_use]
mod keys;

mod names;
mod settings;

pub(crate) use names::{Allowed, PeerName, Selector};
pub(crate) use settings::{refuse, Role, Route, Settings, Shown, KEYS};

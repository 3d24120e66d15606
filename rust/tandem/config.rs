// SPDX-License-Identifier: GPL-2.0

//! An endpoint's settings inside the kernel.
//!
//! The list of settings and their parser are in [`tandem_protocol::settings`], which is tested on
//! the host. This folder adds the module parameters, and compares the settings with real ports and
//! paths.

mod parameters;
mod selector;
mod settings;

pub(crate) use parameters::has_sockets;
pub(crate) use selector::Selector;
pub(crate) use settings::{refuse, Settings};
pub(crate) use tandem_protocol::{
    policy::Route,
    settings::{Allowed, Role, Shown, KEYS},
};

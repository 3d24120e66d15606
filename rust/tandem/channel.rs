// SPDX-License-Identifier: GPL-2.0

//! The channel: the workload that carries users' messages once and in order, across reconnects.
//!
//! Its rules are in [`tandem_protocol::channel`]. This folder adds the lock, the waiting and the
//! copying. A [`SharedChannel`] is an endpoint's end of the channel. A connection reaches that through
//! [`workload`], and an open file or a module through a [`User`].

mod closing;
mod device;
mod shared;
mod user;
mod workload;

pub(crate) use device::Device;
pub(crate) use shared::SharedChannel;
pub(crate) use tandem_protocol::channel::{Access, Exit};
pub(crate) use user::User;
pub(crate) use workload::GOODBYE_MS;

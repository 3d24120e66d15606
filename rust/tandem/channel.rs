// SPDX-License-Identifier: GPL-2.0

//! The channel: the workload that carries users' messages once and in order, across reconnects.
//!
//! A reset discards the channel's state, and what lies between two resets is a *generation*.
//! [`Generations`] holds an endpoint's current [`generation::Generation`]. A connection reaches that
//! through an [`attachment::Attachment`], and an open file or a module through a [`User`].

mod attachment;
mod device;
mod generation;
mod generations;
mod user;
mod workload;

pub(crate) use generations::Generations;
pub(crate) use user::User;

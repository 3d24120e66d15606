// SPDX-License-Identifier: GPL-2.0

//! An endpoint's channel.
//!
//! A [`Generations`] holds one [`generation::Generation`] at a time: the buffers and state of one generation. Connections
//! reach it through an [`Attachment`], and files and modules through a [`user::User`].

mod api;
mod device;
mod generation;
mod generations;
mod user;

pub use api::Channel;
pub(crate) use generation::Attachment;
pub(crate) use generations::Generations;

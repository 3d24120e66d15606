// SPDX-License-Identifier: GPL-2.0

//! An endpoint's channel.
//!
//! A [`Hub`] holds one [`pipe::Pipe`] at a time: the buffers and state of one generation. Connections
//! reach it through an [`Attachment`], and files and modules through a [`user::User`].

mod api;
mod device;
mod hub;
mod pipe;
mod user;

pub use api::Channel;
pub(crate) use hub::Hub;
pub(crate) use pipe::Attachment;

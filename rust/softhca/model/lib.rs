// SPDX-License-Identifier: GPL-2.0

//! A model of an InfiniBand adapter: one state machine, [`adapter::Adapter`].
//!
//! Verbs, received packets and the time are arguments of its methods. The caller then fetches the
//! packets to send and the upcalls to make. The model never sleeps, locks or calls a consumer, and
//! only its constructors allocate. It allocates and accesses memory through a [`bus::Bus`].
//!
//! This crate makes no kernel call, so it also builds on the host, where `tests/` runs it on
//! simulated cables.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

pub mod adapter;
pub mod bus;
pub mod completion;
pub mod cq;
pub mod error;
pub mod event;
pub mod limits;
pub mod management;
pub mod memory;
pub mod owner;
pub mod path;
pub mod port;
pub mod profile;
pub mod qp;
pub mod resources;
pub mod sge;
pub mod srq;
pub mod work;

mod ring;
mod schedule;
mod table;

// SPDX-License-Identifier: GPL-2.0

//! The node's devices and ports, and the choice of a path to the peer.
//!
//! The decisions are in [`tandem_protocol::policy`], where they are tested on the host. This folder
//! supplies the kernel's facts to them, and puts their failures into words.

pub(crate) mod admission;
pub(crate) mod candidate;
pub(crate) mod clock;
mod devices;
pub(crate) mod fault;
mod ports;
pub(crate) mod retry;

pub(crate) use devices::{Fabric, Observer, Qp1Monitor, Watch};
pub(crate) use ports::{check_cm, choose_own_address, keep_active, keep_passing, OwnAddress};

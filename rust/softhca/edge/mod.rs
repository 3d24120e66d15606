// SPDX-License-Identifier: GPL-2.0

//! Where the adapter meets C: the verbs that `ib_core` calls, the calls back to consumers, the
//! netdevs, and memory access by DMA address.

mod attributes;
mod cable;
mod consumer;
mod device;
mod dma;
mod engine;
mod faults;
mod objects;
mod queries;
mod requests;
mod shim;
mod verbs;

pub(crate) use cable::Netdev;
pub(crate) use consumer::{CqHandle, QpHandle};
pub(crate) use device::Device;
pub(crate) use dma::{Bus, DmaBuffer};

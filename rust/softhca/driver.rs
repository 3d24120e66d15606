// SPDX-License-Identifier: GPL-2.0

//! The driver, which connects the model to the kernel: the verbs that `ib_core` calls, the upcalls
//! to consumers, the netdevs, and access to the kernel's and programs' memory.

mod attributes;
mod bus;
mod cable;
mod charge;
mod codes;
mod device;
mod dma;
mod engine;
mod faults;
mod netdev;
mod objects;
mod pinned;
mod queries;
mod regions;
mod requests;
mod settings;
mod shim;
mod srq;
mod stand_in;
mod upcall;
mod verbs;

pub(crate) use device::Device;
pub(crate) use settings::{parse_netdevs, Settings};

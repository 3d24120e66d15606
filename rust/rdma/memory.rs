// SPDX-License-Identifier: GPL-2.0

//! Memory for one-sided RDMA.
//!
//! One end makes a [`Region`], exposes it with [`SendQueue::expose`], and tells its peer the
//! [`Remote`] that this gives. The peer then moves bytes between that and a [`Buffer`] of its own,
//! with [`SendQueue::read`] and [`SendQueue::write`]. `samples/rdma_rping.rs` does both.
//!
//! The memory of a buffer or region outlives its device. Dropping either is allowed anywhere.
//!
//! [`SendQueue::expose`]: crate::qp::SendQueue::expose
//! [`SendQueue::read`]: crate::qp::SendQueue::read
//! [`SendQueue::write`]: crate::qp::SendQueue::write

mod buffer;
pub(crate) mod dma;
mod owner;
pub(crate) mod pd;
mod raw;
mod region;
mod remote;

pub use buffer::Buffer;
pub(crate) use owner::OWNER_NAMES;
pub(crate) use pd::ProtectionDomain;
pub(crate) use raw::RawMemory;
pub use region::{Invalidation, Region};
pub use remote::Remote;

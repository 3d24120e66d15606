// SPDX-License-Identifier: GPL-2.0

//! Memory for one-sided RDMA, which is READ and WRITE, and [`Chunk`]s to send from.
//!
//! The target creates a [`Region`] and exposes it with [`SendQueue::expose`]. That returns a
//! [`Remote`], the region's address and key, which the target sends to its peer. The peer then
//! copies bytes between the region and a [`Buffer`] of its own, with [`SendQueue::read`] and
//! [`SendQueue::write`].
//!
//! This memory belongs to the library, and suits a [`crate::qp`] handler that must not sleep. To
//! transfer pages of your own, or to READ on iWARP, use [`crate::io`].
//!
//! The memory of a buffer or region stays valid after its device is removed. Both can be dropped in
//! any context.
//!
//! # Examples
//!
//! ```
//! use kernel::prelude::*;
//! use rdma::{
//!     memory::{Buffer, Region, Remote},
//!     qp::{Handler, SendQueue},
//!     Access,
//! };
//!
//! /// Lets its peer read a region. Its QP's `Config::remote_access` must allow reads too.
//! struct Target(Region);
//!
//! impl Target {
//!     fn publish(&mut self, send: &mut SendQueue<'_>) -> rdma::Result {
//!         self.0.copy_from(0, b"hello")?;
//!         let remote = send.expose(&mut self.0, Access::Read)?;
//!         send.send(&remote.to_bytes())
//!     }
//! }
//!
//! /// Reads each region that its peer announces. It has no buffer while a READ is in progress.
//! struct Initiator(Option<Buffer>);
//!
//! impl Handler for Initiator {
//!     fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
//!         let Ok(bytes) = message.try_into() else { return };
//!         let Some(buffer) = self.0.take() else { return };
//!         if let Err(refused) = send.read(buffer, Remote::from_bytes(bytes)) {
//!             pr_err!("{}\n", refused.0);
//!             self.0 = Some(refused.1);
//!         }
//!     }
//!
//!     fn transferred(&mut self, _send: &mut SendQueue<'_>, buffer: Buffer) {
//!         pr_info!("the first byte is {:?}\n", buffer.segments().flatten().next());
//!         self.0 = Some(buffer);
//!     }
//! }
//! ```
//!
//! [`SendQueue::expose`]: crate::qp::SendQueue::expose
//! [`SendQueue::read`]: crate::qp::SendQueue::read
//! [`SendQueue::write`]: crate::qp::SendQueue::write

mod buffer;
mod chunk;
pub(crate) mod dma;
pub(crate) mod owner;
pub(crate) mod pd;
mod raw;
mod region;
mod remote;

pub use buffer::Buffer;
pub use chunk::Chunk;
pub(crate) use owner::OWNER_NAMES;
pub(crate) use pd::ProtectionDomain;
pub(crate) use raw::RawMemory;
pub(crate) use region::IOVA;
pub use region::{Invalidation, Region};
pub use remote::Remote;

// SPDX-License-Identifier: GPL-2.0

//! What the device's channel and those of the sockets ask of a queue pair, so that long data is not copied.

use super::prepare::QpSetup;
use core::ops::{Deref, DerefMut, Range};
use rdma::{memory::Chunk, qp};
use tandem_protocol::stream::Gather;

/// Data of this length is sent from where it is kept, and a frame of this length is kept where it arrives.
/// For less, a copy is cheaper than a DMA mapping.
pub(crate) const LONG: usize = 4096;

/// More credits than a check gives. Each return of credits wakes a writer that waits for room, and this
/// nearly halves their number.
const WINDOW: usize = 26;
/// Enough for a frame that is gathered from a socket's small pages.
const SGES: usize = 12;
/// Enough frames for all that the device's inbox holds.
const SPARES: usize = 40;

pub(crate) fn configure(setup: &mut QpSetup<'_>) {
    setup.set_window(WINDOW.max(setup.hello.window.into()));
    (setup.config.gather, setup.config.spares) = (SGES, SPARES);
}

/// A frame with gaps, in its send buffer.
pub(super) struct Frame<'a>(pub(super) qp::Gather<'a>);

impl Deref for Frame<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Frame<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Gather<Chunk> for Frame<'_> {
    #[inline]
    fn has_room(&mut self, at: usize) -> bool {
        self.0.has_room(at)
    }

    #[inline]
    fn attach(&mut self, at: usize, chunk: &Chunk, range: Range<usize>) -> bool {
        // It fails only for a gap that is out of order or outside the buffer.
        self.0.attach(at, chunk, range) == Ok(true)
    }
}

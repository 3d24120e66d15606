// SPDX-License-Identifier: GPL-2.0

//! The sizes of a connection's queues, which follow from `depth`.
//!
//! A send can be in flight only if the peer has room for it: a credit, or a slot in a region. So the
//! primary asks for its depth in its hello, and the secondary answers with what it has made room for.

use crate::{
    flow::FREE_FRAMES,
    wire::{
        frame::{HEADER, MAX_FRAME, RECORD_HEADER},
        hello::{Hello, Mode, MAX_DEPTH},
        layout::Layout,
        seal::SEAL,
    },
};
use core::fmt;

/// The most memory that one secondary spends on depth, over all its connections. Beyond that, a
/// connection gets the usual window, or one region.
pub const MAX_EXTRA_BYTES: usize = 256 << 20;

/// The credits that an end gives if its peer needs no more.
const USUAL_WINDOW: usize = 18;
const USUAL_SENDS: usize = USUAL_WINDOW + FREE_FRAMES;
const USUAL_READS: u8 = 16;
/// For the way back of a deep stream, which carries only credits and heartbeats.
const FEW: usize = 4;
/// The frames that a channel's whole buffer fills, and the few small ones that start a burst.
const CHANNEL_FRAMES: usize = 40;
/// The frames of `read` and `write` carry no messages, and those of a short ping only one.
const SMALL_FRAME: usize = 512;
/// Half a send queue shares one completion, so a short ping is cheaper with a longer one.
const SHORT_PING_SENDS: usize = 64;

/// What an adapter allows.
#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    /// The longest receive queue.
    pub receives: usize,
    /// The longest send queue.
    pub sends: usize,
    /// How many of the adapter's READs each of Tandem's takes.
    pub requests_per_read: usize,
}

/// One end's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    /// For [`Hello::depth`].
    pub depth: u16,
    /// The length of the send queue.
    pub sends: usize,
    /// The credits for the peer.
    pub window: usize,
    /// The size of each send and receive buffer.
    pub frame_size: usize,
    /// The READs in flight to ask the adapter for. It may allow fewer.
    pub reads: u8,
    /// On a secondary: what counts against [`MAX_EXTRA_BYTES`].
    pub extra_bytes: usize,
}

/// How much of `depth` a connection can use. A ping has only one message in flight, and a channel only
/// what its buffer holds.
fn usable(mode: Mode, size: u32, depth: usize) -> usize {
    let payload = MAX_FRAME - HEADER - RECORD_HEADER - SEAL;
    match mode {
        Mode::Ping => depth.min((size as usize).div_ceil(payload).max(1)),
        Mode::Channel => depth.min(CHANNEL_FRAMES),
        // They are many, so they have queues of a fixed size.
        Mode::Sockets => 0,
        _ => depth.min(MAX_DEPTH),
    }
}

fn reads(depth: usize, adapter: Adapter) -> u8 {
    let reads = u8::try_from(depth * adapter.requests_per_read);
    reads.unwrap_or(u8::MAX).max(USUAL_READS)
}

impl Queues {
    /// Queues for frames of the full size.
    fn new(depth: usize, sends: usize, window: usize, adapter: Adapter) -> Self {
        let credits = adapter.receives.saturating_sub(FREE_FRAMES);
        Self {
            depth: depth as u16,
            sends: sends.min(adapter.sends),
            window: window.min(credits).max(1),
            frame_size: MAX_FRAME,
            reads: USUAL_READS,
            extra_bytes: 0,
        }
    }

    /// Fits the queues to a ping, if its messages of `size` bytes are short. `depth` is this end's setting.
    fn fit_ping(&mut self, size: u32, depth: usize, adapter: Adapter) {
        if size as usize <= SMALL_FRAME / 2 {
            self.frame_size = SMALL_FRAME;
            self.sends = depth.min(SHORT_PING_SENDS).min(adapter.sends);
        }
    }

    /// A primary's queues. Without the CM the two ends cannot agree on more READs than usual.
    pub fn of_primary(mode: Mode, size: u32, depth: usize, has_cm: bool, adapter: Adapter) -> Self {
        let wish = usable(mode, size, depth).min(adapter.sends);
        let sends = match mode {
            Mode::Sockets => USUAL_SENDS,
            _ => depth.min(wish.max(USUAL_SENDS)),
        };
        let window = match mode {
            Mode::Stream if wish > USUAL_SENDS => FEW,
            Mode::Ping | Mode::Channel => wish.max(USUAL_WINDOW),
            _ => USUAL_WINDOW,
        };
        let mut queues = Self::new(wish, sends, window, adapter);
        if matches!(mode, Mode::Read | Mode::Write) {
            queues.frame_size = SMALL_FRAME;
        }
        if mode == Mode::Ping {
            queues.fit_ping(size, depth, adapter);
        }
        if mode == Mode::Read && has_cm {
            queues.reads = reads(wish, adapter);
        }
        queues
    }

    /// A secondary's queues for `request`. `depth` is its own setting, which limits only its own sends.
    /// `spent` is the sum of [`Self::extra_bytes`] over its other connections.
    pub fn of_secondary(request: &Hello, depth: usize, spent: usize, adapter: Adapter) -> Self {
        let wish = usable(request.mode, request.size, request.depth.into());
        let room = MAX_EXTRA_BYTES.saturating_sub(spent);
        if matches!(request.mode, Mode::Read | Mode::Write) {
            return Self::of_target(request, wish, depth, room, adapter);
        }
        let sends = match request.mode {
            Mode::Sockets => USUAL_SENDS,
            Mode::Stream if wish > USUAL_SENDS => depth.min(FEW),
            Mode::Stream => depth.min(USUAL_SENDS),
            // The primary's window says how many it can take.
            mode => {
                let taken = usable(mode, request.size, request.window.into());
                depth.min(taken.max(USUAL_SENDS))
            }
        };
        let window = wish.clamp(USUAL_WINDOW, USUAL_WINDOW + room / MAX_FRAME);
        let mut queues = Self::new(wish, sends, window, adapter);
        queues.depth = wish.min(queues.window) as u16;
        queues.extra_bytes = queues.window.saturating_sub(USUAL_WINDOW) * MAX_FRAME;
        if request.mode == Mode::Ping {
            queues.fit_ping(request.size, depth, adapter);
        }
        queues
    }

    /// The secondary of `read` or `write`, which may spend `room` on further regions.
    fn of_target(request: &Hello, wish: usize, own: usize, room: usize, adapter: Adapter) -> Self {
        let layout = Layout::new(request.size);
        // No less than the pages of a region.
        let cost = layout.region_size().next_power_of_two().max(64 << 10);
        let depth = wish.min((1 + room / cost) * layout.depth_of_region());
        let mut queues = Self::new(depth, own.min(USUAL_SENDS), USUAL_WINDOW, adapter);
        queues.frame_size = SMALL_FRAME;
        queues.extra_bytes = (layout.regions(request.count, queues.depth) - 1) * cost;
        if request.mode == Mode::Read {
            // The primary's adapter may take two for each.
            queues.reads = reads(2 * depth, adapter);
        }
        queues
    }

    /// With `connect=manual` a secondary makes its queues before it knows the request. So its own
    /// `depth` says how much it makes room for.
    pub fn of_manual_secondary(depth: usize, adapter: Adapter) -> Self {
        let sends = depth.min(usable(Mode::Ping, 1 << 20, MAX_DEPTH));
        Self::new(depth, sends, depth.max(USUAL_WINDOW), adapter)
    }

    /// On a primary whose setting is `depth`: what keeps it from that, if anything. `theirs` is the
    /// secondary's hello, and `reads` how many of Tandem's READs the two adapters have agreed on.
    pub fn shortfall(&self, depth: usize, theirs: &Hello, reads: usize) -> Option<Shortfall> {
        let room = match theirs.mode {
            Mode::Read | Mode::Write => {
                let layout = Layout::new(theirs.size);
                layout.regions(0, theirs.depth) * layout.depth_of_region()
            }
            _ => theirs.window.into(),
        };
        let reads = (theirs.mode == Mode::Read).then_some(Shortfall::Reads(reads));
        [Shortfall::Adapter(self.sends), Shortfall::Peer(room)]
            .into_iter()
            .chain(reads)
            .min_by_key(|it| it.depth())
            .filter(|it| it.depth() < usable(theirs.mode, theirs.size, depth))
    }
}

/// Why a connection has less in flight than `depth` asks for, and how much it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// This end's send queue.
    Adapter(usize),
    /// The secondary's credits or regions.
    Peer(usize),
    /// The READs that the two adapters have agreed on.
    Reads(usize),
}

impl Shortfall {
    /// The depth in effect.
    pub fn depth(self) -> usize {
        let (Self::Adapter(depth) | Self::Peer(depth) | Self::Reads(depth)) = self;
        depth
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self {
            Self::Adapter(_) => "the adapter's send queue holds no more",
            Self::Peer(_) => "the secondary has room for no more",
            Self::Reads(_) => "the two ends have agreed on no more READs",
        };
        write!(f, "lowered to {}: {why}", self.depth())
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Many streams at once, under an application that is like sockets.
//!
//! Nothing here has a timer, so a missing window or acknowledgement shows as a deadlock.

#[path = "../common/mod.rs"]
mod common;
mod cost;
mod crowd;
mod fairness;
mod lifecycle;
mod node;
mod pair;
mod segments;
mod sockets;
mod violations;

use tandem_protocol::stream::Config;

/// Limits for tests to vary.
const CONFIG: Config = Config {
    streams: 256,
    window: 16 << 10,
    quantum: 1024,
    room: 16 << 20,
};

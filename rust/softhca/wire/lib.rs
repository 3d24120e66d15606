// SPDX-License-Identifier: GPL-2.0

//! InfiniBand packets, from the local route header to the variant CRC.
//!
//! This crate makes no kernel call, so it also builds on the host, where it is property-tested.
//! [`Packet::decode`] accepts any bytes.

#![cfg_attr(not(CONFIG_RUST), no_std)]
#![forbid(unsafe_code)]

mod bytes;
mod header;
mod operation;
mod packet;
mod psn;

pub use header::{BaseTransport, Gid, GlobalRoute, Lid, LocalRoute, PKey};
pub use operation::{Atomic, AtomicOp};
pub use operation::{Datagram, Nak, Operation, Part, RemoteRange, SendExtension, Syndrome};
pub use packet::{Crc32, Header, Malformed, Packet, PacketBuffer};
pub use packet::{MAX_OVERHEAD, MAX_PACKET, MAX_PAYLOAD};
pub use psn::Psn;

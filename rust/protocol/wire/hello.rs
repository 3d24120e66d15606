// SPDX-License-Identifier: GPL-2.0

//! The hello: each end's half of the handshake. It is the private data of the REQ and the REP.

use crate::wire::{
    frame::MIN_FRAME,
    refusal::{Reason, Refusal},
    MAX_MESSAGE,
};
use core::fmt;
use zerocopy::{
    little_endian::{U16, U32, U64},
    FromBytes, IntoBytes,
};

/// The protocol's version.
pub const VERSION: u16 = 1;
/// The shortest peer timeout that an end may announce.
pub const MIN_TIMEOUT_MS: u32 = 100;
/// The largest `depth`. A secondary makes room for no more, whatever a hello asks for.
pub const MAX_DEPTH: usize = 1024;

/// The version of the channel's format. Version 1 had the mode [`OLD_CHANNEL`].
pub const CHANNEL_VERSION: u16 = 2;
const OLD_CHANNEL: u8 = 3;

/// In a hello's flags: the sender has a key.
const HAS_KEY: u8 = 1 << 0;

pub(crate) const MAGIC: [u8; 4] = *b"TNDM";

/// What a connection is used for. The primary chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A verified echo of one message at a time.
    Ping = 1,
    /// Verified messages in one direction, as fast as possible.
    Stream = 2,
    /// Messages that programs or kernel modules write and read.
    Channel = 6,
    /// Verified RDMA READs of the secondary's memory.
    Read = 4,
    /// Verified RDMA WRITEs to the secondary's memory.
    Write = 5,
    /// The channel of the sockets.
    Sockets = 7,
}

impl Mode {
    /// Every mode that an endpoint can have.
    pub const ALL: &'static [Self] = &[
        Self::Ping,
        Self::Stream,
        Self::Read,
        Self::Write,
        Self::Channel,
    ];

    /// The name used in settings and in the log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Stream => "stream",
            Self::Channel => "channel",
            Self::Read => "read",
            Self::Write => "write",
            Self::Sockets => "sockets",
        }
    }
}

/// An endpoint's name: 1 to 32 letters, digits, `_`, `-` and `.`, so it is safe in any log or path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub(crate) [u8; 32]);

impl Name {
    /// Returns `None` if `name` is not a valid name.
    pub fn new(name: &[u8]) -> Option<Self> {
        let mut padded = [0; 32];
        padded.get_mut(..name.len())?.copy_from_slice(name);
        let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        (!name.is_empty() && name.iter().all(allowed)).then_some(Self(padded))
    }

    pub(crate) fn from_padded(padded: &[u8; 32]) -> Option<Self> {
        Self::new(padded.split(|&byte| byte == 0).next()?)
    }

    /// The name, without its padding.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(&self.0)
            .unwrap_or_default()
            .trim_end_matches('\0')
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Identifies an endpoint, even across reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The node GUID of the adapter.
    pub node: u64,
    /// The name of the endpoint.
    pub name: Name,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on node {:#018x}", self.name, self.node)
    }
}

/// One end's part of the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The primary's choice. The secondary repeats it, and also `count` and `size`.
    pub mode: Mode,
    /// The number of messages in a check, or 0 to run until stopped.
    pub count: u64,
    /// The size of a check's messages in bytes.
    pub size: u32,
    /// The sender.
    pub identity: Identity,
    /// A random number, never 0. It changes whenever the sender has lost its channel's state.
    pub incarnation: u64,
    /// The incarnation of the peer that the sender's channel is paired with, or 0.
    pub resumes: u64,
    /// The largest frame that the sender can receive.
    pub frame_size: u32,
    /// The number of credits that the sender grants.
    pub window: u16,
    /// How many sends the primary wants to have in flight, or how many the secondary has made room for.
    /// It is 0 from an end that does not know this field.
    pub depth: u16,
    /// The sender disconnects when the other end has been silent for this long.
    pub timeout_ms: u32,
    /// The sender has a key, so the connection starts with [`auth`](crate::auth).
    pub has_key: bool,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    version: U16,
    mode: u8,
    flags: u8,
    node: U64,
    incarnation: U64,
    resumes: U64,
    count: U64,
    size: U32,
    frame_size: U32,
    timeout_ms: U32,
    window: U16,
    depth: U16,
    name: [u8; 32],
}

impl Hello {
    /// The length on the wire.
    pub const SIZE: usize = core::mem::size_of::<Encoded>();

    /// The bytes to send.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let encoded = Encoded {
            magic: MAGIC,
            version: VERSION.into(),
            mode: self.mode as u8,
            flags: if self.has_key { HAS_KEY } else { 0 },
            node: self.identity.node.into(),
            incarnation: self.incarnation.into(),
            resumes: self.resumes.into(),
            count: self.count.into(),
            size: self.size.into(),
            frame_size: self.frame_size.into(),
            timeout_ms: self.timeout_ms.into(),
            window: self.window.into(),
            depth: self.depth.into(),
            name: self.identity.name.0,
        };
        encoded.as_bytes().try_into().unwrap_or([0; Self::SIZE])
    }

    /// Refuses a connection on which only one end has a key.
    pub fn match_keys(primary_has_key: bool, secondary_has_key: bool) -> Result<(), Refusal> {
        match (primary_has_key, secondary_has_key) {
            (false, true) => Err(Reason::PrimaryHasNoKey.into()),
            (true, false) => Err(Reason::SecondaryHasNoKey.into()),
            _ => Ok(()),
        }
    }

    /// Parses and validates a peer's hello. Bytes after the hello are ignored.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let (encoded, _) = Encoded::read_from_prefix(bytes)
            .ok()
            .filter(|(encoded, _)| encoded.magic == MAGIC)
            .ok_or(Reason::NotTandem)?;
        if encoded.version.get() != VERSION {
            return Err(Refusal::new(Reason::Version, encoded.version.get().into()));
        }
        if encoded.mode == OLD_CHANNEL {
            return Err(Refusal {
                version: CHANNEL_VERSION,
                ..Refusal::new(Reason::Version, 1)
            });
        }
        let mut modes = Mode::ALL.iter().chain(&[Mode::Sockets]);
        let mode = modes.find(|&&mode| mode as u8 == encoded.mode);
        let hello = Self {
            mode: *mode.ok_or(Reason::UnknownMode)?,
            count: encoded.count.get(),
            size: encoded.size.get(),
            identity: Identity {
                node: encoded.node.get(),
                name: Name::from_padded(&encoded.name).ok_or(Reason::Malformed)?,
            },
            incarnation: encoded.incarnation.get(),
            resumes: encoded.resumes.get(),
            frame_size: encoded.frame_size.get(),
            window: encoded.window.get(),
            depth: encoded.depth.get(),
            timeout_ms: encoded.timeout_ms.get(),
            has_key: encoded.flags & HAS_KEY != 0,
        };
        let in_range = hello.size as usize <= MAX_MESSAGE
            && hello.incarnation != 0
            && hello.frame_size as usize >= MIN_FRAME
            && hello.window != 0
            && hello.timeout_ms >= MIN_TIMEOUT_MS;
        in_range.then_some(hello).ok_or(Reason::Malformed.into())
    }
}

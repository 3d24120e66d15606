// SPDX-License-Identifier: GPL-2.0

//! What each end says before the first frame.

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

pub(crate) const MAGIC: [u8; 4] = *b"TNDM";

/// What the primary asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A verified echo of one message at a time.
    Ping = 1,
    /// Verified messages one way, as fast as they go.
    Stream = 2,
    /// The users' own messages.
    Channel = 3,
    /// Verified RDMA READs of the secondary's memory.
    Read = 4,
    /// Verified RDMA WRITEs to it.
    Write = 5,
}

impl Mode {
    /// Every mode.
    pub const ALL: &'static [Self] = &[
        Self::Ping,
        Self::Stream,
        Self::Read,
        Self::Write,
        Self::Channel,
    ];

    /// Its name in settings.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Stream => "stream",
            Self::Channel => "channel",
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// An endpoint's name: 1 to 32 letters, digits, `_`, `-` and `.`, so it is safe in any log or path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub(crate) [u8; 32]);

impl Name {
    /// Checks `name`.
    pub fn new(name: &[u8]) -> Option<Self> {
        let mut padded = [0; 32];
        padded.get_mut(..name.len())?.copy_from_slice(name);
        let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        (!name.is_empty() && name.iter().all(allowed)).then_some(Self(padded))
    }

    pub(crate) fn from_padded(padded: &[u8; 32]) -> Option<Self> {
        Self::new(padded.split(|&byte| byte == 0).next()?)
    }

    /// The name.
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

/// Who an end is, across reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its adapter's node GUID.
    pub node: u64,
    /// Its endpoint's name.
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
    /// What the primary asks for; the secondary repeats it, as it does `count` and `size`.
    pub mode: Mode,
    /// A check's number of messages, or 0 for no end.
    pub count: u64,
    /// Their size.
    pub size: u32,
    /// The sender.
    pub identity: Identity,
    /// Random and never 0. It changes whenever the sender has lost its channel's state.
    pub incarnation: u64,
    /// The incarnation that the sender's channel is paired with, or 0.
    pub resumes: u64,
    /// The largest frame that the sender can receive.
    pub frame_size: u32,
    /// The credits that it grants.
    pub window: u16,
    /// After how much silence it gives the other end up.
    pub timeout_ms: u32,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    version: U16,
    mode: u8,
    reserved: u8,
    node: U64,
    incarnation: U64,
    resumes: U64,
    count: U64,
    size: U32,
    frame_size: U32,
    timeout_ms: U32,
    window: U16,
    more_reserved: U16,
    name: [u8; 32],
}

impl Hello {
    /// The length on the wire.
    pub const SIZE: usize = core::mem::size_of::<Encoded>();

    /// The bytes to send.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let wire = Encoded {
            magic: MAGIC,
            version: VERSION.into(),
            mode: self.mode as u8,
            reserved: 0,
            node: self.identity.node.into(),
            incarnation: self.incarnation.into(),
            resumes: self.resumes.into(),
            count: self.count.into(),
            size: self.size.into(),
            frame_size: self.frame_size.into(),
            timeout_ms: self.timeout_ms.into(),
            window: self.window.into(),
            more_reserved: 0.into(),
            name: self.identity.name.0,
        };
        wire.as_bytes().try_into().unwrap_or([0; Self::SIZE])
    }

    /// Checks what a peer sent. Bytes after the hello are ignored.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        let wire = Encoded::read_from_prefix(bytes).ok().map(|(wire, _)| wire);
        let wire = wire
            .filter(|wire| wire.magic == MAGIC)
            .ok_or(Reason::NotTandem)?;
        if wire.version.get() != VERSION {
            return Err(Refusal::new(Reason::Version, wire.version.get().into()));
        }
        let mode = Mode::ALL.iter().find(|&&mode| mode as u8 == wire.mode);
        let hello = Self {
            mode: *mode.ok_or(Reason::UnknownMode)?,
            count: wire.count.get(),
            size: wire.size.get(),
            identity: Identity {
                node: wire.node.get(),
                name: Name::from_padded(&wire.name).ok_or(Reason::Malformed)?,
            },
            incarnation: wire.incarnation.get(),
            resumes: wire.resumes.get(),
            frame_size: wire.frame_size.get(),
            window: wire.window.get(),
            timeout_ms: wire.timeout_ms.get(),
        };
        let in_range = hello.size as usize <= MAX_MESSAGE
            && hello.incarnation != 0
            && hello.frame_size as usize >= MIN_FRAME
            && hello.window != 0
            && hello.timeout_ms >= MIN_TIMEOUT_MS;
        in_range.then_some(hello).ok_or(Reason::Malformed.into())
    }
}

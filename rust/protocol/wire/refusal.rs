// SPDX-License-Identifier: GPL-2.0

//! A refusal says why an end rejects a connection. It is the private data of a REJ.
//!
//! The format is the same in every protocol version, so both ends can log the reason even when
//! their versions differ.

use crate::wire::hello::{MAGIC, VERSION};
use core::fmt;
use zerocopy::{
    little_endian::{U16, U32},
    FromBytes, IntoBytes,
};

/// A reason code. This is not an enum, because a newer peer may send a code that is not listed
/// here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(u16);

#[allow(non_upper_case_globals)]
impl Reason {
    /// The private data is too short for a hello, or lacks the magic number.
    pub const NotTandem: Self = Self(1);
    /// The hello has another protocol version. The detail is that version.
    pub const Version: Self = Self(2);
    /// A field of the hello is out of range.
    pub const Malformed: Self = Self(3);
    /// The mode is unknown.
    pub const UnknownMode: Self = Self(4);
    /// The primary's address is not in `allow`.
    pub const NotAllowed: Self = Self(5);
    /// The request came in on a port or network that `device` excludes.
    pub const WrongPort: Self = Self(6);
    /// The secondary is at its limit of connections. The detail is the limit.
    pub const Full: Self = Self(7);
    /// The secondary lacks memory or adapter resources.
    pub const Resources: Self = Self(8);
    /// The secondary has no channel.
    pub const NoChannel: Self = Self(9);
    /// The secondary's channel belongs to another primary.
    pub const InUse: Self = Self(10);
    /// The channel that the primary wants to resume no longer exists.
    pub const Restarted: Self = Self(11);
    /// The secondary's adapter has no fast registration.
    pub const NoRegions: Self = Self(12);
    /// The request is outside the partition of the secondary's `pkey`. The detail is that P_Key.
    pub const WrongPartition: Self = Self(13);
    /// The secondary has a key, and the primary has none.
    pub const PrimaryHasNoKey: Self = Self(14);
    /// The primary has a key, and the secondary has none.
    pub const SecondaryHasNoKey: Self = Self(15);
    /// The other end has not proved that it holds this end's key.
    pub const WrongKey: Self = Self(16);
    /// Too many requests have yet to prove that they hold the key. The detail is the limit.
    pub const Crowded: Self = Self(17);
    /// The answer to a probe: the primary still has the channel.
    pub const StillOpen: Self = Self(18);
    /// A channel of the sockets is for an address that the request's port does not have.
    pub const ForeignAddress: Self = Self(19);

    /// Whether the two ends' keys do not match.
    pub fn is_about_keys(self) -> bool {
        matches!(
            self,
            Self::PrimaryHasNoKey | Self::SecondaryHasNoKey | Self::WrongKey
        )
    }

    /// Whether the same request may succeed later without any change of settings.
    pub fn is_temporary(self) -> bool {
        matches!(
            self,
            Self::Full | Self::Crowded | Self::Resources | Self::InUse | Self::Restarted
        )
    }
}

/// A reason, with what is needed to explain it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The reason code.
    pub reason: Reason,
    /// A number whose meaning depends on the reason.
    pub detail: u32,
    /// The protocol version of the end that refuses.
    pub version: u16,
}

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct Encoded {
    magic: [u8; 4],
    version: U16,
    reason: U16,
    detail: U32,
}

impl Refusal {
    /// The length on the wire.
    pub const SIZE: usize = core::mem::size_of::<Encoded>();

    /// A refusal to send, with this end's protocol version.
    pub fn new(reason: Reason, detail: u32) -> Self {
        Self {
            reason,
            detail,
            version: VERSION,
        }
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let encoded = Encoded {
            magic: MAGIC,
            version: self.version.into(),
            reason: self.reason.0.into(),
            detail: self.detail.into(),
        };
        encoded.as_bytes().try_into().unwrap_or_default()
    }

    /// Parses a REJ's private data. Returns `None` if it does not come from Tandem.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (encoded, _) = Encoded::read_from_prefix(bytes).ok()?;
        (encoded.magic == MAGIC).then_some(Self {
            reason: Reason(encoded.reason.get()),
            detail: encoded.detail.get(),
            version: encoded.version.get(),
        })
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::new(reason, 0)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            reason,
            detail,
            version,
        } = *self;
        f.write_str(match reason {
            Reason::NotTandem => "the handshake is not Tandem's; another program uses this service",
            Reason::Version => {
                return write!(f, "protocol version {detail} was offered, but version {version} is needed; upgrade the older end")
            }
            Reason::Malformed => "a field of the handshake is out of range",
            Reason::UnknownMode => "the secondary does not know this mode; upgrade it",
            Reason::NotAllowed => "the primary's address is not in the secondary's allow list",
            Reason::WrongPort => "the secondary's device setting excludes this port, VLAN or partition",
            Reason::WrongPartition => return write!(f, "the secondary serves only the partition of P_Key {detail:#06x}"),
            Reason::Full => return write!(f, "the secondary is at its limit of {detail} connections"),
            Reason::Resources => "the secondary lacks memory or adapter resources",
            Reason::NoChannel => "the secondary has no channel; give it mode=channel",
            Reason::InUse => {
                "the channel is in use by another primary; write 0 to the secondary's run to release it"
            }
            Reason::Restarted => "the secondary restarted or was reset, so the channel cannot resume",
            Reason::NoRegions => "the secondary's adapter has no fast registration, which read and write need",
            Reason::PrimaryHasNoKey => "the secondary has a key, and the primary has none",
            Reason::SecondaryHasNoKey => "the primary has a key, and the secondary has none",
            Reason::WrongKey => "the two ends do not hold the same key",
            Reason::Crowded => return write!(f, "the secondary is at its limit of {detail} unauthenticated connections"),
            Reason::StillOpen => "the channel is still open, and its primary will connect again",
            Reason::ForeignAddress => "the address is not one of the port at which the request has arrived",
            Reason(other) => return write!(f, "reason {other} of protocol version {version}"),
        })
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Why settings are refused. Each error displays as one line for the log, without allocating.

use super::{Allowed, PeerName, Role, MAX_ALLOWED};
use crate::wire::hello::Mode;
use core::fmt;
use rdma_address::ParseError;

/// Displays a user's bytes safely in the log: the first 80, with escapes for unprintable ones.
pub struct Shown<'a>(pub &'a [u8]);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, rest) = self.0.split_at(self.0.len().min(80));
        let ellipsis = if rest.is_empty() { "" } else { "..." };
        write!(f, "{}{ellipsis}", start.escape_ascii())
    }
}

/// What a refused value should have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// Valid UTF-8.
    Text,
    /// A number from the first to the second, inclusive.
    Number(u64, u64),
    /// A message size.
    Size,
    /// The name of a [`Role`].
    Role,
    /// The name of a [`Mode`].
    Mode,
    /// `cm` or `manual`.
    Connect,
    /// A [`super::DeviceName`].
    Device,
    /// A [`super::KeyName`].
    Key,
    /// A netdev after the `%` of an address.
    Zone,
    /// An address, a subnet or a P_Key.
    Address(ParseError),
    /// A list with at least one entry.
    List,
    /// A list with at most [`MAX_ALLOWED`] entries.
    ShorterList,
    /// A list that fits in memory. The value is valid, but an allocation failed.
    Memory,
    /// The value of a setting that exists.
    KnownKey,
}

impl From<ParseError> for Expected {
    fn from(error: ParseError) -> Self {
        Self::Address(error)
    }
}

/// Writes "expected a, b or c".
fn one_of<T: Copy>(
    f: &mut fmt::Formatter<'_>,
    all: &[T],
    name: fn(T) -> &'static str,
) -> fmt::Result {
    for (index, &value) in all.iter().enumerate() {
        let before = match index {
            0 => "expected",
            _ if index + 1 == all.len() => " or",
            _ => ",",
        };
        write!(f, "{before} {}", name(value))?;
    }
    Ok(())
}

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text => f.write_str("expected UTF-8 text"),
            Self::Number(min, max) => write!(f, "expected a number from {min} to {max}"),
            Self::Size => f.write_str("expected 0 to 1M bytes, such as 64 or 64k"),
            Self::Role => one_of(f, Role::ALL, Role::name),
            Self::Mode => one_of(f, Mode::ALL, Mode::name),
            Self::Connect => f.write_str("expected cm or manual"),
            Self::Device => {
                f.write_str("expected a device (mlx5_0), a port (mlx5_0/1) or a netdev (eth0)")
            }
            Self::Key => f.write_str(
                "expected a key's description, of at most 127 bytes, without spaces or control characters",
            ),
            Self::Zone => f.write_str("expected a netdev's name or index after '%'"),
            Self::Address(error) => error.fmt(f),
            Self::List => f.write_str("expected a comma-separated list of addresses"),
            Self::ShorterList => write!(f, "expected at most {MAX_ALLOWED} addresses"),
            Self::Memory => f.write_str("out of memory"),
            Self::KnownKey => f.write_str("no such setting"),
        }
    }
}

/// A value that its setting does not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadValue<'a> {
    /// The setting's name.
    pub key: &'a str,
    /// The value, without the white space around it.
    pub value: &'a [u8],
    /// In a list, the entry that is wrong.
    pub entry: Option<&'a str>,
    /// What the value or the entry should have been.
    pub expected: Expected,
}

impl fmt::Display for BadValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}: ", self.key, Shown(self.value))?;
        if let Some(entry) = self.entry {
            write!(f, "{}: ", Shown(entry.as_bytes()))?;
        }
        self.expected.fmt(f)
    }
}

/// Settings that are each valid, but not together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// `connect=manual` with `mode=channel`.
    ManualChannel,
    /// `connect=manual` with `peer`, `alt_peer` or `alt_device`.
    ManualWithAddress,
    /// `connect=manual` with more than one connection.
    ManualConnections,
    /// `mode=channel` with more than one connection.
    ChannelConnections,
    /// `alt_peer` without `role=primary`.
    AltPeerNeedsPrimary,
    /// `alt_device` without `alt_peer`, except on a secondary.
    AltDeviceNeedsAltPeer,
    /// `role=primary` with neither `peer` nor `connect=manual`.
    PrimaryNeedsPeer,
    /// This `peer` without `role=primary`.
    PeerNeedsPrimary(PeerName),
    /// `allow`, whose first entry is this, with `role=primary`.
    AllowOnPrimary(Allowed),
    /// `sockets=on` without a role, and with half of what describes a second path.
    SocketsNeedPair,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ManualChannel => f.write_str(
                "connect=manual: only for checks; mode=channel needs the CM to reconnect",
            ),
            Self::ManualWithAddress => f.write_str(
                "connect=manual: takes no peer, alt_peer or alt_device; the address comes from \
                 remote_info",
            ),
            Self::ManualConnections => f.write_str(
                "connections: must be 1 with connect=manual; local_info describes one QP",
            ),
            Self::ChannelConnections => f.write_str(
                "connections: must be 1 with mode=channel, which keeps its messages in order on \
                 one QP",
            ),
            Self::AltPeerNeedsPrimary => f.write_str(
                "alt_peer: only for role=primary; a secondary takes the alternate path that it is \
                 given",
            ),
            Self::AltDeviceNeedsAltPeer => f.write_str(
                "alt_device needs alt_peer=: the secondary's address on the alternate path",
            ),
            Self::PrimaryNeedsPeer => f.write_str(
                "role=primary needs peer=: the secondary's LID, GID, port GUID or IP address",
            ),
            Self::PeerNeedsPrimary(peer) => write!(
                f,
                "peer={peer}: only for role=primary; a secondary limits its peers with allow="
            ),
            Self::AllowOnPrimary(first) => write!(
                f,
                "allow={first}: only for role=secondary; a primary names its peer with peer="
            ),
            Self::SocketsNeedPair => f.write_str(
                "two paths for the sockets need device= and alt_device=, or a node's IP address in \
                 peer= and its other address in alt_peer=",
            ),
        }
    }
}

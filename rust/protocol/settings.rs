// SPDX-License-Identifier: GPL-2.0

//! An endpoint's settings. Module parameters, configfs and sysfs all use this parser.
//!
//! Start from the defaults, [`Settings::set`] each value, and then [`Settings::check`] that the
//! values go together.
//!
//! To add a setting, give it a line in `settings/keys.rs`, a field in [`Settings`] and an arm in
//! `settings/parse.rs`, show it in the `Display` below, and describe it in `Documentation/ABI/`.

mod error;
mod keys;
mod names;
mod parse;

pub use error::{BadValue, Conflict, Expected, Shown};
pub use keys::KEYS;
pub use names::{Allowed, DeviceName, InterfaceName, KeyName, PeerName};

use crate::wire::hello::Mode;
use core::fmt;
use rdma_address::{Address, PKey};

/// The maximum number of entries in `allow`.
pub const MAX_ALLOWED: usize = 32;

/// The largest value of `connections`.
pub const MAX_CONNECTIONS: usize = 64;

/// The service on which the sockets listen.
pub const SOCKETS_SERVICE: u16 = 7469;

/// What an endpoint does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It connects.
    Primary,
    /// It listens.
    Secondary,
    /// It connects to a secondary that is created with it on the same node.
    Loopback,
}

impl Role {
    const ALL: &[Self] = &[Self::Primary, Self::Secondary, Self::Loopback];

    fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
            Self::Loopback => "loopback",
        }
    }
}

/// Heap storage for the entries of `allow`. They are too large for a kernel stack, and this crate
/// has no allocator.
pub trait AllowList: Sized {
    /// Stores `entries`, or returns `None` if memory runs out.
    fn collect(entries: impl Iterator<Item = Allowed>) -> Option<Self>;

    /// The stored entries.
    fn entries(&self) -> &[Allowed];
}

/// The value of every setting. `Documentation/ABI/testing/sysfs-module-ib_tandem` describes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings<L> {
    /// Without a role there is no endpoint.
    pub role: Option<Role>,
    /// The secondary that a primary connects to.
    pub peer: Option<PeerName>,
    /// The primaries that a secondary accepts. `None` accepts all.
    pub allow: Option<L>,
    /// The local device, port or netdev to use.
    pub device: Option<DeviceName>,
    /// The secondary's address on the alternate path.
    pub alt_peer: Option<PeerName>,
    /// The local end of the alternate path.
    pub alt_device: Option<DeviceName>,
    /// Whether `connect` is `manual`.
    pub is_manual: bool,
    /// The key that both ends must hold.
    pub key: Option<KeyName>,
    /// The service number, from which the CM's service ID is made.
    pub service: u16,
    /// The kind of check, or a channel.
    pub mode: Mode,
    /// The number of messages in a check, or 0 to run until stopped.
    pub count: u64,
    /// The size of a check's messages in bytes.
    pub size: u32,
    /// The maximum number of sends in flight.
    pub depth: usize,
    /// The number of QPs in a check, or of channels to each peer of the sockets.
    pub connections: usize,
    /// How long to wait for a connection, or 0 for no limit.
    pub connect_timeout_ms: u32,
    /// How long the peer may be silent.
    pub peer_timeout_ms: u32,
    /// The partition to use.
    pub pkey: Option<PKey>,
    /// The service level, 0 to 15.
    pub sl: Option<u8>,
    /// The traffic class.
    pub tos: Option<u8>,
    /// 0 to 31, if given. [`Self::effective_ack_timeout`] supplies the default.
    pub ack_timeout: Option<u8>,
    /// The number of retries after an ACK timeout, 0 to 7.
    pub retry_count: u8,
    /// The number of retries after an RNR NAK, 0 to 7.
    pub rnr_retry: u8,
}

impl<L: AllowList> Default for Settings<L> {
    fn default() -> Self {
        // The loop below replaces these values, so that `KEYS` alone states the defaults.
        let mut settings = Self {
            role: None,
            peer: None,
            allow: None,
            device: None,
            alt_peer: None,
            alt_device: None,
            is_manual: false,
            key: None,
            service: 0,
            mode: Mode::Ping,
            count: 0,
            size: 0,
            depth: 0,
            connections: 0,
            connect_timeout_ms: 0,
            peer_timeout_ms: 0,
            pkey: None,
            sl: None,
            tos: None,
            ack_timeout: None,
            retry_count: 0,
            rnr_retry: 0,
        };
        for (key, default) in KEYS {
            // A test checks that every default is valid.
            let _ = settings.set(key, default.as_bytes());
        }
        settings
    }
}

impl<L: AllowList> Settings<L> {
    /// Checks that the settings go together.
    ///
    /// # Errors
    ///
    /// The first conflict found.
    pub fn check(&self) -> Result<(), Conflict> {
        let is_primary = self.role == Some(Role::Primary);
        let has_alternate = self.alt_peer.is_some() || self.alt_device.is_some();
        if self.is_manual && self.mode == Mode::Channel {
            return Err(Conflict::ManualChannel);
        }
        if self.is_manual && (self.peer.is_some() || has_alternate) {
            return Err(Conflict::ManualWithAddress);
        }
        // Without a role, `connections` is only for the sockets.
        let has_several = self.role.is_some() && self.connections > 1;
        if has_several && self.is_manual {
            return Err(Conflict::ManualConnections);
        }
        if has_several && self.mode == Mode::Channel {
            return Err(Conflict::ChannelConnections);
        }
        if self.alt_peer.is_some() && !is_primary {
            return Err(Conflict::AltPeerNeedsPrimary);
        }
        if has_alternate && self.alt_peer.is_none() && !self.is_secondary() {
            return Err(Conflict::AltDeviceNeedsAltPeer);
        }
        match (is_primary, self.peer, self.allowed().first()) {
            (true, None, _) if !self.is_manual => Err(Conflict::PrimaryNeedsPeer),
            (false, Some(peer), _) => Err(Conflict::PeerNeedsPrimary(peer)),
            (true, _, Some(&first)) => Err(Conflict::AllowOnPrimary(first)),
            _ => Ok(()),
        }
    }

    /// As [`Self::check`], for the module's parameters with `sockets=on`. The sockets' second path
    /// needs no role.
    ///
    /// # Errors
    ///
    /// The first conflict found.
    pub fn check_with_sockets(&self) -> Result<(), Conflict> {
        let is_ip = |peer: PeerName| matches!(peer.address, Address::Gid(_));
        match (self.role, self.peer, self.alt_peer) {
            (Some(_), ..) => self.check(),
            (None, Some(peer), Some(_)) if is_ip(peer) => Ok(()),
            (None, None, None) if self.alt_device.is_none() || self.device.is_some() => Ok(()),
            _ => Err(Conflict::SocketsNeedPair),
        }
    }

    /// The settings of an endpoint that the sockets make for themselves. A primary still needs `peer`.
    pub fn into_sockets(self, role: Role) -> Self {
        Self {
            role: Some(role),
            mode: Mode::Sockets,
            service: SOCKETS_SERVICE,
            is_manual: false,
            peer: None,
            alt_peer: None,
            alt_device: self.alt_device.filter(|_| role == Role::Secondary),
            count: 0,
            size: 0,
            ..self
        }
    }

    /// Whether the endpoint listens.
    pub fn is_secondary(&self) -> bool {
        self.role == Some(Role::Secondary)
    }

    /// The entries of `allow`. Empty if it is not set.
    pub fn allowed(&self) -> &[Allowed] {
        self.allow.as_ref().map_or(&[], L::entries)
    }

    /// The QP's ACK timeout, as the exponent n of 4.096 µs × 2<sup>n</sup>.
    ///
    /// The default is the longest with which a send and all its retries take at most half of
    /// `peer_timeout_ms`. The QP then reports a dead path before the peer counts as silent.
    pub fn effective_ack_timeout(&self) -> u8 {
        let tries = u64::from(self.retry_count) + 1;
        let each_ns = u64::from(self.peer_timeout_ms) * 1_000_000 / 2 / tries;
        let exponent = (each_ns / 4096).checked_ilog2().unwrap_or(0);
        self.ack_timeout.unwrap_or(exponent.clamp(1, 31) as u8)
    }

    /// As [`Self::effective_ack_timeout`], on an adapter that may delay an ACK by the exponent `delay`.
    ///
    /// A default that equals the delay would resend packets that have arrived, so it is doubled. The
    /// retries then still fit in `peer_timeout_ms`. A shorter default stays, since the user has asked
    /// for less patience than the adapter promises.
    pub fn ack_timeout_above(&self, delay: u8) -> u8 {
        let exponent = self.effective_ack_timeout();
        if self.ack_timeout.is_none() && exponent == delay {
            return (exponent + 1).min(31);
        }
        exponent
    }
}

/// The settings in effect, as `key=value` words for the log.
impl<L: AllowList> fmt::Display for Settings<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn optional(
            f: &mut fmt::Formatter<'_>,
            key: &str,
            value: Option<impl fmt::Display>,
        ) -> fmt::Result {
            value.map_or(Ok(()), |value| write!(f, " {key}={value}"))
        }
        write!(f, "role={}", self.role.map_or("", Role::name))?;
        optional(f, "peer", self.peer)?;
        for (index, entry) in self.allowed().iter().enumerate() {
            write!(f, "{}{entry}", if index == 0 { " allow=" } else { "," })?;
        }
        optional(f, "device", self.device)?;
        optional(f, "alt_peer", self.alt_peer)?;
        optional(f, "alt_device", self.alt_device)?;
        optional(f, "connect", self.is_manual.then_some("manual"))?;
        optional(f, "key", self.key)?;
        write!(f, " service={} mode={}", self.service, self.mode.name())?;
        if !self.is_secondary() && self.mode != Mode::Channel {
            write!(f, " count={} size={}", self.count, self.size)?;
        }
        write!(f, " depth={}", self.depth)?;
        let connections = Some(self.connections).filter(|&number| number > 1);
        optional(f, "connections", connections)?;
        write!(f, " connect_timeout_ms={}", self.connect_timeout_ms)?;
        write!(f, " peer_timeout_ms={}", self.peer_timeout_ms)?;
        optional(f, "pkey", self.pkey)?;
        optional(f, "sl", self.sl)?;
        optional(f, "tos", self.tos)?;
        write!(f, " ack_timeout={}", self.effective_ack_timeout())?;
        write!(f, " retry_count={}", self.retry_count)?;
        write!(f, " rnr_retry={}", self.rnr_retry)
    }
}

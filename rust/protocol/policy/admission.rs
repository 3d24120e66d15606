// SPDX-License-Identifier: GPL-2.0

//! Which connection requests a secondary takes.
//!
//! A request for the channel must also pass [`Pairing::admit`](crate::channel::Pairing::admit).

use crate::wire::{
    hello::{Hello, Mode},
    refusal::{Reason, Refusal},
};
use rdma_address::{Address, Gid, PKey, Subnet};

/// The most checks that one secondary serves at once. Its channel's connection is not counted.
pub const MAX_CHECKS: usize = 256;

/// The path on which a request arrived.
pub trait RequestPath {
    /// The primary's GID.
    fn peer_gid(&self) -> Gid;

    /// Whether `address` names the primary's port.
    fn is_from(&self, address: Address) -> bool;

    /// Whether the path is on the network of the netdev with this name or index.
    fn is_on_netdev(&self, netdev: &str) -> bool;

    /// Whether `device` and `alt_device` permit the path's local port and network.
    fn is_on_served_port(&self) -> bool;

    /// The path's P_Key.
    fn pkey(&self) -> PKey;

    /// Whether the local adapter has fast registration.
    fn has_fast_registration(&self) -> bool;
}

/// An entry of `allow`.
#[derive(Clone, Copy, Debug)]
pub enum AllowEntry<'a> {
    /// One port. With a zone, as in `fe80::2%eth0`, only through that netdev.
    Peer(Address, Option<&'a str>),
    /// Every GID or IP address with a prefix.
    Subnet(Subnet),
}

impl AllowEntry<'_> {
    fn matches(self, path: &impl RequestPath) -> bool {
        match self {
            Self::Peer(address, zone) => {
                path.is_from(address) && zone.is_none_or(|zone| path.is_on_netdev(zone))
            }
            Self::Subnet(subnet) => subnet.contains(path.peer_gid()),
        }
    }
}

/// Whether `allow` permits the primary at the far end of `path`. An empty list permits all.
pub fn is_allowed<'a>(
    allow: impl IntoIterator<Item = AllowEntry<'a>>,
    path: &impl RequestPath,
) -> bool {
    let mut entries = allow.into_iter().peekable();
    entries.peek().is_none() || entries.any(|entry| entry.matches(path))
}

/// Refuses another check if the secondary, which is serving `checks`, is at its limit.
pub fn check_limit(checks: usize) -> Result<(), Refusal> {
    if checks >= MAX_CHECKS {
        return Err(Refusal::new(Reason::Full, MAX_CHECKS as u32));
    }
    Ok(())
}

/// Judges a REQ, and returns the hello in its `private_data`.
///
/// `allow` and `pkey` are the secondary's settings, and `checks` is how many checks it is serving. The
/// path is judged first, so the bytes of a peer outside `allow` are never parsed.
pub fn admit<'a>(
    allow: impl IntoIterator<Item = AllowEntry<'a>>,
    pkey: Option<PKey>,
    checks: usize,
    path: &impl RequestPath,
    private_data: &[u8],
) -> Result<Hello, Refusal> {
    if !is_allowed(allow, path) {
        return Err(Reason::NotAllowed.into());
    }
    if !path.is_on_served_port() {
        return Err(Reason::WrongPort.into());
    }
    if let Some(pkey) = pkey.filter(|pkey| !pkey.is_same_partition(path.pkey())) {
        return Err(Refusal::new(Reason::WrongPartition, pkey.get().into()));
    }
    let hello = Hello::decode(private_data)?;
    if matches!(hello.mode, Mode::Read | Mode::Write) && !path.has_fast_registration() {
        return Err(Reason::NoRegions.into());
    }
    if hello.mode != Mode::Channel {
        check_limit(checks)?;
    }
    Ok(hello)
}

/// Whether another request may join the `queued` ones that wait for the secondary's worker. The queue
/// has room for every check and for the channel.
pub fn may_queue(queued: usize) -> bool {
    queued <= MAX_CHECKS
}

/// Whether the secondary may answer a queued request.
///
/// Requests wait while there are more QPs than connections, which means that a dropped QP is not
/// destroyed yet. Peers could otherwise make QPs pile up.
pub fn may_answer(queue_pairs: usize, connections: usize) -> bool {
    queue_pairs <= connections
}

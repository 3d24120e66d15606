// SPDX-License-Identifier: GPL-2.0

//! Which connection requests a secondary takes.
//!
//! A request for the channel must also pass [`Pairing::admit`](crate::channel::Pairing::admit).

use crate::wire::{
    hello::{Hello, Mode},
    refusal::{Reason, Refusal},
};
use core::time::Duration;
use rdma_address::{Address, Gid, PKey, Subnet};

/// The most checks that one secondary serves at once. Its channel's connection is not counted.
pub const MAX_CHECKS: usize = 256;

/// The most connections of one secondary that have yet to prove that they hold its key.
pub const MAX_UNPROVEN: usize = 16;

/// How long such a connection is sure of its place. The proof takes two round trips.
const TIME_TO_PROVE: Duration = Duration::from_secs(1);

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
/// `allow`, `pkey` and `has_key` are the secondary's settings, and `checks` is how many checks it is
/// serving. The path is judged first, so the bytes of a peer outside `allow` are never parsed.
pub fn admit<'a>(
    allow: impl IntoIterator<Item = AllowEntry<'a>>,
    pkey: Option<PKey>,
    has_key: bool,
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
    Hello::match_keys(hello.has_key, has_key)?;
    if matches!(hello.mode, Mode::Read | Mode::Write) && !path.has_fast_registration() {
        return Err(Reason::NoRegions.into());
    }
    if hello.mode != Mode::Channel {
        check_limit(checks)?;
    }
    Ok(hello)
}

/// A connection that has yet to prove that it holds the key.
#[derive(Clone, Copy, Debug)]
pub struct Unproven {
    /// The caller's name for it.
    pub slot: usize,
    /// The time since its REQ.
    pub age: Duration,
    /// Its primary's GID.
    pub peer: Gid,
}

/// Finds a place for a keyed request from `peer`. Returns the slot of the connection that must give
/// up its own, if any.
///
/// Peers that never finish must not keep out those that would. So the oldest gives way if it has had
/// its time, or if the request `resumes_channel`: only the channel's primary knows the incarnation
/// for that. Otherwise a GID gives way that holds at least two places more than `peer`.
pub fn make_room(
    unproven: impl Iterator<Item = Unproven> + Clone,
    peer: Gid,
    resumes_channel: bool,
) -> Result<Option<usize>, Refusal> {
    let is_full = unproven.clone().count() >= MAX_UNPROVEN;
    let Some(oldest) = unproven.clone().max_by_key(|it| it.age).filter(|_| is_full) else {
        return Ok(None);
    };
    if oldest.age >= TIME_TO_PROVE || resumes_channel {
        return Ok(Some(oldest.slot));
    }
    let places = |gid| unproven.clone().filter(|it| it.peer == gid).count();
    let too_many = places(peer) + 2;
    let greedy = unproven.clone().filter(|it| places(it.peer) >= too_many);
    match greedy.max_by_key(|it| it.age) {
        Some(it) => Ok(Some(it.slot)),
        None => Err(Refusal::new(Reason::Crowded, MAX_UNPROVEN as u32)),
    }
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

// SPDX-License-Identifier: GPL-2.0

//! A connection's memory, which is charged to its program's cgroup, and the node's limits on it.

use kernel::{
    alloc::flags::{GFP_ATOMIC, GFP_NOWAIT, __GFP_NOWARN},
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use rdma::{memory::Chunk, qp::Message};
use rdma_support::{
    compat::errno::{ECONNREFUSED, ECONNRESET, EHOSTUNREACH, ENETUNREACH, ENOBUFS},
    memcg::{total_memory, MemoryCgroup},
    socket::{Readiness, Sock},
};
use tandem_protocol::{
    socket::{self as protocol, Events, Urgency, MAX_PER_NODE, MIN_BUFFER, PAGE},
    wire::MAX_MESSAGE,
};

/// One user's share of this holds more than one of the largest messages.
const KEPT_FOR_RECEIVERS: usize = 4 * MAX_MESSAGE;

/// An amount that all users share. One user other than root may have three quarters of its limit.
struct Quota {
    total: Atomic<usize>,
    /// By the remainder of the UID. Users who meet in one place share their three quarters.
    users: [Atomic<usize>; 251],
}

impl Quota {
    const fn new() -> Self {
        Self {
            total: Atomic::new(0),
            users: [const { Atomic::new(0) }; 251],
        }
    }

    fn of(&self, uid: u32) -> &Atomic<usize> {
        &self.users[uid as usize % self.users.len()]
    }

    fn take(&self, uid: u32, amount: usize, limit: usize) -> bool {
        let total = self.total.fetch_add(amount, Relaxed) + amount;
        let own = self.of(uid).fetch_add(amount, Relaxed) + amount;
        let fits = total <= limit && (uid == 0 || own <= limit / 4 * 3);
        if !fits {
            self.give_back(uid, amount);
        }
        fits
    }

    fn give_back(&self, uid: u32, amount: usize) {
        self.total.fetch_sub(amount, Relaxed);
        self.of(uid).fetch_sub(amount, Relaxed);
    }
}

static CONNECTIONS: Quota = Quota::new();
static RESERVED: Quota = Quota::new();

/// What all connections of the node use of its limits.
pub(crate) struct Usage {
    pub(crate) connections: usize,
    pub(crate) bytes: usize,
}

pub(crate) fn usage() -> Usage {
    Usage {
        connections: CONNECTIONS.total.load(Relaxed),
        bytes: RESERVED.total.load(Relaxed),
    }
}

pub(super) fn errno(error: protocol::Error) -> Error {
    match error {
        protocol::Error::Refused => ECONNREFUSED,
        protocol::Error::Reset => ECONNRESET,
        protocol::Error::BrokenPipe => EPIPE,
        protocol::Error::TimedOut => ETIMEDOUT,
        protocol::Error::NoNetwork => ENETUNREACH,
        protocol::Error::NoHost => EHOSTUNREACH,
        protocol::Error::Exhausted => ENOBUFS,
    }
}

/// Allocates a page for the caller. It may sleep, and its cgroup may have to reclaim.
pub(super) fn wait_for_page(cgroup: &MemoryCgroup) -> Result<Chunk> {
    Ok(cgroup.charge(GFP_KERNEL, |flags| Chunk::new(PAGE, flags))?)
}

/// It counts as one of [`MAX_PER_NODE`].
pub(super) struct Owner {
    cgroup: MemoryCgroup,
    sock: Option<Sock>,
    /// For the listing, which shows closed sockets too.
    pub(super) uid: u32,
    /// The user whose quota it takes. That is the listener's, also after `accept`.
    payer: u32,
    reserved: usize,
}

impl Owner {
    /// The owner of a client's connection.
    pub(super) fn new(cgroup: MemoryCgroup, sock: Option<Sock>, uid: u32) -> Option<Self> {
        CONNECTIONS.take(uid, 1, MAX_PER_NODE).then(|| Self {
            cgroup,
            sock,
            uid,
            payer: uid,
            reserved: 0,
        })
    }

    /// The owner of a connection that waits for `accept`. No limit on descriptors bounds those, so
    /// their first window counts against the node's limit.
    pub(super) fn queued(cgroup: MemoryCgroup, uid: u32) -> Option<Self> {
        let mut owner = Self::new(cgroup, None, uid)?;
        protocol::Owner::insist(&mut owner, MIN_BUFFER, Urgency::Low).then_some(owner)
    }

    /// Gives a [queued](Self::queued) connection to the socket that has accepted it.
    pub(super) fn attach(&mut self, cgroup: MemoryCgroup, sock: Sock, uid: u32) {
        protocol::Owner::unreserve(self, MIN_BUFFER);
        (self.cgroup, self.sock, self.uid) = (cgroup, Some(sock), uid);
    }

    pub(super) fn detach(&mut self) {
        self.sock = None;
    }

    pub(super) fn inode(&self) -> u64 {
        self.sock.as_ref().map_or(0, |sock| sock.describe().inode)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        protocol::Owner::unreserve(self, self.reserved);
        CONNECTIONS.give_back(self.payer, 1);
    }
}

impl protocol::Owner for Owner {
    type Boxed<T> = KBox<T>;
    type Slice<T> = KVec<T>;
    type Page = Chunk;
    type Frame = Message;

    fn boxed<T>(self, make: impl FnOnce(Self) -> T) -> Option<KBox<T>> {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let place = self.cgroup.charge(flags, KBox::<T>::new_uninit).ok()?;
        Some(place.write(make(self)))
    }

    fn slice<T: Default>(&self, len: usize) -> Option<KVec<T>> {
        let allocate = |flags| KVec::with_capacity(len, flags);
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let mut slice = self.cgroup.charge(flags, allocate).ok()?;
        (0..len).try_for_each(|_| slice.push_within_capacity(T::default()).ok())?;
        Some(slice)
    }

    fn page(&self, len: usize, urgency: Urgency) -> Option<Chunk> {
        let flags = match urgency {
            Urgency::Low => GFP_NOWAIT,
            // This may take the cgroup over its limit, by at most the windows.
            Urgency::High => GFP_ATOMIC | __GFP_NOWARN,
        };
        self.cgroup
            .charge(flags, |flags| Chunk::new(len, flags))
            .ok()
    }

    /// Buffers grow within an eighth of the memory, and each only to an eighth of what is left of
    /// that. So sockets that are stuck always leave the others as much as each of them has.
    fn reserve(&mut self, len: usize) -> bool {
        let left = (total_memory() / 8).saturating_sub(usage().bytes);
        self.reserved + len <= left / 8 && self.insist(len, Urgency::Low)
    }

    fn insist(&mut self, len: usize, urgency: Urgency) -> bool {
        let kept = usize::from(urgency == Urgency::Low) * KEPT_FOR_RECEIVERS;
        let limit = (total_memory() / 4).saturating_sub(kept);
        let is_granted = RESERVED.take(self.payer, len, limit);
        self.reserved += usize::from(is_granted) * len;
        is_granted
    }

    #[inline]
    fn unreserve(&mut self, len: usize) {
        if len != 0 {
            RESERVED.give_back(self.payer, len);
            self.reserved -= len;
        }
    }

    #[inline]
    fn is_attached(&self) -> bool {
        self.sock.is_some()
    }

    #[inline]
    fn wake(&self, events: Events) {
        if let Some(sock) = &self.sock {
            sock.wake(match events {
                Events::READABLE => Readiness::READABLE,
                Events::WRITABLE => Readiness::WRITABLE,
                _ => Readiness::default(),
            });
        }
    }

    fn fail(&self, error: protocol::Error) {
        self.sock.iter().for_each(|it| it.set_error(errno(error)));
    }
}

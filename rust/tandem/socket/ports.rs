// SPDX-License-Identifier: GPL-2.0

//! The node's bound ports. They are apart from TCP's, and each type of socket has its own.

use super::listener::Listener;
use core::net::Ipv6Addr;
use kernel::{
    alloc::flags::GFP_KERNEL_ACCOUNT,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::Arc,
};
use rdma_support::{
    compat::errno::EADDRINUSE, lock::SpinLockBh, new_spinlock_bh, random, socket::ip,
};
use tandem_protocol::socket::{Claim, Kind, Request};

/// The most sockets that are bound to one port. A request looks at each of them, in a softirq.
const MAX_PER_PORT: usize = 512;

/// The last part tells the sockets of one port apart.
type Key = (Kind, u16, u64);

struct Entry {
    claim: Claim,
    listener: Option<Arc<Listener>>,
}

struct Table {
    entries: RBTree<Key, Entry>,
    last_number: u64,
}

impl Table {
    fn on_port(&self, kind: Kind, port: u16, mut visit: impl FnMut(&Key, &Entry)) {
        let mut from = (kind, port, 0);
        while let Some(cursor) = self.entries.cursor_lower_bound(&from) {
            let (key, entry) = cursor.current();
            if (key.0, key.1) != (kind, port) {
                break;
            }
            visit(key, entry);
            from.2 = key.2 + 1;
        }
    }

    /// Whether `claim` conflicts with no socket of `own`'s port, other than `own`.
    fn allows(&self, own: Key, claim: &Claim) -> bool {
        let (mut others, mut is_free) = (0, true);
        self.on_port(own.0, own.1, |&key, entry| {
            others += usize::from(key != own);
            is_free &= key == own || !claim.conflicts_with(&entry.claim);
        });
        is_free && others < MAX_PER_PORT
    }
}

#[pin_data]
pub(super) struct Ports {
    #[pin]
    table: SpinLockBh<Table>,
}

impl Ports {
    pub(super) fn new() -> Result<Arc<Self>> {
        let table = Table {
            entries: RBTree::new(),
            last_number: 0,
        };
        let ports = pin_init!(Self { table <- new_spinlock_bh!(table, "tandem::Ports") });
        Arc::pin_init(ports, GFP_KERNEL)
    }

    /// The listener for `request`, which is for `address` on `interface`. Equally good ones share the
    /// requests.
    pub(super) fn find(
        &self,
        request: &Request,
        address: Ipv6Addr,
        interface: u32,
    ) -> Option<Arc<Listener>> {
        let (table, mut best) = (self.table.lock(), None);
        table.on_port(request.kind, request.port, |key, entry| {
            let draw = (key.2 ^ (u64::from(request.client.port()) << 20)).wrapping_mul(SCATTER);
            let draw = (draw ^ (draw >> 29)).wrapping_mul(SCATTER);
            best = best.max((entry.claim.rank(address, interface)).map(|rank| (rank, draw, *key)));
        });
        table.entries.get(&best?.2)?.listener.clone()
    }
}

/// 2^64 divided by the golden ratio, which spreads neighbouring numbers.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A socket's hold on its port. The sockets that a listener has accepted share the listener's.
pub(super) struct Binding {
    ports: Arc<Ports>,
    key: Key,
}

impl Binding {
    /// Takes `port`, or with 0 an unused one. Fails with `EADDRINUSE`.
    pub(super) fn new(
        ports: &Arc<Ports>,
        kind: Kind,
        port: u16,
        claim: Claim,
    ) -> Result<Arc<Self>> {
        let node = RBTreeNodeReservation::new(GFP_KERNEL_ACCOUNT)?;
        let (range, wanted) = match port {
            0 => (ip::ephemeral_ports(), claim.exclusive()),
            _ => (port..=port, claim),
        };
        let (first, count) = (usize::from(*range.start()), range.len().max(1));
        let offset = random::next_u64() as usize % count;
        for port in (0..count).map(|step| (first + (offset + step) % count) as u16) {
            let mut table = ports.table.lock();
            let key = (kind, port, table.last_number + 1);
            if table.allows(key, &wanted) {
                table.last_number += 1;
                let listener = None;
                table
                    .entries
                    .insert(node.into_node(key, Entry { claim, listener }));
                drop(table);
                let ports = ports.clone();
                return Ok(Arc::new(Self { ports, key }, GFP_KERNEL_ACCOUNT)?);
            }
        }
        Err(EADDRINUSE)
    }

    pub(super) fn port(&self) -> u16 {
        self.key.1
    }

    /// Sends the port's requests to `listener`, unless `claim` conflicts with another socket.
    pub(super) fn listen(&self, mut claim: Claim, listener: Arc<Listener>) -> Result {
        claim.is_listening = true;
        let mut table = self.ports.table.lock();
        let is_allowed = table.allows(self.key, &claim);
        let entry = table.entries.get_mut(&self.key).filter(|_| is_allowed);
        let listener = Some(listener);
        *entry.ok_or(EADDRINUSE)? = Entry { claim, listener };
        Ok(())
    }

    /// Claims `address` instead: the one that a wildcard has become for a connection, or back.
    pub(super) fn move_to(&self, address: Ipv6Addr) {
        if let Some(entry) = self.ports.table.lock().entries.get_mut(&self.key) {
            entry.claim.address = address;
        }
    }

    pub(super) fn stop_listening(&self) {
        if let Some(entry) = self.ports.table.lock().entries.get_mut(&self.key) {
            (entry.claim.is_listening, entry.listener) = (false, None);
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.ports.table.lock().entries.remove(&self.key);
    }
}

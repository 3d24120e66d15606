// SPDX-License-Identifier: GPL-2.0

//! A secondary's connections, and which of them must be polled.
//!
//! A connection is polled when it has notified the worker, or when its timer is due. So the cost of
//! an event does not grow with the number of idle connections.

use super::accepted::Accepted;
use crate::connection::{
    prepare::Siblings,
    ready::{ReadySet, Slots, SLOTS},
    stats::Time,
};
use kernel::{prelude::*, time::Delta};
use rdma::Device;
use tandem_protocol::{
    policy::admission::{MAX_CHECKS, MAX_UNPROVEN},
    wire::hello::Hello,
};

// Every check, every unproven connection and the persistent workload's connection need a slot.
static_assert!(MAX_CHECKS + MAX_UNPROVEN < SLOTS);

struct Entry {
    connection: Accepted,
    next_poll: Time,
}

#[derive(Default)]
pub(super) struct Table {
    /// Indexed by slot. It never shrinks.
    entries: KVec<Option<KBox<Entry>>>,
    len: usize,
    /// The slot of the persistent workload's connection.
    persistent: Option<usize>,
    /// No connection's `next_poll` is earlier than this.
    next_timer: Option<Time>,
}

fn earlier(timer: Option<Time>, other: Time) -> Option<Time> {
    timer
        .filter(|&timer| (timer - other).is_negative())
        .or(Some(other))
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// How many of the connections count against [`MAX_CHECKS`].
    pub(super) fn checks(&self) -> usize {
        self.len - usize::from(self.persistent.is_some())
    }

    pub(super) fn persistent(&self) -> Option<&Accepted> {
        self.get(self.persistent?)
    }

    pub(super) fn get(&self, slot: usize) -> Option<&Accepted> {
        Some(&self.entries.get(slot)?.as_ref()?.connection)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Accepted> + Clone {
        self.entries.iter().flatten().map(|entry| &entry.connection)
    }

    /// What the other connections mean for a new one that `hello` requests on `device`.
    pub(super) fn siblings(&self, hello: &Hello, device: &Device) -> Siblings {
        let is_sibling = |it: &&Accepted| {
            it.primary == Some(hello.identity) && it.supervisor.view.path.port().device() == device
        };
        let newest = self.iter().filter(is_sibling).max_by_key(|it| it.number);
        Siblings {
            vector: newest.map(|it| it.supervisor.view.vector),
            extra_bytes: self
                .iter()
                .map(|it| it.supervisor.view.queues.extra_bytes)
                .sum(),
            is_held: false,
        }
    }

    /// The slot for the next connection.
    pub(super) fn free_slot(&self) -> usize {
        let free = self.entries.iter().position(Option::is_none);
        free.unwrap_or(self.entries.len())
    }

    /// Adds a connection. None must have been added since [`Self::free_slot`] gave its slot.
    pub(super) fn insert(&mut self, connection: Accepted) -> Result {
        let (slot, is_persistent) = (connection.slot(), connection.is_persistent);
        let next_poll = Time::now() + connection.supervisor.poll_period();
        let entry = Some(KBox::new(
            Entry {
                connection,
                next_poll,
            },
            GFP_KERNEL,
        )?);
        match self.entries.get_mut(slot) {
            Some(free) => *free = entry,
            None => self.entries.push(entry, GFP_KERNEL)?,
        }
        self.len += 1;
        if is_persistent {
            self.persistent = Some(slot);
        }
        self.next_timer = earlier(self.next_timer, next_poll);
        Ok(())
    }

    /// The primary in `slot` has proved that it holds the key, and is admitted.
    pub(super) fn admit(&mut self, slot: usize, is_persistent: bool) {
        if let Some(Some(entry)) = self.entries.get_mut(slot) {
            let connection = &mut entry.connection;
            (connection.unproven_since, connection.is_persistent) = (None, is_persistent);
            if is_persistent {
                self.persistent = Some(slot);
            }
        }
    }

    pub(super) fn remove(&mut self, slot: usize) -> Option<Accepted> {
        let entry = self.entries.get_mut(slot)?.take()?;
        self.len -= 1;
        self.persistent.take_if(|persistent| *persistent == slot);
        Some(KBox::into_inner(entry).connection)
    }

    /// Returns the slots to poll now. Pass each of them to [`Self::poll`].
    pub(super) fn take_due(&mut self, ready: &ReadySet) -> Slots {
        let now = Time::now();
        if self
            .next_timer
            .take_if(|timer| *timer - now <= Delta::ZERO)
            .is_some()
        {
            for entry in self.entries.iter().flatten() {
                // Polling up to half a period early lets one timer serve many connections.
                let period = entry.connection.supervisor.poll_period();
                if (entry.next_poll - now).as_nanos() <= period.as_nanos() / 2 {
                    ready.insert(entry.connection.slot());
                } else {
                    self.next_timer = earlier(self.next_timer, entry.next_poll);
                }
            }
        }
        // Progress sends no notification, and must be up to date if a REQ replaces this connection.
        if let Some(slot) = self.persistent {
            ready.insert(slot);
        }
        ready.take()
    }

    /// Calls `poll` on the connection in `slot`, if there is one, and restarts its timer.
    pub(super) fn poll<R>(
        &mut self,
        slot: usize,
        poll: impl FnOnce(&mut Accepted) -> R,
    ) -> Option<R> {
        let entry = self.entries.get_mut(slot)?.as_mut()?;
        let result = poll(&mut entry.connection);
        entry.next_poll = Time::now() + entry.connection.supervisor.poll_period();
        self.next_timer = earlier(self.next_timer, entry.next_poll);
        Some(result)
    }

    /// The time until [`Self::take_due`] must be called again.
    pub(super) fn next_timer(&self) -> Option<Delta> {
        Some(self.next_timer.filter(|_| self.len != 0)? - Time::now())
    }
}

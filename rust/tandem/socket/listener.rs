// SPDX-License-Identifier: GPL-2.0

//! The connections that wait for `accept`.
//!
//! Requests within the backlog are answered at once. Later ones wait unanswered, as a TCP client does
//! that repeats its SYN, but only while the program keeps accepting.
//!
//! A channel's lock is taken before a listener's. So a [`Handle`] is never used or dropped under this.

use super::{
    channel::{Handle, SocketChannel},
    owner::Owner,
};
use crate::connection::stats::Time;
use core::net::SocketAddr;
use kernel::{
    alloc::flags::{GFP_ATOMIC, GFP_KERNEL_ACCOUNT, __GFP_NOWARN},
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::Arc,
    time::Delta,
};
use rdma_support::{
    lock::SpinLockBh,
    memcg::MemoryCgroup,
    new_spinlock_bh,
    socket::{Readiness, Sock},
};
use tandem_protocol::socket::Id;

/// The largest backlog, and the most requests that wait beyond it.
const MAX_BACKLOG: usize = 4096;

/// Requests beyond the backlog are refused once the program has accepted nothing for this long.
const STALL: Delta = Delta::from_secs(2);

/// Connections in the order of their arrival.
#[derive(Default)]
struct Fifo {
    handles: RBTree<u64, Handle>,
    len: usize,
}

impl Fifo {
    fn push(&mut self, node: RBTreeNode<u64, Handle>) {
        self.handles.insert(node);
        self.len += 1;
    }

    fn pop(&mut self) -> Option<RBTreeNode<u64, Handle>> {
        let first = *self.handles.keys().next()?;
        self.len -= 1;
        self.handles.remove_node(&first)
    }
}

struct Queues {
    answered: Fifo,
    unanswered: Fifo,
    last_number: u64,
    backlog: usize,
    /// When `answered` last gained a connection.
    moved: Time,
    is_closed: bool,
}

impl Queues {
    /// As in TCP, the queue holds one more than the backlog.
    fn has_room(&self) -> bool {
        self.answered.len <= self.backlog
    }

    fn is_stalled(&self) -> bool {
        self.moved.elapsed() >= STALL
    }
}

#[pin_data]
pub(super) struct Listener {
    #[pin]
    queues: SpinLockBh<Queues>,
    pub(super) sock: Sock,
    pub(super) name: SocketAddr,
    cgroup: MemoryCgroup,
    uid: u32,
}

impl Listener {
    pub(super) fn new(sock: Sock, name: SocketAddr, cgroup: MemoryCgroup) -> Result<Arc<Self>> {
        let queues = Queues {
            answered: Fifo::default(),
            unanswered: Fifo::default(),
            last_number: 0,
            backlog: 0,
            moved: Time::now(),
            is_closed: false,
        };
        let listener = pin_init!(Self {
            queues <- new_spinlock_bh!(queues, "tandem::Listener"),
            uid: sock.describe().uid,
            sock,
            name,
            cgroup,
        });
        Arc::pin_init(listener, GFP_KERNEL_ACCOUNT)
    }

    pub(super) fn set_backlog(&self, backlog: usize) {
        self.queues.lock().backlog = backlog.min(MAX_BACKLOG);
        self.answer_waiting();
    }

    /// How many connections can be accepted now, and the backlog.
    pub(super) fn load(&self) -> (usize, usize) {
        let queues = self.queues.lock();
        (queues.answered.len, queues.backlog)
    }

    /// The owner for a new connection, unless the node is at a limit.
    pub(super) fn new_owner(&self) -> Option<Owner> {
        Owner::queued(self.cgroup.clone(), self.uid)
    }

    /// Queues the connection `id`, under the lock of its `channel`. Returns whether to answer it now,
    /// or `None` if it must be refused.
    pub(super) fn push(&self, channel: &Arc<SocketChannel>, id: Id) -> Option<bool> {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let node = self.cgroup.charge(flags, RBTreeNodeReservation::new).ok()?;
        let mut queues = self.queues.lock();
        let has_room = queues.has_room() && queues.unanswered.len == 0;
        let may_wait = || queues.unanswered.len < MAX_BACKLOG && !queues.is_stalled();
        if queues.is_closed || !(has_room || may_wait()) {
            return None;
        }
        queues.last_number += 1;
        let node = node.into_node(queues.last_number, Handle::new(channel.clone(), id));
        if has_room {
            queues.answered.push(node);
            queues.moved = Time::now();
            drop(queues);
            self.sock.wake(Readiness::READABLE);
        } else {
            queues.unanswered.push(node);
        }
        Some(has_room)
    }

    /// Takes the oldest connection. Fails with `EINVAL` once the listener is closed.
    pub(super) fn pop(&self) -> Result<Option<Handle>> {
        let mut queues = self.queues.lock();
        if queues.is_closed {
            return Err(EINVAL);
        }
        let (node, has_waiting) = (queues.answered.pop(), queues.unanswered.len != 0);
        drop(queues);
        if has_waiting {
            self.answer_waiting();
        }
        Ok(node.map(|node| node.to_key_value().1))
    }

    /// Answers the waiting requests for which the backlog has room.
    fn answer_waiting(&self) {
        loop {
            let mut queues = self.queues.lock();
            let next = queues.has_room().then(|| queues.unanswered.pop());
            let Some(node) = next.flatten() else {
                return;
            };
            queues.moved = Time::now();
            drop(queues);
            // A client that has given up meanwhile is dropped here.
            let (number, handle) = node.to_key_value();
            let node = handle
                .answer()
                .then(|| RBTreeNode::new(number, handle, GFP_KERNEL_ACCOUNT));
            let mut queues = self.queues.lock();
            if let (Some(Ok(_)), false) = (&node, queues.is_closed) {
                node.into_iter()
                    .flatten()
                    .for_each(|it| queues.answered.push(it));
                drop(queues);
                self.sock.wake(Readiness::READABLE);
            }
        }
    }

    /// Refuses the waiting requests if the program has stopped accepting.
    pub(super) fn expire(&self) {
        let mut queues = self.queues.lock();
        let refused = (queues.unanswered.len != 0 && queues.is_stalled())
            .then(|| core::mem::take(&mut queues.unanswered));
        drop(queues);
        drop(refused);
    }

    /// Resets the queued connections, and takes no more.
    pub(super) fn close(&self) {
        let mut queues = self.queues.lock();
        queues.is_closed = true;
        let answered = core::mem::take(&mut queues.answered);
        let unanswered = core::mem::take(&mut queues.unanswered);
        drop(queues);
        drop((answered, unanswered));
        self.sock.wake(Readiness::default());
    }
}

// SPDX-License-Identifier: GPL-2.0

//! What the queues share: the disk, and a controller for each host that is connected.

use crate::{
    queue::Step,
    spec::{Status, LONGEST_NQN},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc, Mutex,
    },
};
use rdma::{block::BlockDevice, io::Mailbox, Text};
use rdma_support::ratelimit::RateLimit;

/// A controller that has ended still counts until the disk has finished its commands.
const MAX_CONTROLLERS: usize = 64;
const LAST_CONTROLLER_ID: u16 = 0xffef;

#[pin_data]
pub(crate) struct Subsystem {
    pub(crate) nqn: Text<LONGEST_NQN>,
    pub(crate) path: Text<LONGEST_NQN>,
    pub(crate) disk: BlockDevice,
    /// The controllers, and the ID that was given last.
    #[pin]
    controllers: Mutex<(KVec<Arc<Controller>>, u16)>,
    #[pin]
    log_limit: RateLimit,
}

impl Subsystem {
    pub(crate) fn new(nqn: Text<LONGEST_NQN>, path: &str, disk: BlockDevice) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            nqn,
            path: Text::new(path),
            disk,
            controllers <- new_mutex!((KVec::new(), 0)),
            log_limit <- RateLimit::new(c"rdma_nvme_target", 50),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Logs what a host has done, unless hosts have just filled the log.
    pub(crate) fn log(&self, line: kernel::fmt::Arguments<'_>) {
        if self.log_limit.allows() {
            pr_info!("{}\n", line);
        }
    }

    pub(crate) fn add_controller(
        &self,
        host: &[u8],
        is_discovery: bool,
    ) -> Result<Arc<Controller>, Status> {
        let (list, last_id) = &mut *self.controllers.lock();
        list.retain(|it| {
            !it.has_ended.load(Acquire) || it.state.load(Acquire) != Controller::STOPPED
        });
        if list.len() == MAX_CONTROLLERS {
            return Err(Status::CONTROLLER_BUSY);
        }
        let mut ids = Iterator::chain(*last_id + 1..=LAST_CONTROLLER_ID, 1..);
        *last_id = ids
            .find(|&id| list.iter().all(|it| it.id != id))
            .unwrap_or(1);
        let added = Controller::new(*last_id, host, is_discovery)
            .and_then(|it| Ok(list.push(it.clone(), GFP_KERNEL).map(|()| it)?));
        added.map_err(|_| Status::CONTROLLER_BUSY)
    }

    pub(crate) fn controller(&self, id: u16) -> Option<Arc<Controller>> {
        self.controllers
            .lock()
            .0
            .iter()
            .find(|it| it.id == id)
            .cloned()
    }

    /// Whether the disk still has a command that `host` has given up, by a reset or by leaving. It could
    /// overwrite any later write of that host's.
    pub(crate) fn has_orphans(&self, host: &[u8]) -> bool {
        let controllers = &self.controllers.lock().0;
        (controllers.iter())
            .any(|it| *it.host == *host && it.state.load(Acquire) > Controller::STOPPED)
    }
}

/// One host's use of the subsystem. It lasts as long as its admin queue.
#[pin_data]
pub(crate) struct Controller {
    pub(crate) id: u16,
    /// The host's NQN.
    pub(crate) host: KVec<u8>,
    pub(crate) is_discovery: bool,
    /// The number of commands that the disk has, plus [`Self::STOPPED`] unless the controller is ready.
    state: Atomic<u32>,
    /// Counts the resets. An I/O queue may use the disk only until the next one.
    generation: Atomic<u32>,
    has_ended: Atomic<bool>,
    /// The I/O queues by their IDs.
    #[pin]
    queues: Mutex<KVec<(u16, Mailbox<Step>)>>,
}

impl Controller {
    const STOPPED: u32 = 1 << 31;

    fn new(id: u16, name: &[u8], is_discovery: bool) -> Result<Arc<Self>> {
        let mut host = KVec::new();
        host.extend_from_slice(name, GFP_KERNEL)?;
        let this = pin_init!(Self {
            id,
            host,
            is_discovery,
            state: Atomic::new(Self::STOPPED),
            generation: Atomic::new(0),
            has_ended: Atomic::new(false),
            queues <- new_mutex!(KVec::new()),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.state.load(Acquire) < Self::STOPPED
    }

    /// Makes it ready, unless the disk has any of its commands.
    pub(crate) fn enable(&self) {
        let _ = self.state.cmpxchg(Self::STOPPED, 0, Full);
    }

    /// Ends the I/O queues, and takes no more. No further command of theirs reaches the disk.
    pub(crate) fn disable(&self) {
        let mut queues = self.queues.lock();
        if self.is_ready() {
            self.state.fetch_add(Self::STOPPED, Full);
            self.generation.fetch_add(1, Full);
        }
        queues.drain_all().for_each(|(_, queue)| queue.disconnect());
    }

    pub(crate) fn end(&self) {
        self.disable();
        self.has_ended.store(true, Release);
    }

    /// Returns the queue's generation.
    pub(crate) fn add_queue(&self, id: u16, queue: &Mailbox<Step>) -> Result<u32, Status> {
        let mut queues = self.queues.lock();
        if !self.is_ready() || queues.iter().any(|(other, _)| *other == id) {
            return Err(Status::SEQUENCE_ERROR);
        }
        (queues.push((id, queue.clone()), GFP_KERNEL)).map_err(|_| Status::CONTROLLER_BUSY)?;
        Ok(self.generation.load(Acquire))
    }

    pub(crate) fn remove_queue(&self, id: u16, generation: u32) {
        let mut queues = self.queues.lock();
        if generation == self.generation.load(Acquire) {
            queues.retain(|(other, _)| *other != id);
        }
    }

    /// Counts a command that is about to go to the disk. An I/O queue gives its generation.
    #[inline]
    pub(crate) fn start_command(
        this: &Arc<Self>,
        generation: Option<u32>,
    ) -> Result<OnDisk, Status> {
        // Counted first, so that either a reset sees the command, or the command sees the reset.
        let is_ready = this.state.fetch_add(1, Full) < Self::STOPPED;
        let counted = OnDisk(this.clone());
        let may_start = generation.is_none_or(|it| is_ready && it == this.generation.load(Acquire));
        may_start.then_some(counted).ok_or(Status::QUEUE_DELETED)
    }
}

/// Stands for a command that the disk has.
pub(crate) struct OnDisk(Arc<Controller>);

impl Drop for OnDisk {
    #[inline]
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Release);
    }
}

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
use rdma::{io::Mailbox, Text};
use rdma_support::{block::BlockDevice, ratelimit::RateLimit};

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
        list.retain(|it| it.state.load(Acquire) != Controller::ENDED);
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

    /// Whether the disk still has a command that the host of `controller` has given up: one from before a
    /// reset, or of a controller that has ended. It could overwrite any later write of that host's.
    pub(crate) fn has_orphans(&self, controller: &Controller) -> bool {
        let has_ended_busy = |it: &Controller| it.state.load(Acquire) > Controller::ENDED;
        controller.state.load(Acquire) != 0
            || (self.controllers.lock().0.iter())
                .any(|it| *it.host == *controller.host && has_ended_busy(it))
    }
}

/// One host's use of the subsystem. It lasts as long as its admin queue.
#[pin_data]
pub(crate) struct Controller {
    pub(crate) id: u16,
    /// The host's NQN.
    pub(crate) host: KVec<u8>,
    pub(crate) is_discovery: bool,
    /// [`Self::ENDED`], plus the number of commands that the disk has.
    state: Atomic<u32>,
    /// The I/O queues by their IDs. `None` while the controller is not ready for any.
    #[pin]
    queues: Mutex<Option<KVec<(u16, Mailbox<Step>)>>>,
}

impl Controller {
    const ENDED: u32 = 1 << 31;

    fn new(id: u16, name: &[u8], is_discovery: bool) -> Result<Arc<Self>> {
        let mut host = KVec::new();
        host.extend_from_slice(name, GFP_KERNEL)?;
        let this = pin_init!(Self { id, host, is_discovery, state: Atomic::new(0), queues <- new_mutex!(None) });
        Arc::pin_init(this, GFP_KERNEL)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.queues.lock().is_some()
    }

    pub(crate) fn enable(&self) {
        self.queues.lock().get_or_insert_default();
    }

    /// Ends the I/O queues, and takes no more.
    pub(crate) fn disable(&self) {
        let queues = self.queues.lock().take();
        queues
            .iter()
            .flatten()
            .for_each(|(_, queue)| queue.disconnect());
    }

    /// Call it once. No further command reaches the disk.
    pub(crate) fn end(&self) {
        self.state.fetch_add(Self::ENDED, Full);
        self.disable();
    }

    pub(crate) fn add_queue(&self, id: u16, queue: &Mailbox<Step>) -> Result<(), Status> {
        let mut queues = self.queues.lock();
        match &mut *queues {
            Some(queues) if queues.iter().all(|(other, _)| *other != id) => {
                (queues.push((id, queue.clone()), GFP_KERNEL)).map_err(|_| Status::CONTROLLER_BUSY)
            }
            _ => Err(Status::SEQUENCE_ERROR),
        }
    }

    /// Counts a command that is about to go to the disk, unless the controller has ended.
    #[inline]
    pub(crate) fn start_command(this: &Arc<Self>) -> Result<OnDisk, Status> {
        let has_ended = this.state.fetch_add(1, Full) >= Self::ENDED;
        let counted = OnDisk(this.clone());
        (!has_ended).then_some(counted).ok_or(Status::QUEUE_DELETED)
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

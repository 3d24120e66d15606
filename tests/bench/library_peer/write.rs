// SPDX-License-Identifier: GPL-2.0

//! RDMA WRITEs that all go to one region. Only the last has immediate data, and is verified.

use crate::{explain, pattern, Workload, BATCH, SENDS};
use kernel::{
    prelude::*,
    sync::{Arc, Completion},
    time::{Instant, Monotonic},
};
use rdma::{
    cm,
    memory::{Buffer, Region, Remote},
    qp::{self, Notice, SendQueue},
    Access, ProtectionDomain,
};

pub(crate) struct Target {
    work: Workload,
    region: Region,
    done: Arc<Completion>,
}

impl Target {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        work: Workload,
        done: Arc<Completion>,
    ) -> Result<Self> {
        let region = Region::new(pd, work.len).map_err(explain)?;
        Ok(Self { work, region, done })
    }

    fn holds_the_last(&self) -> bool {
        let (last, mut scratch) = (u64::from(self.work.messages - 1), [0; 512]);
        (0..self.work.len).step_by(scratch.len()).all(|offset| {
            let piece = &mut scratch[..(self.work.len - offset).min(512)];
            self.region.copy_to(offset, piece).is_ok()
                && pattern::verify(last, offset, piece).is_ok()
        })
    }
}

impl qp::Handler for Target {
    fn ready(&mut self, send: &mut SendQueue<'_>) {
        let remote = send.expose(&mut self.region, Access::Write);
        if let Err(error) = remote.and_then(|remote| send.send(&remote.to_bytes())) {
            pr_err!("{}\n", error);
            self.done.complete_all();
        }
    }

    fn received(&mut self, _send: &mut SendQueue<'_>, _message: &[u8]) {}

    fn notified(&mut self, send: &mut SendQueue<'_>, _notice: Notice) {
        if !self.holds_the_last() || send.send(&[]).is_err() {
            pr_err!("the last message is wrong\n");
            self.done.complete_all();
        }
    }
}

impl cm::Handler for Target {}

pub(crate) struct Writer {
    work: Workload,
    spare: KVec<Buffer>,
    target: Option<Remote>,
    written: u32,
    started: Instant<Monotonic>,
    pub(crate) elapsed_ns: Option<i64>,
    done: Arc<Completion>,
}

impl Writer {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        work: Workload,
        done: Arc<Completion>,
    ) -> Result<Self> {
        let mut spare = KVec::new();
        for _ in 0..SENDS {
            spare.push(Buffer::new(pd, work.len).map_err(explain)?, GFP_KERNEL)?;
        }
        Ok(Self {
            work,
            spare,
            target: None,
            written: 0,
            started: Instant::now(),
            elapsed_ns: None,
            done,
        })
    }

    fn write_what_is_due(&mut self, send: &mut SendQueue<'_>) {
        while let (Some(target), true) = (self.target, self.written < self.work.messages) {
            let Some(mut buffer) = self.spare.pop() else {
                return;
            };
            buffer
                .segments_mut()
                .for_each(|bytes| pattern::fill(self.written.into(), 0, bytes));
            self.written += 1;
            let posted = match self.written == self.work.messages {
                true => send.write_with_immediate(buffer, target, 0),
                false => send.write(buffer, target),
            };
            if let Err(refused) = posted {
                return qp::Handler::closed(self, refused.into());
            }
        }
    }
}

impl qp::Handler for Writer {
    /// The first message names the region, and the second says that all is well.
    fn received(&mut self, send: &mut SendQueue<'_>, message: &[u8]) {
        if let Ok(name) = message.try_into() {
            (self.target, self.started) = (Some(Remote::from_bytes(name)), Instant::now());
            return self.write_what_is_due(send);
        }
        self.elapsed_ns = Some(self.started.elapsed().as_nanos());
        self.done.complete_all();
    }

    fn transferred(&mut self, send: &mut SendQueue<'_>, buffer: Buffer) {
        // It came from here, so there is room.
        let _ = self.spare.push_within_capacity(buffer);
        if self.spare.len() >= BATCH as usize {
            self.write_what_is_due(send);
        }
    }

    fn closed(&mut self, reason: rdma::Error) {
        if self.elapsed_ns.is_none() {
            pr_err!("{}\n", reason);
        }
        self.done.complete_all();
    }
}

impl cm::Handler for Writer {}

// SPDX-License-Identifier: GPL-2.0

//! `/dev/tandem/<endpoint>`.

use super::{user::User, Generations};
use kernel::{
    fs::File,
    iov::{IovIterDest, IovIterSource},
    prelude::*,
    sync::poll::PollTable,
};
use rdma_support::chardev::{CloseWait, Opener, Readiness, Stream};

impl Opener for Generations {
    fn open(&self) -> Result<KBox<dyn Stream>> {
        Ok(KBox::new(Generations::open(self)?, GFP_KERNEL)?)
    }
}

impl Stream for User {
    fn read(&self, to: &mut IovIterDest<'_>, nonblocking: bool) -> Result<usize> {
        User::read(self, to, nonblocking, false)
    }

    fn write(&self, from: &mut IovIterSource<'_>, nonblocking: bool) -> Result<usize> {
        User::write(self, from, nonblocking)
    }

    fn poll(&self, file: &File, table: &PollTable<'_>) -> Readiness {
        User::poll(self, file, table)
    }

    fn readable_bytes(&self) -> usize {
        User::readable_bytes(self)
    }

    fn fsync(&self) -> Result {
        self.sync()
    }

    fn flush(&self, wait: CloseWait) -> Result {
        User::flush(self, wait)
    }

    fn release(&self, wait: CloseWait) {
        self.finish(wait);
    }
}

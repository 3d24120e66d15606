// SPDX-License-Identifier: GPL-2.0

//! The sysfs directory that has a subdirectory for each of an endpoint's connections.

use super::SysfsLayout;
use crate::connection::view::View;
use kernel::{prelude::*, str::CString, sync::Arc};
use rdma_support::sysfs::{Device, Directory};

/// A secondary's `connections/`, or a primary's `per_connection/`.
pub(super) struct ConnectionsDirectory {
    directory: Arc<Directory>,
    layout: SysfsLayout,
}

impl ConnectionsDirectory {
    pub(super) fn new(device: &Arc<Device>, name: &CStr, layout: SysfsLayout) -> Result<Self> {
        let directory = Arc::new(Device::add_directory(device, name)?, GFP_KERNEL)?;
        Ok(Self { directory, layout })
    }

    pub(super) fn add(&self, number: u64, view: &Arc<View>) -> Result<Directory> {
        let name = CString::try_from_fmt(fmt!("{number}"))?;
        Directory::add(&self.directory, &name, &(self.layout.connection)(view)?)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/tandem/<endpoint>/`. Each directory has a module, which lists its
//! files in a table:
//!
//! | Directory          | Module       |
//! |--------------------|--------------|
//! | The endpoint's own | [`endpoint`] |
//! | `channel/`         | [`channel`]  |
//! | `path/`            | [`path`]     |
//! | `qp/`              | [`qp`]       |
//! | `stats/`           | [`stats`]    |
//!
//! A secondary also has the last three for each connection, under `connections/<number>/`.
//!
//! # Adding a file
//!
//! 1. Add a line with its name and its value to the directory's table. A counter in `stats/` is
//!    added to `COUNTERS` and `Counter` in `connection/stats.rs` instead.
//! 2. If it shows or changes new state of the endpoint, add a method to `Status` in
//!    `endpoint/status.rs`.
//! 3. Describe it in `Documentation/ABI/testing/sysfs-class-tandem`. A test fails otherwise.

mod channel;
mod endpoint;
mod format;
mod path;
mod qp;
mod stats;
mod table;

use crate::{
    connection::view::View,
    endpoint::{Shared, SysfsLayout},
};
use kernel::{prelude::*, sync::Arc};
use rdma_support::sysfs::Group;
use table::Table;

/// Lets the `endpoint` layer create these files without importing this module.
pub(crate) const LAYOUT: SysfsLayout = SysfsLayout {
    endpoint: endpoint_groups,
    connection: connection_groups,
};

/// What a set of `stats/`, `path/` and `qp/` describes.
#[derive(Clone)]
enum Subject {
    Endpoint(Arc<Shared>),
    Connection(Arc<View>),
}

impl Subject {
    /// The connection to show. For an endpoint this is its latest, if it has had any.
    fn view(&self) -> Option<Arc<View>> {
        match self {
            Self::Endpoint(shared) => shared.status.latest_connection(),
            Self::Connection(view) => Some(view.clone()),
        }
    }

    fn groups(self) -> Result<KVec<Group>> {
        let mut groups = KVec::new();
        stats::StatsFiles(self.clone()).add_to(&mut groups)?;
        path::PathFiles(self.clone()).add_to(&mut groups)?;
        qp::QpFiles(self).add_to(&mut groups)?;
        Ok(groups)
    }
}

/// Every file that an endpoint has from its creation.
fn endpoint_groups(shared: &Arc<Shared>) -> Result<KVec<Group>> {
    let mut groups = Subject::Endpoint(shared.clone()).groups()?;
    endpoint::EndpointFiles(shared.clone()).add_to(&mut groups)?;
    if let Some(generations) = shared.channel() {
        channel::ChannelFiles(generations.clone()).add_to(&mut groups)?;
    }
    Ok(groups)
}

/// The files of `connections/<number>/`.
fn connection_groups(view: &Arc<View>) -> Result<KVec<Group>> {
    Subject::Connection(view.clone()).groups()
}

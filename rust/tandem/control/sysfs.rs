// SPDX-License-Identifier: GPL-2.0

//! The files under `/sys/class/tandem/<endpoint>/`. Each directory has a module, which lists its
//! files in a table:
//!
//! | Directory          | Module       |
//! |--------------------|--------------|
//! | The endpoint's own | [`endpoint`] |
//! | `channel/`         | [`channel`]  |
//! | `adapter/`         | [`adapter`]  |
//! | `path/`            | [`path`]     |
//! | `qp/`              | [`qp`]       |
//! | `requested/`       | [`qp`]       |
//! | `stats/`           | [`stats`]    |
//!
//! A secondary also has the last five for each connection, under `connections/<number>/`, and so has a
//! primary with several connections, under `per_connection/<number>/`.
//! [`sockets`] has the files of `/sys/class/tandem/sockets/`.
//!
//! `Documentation/developer/architecture.rst` has the steps for adding a file.

mod adapter;
mod channel;
mod endpoint;
mod format;
mod path;
mod qp;
mod sockets;
mod stats;
mod table;

use crate::{
    connection::view::View,
    endpoint::{Shared, SysfsLayout},
    socket,
};
use kernel::{prelude::*, sync::Arc};
use rdma_support::sysfs::Group;
use table::Table;

/// Lets the `endpoint` layer create these files without importing this module.
pub(crate) const LAYOUT: SysfsLayout = SysfsLayout {
    endpoint: endpoint_groups,
    connection: connection_groups,
};

/// The same for the `socket` layer.
pub(crate) const SOCKETS_LAYOUT: socket::SysfsLayout = socket::SysfsLayout {
    node: sockets::node_groups,
    channel: sockets::channel_groups,
};

/// What a connection's set of directories describes.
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
        adapter::AdapterFiles(self.clone()).add_to(&mut groups)?;
        qp::QpFiles(self.clone()).add_to(&mut groups)?;
        qp::RequestedFiles(self).add_to(&mut groups)?;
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

/// The files of one connection.
fn connection_groups(view: &Arc<View>) -> Result<KVec<Group>> {
    Subject::Connection(view.clone()).groups()
}

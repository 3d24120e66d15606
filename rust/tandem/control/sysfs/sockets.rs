// SPDX-License-Identifier: GPL-2.0

//! `/sys/class/tandem/sockets/`, and each of its `channels/<number>/`.

use super::{
    format::OrEmpty,
    table::{table, Table},
    Subject,
};
use crate::{
    config::Route,
    endpoint::Shared,
    socket::{usage, SocketChannel},
};
use kernel::{prelude::*, sync::Arc};
use rdma_support::sysfs::Group;

struct NodeFiles(Arc<Shared>);

table! {
    for NodeFiles, directory: None,
    source: |files| Some(&files.0.status),
    show: |status|
    read_only {
        "state" => status.state().word().to_str()?,
        "error_code" => status.fault().map_or("none", |fault| fault.code.word()),
        "last_error" => OrEmpty(status.fault().map(|fault| fault.text)),
        "connection_count" => usage().connections,
        "buffer_bytes" => usage().bytes,
    }
}

fn route_name(route: Route) -> &'static str {
    match route {
        Route::Main => "main",
        Route::Alternate => "alternate",
    }
}

struct ChannelFiles(Arc<Shared>, Arc<SocketChannel>);

table! {
    for ChannelFiles, directory: None,
    source: |files| Some((&files.0.status, &files.1)),
    show: |(status, channel)|
    read_only {
        "role" => channel.side.name(),
        "peer" => channel.peer,
        "state" => if channel.is_connected() { "connected" } else { "connecting" },
        "error_code" => status.fault().map_or("none", |fault| fault.code.word()),
        "last_error" => OrEmpty(status.fault().map(|fault| fault.text)),
        "connection_count" => channel.active(),
        "route" => OrEmpty(channel.route().map(route_name)),
        "vector" => OrEmpty(status.latest_connection().map(|view| view.vector)),
    }
}

pub(super) fn node_groups(shared: &Arc<Shared>) -> Result<KVec<Group>> {
    let mut groups = KVec::new();
    NodeFiles(shared.clone()).add_to(&mut groups)?;
    Ok(groups)
}

pub(super) fn channel_groups(
    shared: &Arc<Shared>,
    channel: &Arc<SocketChannel>,
) -> Result<KVec<Group>> {
    let mut groups = Subject::Endpoint(shared.clone()).groups()?;
    ChannelFiles(shared.clone(), channel.clone()).add_to(&mut groups)?;
    Ok(groups)
}

// SPDX-License-Identifier: GPL-2.0

//! `path/`: the path that a connection uses now. The files are empty before the first connection.

use super::{
    format::{FullGid, LidOrZero, OrEmpty},
    table::table,
    Subject,
};
use kernel::prelude::*;

pub(super) struct PathFiles(pub(super) Subject);

table! {
    for PathFiles, directory: Some(c"path"),
    source: |files| files.0.view().map(|view| (view.current_path(), view)),
    show: |(path, view)|
    read_only {
        "device" => path.port().device(),
        "port" => path.port().number(),
        "netdev" => OrEmpty(path.source().netdev),
        "sgid" => FullGid(path.source().gid),
        "dgid" => FullGid(path.dgid()),
        "slid" => LidOrZero(path.slid()),
        "dlid" => LidOrZero(path.dlid()),
        "pkey" => view.pkey,
        "mtu" => path.mtu(),
    }
}

// SPDX-License-Identifier: GPL-2.0

//! `channel/`, which exists only with `mode=channel`.

use super::table::table;
use crate::channel::Generations;
use kernel::{prelude::*, sync::Arc};

pub(super) struct ChannelFiles(pub(super) Arc<Generations>);

table! {
    for ChannelFiles, directory: Some(c"channel"),
    source: |files| Some(&files.0),
    show: |generations|
    read_only {
        "generation" => generations.history().0,
        "unacknowledged" => generations.history().1,
        "unread" => generations.backlog().0,
        "undelivered" => generations.backlog().1,
    }
}

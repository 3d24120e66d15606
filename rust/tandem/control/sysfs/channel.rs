// SPDX-License-Identifier: GPL-2.0

//! `channel/`, which exists only with `mode=channel`.

use super::table::table;
use crate::channel::SharedChannel;
use kernel::{prelude::*, sync::Arc};

pub(super) struct ChannelFiles(pub(super) Arc<SharedChannel>);

table! {
    for ChannelFiles, directory: Some(c"channel"),
    source: |files| Some(&files.0),
    show: |channel|
    read_only {
        "generation" => channel.history().generation,
        "unacknowledged" => channel.history().unacknowledged,
        "unread" => channel.unread().messages,
        "unread_bytes" => channel.unread().bytes,
        "undelivered" => channel.unsent().messages,
        "unsent_bytes" => channel.unsent().bytes,
        "dropped_transfers" => channel.dropped().transfers,
        "dropped_bytes" => channel.dropped().bytes,
    }
}

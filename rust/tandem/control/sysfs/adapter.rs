// SPDX-License-Identifier: GPL-2.0

//! `adapter/`: the driver and the limits of the adapter that the latest connection used. The files are
//! empty before the first connection.

use super::{table::table, Subject};
use kernel::prelude::*;

pub(super) struct AdapterFiles(pub(super) Subject);

table! {
    for AdapterFiles, directory: Some(c"adapter"),
    source: |files| files.0.view().map(|view| {
        let device = view.path.port().device();
        (device.driver_name(), device.limits(), view.vector)
    }),
    show: |(driver, limits, vector)|
    read_only {
        "driver" => driver,
        "queue_depth" => limits.queue_depth,
        "segments" => limits.segments,
        "reads" => limits.reads,
        "region_size" => limits.region_size,
        "region_page_size" => limits.region_page_size,
        "migrates" => u8::from(limits.migrates),
        "ack_delay" => limits.ack_delay,
        "vectors" => limits.completion_vectors,
        "vector" => vector,
    }
}

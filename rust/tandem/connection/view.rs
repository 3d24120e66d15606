// SPDX-License-Identifier: GPL-2.0

//! What sysfs shows of one connection.

use super::{
    stats::Meter,
    transport::{ActiveQp, Origin, Transport},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};
use rdma::{qp::Attributes, PKey, Path, Text};
use tandem_protocol::policy::queues::Queues;

struct QpState {
    /// Set while the connection is established.
    qp: Option<Arc<dyn ActiveQp>>,
    /// The last attributes of each [`Origin`] that were saved, to show after the queue pair is destroyed.
    attributes: [Option<Attributes>; 2],
    /// The path of the last migration.
    migrated_to: Option<Path>,
}

/// A connection's path, counters and queue pair attributes. It can outlive the connection.
#[pin_data]
pub(crate) struct View {
    /// The path of the handshake.
    pub(crate) path: Path,
    /// The P_Key in our port's table, whose membership bit can differ from the path's.
    pub(crate) pkey: PKey,
    /// The completion vector of its CQ.
    pub(crate) vector: u32,
    pub(crate) meter: Arc<Meter>,
    pub(crate) queues: Queues,
    #[pin]
    state: Mutex<QpState>,
}

impl View {
    pub(super) fn new(
        path: Path,
        vector: u32,
        meter: Arc<Meter>,
        queues: Queues,
    ) -> Result<Arc<Self>> {
        let pkey = path.port().membership(path.pkey()).unwrap_or(path.pkey());
        let state = init!(QpState {
            qp: None,
            attributes: [None; 2],
            migrated_to: None,
        });
        Arc::pin_init(
            pin_init!(Self { path, pkey, vector, meter, queues, state <- new_mutex!(state) }),
            GFP_KERNEL,
        )
    }

    pub(super) fn set_queue_pair(&self, qp: Option<Arc<dyn ActiveQp>>) {
        self.state.lock().qp = qp;
    }

    /// Records the connection's migration number `count`, to `path`.
    pub(super) fn migrated(&self, path: Path, count: u64) {
        self.state.lock().migrated_to = Some(path);
        self.meter.set_migrations(count);
    }

    /// Keeps the attributes of `transport`, unless the query for them fails.
    pub(super) fn save_attributes(&self, transport: &dyn Transport) {
        for origin in [Origin::Adapter, Origin::Request] {
            if let Some(attributes) = transport.attributes(origin) {
                self.state.lock().attributes[origin as usize] = Some(attributes);
            }
        }
    }

    pub(crate) fn current_path(&self) -> Path {
        let state = self.state.lock();
        state.migrated_to.as_ref().unwrap_or(&self.path).clone()
    }

    /// Names the connection's VLAN or partition, for the log.
    pub(crate) fn network(&self) -> Text<32> {
        match self.path.source().netdev {
            Some(netdev) => Text::new(format_args!("over {netdev}")),
            None => Text::new(format_args!("with P_Key {}", self.pkey)),
        }
    }

    /// Asks the queue pair, or returns the saved attributes if it is gone.
    pub(crate) fn attributes(&self, origin: Origin) -> Option<Attributes> {
        let state = self.state.lock();
        let current = state.qp.as_ref().and_then(|qp| qp.attributes(origin));
        current.or(state.attributes[origin as usize])
    }
}

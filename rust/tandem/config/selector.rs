// SPDX-License-Identifier: GPL-2.0

//! Matching `device` and `alt_device` against the ports and netdevs that exist now.

use core::fmt;
use rdma::{Netdev, Path, Port};
use tandem_protocol::settings::DeviceName;

/// Selects ports by the name of their RDMA device or of one of their netdevs.
#[derive(Clone, Copy)]
pub(crate) struct Selector(pub(super) DeviceName);

impl Selector {
    pub(crate) fn matches(&self, port: &Port) -> bool {
        self.0.port.is_none_or(|number| number == port.number())
            && (self.names_device_of(port) || port.has_netdev(&self.0.name) == Ok(true))
    }

    /// The netdev to which traffic on `port` is confined. `None` if the name is the RDMA device's.
    pub(crate) fn netdev(&self, port: &Port) -> Option<Netdev> {
        Netdev::find(&self.0.name).filter(|_| !self.names_device_of(port))
    }

    /// Whether `path` starts at a selected port and, if a netdev is named, is on its network.
    pub(crate) fn admits(&self, path: &Path) -> bool {
        self.matches(path.port())
            && (self.netdev(path.port())).is_none_or(|netdev| netdev.carries(path))
    }

    /// Whether a netdev of this name exists.
    pub(crate) fn is_netdev(&self) -> bool {
        Netdev::find(&self.0.name).is_some()
    }

    fn names_device_of(&self, port: &Port) -> bool {
        *port.device().name() == *self.0.name
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

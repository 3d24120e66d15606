// SPDX-License-Identifier: GPL-2.0

//! Applies a secondary's admission rules to a real path.

use crate::config::{Allowed, Settings};
use rdma::{Address, Gid, Netdev, PKey, Path};
use tandem_protocol::{
    policy::admission::{self, AllowEntry, RequestPath},
    wire::{hello::Hello, refusal::Refusal},
};

struct Incoming<'a> {
    settings: &'a Settings,
    path: &'a Path,
}

impl RequestPath for Incoming<'_> {
    fn peer_gid(&self) -> Gid {
        self.path.dgid()
    }

    fn is_from(&self, address: Address) -> bool {
        self.path.ends_at(address)
    }

    fn is_on_netdev(&self, netdev: &str) -> bool {
        Netdev::find(netdev).is_some_and(|netdev| netdev.carries(self.path))
    }

    fn is_on_served_port(&self) -> bool {
        self.settings.selects(|selector| selector.admits(self.path))
    }

    fn pkey(&self) -> PKey {
        self.path.pkey()
    }

    fn has_fast_registration(&self) -> bool {
        self.path.port().device().limits().region_size != 0
    }
}

fn allow_list(settings: &Settings) -> impl Iterator<Item = AllowEntry<'_>> {
    settings.allowed().iter().map(|entry| match entry {
        Allowed::Peer(peer) => AllowEntry::Peer(peer.address, peer.zone.as_deref()),
        Allowed::Subnet(subnet) => AllowEntry::Subnet(*subnet),
    })
}

/// Whether `allow` permits the primary at the far end of `path`.
pub(crate) fn is_allowed(settings: &Settings, path: &Path) -> bool {
    admission::is_allowed(allow_list(settings), &Incoming { settings, path })
}

/// Judges a REQ that arrived on `path` while the secondary is serving `checks`, and returns its hello.
pub(crate) fn admit(
    settings: &Settings,
    path: &Path,
    private_data: &[u8],
    checks: usize,
) -> Result<Hello, Refusal> {
    let (allow, pkey) = (allow_list(settings), settings.path.pkey);
    admission::admit(
        allow,
        pkey,
        settings.key.is_some(),
        checks,
        &Incoming { settings, path },
        private_data,
    )
}

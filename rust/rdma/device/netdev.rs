// SPDX-License-Identifier: GPL-2.0

//! Network interfaces. Each selects one VLAN of a RoCE port, or one partition of an InfiniBand
//! port.

use super::GidEntry;
use kernel::ffi::c_int;
use rdma_address::{Guid, PKey};
use rdma_support::text::Text;
use rdma_sys as sys;

/// A snapshot of a network interface in the initial network namespace. It displays as its name.
#[doc(alias = "net_device")]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Netdev {
    name: Text<16>,
    pub(crate) ifindex: c_int,
    /// The port GUID and the partition of an IPoIB interface.
    ipoib: Option<(Guid, PKey)>,
}

impl Netdev {
    /// Looks up an interface by name or, as in an IPv6 zone, by its index in decimal.
    pub fn find(name: &str) -> Option<Self> {
        // Room for an alternative name, and its NUL.
        const SIZE: usize = sys::ALTIFNAMSIZ as usize;
        let mut c_name = [0; SIZE];
        c_name[..SIZE - 1]
            .get_mut(..name.len())?
            .copy_from_slice(name.as_bytes());
        let mut raw = sys::rust_rdma_netdev::default();
        // SAFETY: `c_name` ends with a NUL, and `raw` is writable.
        let found = unsafe { sys::netdev_by_name(c_name.as_ptr(), &mut raw) };
        (found.then(|| Self::from_raw(&raw))).or_else(|| Self::by_index(name.parse().ok()?))
    }

    pub(crate) fn by_index(ifindex: c_int) -> Option<Self> {
        let mut raw = sys::rust_rdma_netdev::default();
        // SAFETY: `raw` is writable.
        unsafe { sys::netdev_by_index(ifindex, &mut raw) }.then(|| Self::from_raw(&raw))
    }

    fn from_raw(raw: &sys::rust_rdma_netdev) -> Self {
        Self {
            name: Text::from_c_array(&raw.name),
            ifindex: raw.ifindex,
            ipoib: PKey::new(raw.ipoib_pkey).map(|pkey| (Guid(raw.ipoib_guid), pkey)),
        }
    }

    /// Its index, as in an IPv6 scope.
    #[doc(alias = "ifindex")]
    pub fn index(&self) -> u32 {
        self.ifindex as u32
    }

    /// The partition of an IPoIB interface.
    pub fn pkey(&self) -> Option<PKey> {
        self.ipoib.map(|(_, pkey)| pkey)
    }

    /// Whether `entry` is an address of this interface or, for IPoIB, of the interface's port.
    pub fn has_gid(&self, entry: &GidEntry) -> bool {
        match self.ipoib {
            Some((port, _)) => entry.netdev.is_none() && entry.gid.guid() == port,
            None => entry.ifindex == self.ifindex,
        }
    }
}

display!(for Netdev, |netdev, f| f.write_str(&netdev.name));

// SPDX-License-Identifier: GPL-2.0

//! Entries of a port's GID table.
//!
//! C header: [`include/rdma/ib_cache.h`](srctree/include/rdma/ib_cache.h)

use crate::{scope::Gate, Gid, LinkLayer, Port, Text};
use core::marker::PhantomData;
use kernel::{error::from_err_ptr, str::CStrExt, sync::rcu};
use rdma_sys as sys;

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its place in the table.
    pub index: u16,
    /// On RoCE, the network interface that has the address.
    pub netdev: Option<Text<16>>,
    /// That interface's index, or 0.
    pub(crate) ifindex: i32,
}

pub(crate) fn from_raw(gid: &sys::ib_gid) -> Gid {
    // SAFETY: Every member of the union covers all 16 bytes with integers.
    Gid(*unsafe { gid.raw.as_ref() })
}

pub(crate) fn to_raw(gid: Gid) -> sys::ib_gid {
    let mut raw = sys::ib_gid::default();
    // SAFETY: As in `from_raw`.
    *unsafe { raw.raw.as_mut() } = gid.0;
    raw
}

/// The GID in the hardware address of the interface `name`, if that is an IPoIB one.
pub(crate) fn of_ipoib_netdev(name: &str) -> kernel::error::Result<Option<Gid>> {
    let name = kernel::str::CString::try_from_fmt(format_args!("{name}"))?;
    let mut gid = sys::ib_gid::default();
    // SAFETY: `name` is a C string, and `gid` is writable.
    let found = unsafe { sys::ipoib_netdev_gid(name.as_char_ptr(), &mut gid) };
    Ok(found.then(|| from_raw(&gid)))
}

/// A reference to a table entry. It cannot outlive the gate, so device removal finds none.
///
/// # Invariants
///
/// It owns a reference to the `ib_gid_attr`.
pub(crate) struct GidRef<'a>(*const sys::ib_gid_attr, PhantomData<&'a Gate<'a>>);

impl<'a> GidRef<'a> {
    /// The entry at `index`, unless it is empty.
    pub(crate) fn get(gate: &'a Gate<'_>, port: u32, index: i32) -> Option<Self> {
        // SAFETY: The gate keeps the device, and the call checks the port and the index.
        let attr = unsafe { sys::rdma_get_gid_attr(gate.device(), port, index) };
        // INVARIANT: The call took a reference.
        Some(Self(from_err_ptr(attr.cast_mut()).ok()?, PhantomData))
    }

    pub(crate) fn as_ptr(&self) -> *const sys::ib_gid_attr {
        self.0
    }

    /// Its contents, unless it is of a kind that we do not use.
    pub(crate) fn entry(&self, port: &Port) -> Option<GidEntry> {
        // SAFETY: We hold a reference, and these fields never change.
        let (gid, index, kind) = unsafe { (&(*self.0).gid, (*self.0).index, (*self.0).gid_type) };
        let mut entry = GidEntry {
            gid: from_raw(gid),
            index,
            netdev: None,
            ifindex: 0,
        };
        if port.link_layer() == LinkLayer::InfiniBand {
            return Some(entry);
        }
        if kind != sys::IB_GID_TYPE_ROCE_UDP_ENCAP {
            return None;
        }
        let (_rcu, mut name) = (rcu::read_lock(), [0; 16]);
        // SAFETY: We hold a reference to the entry, and the RCU read lock keeps its netdev.
        // `name` has `IFNAMSIZ` bytes.
        unsafe {
            let netdev = from_err_ptr(sys::rdma_read_gid_attr_ndev_rcu(self.0)).ok()?;
            if netdev.is_null() || sys::dev_net_rcu(netdev) != &raw mut sys::init_net {
                return None;
            }
            entry.ifindex = sys::netdev_identify(netdev, name.as_mut_ptr());
        }
        entry.netdev = Some(Text::from_c_array(&name));
        Some(entry)
    }
}

impl Drop for GidRef<'_> {
    fn drop(&mut self) {
        // SAFETY: We own a reference, by the type invariant.
        unsafe { sys::rdma_put_gid_attr(self.0) };
    }
}

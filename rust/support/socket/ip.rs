// SPDX-License-Identifier: GPL-2.0

//! The addresses, routes and port settings of the initial network namespace. IPv4 addresses are mapped.

use core::{mem::transmute, net::Ipv6Addr, ops::RangeInclusive};
use rdma_sys as sys;

fn to_raw(address: Ipv6Addr) -> sys::ib_gid {
    // SAFETY: An `ib_gid` is any 16 bytes.
    unsafe { transmute::<[u8; 16], _>(address.octets()) }
}

/// The index of the interface that has `address`. A `scope` other than 0 names the only one on which
/// to look for an IPv6 address. It does not sleep.
pub fn interface_of(address: Ipv6Addr, scope: u32) -> Option<u32> {
    // SAFETY: The pointer is valid.
    let index = unsafe { sys::ip_interface(&to_raw(address), scope as i32) };
    (index != 0).then_some(index as u32)
}

/// The address from which to reach `peer`, if there is a route. It leaves through the interface
/// `scope`, unless that is 0.
pub fn source_towards(peer: Ipv6Addr, scope: u32) -> Option<Ipv6Addr> {
    let mut source = sys::ib_gid::default();
    // SAFETY: Both pointers are valid.
    let is_routed = unsafe { sys::ip_source(scope as i32, &to_raw(peer), &mut source) };
    // SAFETY: An `ib_gid` is 16 bytes without padding, and `default` has zeroed them.
    is_routed.then(|| unsafe { transmute::<sys::ib_gid, [u8; 16]>(source) }.into())
}

/// Whether the calling task may bind `port`: it is not privileged, or the task has the capability.
pub fn may_bind(port: u16) -> bool {
    // SAFETY: The function only reads the current task and a setting.
    unsafe { sys::may_bind_port(port) }
}

/// `ip_local_port_range`.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let (mut low, mut high) = (0, 0);
    // SAFETY: Both are writable.
    unsafe { sys::local_port_range(&mut low, &mut high) };
    low as u16..=high as u16
}

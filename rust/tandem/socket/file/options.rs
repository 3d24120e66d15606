// SPDX-License-Identifier: GPL-2.0

//! The options of TCP and IP that programs commonly set. The kernel handles those of `SOL_SOCKET`.
//!
//! `TCP_USER_TIMEOUT` and `IPV6_V6ONLY` take effect. The others tune what Tandem does not have, so
//! they are only checked and stored.

use super::{File, Phase};
use core::ops::RangeInclusive;
use kernel::prelude::*;
use rdma_support::{
    compat::errno::{ENOPROTOOPT, EOPNOTSUPP},
    socket::{options::*, OPTION_SIZE},
};
use tandem_protocol::socket::State;

/// Any value is allowed, and reads back as 0 or 1.
const FLAG: RangeInclusive<i32> = i32::MIN..=i32::MAX;

/// Each option's level, name, first value and range.
const STORED: &[(i32, i32, i32, RangeInclusive<i32>)] = &[
    (SOL_TCP, TCP_USER_TIMEOUT, 0, 0..=i32::MAX),
    (SOL_IPV6, IPV6_V6ONLY, 0, FLAG),
    (SOL_TCP, TCP_NODELAY, 0, FLAG),
    (SOL_TCP, TCP_CORK, 0, FLAG),
    (SOL_TCP, TCP_QUICKACK, 1, FLAG),
    (SOL_TCP, TCP_MAXSEG, 32767, 0..=32767),
    (SOL_TCP, TCP_KEEPIDLE, 7200, 1..=32767),
    (SOL_TCP, TCP_KEEPINTVL, 75, 1..=32767),
    (SOL_TCP, TCP_KEEPCNT, 9, 1..=127),
    (SOL_TCP, TCP_SYNCNT, 6, 1..=127),
    (SOL_TCP, TCP_LINGER2, 60, -1..=i32::MAX),
    (SOL_TCP, TCP_DEFER_ACCEPT, 0, 0..=i32::MAX),
    (SOL_TCP, TCP_WINDOW_CLAMP, 0, 0..=i32::MAX),
    (SOL_TCP, TCP_FASTOPEN, 0, 0..=i32::MAX),
    (SOL_TCP, TCP_NOTSENT_LOWAT, 0, -1..=i32::MAX),
    (SOL_IP, IP_TOS, 0, 0..=255),
    (SOL_IP, IP_TTL, 64, -1..=255),
    (SOL_IP, IP_MTU_DISCOVER, 1, 0..=5),
    (SOL_IP, IP_RECVERR, 0, FLAG),
    (SOL_IP, IP_BIND_ADDRESS_NO_PORT, 0, FLAG),
    (SOL_IPV6, IPV6_TCLASS, 0, -1..=255),
    (SOL_IPV6, IPV6_UNICAST_HOPS, 64, -1..=255),
];
const USER_TIMEOUT: usize = 0;
const V6ONLY: usize = 1;

/// What `TCP_CONGESTION` gives, in a field of 16 bytes.
const CONGESTION: &[u8; 16] = b"tandem\0\0\0\0\0\0\0\0\0\0";
/// The size of `struct tcp_info` in Linux 6.7, whose first byte is the state.
const INFO_SIZE: usize = 248;
const LISTEN: u8 = 10;

#[derive(Clone, Copy)]
pub(super) struct Options([i32; STORED.len()]);

impl Options {
    pub(super) fn new(is_ipv6_only: bool) -> Self {
        let mut values = core::array::from_fn(|index| STORED[index].2);
        values[V6ONLY] = is_ipv6_only.into();
        Self(values)
    }

    pub(super) fn user_timeout(&self) -> u32 {
        self.0[USER_TIMEOUT] as u32
    }

    pub(super) fn is_ipv6_only(&self) -> bool {
        self.0[V6ONLY] != 0
    }
}

fn find(file: &File, level: i32, name: i32) -> Result<usize> {
    let index = STORED.iter().position(|it| (it.0, it.1) == (level, name));
    let index = index.filter(|_| level != SOL_IPV6 || file.is_ipv6);
    index.ok_or(ENOPROTOOPT)
}

pub(super) fn set(file: &File, level: i32, name: i32, value: &[u8]) -> Result {
    if (level, name) == (SOL_TCP, TCP_CONGESTION) {
        return value.first().map(drop).ok_or(EINVAL);
    }
    let index = find(file, level, name)?;
    let value = match (value.first_chunk(), value.first()) {
        (Some(word), _) => i32::from_ne_bytes(*word),
        (None, Some(&byte)) if level == SOL_IP => byte.into(),
        _ => return Err(EINVAL),
    };
    let (range, mut control) = (&STORED[index].3, file.control.lock());
    if !range.contains(&value) || (index == V6ONLY && control.is_bound(file)) {
        return Err(EINVAL);
    }
    control.options.0[index] = if *range == FLAG {
        (value != 0).into()
    } else if value == -1 {
        STORED[index].2
    } else {
        value
    };
    if let (USER_TIMEOUT, Phase::Connected(handle)) = (index, file.phase()) {
        handle.call(|connections, id| connections.set_timeout(id, value as u32));
    }
    Ok(())
}

pub(super) fn get(
    file: &File,
    level: i32,
    name: i32,
    out: &mut [u8; OPTION_SIZE],
) -> Result<usize> {
    let mut put = |value: &[u8]| {
        out[..value.len()].copy_from_slice(value);
        value.len()
    };
    Ok(match (level, name) {
        (SOL_TCP, TCP_CONGESTION) => put(CONGESTION),
        (SOL_TCP, TCP_INFO) => {
            put(&[match file.phase() {
                Phase::Listening(_) => LISTEN,
                _ => file.state().unwrap_or(State::Closed) as u8,
            }]);
            INFO_SIZE
        }
        _ if !file.is_ipv6 && !matches!(level, SOL_TCP | SOL_IP) => return Err(EOPNOTSUPP),
        // OpenSSH and others refuse a client whose packets have IP options.
        (SOL_IP, IP_OPTIONS) => 0,
        _ => put(&file.control.lock().options.0[find(file, level, name)?].to_ne_bytes()),
    })
}

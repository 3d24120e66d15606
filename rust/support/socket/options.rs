// SPDX-License-Identifier: GPL-2.0

//! The levels and names of TCP's and IP's socket options.

use rdma_sys as sys;

macro_rules! constants {
    ($($name:ident),* $(,)?) => {$(
        #[doc = concat!("The kernel's `", stringify!($name), "`.")]
        pub const $name: i32 = sys::$name as i32;
    )*};
}

constants! {
    SOL_IP, IP_BIND_ADDRESS_NO_PORT, IP_MTU_DISCOVER, IP_OPTIONS, IP_RECVERR, IP_TOS, IP_TTL,
    SOL_IPV6, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_V6ONLY,
    SOL_TCP, TCP_CONGESTION, TCP_CORK, TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_INFO, TCP_KEEPCNT,
    TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_LINGER2, TCP_MAXSEG, TCP_NODELAY, TCP_NOTSENT_LOWAT,
    TCP_QUICKACK, TCP_SYNCNT, TCP_USER_TIMEOUT, TCP_WINDOW_CLAMP,
}

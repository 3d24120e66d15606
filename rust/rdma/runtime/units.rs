// SPDX-License-Identifier: GPL-2.0

//! InfiniBand's numeric fields, as types that check their range. C would silently truncate them.

use core::ops::RangeInclusive;
use kernel::{ffi::c_int, time::Delta};
use rdma_sys as sys;

macro_rules! bounded {
    ($(#[$doc:meta])* $name:ident($integer:ty) up to $max:literal, shown as $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name($integer);

        impl $name {
            /// The largest value.
            pub const MAX: Self = Self($max);

            #[doc = concat!("Returns `None` if `value` is above ", stringify!($max), ".")]
            pub const fn new(value: $integer) -> Option<Self> {
                if value <= $max { Some(Self(value)) } else { None }
            }

            /// Truncates `value` to the width of the field on the wire.
            pub(crate) const fn masked(value: $integer) -> Self {
                Self(value & $max)
            }

            /// The number.
            pub const fn get(self) -> $integer {
                self.0
            }
        }

        display!(for $name, |value, f| write!(f, $format, value.0));
    };
}

bounded! {
    /// A queue pair number.
    Qpn(u32) up to 0xff_ffff, shown as "{:#x}"
}
bounded! {
    /// A packet sequence number.
    Psn(u32) up to 0xff_ffff, shown as "{:#08x}"
}
bounded! {
    /// An InfiniBand service level, or the priority on RoCE.
    ServiceLevel(u8) up to 15, shown as "{}"
}
bounded! {
    /// How many times to retransmit. As an RNR ("receiver not ready") retry count, 7 means without
    /// limit. Soft-RoCE treats 7 that way for timeouts too.
    RetryCount(u8) up to 7, shown as "{}"
}
bounded! {
    /// How long to wait for an acknowledgement: 4.096 µs × 2<sup>n</sup>, or for ever if n is 0.
    AckTimeout(u8) up to 31, shown as "{}"
}
bounded! {
    /// How long a sender waits after an RNR ("receiver not ready") NAK, in InfiniBand's encoding.
    RnrTimer(u8) up to 31, shown as "{}"
}

impl RnrTimer {
    /// The delay: 10 µs for code 1, doubling every two codes, and 655 ms for code 0.
    pub fn duration(self) -> Delta {
        let code = if self.0 == 0 { 32 } else { self.0 };
        Delta::from_micros(match code {
            1 => 10,
            _ if code % 2 == 0 => 10 << (code / 2),
            _ => 15 << (code / 2),
        })
    }
}

impl Psn {
    /// A random starting PSN, which stray packets of an earlier connection are unlikely to match.
    pub fn random() -> Self {
        Self::masked(rdma_support::random::next_u64() as u32)
    }
}

impl AckTimeout {
    /// The longest timeout that does not exceed `limit`, or the shortest timeout if all of them do.
    pub fn at_most(limit: Delta) -> Self {
        let exponent = (limit.as_nanos() / 4096).checked_ilog2().unwrap_or(0);
        Self(exponent.clamp(1, 31) as u8)
    }

    /// The timeout, or `None` if it is infinite.
    pub fn duration(self) -> Option<Delta> {
        (self.0 != 0).then(|| Delta::from_nanos(4096 << self.0))
    }
}

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    const CODES: RangeInclusive<sys::ib_mtu> = sys::IB_MTU_256..=sys::IB_MTU_4096;
    /// Returns `None` unless `bytes` is 256, 512, 1024, 2048 or 4096.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::CODES
            .filter_map(Self::from_code)
            .find(|mtu| mtu.bytes() == bytes)
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.0
    }

    /// Converts an `enum ib_mtu`, if it is valid.
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::CODES.contains(&code).then_some(Self(code as u8))
    }

    pub(crate) fn code(self) -> u8 {
        self.0
    }
}

display!(for Mtu, |mtu, f| write!(f, "{}", mtu.bytes()));

/// What a peer may do to our memory.
#[doc(alias = "ib_access_flags")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No remote access.
    None,
    /// RDMA READ.
    Read,
    /// RDMA WRITE.
    Write,
    /// RDMA READ and RDMA WRITE.
    ReadWrite,
}

impl Access {
    /// Whether `self` allows everything that `other` allows.
    pub(crate) fn includes(self, other: Self) -> bool {
        other.flags() & !self.flags() == 0
    }

    pub(crate) fn flags(self) -> c_int {
        (match self {
            Self::None => 0,
            Self::Read => sys::IB_ACCESS_REMOTE_READ,
            Self::Write => sys::IB_ACCESS_REMOTE_WRITE,
            Self::ReadWrite => sys::IB_ACCESS_REMOTE_READ | sys::IB_ACCESS_REMOTE_WRITE,
        }) as c_int
    }

    pub(crate) fn from_flags(flags: c_int) -> Self {
        let has = |flag| flags & flag as c_int != 0;
        match (
            has(sys::IB_ACCESS_REMOTE_READ),
            has(sys::IB_ACCESS_REMOTE_WRITE),
        ) {
            (false, false) => Self::None,
            (true, false) => Self::Read,
            (false, true) => Self::Write,
            (true, true) => Self::ReadWrite,
        }
    }
}

display!(for Access, |access, f| f.write_str(match access {
    Access::None => "none",
    Access::Read => "read",
    Access::Write => "write",
    Access::ReadWrite => "read,write",
}));

/// The number that identifies a service to the connection manager, like a TCP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceId(u64);

impl ServiceId {
    /// Returns `None` for an ID whose top byte is 0x02. The CM assigns those IDs itself.
    pub const fn new(id: u64) -> Option<Self> {
        match id.to_be() & sys::IB_SERVICE_ID_AGN_MASK {
            sys::IB_CM_ASSIGN_SERVICE_ID => None,
            _ => Some(Self(id)),
        }
    }

    /// The ID that `rdma_cm` uses for this port number. If an `rdma_cm` listener already has the
    /// port, listening on it therefore fails.
    pub const fn from_port(port: u16) -> Self {
        Self(sys::RDMA_IB_IP_PS_TCP as u64 + port as u64)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

display!(for ServiceId, |service, f| write!(f, "{:#x}", service.0));

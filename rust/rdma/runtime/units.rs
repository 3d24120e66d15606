// SPDX-License-Identifier: GPL-2.0

//! The numbers that C would silently mask to a few bits, as types that check their range.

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

            #[doc = concat!("Takes 0 to ", stringify!($max), ".")]
            pub const fn new(value: $integer) -> Option<Self> {
                if value <= $max { Some(Self(value)) } else { None }
            }

            /// Keeps the bits that the wire has room for.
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
    /// How often to send again. 7 means for ever after "receiver not ready", and on Soft-RoCE also
    /// after a timeout.
    RetryCount(u8) up to 7, shown as "{}"
}
bounded! {
    /// How long to wait for an acknowledgement: 4.096 µs × 2<sup>n</sup>, or for ever if n is 0.
    AckTimeout(u8) up to 31, shown as "{}"
}
bounded! {
    /// How long a sender waits after "receiver not ready", as a code.
    RnrTimer(u8) up to 31, shown as "{}"
}

impl RnrTimer {
    /// The time: 10 µs for code 1, doubling every two codes, and 655 ms for code 0.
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
    /// A number that packets of an earlier connection are unlikely to match.
    pub fn random() -> Self {
        Self::masked(rdma_support::random::next_u64() as u32)
    }
}

impl AckTimeout {
    /// The longest timeout that is no longer than `limit`, or else the shortest there is.
    pub fn at_most(limit: Delta) -> Self {
        let exponent = (limit.as_nanos() / 4096).checked_ilog2().unwrap_or(0);
        Self(exponent.clamp(1, 31) as u8)
    }

    /// The time, unless it is infinite.
    pub fn duration(self) -> Option<Delta> {
        (self.0 != 0).then(|| Delta::from_nanos(4096 << self.0))
    }
}

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// Takes 256, 512, 1024, 2048 and 4096.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// The size.
    pub const fn bytes(self) -> u32 {
        128 << self.0
    }

    /// Checks an `enum ib_mtu`.
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code as u8))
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
    /// Nothing.
    None,
    /// RDMA READ.
    Read,
    /// RDMA WRITE.
    Write,
    /// Both.
    ReadWrite,
}

impl Access {
    /// Whether it allows all that `other` does.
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

/// What a listener listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceId(u64);

impl ServiceId {
    /// Takes any ID but those that start with the byte 0x02, which the CM assigns itself.
    pub const fn new(id: u64) -> Option<Self> {
        match id >> 56 {
            0x02 => None,
            _ => Some(Self(id)),
        }
    }

    /// The ID that `rdma_cm` uses for a port number, so that the two cannot collide unnoticed.
    pub const fn from_port(port: u16) -> Self {
        Self(0x0106_0000 + port as u64)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

display!(for ServiceId, |service, f| write!(f, "{:#x}", service.0));

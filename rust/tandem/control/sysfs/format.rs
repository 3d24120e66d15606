// SPDX-License-Identifier: GPL-2.0

//! How values are written in the files.

use core::{
    fmt::{self, Display},
    net::Ipv6Addr,
};
use rdma::{Gid, Lid};

/// Displays a value, or nothing for `None`.
pub(super) struct OrEmpty<T>(pub(super) Option<T>);

impl<T: Display> Display for OrEmpty<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map_or(Ok(()), |value| value.fmt(f))
    }
}

/// Displays a LID, or `0x0` for `None`.
pub(super) struct LidOrZero(pub(super) Option<Lid>);

impl Display for LidOrZero {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0.map_or(0, Lid::get))
    }
}

/// Displays a GID with all its digits, as `/sys/class/infiniband` does, so that scripts can compare
/// the two as text.
pub(super) struct FullGid(pub(super) Gid);

impl Display for FullGid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = Ipv6Addr::from(self.0 .0).segments();
        write!(f, "{first:04x}")?;
        rest.iter().try_for_each(|group| write!(f, ":{group:04x}"))
    }
}

/// Displays a MAC address.
pub(super) struct Mac(pub(super) [u8; 6]);

impl Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = self.0;
        write!(f, "{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}

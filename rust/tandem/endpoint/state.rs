// SPDX-License-Identifier: GPL-2.0

//! The values of an endpoint's `state` and `result` files.

use kernel::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// There is no usable port.
    Waiting,
    /// A secondary takes requests.
    Listening,
    /// A primary has a port, but no connection.
    Connecting,
    /// A primary has a connection.
    Connected,
    /// The worker has not run yet, a primary's check is over, or it has given up its channel.
    Closed,
}

impl State {
    /// The legal transitions.
    pub(super) fn may_become(self, next: Self) -> bool {
        match next {
            Self::Waiting => true,
            Self::Listening => matches!(self, Self::Closed | Self::Waiting),
            Self::Connecting => matches!(self, Self::Closed | Self::Waiting | Self::Connected),
            Self::Connected => self == Self::Connecting,
            Self::Closed => self != Self::Listening,
        }
    }

    pub(crate) fn word(self) -> &'static CStr {
        match self {
            Self::Waiting => c"waiting",
            Self::Listening => c"listening",
            Self::Connecting => c"connecting",
            Self::Connected => c"connected",
            Self::Closed => c"closed",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CheckResult {
    None,
    Running,
    Pass,
    Fail,
}

impl CheckResult {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Running => "running",
            Self::Pass => "pass",
            Self::Fail => "fail",
        }
    }
}

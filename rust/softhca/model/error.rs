// SPDX-License-Identifier: GPL-2.0

//! The errors that a verb returns. Those of a posted work request are in [`crate::completion`].

/// Why a verb failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// An argument is invalid, for this reason: `EINVAL`.
    Invalid(&'static str),
    /// An allocation failed, or a queue is full: `ENOMEM`.
    NoMemory,
    /// This limit on objects or on memory has been reached: `ENOMEM`.
    Exhausted(&'static str),
    /// The consumer's memory cannot be read or pinned, for this reason: `EFAULT`.
    BadAddress(&'static str),
    /// The adapter lacks this feature: `EOPNOTSUPP`.
    Unsupported,
}

/// The result of a verb.
pub type Result<T = (), E = Error> = core::result::Result<T, E>;

/// A memory access failed: its key, PD, bounds or rights are wrong, or the bus cannot reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

/// Fails with `reason` unless `condition` holds.
pub fn require(condition: bool, reason: &'static str) -> Result {
    condition.then_some(()).ok_or(Error::Invalid(reason))
}

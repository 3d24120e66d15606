// SPDX-License-Identifier: GPL-2.0

//! What every other layer builds on: errors, units, scopes and work items.

#[macro_use]
mod macros;

mod codes;
mod context;
mod error;
mod fifo;
mod module;
mod reclaim;
mod scope;
mod singleton;
mod units;
pub mod work;

pub use codes::{CompletionStatus, Event, RejectReason};
pub(crate) use context::{check_may_lock, check_may_sleep, may_wait, CallbackWorker, WORKERS};
pub use error::{Cause, Error, Refused, Result};
pub(crate) use error::{CauseResult, During, Phrase};
pub(crate) use fifo::Fifo;
pub(crate) use module::{set_this_module, stay_loaded};
pub(crate) use reclaim::{without_io, ReclaimQueue, RECLAIM_QUEUE};
pub(crate) use scope::{code_of, Gate, Handle, Notifier, Object, Scope};
pub(crate) use singleton::Singleton;
pub use units::{Access, AckTimeout, Mtu, Psn, Qpn, RetryCount, RnrTimer, ServiceId, ServiceLevel};

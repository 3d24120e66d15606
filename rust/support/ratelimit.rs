// SPDX-License-Identifier: GPL-2.0

//! Rate-limited logging.
//!
//! C header: [`include/linux/ratelimit.h`](srctree/include/linux/ratelimit.h)

use kernel::{prelude::*, types::Opaque};
use rdma_sys as sys;

/// Allows one burst of log lines every five seconds, and logs how many lines it suppressed.
///
/// # Invariants
///
/// `state` is initialised.
#[pin_data]
pub struct RateLimit {
    #[pin]
    state: Opaque<sys::ratelimit_state>,
    name: &'static CStr,
}

// SAFETY: The state has its own lock and is not tied to a thread.
unsafe impl Send for RateLimit {}
// SAFETY: As above.
unsafe impl Sync for RateLimit {}

impl RateLimit {
    /// Allows `burst` lines per interval. `name` prefixes the report of suppressed lines.
    pub fn new(name: &'static CStr, burst: c_int) -> impl PinInit<Self> {
        // INVARIANT: Initialised here.
        pin_init!(Self {
            // SAFETY: `slot` is writable.
            state <- Opaque::ffi_init(|slot| unsafe { sys::ratelimit_init(slot, burst) }),
            name,
        })
    }

    /// Whether a line may be logged now. It works in any context.
    pub fn allows(&self) -> bool {
        // SAFETY: `state` is initialised, by the type invariant, and `name` is a C string.
        unsafe { sys::___ratelimit(self.state.get(), self.name.as_char_ptr()) != 0 }
    }
}

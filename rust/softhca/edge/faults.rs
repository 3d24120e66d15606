// SPDX-License-Identifier: GPL-2.0

//! Failing the Nth call on request, to test consumers' error paths.

use super::shim;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

fn count_down(counter: &Atomic<u32>, call: &str) -> Result {
    let mut left = counter.load(Relaxed);
    while left > 0 {
        match counter.cmpxchg(left, left - 1, Relaxed) {
            Ok(1) => {
                pr_info!("failing {call} on request\n");
                return Err(ENOMEM);
            }
            Ok(_) => break,
            Err(changed) => left = changed,
        }
    }
    Ok(())
}

/// Fails if `fail_verb` has counted down to this call.
pub(super) fn verb(call: &str) -> Result {
    // SAFETY: It is a static, and its only other user is the parameter code, a word at a time.
    let counter = unsafe { Atomic::from_ptr(&raw mut shim::softhca_fail_verb) };
    count_down(counter, call)
}

/// Fails if `fail_post` has counted down to this work request.
pub(super) fn post(call: &str) -> Result {
    // SAFETY: It is a static, and its only other user is the parameter code, a word at a time.
    let counter = unsafe { Atomic::from_ptr(&raw mut shim::softhca_fail_post) };
    count_down(counter, call)
}

// SPDX-License-Identifier: GPL-2.0

//! Fault injection: fails the Nth call, to test consumers' error paths.

use super::shim;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};
use softhca_model::error::{Error, Result};
use softhca_model::{owner::Owner, profile::Profile};

/// Decrements `counter` unless it is zero. Fails the call that takes it to zero.
fn count_down(counter: &Atomic<u32>, call: &str) -> Result {
    let mut left = counter.load(Relaxed);
    while left > 0 {
        match counter.cmpxchg(left, left - 1, Relaxed) {
            Ok(1) => {
                pr_info!("failing {call} on request\n");
                return Err(Error::NoMemory);
            }
            Ok(_) => break,
            Err(changed) => left = changed,
        }
    }
    Ok(())
}

/// Fails if `fail_verb` has counted down to this call.
pub(super) fn verb(call: &str) -> Result {
    // SAFETY: The counter is a static. Its only other user is the module parameter code, which
    // reads and writes whole words.
    let counter = unsafe { Atomic::from_ptr(&raw mut shim::softhca_fail_verb) };
    count_down(counter, call)
}

/// Like [`verb`], for a call that destroys an object. `by_firmware` says whether ionic sends a
/// command for it and returns the result.
///
/// A program's calls are exempt. Many come from its exit, which could only leak the object.
pub(super) fn destroy(profile: &Profile, owner: Owner, call: &str, by_firmware: bool) -> Result {
    match (profile.firmware_destroys, by_firmware) {
        _ if owner == Owner::Program => Ok(()),
        (false, _) => verb(call),
        (true, true) => verb(call).or(Err(Error::Invalid("the firmware has failed"))),
        (true, false) => Ok(()),
    }
}

/// Fails if `fail_post` has counted down to this work request.
pub(super) fn post(call: &str) -> Result {
    // SAFETY: The counter is a static. Its only other user is the module parameter code, which
    // reads and writes whole words.
    let counter = unsafe { Atomic::from_ptr(&raw mut shim::softhca_fail_post) };
    count_down(counter, call)
}

// SPDX-License-Identifier: GPL-2.0

//! The operator's interfaces. [`configfs`] creates and removes endpoints, and [`sysfs`] shows and
//! controls an endpoint that exists.
//!
//! This is the top layer: no other folder imports it.

pub(crate) mod configfs;
pub(crate) mod sysfs;

use crate::config::{refuse, Shown};
use kernel::{prelude::*, str::kstrtobool_bytes};

/// Parses a boolean that was written to `endpoint`'s `file`, and logs a bad value.
fn parse_bool(endpoint: &CStr, file: &str, value: &[u8]) -> Result<bool> {
    let value = value.trim_ascii();
    kstrtobool_bytes(value).map_err(|_| {
        let value = Shown(value);
        refuse(endpoint, format_args!("{file}={value}: expected 0 or 1"))
    })
}

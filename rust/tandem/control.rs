// SPDX-License-Identifier: GPL-2.0

//! The operator's interfaces: sysfs and configfs.

pub(crate) mod configfs;
mod qp_files;
pub(crate) mod sysfs;

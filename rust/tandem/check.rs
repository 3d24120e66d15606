// SPDX-License-Identifier: GPL-2.0

//! The checks: `ping`, `stream`, `read` and `write`.

pub(crate) mod one_sided;

// SPDX-License-Identifier: GPL-2.0

//! Raw bindings to the kernel's RDMA headers, generated at build time, and a re-export of
//! [`kernel::bindings`]. Other modules should use the safe `rdma` crate instead.

#[allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unknown_lints,
    unnecessary_transmutes,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]
mod generated {
    pub use kernel::bindings::*;

    include!(env!("RDMA_BINDINGS"));
}

pub use generated::*;

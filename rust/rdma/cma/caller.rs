// SPDX-License-Identifier: GPL-2.0

//! The functions of `rdma_cm.ko`, as the module that uses them has linked them.
//!
//! `rust_rdma.ko` names none of them, so it loads without `rdma_cm` and `iw_cm`, and builds without
//! `CONFIG_INFINIBAND_ADDR_TRANS`. The pointers are valid while an ID exists: unloading `rdma_cm` waits for
//! every ID that has a device, and the others live only in a call or an object of that module's.

use crate::memory::owner::calling_module;
use kernel::prelude::*;
use rdma_sys as sys;

type Id = *mut sys::rdma_cm_id;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct Caller {
            /// The module's name. It is valid only during the module's call.
            pub(super) name: &'static CStr,
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Caller {
            /// The module that this is inlined into.
            #[inline(always)]
            pub(crate) fn here() -> Self {
                Self { name: calling_module(), $($name: sys::$name,)* }
            }
        }
    };
}

functions! {
    __rdma_create_kernel_id(
        *mut sys::net, sys::rdma_cm_event_handler, *mut c_void, sys::rdma_ucm_port_space, sys::ib_qp_type, *const c_char
    ) -> Id;
    rdma_destroy_id(Id);
    rdma_bind_addr(Id, *mut sys::sockaddr) -> c_int;
    rdma_set_afonly(Id, c_int) -> c_int;
    rdma_listen(Id, c_int) -> c_int;
    rdma_resolve_addr(Id, *mut sys::sockaddr, *const sys::sockaddr, c_ulong) -> c_int;
    rdma_resolve_route(Id, c_ulong) -> c_int;
    rdma_init_qp_attr(Id, *mut sys::ib_qp_attr, *mut c_int) -> c_int;
    rdma_connect(Id, *mut sys::rdma_conn_param) -> c_int;
    rdma_lock_handler(Id);
    rdma_unlock_handler(Id);
    rdma_accept(Id, *mut sys::rdma_conn_param) -> c_int;
    rdma_reject(Id, *const c_void, u8, u8) -> c_int;
    rdma_notify(Id, sys::ib_event_type) -> c_int;
    rdma_disconnect(Id) -> c_int;
}

// SPDX-License-Identifier: GPL-2.0

//! The owner that `rdma resource` shows for a PD, and for the CQs, QPs and MRs that are made in it.
//!
//! The core's resource tracker keeps a pointer to the owner's name, and can use it after the owner has
//! unloaded: for a leaked object, or for a counter that inherited the name from a QP. So the library
//! keeps one copy of each module's name until `rust_rdma.ko` itself unloads. A counter that another
//! module's QP is bound to can outlive even that; the core has the same flaw with C modules' names.

use crate::runtime::{check_may_sleep, CauseResult, Singleton};
use kernel::{prelude::*, str::CString, sync::Mutex};

/// The name of every module that has allocated a PD or an `rdma_cm` ID. Entries are never removed.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static OWNER_NAMES: Singleton<Mutex<KVec<CString>>> = unsafe { Singleton::new() };

/// The name of the module that this is inlined into, like `KBUILD_MODNAME` in an inline C function.
#[inline(always)]
pub(crate) fn calling_module() -> &'static CStr {
    // SAFETY: Each module has its own `__this_module`, whose name ends with a NUL and never changes.
    // Like any static, it lasts as long as the code that refers to it.
    unsafe { CStr::from_char_ptr((&raw const kernel::bindings::__this_module.name).cast()) }
}

/// Returns the library's copy of `name`.
pub(crate) fn intern(name: &CStr) -> CauseResult<&'static CStr> {
    check_may_sleep()?;
    let mut names = OWNER_NAMES.lock();
    let index = names.iter().position(|known| **known == *name);
    let index = index.unwrap_or(names.len());
    if index == names.len() {
        names.push(CString::try_from(name)?, GFP_KERNEL)?;
    }
    // SAFETY: A `CString`'s bytes stay in place when it moves, and are freed only with this module.
    Ok(unsafe { CStr::from_char_ptr(names[index].as_char_ptr()) })
}

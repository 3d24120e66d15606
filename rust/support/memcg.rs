// SPDX-License-Identifier: GPL-2.0

//! Charging memory to a cgroup from any task, or from a softirq.
//!
//! C header: [`include/linux/memcontrol.h`](srctree/include/linux/memcontrol.h)

use kernel::{alloc::Flags, prelude::*, types::ScopeGuard};
use rdma_sys as sys;

/// A memory cgroup.
///
/// # Invariants
///
/// The pointer is NULL, or owns a reference to a `struct mem_cgroup`.
pub struct MemoryCgroup(*mut c_void);

// SAFETY: A cgroup's reference count may be changed from any thread, and nothing else is changed.
unsafe impl Send for MemoryCgroup {}
// SAFETY: As above.
unsafe impl Sync for MemoryCgroup {}

impl MemoryCgroup {
    /// The cgroup of the calling process.
    pub fn current() -> Self {
        // SAFETY: The function only reads the current task.
        // INVARIANT: It returns a new reference, or NULL if there are no memory cgroups.
        Self(unsafe { sys::memcg_get_current() })
    }

    /// Calls `allocate` with `flags`, changed so that its allocations are charged to this cgroup.
    #[inline]
    pub fn charge<R>(&self, flags: Flags, allocate: impl FnOnce(Flags) -> R) -> R {
        // SAFETY: The cgroup stays valid while it is active, because the guard restores the previous
        // one before the borrow of `self` ends.
        let previous = unsafe { sys::set_active_memcg(self.0) };
        // SAFETY: Whoever made `previous` active keeps it valid until after this call.
        let _restore = ScopeGuard::new(|| unsafe {
            sys::set_active_memcg(previous);
        });
        allocate(flags | (kernel::alloc::flags::GFP_KERNEL_ACCOUNT & !GFP_KERNEL))
    }
}

impl Clone for MemoryCgroup {
    fn clone(&self) -> Self {
        // SAFETY: The pointer is NULL or valid, by the type invariant.
        unsafe { sys::memcg_get(self.0) };
        // INVARIANT: The reference was taken above.
        Self(self.0)
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        // SAFETY: The pointer is NULL or owns a reference, by the type invariant.
        unsafe { sys::memcg_put(self.0) };
    }
}

/// The machine's usable memory in bytes.
pub fn total_memory() -> usize {
    // SAFETY: The function has no requirements.
    unsafe { sys::total_ram() }
}

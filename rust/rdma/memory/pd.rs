// SPDX-License-Identifier: GPL-2.0

//! Protection domains.

use super::owner;
use crate::{
    device::Device,
    runtime::{stay_loaded, CauseResult, During, Gate, Handle, Object, Result, Scope},
};
use kernel::{
    error::{from_err_ptr, to_result},
    pr_err,
    str::{CStr, CStrExt},
    sync::atomic::{Atomic, Relaxed},
};
use rdma_sys as sys;

struct RawPd {
    /// The name of the module that allocated the PD.
    owner: &'static CStr,
    /// Null until the PD is allocated, which happens under the gate.
    pd: Atomic<*mut sys::ib_pd>,
    /// Set if a queue pair or region in the PD could not be destroyed.
    is_leaked: Atomic<bool>,
}

impl Object for RawPd {
    unsafe fn release(&self, _revoked: bool) {
        let pd = self.pd.load(Relaxed);
        if pd.is_null() {
            return;
        }
        if !self.is_leaked.load(Relaxed) {
            // SAFETY: Every object in the PD holds a handle to it and is younger, so has already
            // been destroyed.
            let Err(errno) = to_result(unsafe { sys::ib_dealloc_pd(pd) }) else {
                return;
            };
            pr_err!(
                "the driver did not free a PD ({:?}); leaking it, and keeping rust_rdma loaded\n",
                errno
            );
        }
        // The core keeps a pointer to the owner's name, which this module holds.
        stay_loaded();
    }

    fn outlasts_queue_pairs(&self) -> bool {
        true
    }
}

/// A protection domain (PD). A queue pair can access only the memory of its own PD.
///
/// Give each connection its own PD, so that one peer's keys are useless to another peer. The PD is
/// freed when this handle, its clones and all objects in the PD have been dropped.
#[doc(alias = "ib_pd")]
#[derive(Clone)]
pub struct ProtectionDomain {
    raw: Handle<RawPd>,
    device: Device,
    local_key: u32,
}

impl ProtectionDomain {
    /// Allocates a PD. It has no global remote key, so by itself it gives peers no access. It may
    /// sleep.
    ///
    /// `rdma resource` shows the calling module as the owner of the PD and of every object in it.
    ///
    /// # Errors
    ///
    /// - [`Cause::Revoked`] if the device has been removed.
    /// - [`Cause::AtomicContext`] if the caller must not sleep.
    /// - [`Cause::Errno`] if the driver fails or memory runs out.
    ///
    /// [`Cause::Revoked`]: crate::Cause::Revoked
    /// [`Cause::AtomicContext`]: crate::Cause::AtomicContext
    /// [`Cause::Errno`]: crate::Cause::Errno
    // Inlined, so that `calling_module` is compiled into the caller.
    #[inline(always)]
    #[doc(alias = "ib_alloc_pd", alias = "ib_get_dma_mr")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::allocate(device, owner::calling_module()).during(phrase!("allocating a PD"))
    }

    fn allocate(device: &Device, module: &CStr) -> CauseResult<Self> {
        let raw = RawPd {
            owner: owner::intern(module)?,
            pd: Atomic::new(core::ptr::null_mut()),
            is_leaked: Atomic::new(false),
        };
        let raw = Scope::adopt(device.scope(), raw)?;
        let gate = device.enter()?;
        // SAFETY: The gate keeps the device registered, and the name outlives the PD.
        let pd = unsafe { sys::__ib_alloc_pd(gate.device(), 0, raw.owner.as_char_ptr()) };
        let pd = from_err_ptr(pd)?;
        raw.pd.store(pd, Relaxed);
        Ok(Self {
            raw,
            device: device.clone(),
            // SAFETY: Allocated above.
            local_key: unsafe { (*pd).local_dma_lkey },
        })
    }

    /// The device that the PD belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The `ib_pd`. It is valid while `self` exists and its device's gate is held.
    pub(crate) fn as_raw(&self, _gate: &Gate<'_>) -> *mut sys::ib_pd {
        self.raw.pd.load(Relaxed)
    }

    /// The name for the resource tracker. It stays valid after that module has unloaded.
    pub(crate) fn owner(&self) -> &'static CStr {
        self.raw.owner
    }

    /// Leaks the `ib_pd`, because a leaked queue pair or region still points to it.
    pub(crate) fn leak(&self) {
        self.raw.is_leaked.store(true, Relaxed);
    }

    /// The local key for DMA addresses. It covers all memory, so it is used only with buffers that
    /// the library allocated.
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq::<RawPd>(&*self.raw, &*other.raw)
    }
}

display!(for ProtectionDomain, |pd, f| write!(f, "PD on {}, lkey {:#x}", pd.device, pd.local_key));

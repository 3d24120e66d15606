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
    /// The module that allocated it.
    owner: &'static CStr,
    /// Null until it is made under the gate.
    pd: Atomic<*mut sys::ib_pd>,
    /// Something that was made in it could not be destroyed.
    is_leaked: Atomic<bool>,
}

impl Object for RawPd {
    unsafe fn release(&self, _revoked: bool) {
        let pd = self.pd.load(Relaxed);
        if pd.is_null() {
            return;
        }
        if !self.is_leaked.load(Relaxed) {
            // SAFETY: All that was made in it holds a handle and is younger, so has been destroyed.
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

/// Decides which memory a queue pair may reach. Give each connection its own, so that one peer's keys
/// are useless to another. It lasts until it and all that was made in it are dropped.
#[doc(alias = "ib_pd")]
#[derive(Clone)]
pub struct ProtectionDomain {
    raw: Handle<RawPd>,
    device: Device,
    local_key: u32,
}

impl ProtectionDomain {
    /// Allocates one, which gives peers no access to anything. It sleeps.
    ///
    /// `rdma resource` shows the calling module as the owner of the PD and of all that is made in it.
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
        // SAFETY: The gate keeps the device, and the name outlives the PD.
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

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Valid while `self` and the gate of its device are held.
    pub(crate) fn as_raw(&self, _gate: &Gate<'_>) -> *mut sys::ib_pd {
        self.raw.pd.load(Relaxed)
    }

    /// The name for the resource tracker. It stays valid after that module has unloaded.
    pub(crate) fn owner(&self) -> &'static CStr {
        self.raw.owner
    }

    /// Keeps the C object for ever, since a queue pair or region that points to it is left.
    pub(crate) fn leak(&self) {
        self.raw.is_leaked.store(true, Relaxed);
    }

    /// The key for DMA addresses. It has no bounds, so only the library's buffers may be used with it.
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

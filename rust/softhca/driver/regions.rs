// SPDX-License-Identifier: GPL-2.0

//! The verbs that create, map and destroy memory regions. The driver allocates these itself.
//!
//! # Safety
//!
//! Only `ib_core` calls these, with objects of this driver and pointers that are valid as `struct
//! ib_device_ops` describes.

#![allow(clippy::missing_safety_doc)] // The section above holds for every operation.

use super::bus::{boxed, KernelBus};
use super::codes::errno;
use super::dma::DmaBuffer;
use super::objects::{driver_data, hca, owner, WithDriverData};
use super::{faults, pinned::PinnedPages};
use kernel::{error::from_result, page::PAGE_SIZE, prelude::*};
use rdma_sys as c;
use softhca_model::error::{Error, Result};
use softhca_model::memory::{initial_key, Access, Extent, Pd, Region};
use softhca_model::owner::Owner;

/// Returns an `ib_mr` for [`dereg_mr`] to free, or an `ERR_PTR`.
///
/// # Safety
///
/// `pd` must be a live PD of this driver.
unsafe fn new_mr(
    pd: *mut c::ib_pd,
    verb: &str,
    new_region: impl FnOnce(Pd) -> Result<Region<KernelBus>>,
) -> *mut c::ib_mr {
    // SAFETY: The caller guarantees that `pd` is a live PD of this driver.
    let (hca, owner, pd) = unsafe { (hca((*pd).device), owner(pd), driver_data(pd)) };
    let create = || {
        faults::verb(verb)?;
        let mr = KBox::new_uninit(GFP_KERNEL).or(Err(Error::NoMemory))?;
        let region = boxed(new_region(pd)?)?;
        let added = hca.lock().shared.memory.add(owner, region);
        let id = added.or(Err(Error::Exhausted("max_mr")))?;
        let core = c::ib_mr {
            lkey: initial_key(id),
            rkey: initial_key(id),
            ..Default::default()
        };
        Ok(KBox::into_raw(KBox::write(
            mr,
            WithDriverData {
                core,
                owner,
                data: id,
            },
        ))
        .cast())
    };
    create().unwrap_or_else(|error| hca.refuse(owner, verb, error).to_ptr())
}

pub(super) unsafe extern "C" fn get_dma_mr(pd: *mut c::ib_pd, access: c_int) -> *mut c::ib_mr {
    // SAFETY: `pd` belongs to this driver.
    unsafe {
        new_mr(pd, "get_dma_mr", |pd| {
            Region::dma(pd, Access(access as u32))
        })
    }
}

pub(super) unsafe extern "C" fn alloc_mr(
    pd: *mut c::ib_pd,
    kind: c::ib_mr_type,
    max_pages: u32,
) -> *mut c::ib_mr {
    if kind != c::IB_MR_TYPE_MEM_REG {
        return errno(Error::Unsupported).to_ptr();
    }
    // SAFETY: `pd` belongs to this driver.
    unsafe { new_mr(pd, "alloc_mr", |pd| Region::fast(pd, max_pages)) }
}

pub(super) unsafe extern "C" fn reg_user_mr(
    pd: *mut c::ib_pd,
    start: u64,
    len: u64,
    address: u64,
    access: c_int,
    _: *mut c::ib_dmah,
    _: *mut c::ib_udata,
) -> *mut c::ib_mr {
    let access = Access(access as u32);
    let extent = Extent {
        address: if access.0 & c::IB_ZERO_BASED == 0 {
            address
        } else {
            0
        },
        len,
        start: start as usize % PAGE_SIZE,
        access,
    };
    let pin = |pd| {
        Region::user(
            pd,
            PinnedPages::new(start, len, access.allows(Access::LOCAL_WRITE))?,
            extent,
        )
    };
    // SAFETY: `pd` belongs to this driver.
    unsafe { new_mr(pd, "reg_mr", pin) }
}

unsafe extern "C" fn set_page(mr: *mut c::ib_mr, address: u64) -> c_int {
    // SAFETY: `mr` belongs to this driver, and its consumer is mapping this page into it.
    let (hca, id, page) = unsafe {
        (
            hca((*mr).device),
            driver_data(mr),
            DmaBuffer::new(address, (*mr).page_size),
        )
    };
    let result = hca.lock().shared.memory.add_page(id, page);
    from_result(|| result.map(|()| 0).map_err(errno))
}

pub(super) unsafe extern "C" fn map_mr_sg(
    mr: *mut c::ib_mr,
    list: *mut c::scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: `mr` belongs to this driver.
    let (hca, id, page_size) = unsafe { (hca((*mr).device), driver_data(mr), (*mr).page_size) };
    let clear = || {
        faults::verb("map_mr_sg")?;
        (hca.lock().shared.memory).clear_pages(id, page_size as usize, hca.profile)
    };
    match hca.verb(Owner::Kernel, "map_mr_sg", clear) {
        // SAFETY: The arguments come unchanged from `ib_map_mr_sg`, and `set_page` gets `mr` back.
        0 => unsafe { c::ib_sg_to_pages(mr, list, entries, offset, Some(set_page)) },
        status => status,
    }
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut c::ib_mr, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `mr` belongs to this driver, and its device outlives it.
    let (hca, owner, kind) = unsafe { (hca((*mr).device), owner(mr), (*mr).type_) };
    hca.verb(owner, "dereg_mr", || {
        faults::destroy(hca.profile, owner, "dereg_mr", kind != c::IB_MR_TYPE_DMA)?;
        // SAFETY: `new_mr` allocated `mr` as such a box, and nothing uses it after this call.
        let mr = unsafe { KBox::from_raw(mr.cast::<WithDriverData<c::ib_mr>>()) };
        let region = hca.lock().shared.memory.remove(mr.data);
        drop(region);
        Ok(())
    })
}

// SPDX-License-Identifier: GPL-2.0

//! Notice of IP addresses that come and go. `rdma_cm` reports only a bond's failover.

use crate::runtime::{work::Scheduler, CauseResult};
use kernel::{container_of, prelude::*, types::Opaque};
use rdma_sys as sys;

/// Schedules a work item whenever an address of one family is added or removed.
///
/// # Invariants
///
/// `block` is registered for that family.
#[pin_data(PinnedDrop)]
pub(super) struct AddressWatch {
    #[pin]
    block: Opaque<sys::notifier_block>,
    is_ipv6: bool,
    scheduler: Scheduler,
}

// SAFETY: The notifier chain does its own locking.
unsafe impl Send for AddressWatch {}

impl AddressWatch {
    pub(super) fn new(is_ipv6: bool, scheduler: Scheduler) -> CauseResult<Pin<KBox<Self>>> {
        let block = Opaque::new(sys::notifier_block {
            notifier_call: Some(Self::changed),
            // Last, so that the routing tables have changed already.
            priority: c_int::MIN,
            ..Default::default()
        });
        let this = KBox::pin_init(
            pin_init!(Self {
                block,
                is_ipv6,
                scheduler
            }),
            GFP_KERNEL,
        )?;
        // SAFETY: It is pinned, and `drop` unregisters it.
        // INVARIANT: Registered here.
        unsafe { sys::address_notifier(this.block.get(), is_ipv6, true) };
        Ok(this)
    }

    /// # Safety
    ///
    /// Only the notifier chain calls this, for the `block` of an `AddressWatch`.
    unsafe extern "C" fn changed(
        block: *mut sys::notifier_block,
        _: c_ulong,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: `block` is that field, and unregistering waits for this call.
        unsafe { &*container_of!(Opaque::cast_from(block), Self, block) }
            .scheduler
            .schedule();
        sys::NOTIFY_DONE as c_int
    }
}

#[pinned_drop]
impl PinnedDrop for AddressWatch {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered, by the type invariant.
        unsafe { sys::address_notifier(self.block.get(), self.is_ipv6, false) };
    }
}

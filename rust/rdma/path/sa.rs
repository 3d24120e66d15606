// SPDX-License-Identifier: GPL-2.0

//! Path record queries to InfiniBand's subnet administrator.
//!
//! `ib_sa_cancel_query` races with a query's end, so queries are short and never cancelled. Each holds
//! its own reference to the mailbox, and runs no code of the module that asked once that is released.

use super::{
    query::{Answer, Mailbox},
    Record,
};
use crate::{
    device::{gid, Port},
    runtime::{Cause, CauseResult, Gate, ServiceLevel, Singleton},
};
use kernel::{error::to_result, prelude::*, sync::Arc, types::Opaque};
use rdma_address::{Address, Gid, PKey};
use rdma_sys as sys;

const TIMEOUT_MS: c_ulong = 2000;

/// Bits of the component mask, which in C are big-endian macros.
mod component {
    pub(super) const DGID: u64 = 1 << 2;
    pub(super) const SGID: u64 = 1 << 3;
    pub(super) const DLID: u64 = 1 << 4;
    pub(super) const REVERSIBLE: u64 = 1 << 11;
    pub(super) const NUMB_PATH: u64 = 1 << 12;
    pub(super) const PKEY: u64 = 1 << 13;
    pub(super) const SL: u64 = 1 << 15;
}

/// The library's registration with `ib_sa`.
// SAFETY: `Module` initialises it, and outlives every user of the library.
pub(crate) static SA_CLIENT: Singleton<SaClient> = unsafe { Singleton::new() };

/// # Invariants
///
/// `raw` is registered.
#[pin_data(PinnedDrop)]
pub(crate) struct SaClient {
    #[pin]
    raw: Opaque<sys::ib_sa_client>,
}

// SAFETY: It is a reference count and a completion, which any thread may use.
unsafe impl Send for SaClient {}
// SAFETY: As above.
unsafe impl Sync for SaClient {}

impl SaClient {
    pub(crate) fn new() -> impl PinInit<Self> {
        // INVARIANT: Registered here.
        pin_init!(Self {
            // SAFETY: `slot` is writable and pinned.
            raw <- Opaque::ffi_init(|slot| unsafe { sys::ib_sa_register_client(slot) }),
        })
    }
}

#[pinned_drop]
impl PinnedDrop for SaClient {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It is registered. The call waits for every query's callback.
        unsafe { sys::ib_sa_unregister_client(self.raw.get()) };
    }
}

#[derive(Clone, Copy)]
pub(super) struct Question {
    pub(super) source: Gid,
    pub(super) peer: Address,
    /// `None` takes any partition.
    pub(super) pkey: Option<PKey>,
    pub(super) service_level: Option<ServiceLevel>,
}

/// Sends `question` from `port`, whose device's gate is `gate`. The answer goes to `mailbox`.
pub(super) fn ask(
    gate: &Gate<'_>,
    port: &Port,
    question: Question,
    mailbox: Arc<Mailbox>,
) -> CauseResult {
    let mut record = sys::sa_path_rec {
        rec_type: sys::SA_PATH_REC_TYPE_IB,
        sgid: gid::to_raw(question.source),
        numb_path: 1,
        reversible: 1,
        ..Default::default()
    };
    let mut mask = component::SGID | component::NUMB_PATH | component::REVERSIBLE;
    mask |= match question.peer {
        Address::Lid(lid) => {
            // SAFETY: The union is zeroed, which is valid for every member.
            unsafe { record.__bindgen_anon_1.ib.as_mut() }.dlid = lid.get().to_be();
            component::DLID
        }
        Address::Guid(guid) => {
            record.dgid = gid::to_raw(Gid::new(question.source.subnet_prefix(), guid));
            component::DGID
        }
        Address::Gid(gid) => {
            record.dgid = gid::to_raw(gid);
            component::DGID
        }
    };
    if let Some(pkey) = question.pkey {
        record.pkey = pkey.get().to_be();
        mask |= component::PKEY;
    }
    if let Some(level) = question.service_level {
        record.sl = level.get();
        mask |= component::SL;
    }

    let (context, mut query) = (mailbox.into_raw(), core::ptr::null_mut());
    // SAFETY: The gate keeps the device, and a `Port`'s number is valid. The core copies `record`,
    // and `answered` takes over `context`.
    let status = unsafe {
        sys::ib_sa_path_rec_get(
            SA_CLIENT.raw.get(),
            gate.device(),
            port.number(),
            &mut record,
            mask.to_be(),
            TIMEOUT_MS,
            sys::GFP_KERNEL,
            Some(answered),
            context.cast_mut().cast(),
            &mut query,
        )
    };
    to_result(status).map_err(|errno| {
        // SAFETY: After a negative return there is no callback, so the reference is still ours.
        drop(unsafe { Arc::from_raw(context) });
        match errno {
            EAGAIN => Cause::NoSubnetManager,
            errno => errno.into(),
        }
    })
}

/// # Safety
///
/// Only the core calls this, once, for a query made by [`ask`].
unsafe extern "C" fn answered(
    status: c_int,
    record: *mut sys::sa_path_rec,
    _count: c_uint,
    context: *mut c_void,
) {
    // SAFETY: `context` came from `into_raw`.
    let mailbox = unsafe { Arc::from_raw(context.cast::<Mailbox>()) };
    // SAFETY: On success `record` is valid for this call.
    let record = to_result(status).map(|()| unsafe { &*record });
    let record = record.and_then(|record| Record::from_raw(record).ok_or(EINVAL));
    mailbox.deliver(Answer::Record(record));
}

/// Every refusal arrives as this: the administrator's, and that of a port whose manager has exited.
pub(super) const REFUSED: Error = EINVAL;

/// Explains the failure of a query that a live administrator would not refuse.
pub(super) fn explain(errno: Error) -> Cause {
    match errno {
        REFUSED | ETIMEDOUT | EINTR | EIO => Cause::NoSubnetManager,
        errno => errno.into(),
    }
}

// SPDX-License-Identifier: GPL-2.0

//! Upcalls: the calls to consumers' completion and event handlers.

use super::bus::{KernelBus, QpHandle, SrqHandle};
use super::codes;
use super::shim::{softhca_bh_disable, softhca_bh_enable};
use rdma_sys as c;
use softhca_model::{adapter::Upcall, event::Event};

/// An `ib_device` that is registered.
pub(super) struct DeviceHandle(pub(super) *mut c::ib_device);

// SAFETY: Any thread may use an `ib_device`.
unsafe impl Send for DeviceHandle {}

/// The object that an event concerns.
enum Element {
    Port(u32),
    Qp(*mut c::ib_qp),
    Srq(*mut c::ib_srq),
    Cq(*mut c::ib_cq),
}

fn ib_event(device: *mut c::ib_device, element: Element, event: Event) -> c::ib_event {
    let mut raw = c::ib_event {
        device,
        event: codes::event_type(event),
        ..Default::default()
    };
    // SAFETY: The union is zeroed, which is valid for each of its members.
    unsafe {
        match element {
            Element::Port(number) => *raw.element.port_num.as_mut() = number,
            Element::Qp(qp) => *raw.element.qp.as_mut() = qp,
            Element::Srq(srq) => *raw.element.srq.as_mut() = srq,
            Element::Cq(cq) => *raw.element.cq.as_mut() = cq,
        }
    }
    raw
}

/// Calls the handlers with bottom halves disabled, so that a handler that sleeps is caught, as it
/// would be in a real adapter's interrupt. Port events are dropped if `device` is `None`.
///
/// # Safety
///
/// The objects that `device` and `upcall` name must stay alive until this returns.
pub(super) unsafe fn deliver(device: Option<&DeviceHandle>, upcall: Upcall<KernelBus>) {
    // SAFETY: The call to `softhca_bh_enable` below balances this call.
    unsafe { softhca_bh_disable() };
    match upcall {
        Upcall::Port(port, events) => {
            let port_num = port.number().into();
            for (event, device) in events.iter().filter_map(|event| Some(event).zip(device)) {
                // SAFETY: The device is registered, and the event is copied.
                unsafe {
                    c::ib_dispatch_event(&ib_event(device.0, Element::Port(port_num), event))
                };
            }
        }
        // SAFETY: `qp` is alive, and its handler gets the context that it was created with.
        Upcall::Qp(QpHandle(qp), events) => unsafe {
            for event in events.iter() {
                if let Some(handler) = (*qp).event_handler {
                    handler(
                        &mut ib_event((*qp).device, Element::Qp(qp), event),
                        (*qp).qp_context,
                    );
                }
            }
        },
        // SAFETY: `srq` is alive, and its handler gets the context that it was created with.
        Upcall::SrqLimit(SrqHandle(srq)) => unsafe {
            if let Some(handler) = (*srq).event_handler {
                handler(
                    &mut ib_event((*srq).device, Element::Srq(srq), Event::SrqLimitReached),
                    (*srq).srq_context,
                );
            }
        },
        // SAFETY: `cq` is alive, and its handlers get the context that it was created with.
        Upcall::Cq(upcall) => unsafe {
            let cq = upcall.handle.0;
            if let (true, Some(handler)) = (upcall.completion, (*cq).comp_handler) {
                handler(cq, (*cq).cq_context);
            }
            if let (true, Some(handler)) = (upcall.overrun, (*cq).event_handler) {
                handler(
                    &mut ib_event((*cq).device, Element::Cq(cq), Event::CqOverrun),
                    (*cq).cq_context,
                );
            }
        },
    }
    // SAFETY: Bottom halves were disabled above.
    unsafe { softhca_bh_enable() };
}

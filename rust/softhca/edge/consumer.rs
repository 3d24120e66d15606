// SPDX-License-Identifier: GPL-2.0

//! Calls from the adapter to its consumers.

use super::shim::{softhca_bh_disable, softhca_bh_enable};
use crate::adapter::{event::Event, Report};
use rdma_sys as c;

/// The `ib_cq` of one of the adapter's completion queues.
#[derive(Clone, Copy)]
pub(crate) struct CqHandle(pub(super) *mut c::ib_cq);

/// The `ib_qp` of one of the adapter's queue pairs.
#[derive(Clone, Copy)]
pub(crate) struct QpHandle(pub(super) *mut c::ib_qp);

/// An `ib_device` that is registered.
pub(super) struct DeviceHandle(pub(super) *mut c::ib_device);

// SAFETY: The verbs' objects belong to no thread.
unsafe impl Send for CqHandle {}
// SAFETY: As above.
unsafe impl Send for QpHandle {}
// SAFETY: As above.
unsafe impl Send for DeviceHandle {}

/// What an event is about.
enum Subject {
    Port(u32),
    Qp(*mut c::ib_qp),
    Cq(*mut c::ib_cq),
}

fn ib_event(device: *mut c::ib_device, subject: Subject, event: Event) -> c::ib_event {
    let mut raw = c::ib_event {
        device,
        event: event as c::ib_event_type,
        ..Default::default()
    };
    // SAFETY: The union is zeroed, which is valid for each of its members.
    unsafe {
        match subject {
            Subject::Port(number) => *raw.element.port_num.as_mut() = number,
            Subject::Qp(qp) => *raw.element.qp.as_mut() = qp,
            Subject::Cq(cq) => *raw.element.cq.as_mut() = cq,
        }
    }
    raw
}

/// Calls the handlers with bottom halves off, so that one which sleeps is caught as it would be in
/// a real adapter's interrupt. Port events need `device`.
///
/// # Safety
///
/// The objects that `device` and `report` name must stay alive until this returns.
pub(super) unsafe fn report(device: Option<&DeviceHandle>, report: Report) {
    // SAFETY: Undone below.
    unsafe { softhca_bh_disable() };
    match report {
        Report::Port(port, events) => {
            let port_num = port.number().into();
            for (event, device) in events.iter().filter_map(|event| Some(event).zip(device)) {
                // SAFETY: The device is registered, and the event is copied.
                unsafe {
                    c::ib_dispatch_event(&ib_event(device.0, Subject::Port(port_num), event))
                };
            }
        }
        // SAFETY: `qp` is alive, and its handler gets the context that it was made with.
        Report::Qp(QpHandle(qp), events) => unsafe {
            for event in events.iter() {
                if let Some(handler) = (*qp).event_handler {
                    handler(
                        &mut ib_event((*qp).device, Subject::Qp(qp), event),
                        (*qp).qp_context,
                    );
                }
            }
        },
        // SAFETY: `cq` is alive, and its handlers get the context that it was made with.
        Report::Cq(report) => unsafe {
            let cq = report.handle.0;
            if let (true, Some(handler)) = (report.completion, (*cq).comp_handler) {
                handler(cq, (*cq).cq_context);
            }
            if let (true, Some(handler)) = (report.overrun, (*cq).event_handler) {
                handler(
                    &mut ib_event((*cq).device, Subject::Cq(cq), Event::CqOverrun),
                    (*cq).cq_context,
                );
            }
        },
    }
    // SAFETY: Disabled above.
    unsafe { softhca_bh_enable() };
}

// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events.

use rdma_sys as c;

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Event {
    CqOverrun = c::IB_EVENT_CQ_ERR,
    Established = c::IB_EVENT_COMM_EST,
    Migrated = c::IB_EVENT_PATH_MIG,
    MigrationRefused = c::IB_EVENT_PATH_MIG_ERR,
    InvalidRequest = c::IB_EVENT_QP_REQ_ERR,
    AccessViolation = c::IB_EVENT_QP_ACCESS_ERR,
    QpFatal = c::IB_EVENT_QP_FATAL,
    PortError = c::IB_EVENT_PORT_ERR,
    LidChange = c::IB_EVENT_LID_CHANGE,
    GidChange = c::IB_EVENT_GID_CHANGE,
    PKeyChange = c::IB_EVENT_PKEY_CHANGE,
    SmChange = c::IB_EVENT_SM_CHANGE,
    Reregister = c::IB_EVENT_CLIENT_REREGISTER,
    PortActive = c::IB_EVENT_PORT_ACTIVE,
}

/// The events of one object that are still to be reported. Repeats merge.
#[derive(Clone, Copy, Default)]
pub(crate) struct Events(u32);

impl Events {
    /// Causes come before their effects.
    const ORDER: [Event; 14] = [
        Event::CqOverrun,
        Event::Established,
        Event::Migrated,
        Event::MigrationRefused,
        Event::InvalidRequest,
        Event::AccessViolation,
        Event::QpFatal,
        Event::PortError,
        Event::LidChange,
        Event::GidChange,
        Event::PKeyChange,
        Event::SmChange,
        Event::Reregister,
        Event::PortActive,
    ];

    pub(crate) fn raise(&mut self, event: Event) {
        self.0 |= 1 << event as u32;
    }

    pub(crate) fn withdraw(&mut self, event: Event) {
        self.0 &= !(1 << event as u32);
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Event> {
        let raised = move |event: &Event| self.0 & (1 << *event as u32) != 0;
        Self::ORDER.into_iter().filter(raised)
    }
}

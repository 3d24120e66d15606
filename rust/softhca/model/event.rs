// SPDX-License-Identifier: GPL-2.0

//! Asynchronous events.

/// An asynchronous event of a CQ, an SRQ, a QP or a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A completion did not fit in the CQ.
    CqOverrun,
    /// The QP received its first request while it was only ready to receive.
    CommEstablished,
    /// The QP switched to its alternate path.
    PathMigrated,
    /// The peer asked for a migration, but not on the QP's alternate path.
    PathMigrationError,
    /// The QP received an invalid request, and entered the error state.
    InvalidRequest,
    /// The QP denied the peer access to memory, and entered the error state.
    AccessViolation,
    /// The QP lost a completion, and entered the error state.
    QpFatal,
    /// The QP is in the error state, and has completed every receive that it took from its SRQ.
    LastWqeReached,
    /// The SRQ holds fewer receives than its limit.
    SrqLimitReached,
    /// The port left the active state.
    PortError,
    /// The port's LID or LMC changed.
    LidChange,
    /// The port's subnet prefix changed.
    GidChange,
    /// The port's P_Key table changed.
    PKeyChange,
    /// The subnet manager's LID or service level changed.
    SmChange,
    /// The subnet manager asks its clients to register again.
    ClientReregister,
    /// The port became active.
    PortActive,
}

/// The pending events of one object. An event that is raised twice is delivered once.
#[derive(Clone, Copy, Default)]
pub struct Events(u32);

impl Events {
    /// The order of delivery: causes come before their effects.
    const ORDER: [Event; 15] = [
        Event::CqOverrun,
        Event::CommEstablished,
        Event::PathMigrated,
        Event::PathMigrationError,
        Event::InvalidRequest,
        Event::AccessViolation,
        Event::QpFatal,
        Event::LastWqeReached,
        Event::PortError,
        Event::LidChange,
        Event::GidChange,
        Event::PKeyChange,
        Event::SmChange,
        Event::ClientReregister,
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

    /// The events, in the order of delivery.
    pub fn iter(self) -> impl Iterator<Item = Event> {
        let raised = move |event: &Event| self.0 & (1 << *event as u32) != 0;
        Self::ORDER.into_iter().filter(raised)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The ways in which a primary might reach its peer.

/// Which of a primary's two pairs of settings names the peer and the local port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// `peer` and `device`.
    Main,
    /// `alt_peer` and `alt_device`.
    Alternate,
}

impl Route {
    /// The opposite route.
    pub fn other(self) -> Self {
        match self {
            Self::Main => Self::Alternate,
            Self::Alternate => Self::Main,
        }
    }
}

/// One of the peer's addresses, and a local port from which to try it.
///
/// A route can have several candidates. For example, a GUID does not say which subnet it is in, so
/// each InfiniBand port is tried.
pub trait Candidate: Clone {
    /// A local port.
    type Port: PartialEq;

    /// The route that gives the peer's address.
    fn route(&self) -> Route;

    /// The local port.
    fn port(&self) -> &Self::Port;

    /// Changes the route and the port, after a path migration.
    fn move_to(&mut self, route: Route, port: Self::Port);
}

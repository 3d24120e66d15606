// SPDX-License-Identifier: GPL-2.0

//! How a check with several connections divides its messages and its paths among them.
//!
//! A primary makes the connections one after another, and then starts them all together.

use super::{Candidate, Route};

/// Which candidates a connection tries first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preference<P> {
    /// The route that it should use.
    pub route: Route,
    /// The port from which an earlier connection has used that route.
    pub port: Option<P>,
}

impl<P: PartialEq> Preference<P> {
    /// Moves the preferred candidates to the front, and otherwise keeps the order.
    pub fn order<C: Candidate<Port = P>>(&self, candidates: &mut [C]) {
        let rank = |it: &C| match it.route() == self.route {
            true if self.port.as_ref() == Some(it.port()) => 0,
            true => 1,
            false => 2,
        };
        // `core` has no stable sort.
        for end in 1..candidates.len() {
            for index in (0..end).rev() {
                if rank(&candidates[index]) > rank(&candidates[index + 1]) {
                    candidates.swap(index, index + 1);
                }
            }
        }
    }
}

/// The connections of one check. `P` is a local port.
pub struct Spread<P> {
    count: u64,
    connections: usize,
    /// How many connections each [`Route`] has, and the port of its latest.
    routes: [(usize, Option<P>); 2],
    /// Set if there is one route, or if the other has failed.
    only: Option<Route>,
}

impl<P: Clone + PartialEq> Spread<P> {
    /// A check of `count` messages in all. No connection is made that would have none to carry.
    pub fn new(count: u64, connections: usize, has_alternate: bool) -> Self {
        let connections = match count {
            0 => connections,
            _ => count.min(connections as u64) as usize,
        };
        Self {
            count,
            connections: connections.max(1),
            routes: [(0, None), (0, None)],
            only: (!has_alternate).then_some(Route::Main),
        }
    }

    /// How many connections the check has.
    pub fn connections(&self) -> usize {
        self.connections
    }

    /// How many of them are established.
    pub fn made(&self) -> usize {
        self.routes[0].0 + self.routes[1].0
    }

    /// The `count` of the next connection. The first ones take the remainder.
    pub fn next_count(&self) -> u64 {
        let connections = self.connections.max(1) as u64;
        self.count / connections + u64::from((self.made() as u64) < self.count % connections)
    }

    /// The next connection prefers the route that has fewer.
    pub fn next_preference(&self) -> Preference<P> {
        let route = self
            .only
            .unwrap_or(match self.routes[1].0 < self.routes[0].0 {
                true => Route::Alternate,
                false => Route::Main,
            });
        let port = self.routes[route as usize].1.clone();
        Preference { route, port }
    }

    /// Records that the next connection is established. Returns the route that it has found unusable,
    /// if any. Later connections try that route last, so they do not wait for it again.
    pub fn connected(&mut self, route: Route, port: P) -> Option<Route> {
        // The first connection may have waited for the peer, and then gets either route by chance.
        let is_fallback = self.made() != 0 && route != self.next_preference().route;
        let (made, latest) = &mut self.routes[route as usize];
        (*made, *latest) = (*made + 1, Some(port));
        if is_fallback {
            self.only = Some(route);
        }
        is_fallback.then_some(route.other())
    }
}

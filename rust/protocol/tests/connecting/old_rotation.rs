// SPDX-License-Identifier: GPL-2.0

//! A faulty rotation that the simulation must catch: each failure advances both the route and the port.
//!
//! Take two cables, and a peer whose ports are both named by GUID. Once the route and the port are
//! out of step, the primary asks each port for the GUID that is behind the other, for ever.

use crate::primary::{Candidate, Rotation};
use tandem_protocol::policy::{Route, Stage};

pub struct OldRotation {
    route: Route,
    failures: usize,
}

impl Default for OldRotation {
    fn default() -> Self {
        Self {
            route: Route::Main,
            failures: 0,
        }
    }
}

impl Rotation for OldRotation {
    fn narrow(&mut self, mut all: Vec<Candidate>) -> Vec<Candidate> {
        if !all.iter().any(|it| it.route == self.route) {
            self.route = self.route.other();
        }
        all.retain(|it| it.route == self.route);
        let turn = self.failures.checked_rem(all.len());
        turn.map(|index| all[index]).into_iter().collect()
    }

    fn failed(&mut self, stage: Stage, was_established: bool) {
        self.failures = if was_established {
            1
        } else {
            self.failures + 1
        };
        // An answer shows that the route reaches the peer.
        if stage != Stage::Answered {
            self.route = self.route.other();
        }
    }
}

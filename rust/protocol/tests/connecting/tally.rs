// SPDX-License-Identifier: GPL-2.0

//! Counts what happened in a batch of runs, so that a test can require that its cases occurred.

use std::{cell::RefCell, collections::BTreeMap};

#[derive(Debug, Default)]
pub struct Tally(RefCell<BTreeMap<&'static str, usize>>);

impl Tally {
    pub fn count(&self, event: &'static str) {
        *self.0.borrow_mut().entry(event).or_default() += 1;
    }

    pub fn require(&self, events: &[&str]) {
        let counts = self.0.borrow();
        for event in events {
            let is_common = counts.get(event).is_some_and(|&count| count >= 20);
            assert!(is_common, "too few cases of \"{event}\": {counts:#?}");
        }
    }
}

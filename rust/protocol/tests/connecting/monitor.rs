// SPDX-License-Identifier: GPL-2.0

//! Watches a primary from outside, and checks its rate of attempts, its progress and its timeout.

use crate::{
    connection::Connection,
    fabric::{Fabric, Ms},
    primary::Candidate,
};

/// An idle connection that has worked for this long must count as progress.
const PROGRESS_TIME: Ms = 2000;

/// What an attempt asks for: its candidate, its MTU, and whether it may name an alternate path.
type Attempt = (Option<Candidate>, Option<u32>, bool);

/// The latest of several identical attempts.
struct Latest {
    attempt: Attempt,
    at: Ms,
    /// The fabric's count of events just before the attempt.
    events: u64,
    /// How often the attempt has had to wait for the back-off.
    waits: u32,
}

pub struct Monitor {
    timeout: Option<Ms>,
    /// The start, or the end of the last connection that made progress.
    since: Ms,
    /// When the last connection ended.
    lost: Ms,
    attempts: Vec<Latest>,
    is_first_connection: bool,
    working_since: Option<Ms>,
}

impl Monitor {
    pub fn new(timeout: Option<Ms>) -> Self {
        Self {
            timeout,
            since: 0,
            lost: 0,
            attempts: Vec::new(),
            is_first_connection: false,
            working_since: None,
        }
    }

    pub fn restart(&mut self, now: Ms) {
        self.since = now;
        self.attempts.clear();
    }

    /// An attempt is repeated after 25 ms at the earliest, then after 50 ms, and so on up to 1 s. Only
    /// an event in the fabric excuses an earlier repeat.
    pub fn attempt(&mut self, fabric: &Fabric, attempt: Attempt) {
        let (at, events, mut waits) = (fabric.now, fabric.events, 0);
        if let Some(index) = self.attempts.iter().position(|it| it.attempt == attempt) {
            let last = self.attempts.swap_remove(index);
            waits = last.waits;
            if last.events == events {
                let (gap, least) = (at - last.at, (25 << waits.min(6)).min(1000));
                assert!(
                    gap >= least,
                    "at {at} ms: {attempt:?} again after {gap} ms, not {least}"
                );
                waits += 1;
            }
        }
        self.attempts.push(Latest {
            attempt,
            at,
            events,
            waits,
        });
    }

    pub fn connected(&mut self, is_first: bool) {
        (self.is_first_connection, self.working_since) = (is_first, None);
    }

    pub fn check_progress(&mut self, fabric: &Fabric, connection: &Connection, is_made: bool) {
        let now = fabric.now;
        self.working_since =
            (connection.is_working(fabric)).then(|| self.working_since.unwrap_or(now));
        if is_made {
            let is_earned = connection.has_carried_data || self.is_first_connection;
            assert!(is_earned, "at {now} ms: progress, but no data has crossed");
        } else {
            let is_overdue = (self.working_since).is_some_and(|it| now - it >= PROGRESS_TIME);
            assert!(
                !is_overdue,
                "at {now} ms: a working connection shows no progress"
            );
        }
    }

    pub fn lost(&mut self, now: Ms, has_progressed: bool) {
        self.lost = now;
        if has_progressed {
            self.restart(now);
        }
    }

    /// A primary without a connection gives up exactly at the timeout. If it had a connection without
    /// progress then, it gives up when that connection ends.
    pub fn check_timeout(&self, now: Ms, gives_up: bool) {
        let due = self.timeout.map(|it| (self.since + it).max(self.lost));
        match gives_up {
            true => assert_eq!(Some(now), due, "the primary gave up at the wrong time"),
            false => assert!(due.is_none_or(|it| now < it), "at {now} ms: not given up"),
        }
    }
}

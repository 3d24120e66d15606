// SPDX-License-Identifier: GPL-2.0

//! How the sockets spread over the channels to one peer, and those channels over two paths.
//!
//! The setting `connections` gives each peer that many *lanes*, and a lane has at most one channel. The
//! *home* of an even lane is the main path, and that of an odd lane the alternate path.

use super::{Instant, Route};
use core::time::Duration;

/// The largest value of `connections`.
const MAX_LANES: usize = 64;

/// The path that the channel in `lane` uses while both paths work.
pub fn home(lane: usize) -> Route {
    [Route::Main, Route::Alternate][lane % 2]
}

/// The state of a channel's connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It has never been connected.
    New,
    /// It is connected on this path.
    Up(Route),
    /// It has lost its connection.
    Down,
}

/// Where a new socket goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// On the channel in this lane.
    Use(usize),
    /// On a new channel in this lane, which tries this path first.
    Open(usize, Route),
}

/// The channels to one peer, each with its number of sockets.
pub struct Lanes {
    lanes: [Option<(u16, Link)>; MAX_LANES],
    count: usize,
}

impl Lanes {
    /// `count` lanes without channels.
    pub fn new(count: usize) -> Self {
        Self {
            lanes: [None; MAX_LANES],
            count: count.clamp(1, MAX_LANES),
        }
    }

    /// Records the channel in `lane`.
    pub fn set(&mut self, lane: usize, sockets: usize, link: Link) {
        if let Some(place) = self.lanes.get_mut(lane) {
            *place = Some((sockets.try_into().unwrap_or(u16::MAX), link));
        }
    }

    fn links(&self) -> impl Iterator<Item = Link> + '_ {
        self.lanes[..self.count].iter().flatten().map(|it| it.1)
    }

    /// Chooses the lane with the fewest sockets, and among those a lane on the path with the fewest.
    /// A channel that has lost its connection comes last.
    ///
    /// `may_add` says whether the limits allow a channel besides the first.
    pub fn choose(&self, may_add: bool) -> Choice {
        let is_up = |route| self.links().any(|link| link == Link::Up(route));
        let is_outage = self.links().any(|link| link == Link::Down)
            && !(is_up(Route::Main) || is_up(Route::Alternate));
        let may_open = self.links().next().is_none() || (may_add && !is_outage);
        let lanes = self.lanes[..self.count].iter().enumerate();
        let mut on_path = [0; 2];
        for (lane, channel) in lanes.clone() {
            on_path[lane % 2] += channel.map_or(0, |it| usize::from(it.0));
        }
        let best = lanes
            .filter(|(_, channel)| channel.is_some() || may_open)
            .min_by_key(|&(lane, channel)| {
                let (sockets, link) = channel.unwrap_or((0, Link::New));
                (
                    link == Link::Down,
                    sockets,
                    on_path[lane % 2],
                    channel.is_none(),
                )
            });
        match best.unwrap_or((0, &None)) {
            (lane, Some(_)) => Choice::Use(lane),
            // A dead path would hold the socket up, so the channel starts on a path that is in use.
            (lane, None) => {
                let mut paths = [home(lane), home(lane).other()].into_iter();
                Choice::Open(lane, paths.find(|&it| is_up(it)).unwrap_or(Route::Main))
            }
        }
    }
}

/// The wait after a return that did not last. It doubles each time.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// The longest wait. A return that lasts as long has succeeded.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 60);

/// When a channel that is away from its home may look for the way back.
///
/// A path can carry a handshake and still lose data. Each return to it would stall the channel's
/// sockets, so the returns become rarer.
#[derive(Default)]
pub struct Homing {
    returned: Option<Instant>,
    away_since: Option<Instant>,
    wait: Duration,
}

impl Homing {
    /// The channel is connected on the other path. Returns whether to ask if its home works.
    pub fn is_due(&mut self, now: Instant) -> bool {
        if self.away_since.is_none() {
            self.wait = match self.returned.is_some_and(|at| now.since(at) < LONGEST_WAIT) {
                true => (2 * self.wait).clamp(FIRST_WAIT, LONGEST_WAIT),
                false => Duration::ZERO,
            };
        }
        now.since(*self.away_since.get_or_insert(now)) >= self.wait
    }

    /// The channel has been sent home.
    pub fn returned(&mut self, now: Instant) {
        (self.returned, self.away_since) = (Some(now), None);
    }
}

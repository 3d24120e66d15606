// SPDX-License-Identifier: GPL-2.0

//! A channel's place among those to one peer: its path and its completion vector.
//!
//! Only handshakes and workers use this, and no message does. In a primary's hello, `size` asks for a
//! completion vector, and `count` can name a channel that the same two nodes already have. The
//! secondary's `name` is its address on the other path.

use super::paths::{self, Paths};
use crate::{
    config::{Route, Settings},
    connection::prepare::QpSetup,
    fabric::fault::Code,
};
use core::{mem::take, net::Ipv6Addr};
use kernel::{prelude::*, sync::Arc};
use rdma_support::{lock::SpinLockBh, new_spinlock_bh, worker::Waker};
use tandem_protocol::{
    policy::lanes::home,
    socket::{address_of, name_of},
    wire::{hello::Hello, refusal::Reason, Side},
};

/// How many rounds a new channel makes while the peer is busy with the handshakes of others.
const CROWDED_ROUNDS: u32 = 10;

/// What a primary is given when it is made. A secondary has the default.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) index: usize,
    /// With more than one lane: the completion vector of lane 0. The others follow it.
    pub(super) first_vector: Option<u16>,
    /// There was another channel to the same address.
    pub(super) is_extra: bool,
    /// The secondary's incarnation in such a channel, or 0. It lets this channel in on either path.
    pub(super) voucher: u64,
    /// The path to try first.
    pub(super) start: Option<Route>,
    /// It takes the peer's word for the other address.
    pub(super) is_told: bool,
    /// That address, if another channel has been told it.
    pub(super) told: Option<Ipv6Addr>,
}

#[derive(Default)]
struct Course {
    told: Option<Ipv6Addr>,
    /// The primary has not been given `told` yet.
    is_news: bool,
    has_alternate: bool,
    /// The path of the connection, while there is one.
    route: Option<Route>,
    /// The path on which the primary is to connect anew.
    turn: Option<Route>,
    /// What refusals have said in the current round.
    is_crowded: bool,
    is_full: bool,
    /// The last round has failed because one of the nodes has no room for the channel.
    lacks_room: bool,
}

#[pin_data]
pub(super) struct Lane {
    pub(super) place: Place,
    paths: Arc<Paths>,
    timers: Waker,
    #[pin]
    course: SpinLockBh<Course>,
}

impl Lane {
    #[inline(never)]
    pub(super) fn new(place: Place, paths: Arc<Paths>, timers: Waker) -> Result<Arc<Self>> {
        let course = Course {
            told: place.told,
            is_news: true,
            turn: place.start,
            ..Course::default()
        };
        let lane = pin_init!(Self {
            place,
            paths,
            timers,
            course <- new_spinlock_bh!(course, "tandem::Lane"),
        });
        Arc::pin_init(lane, GFP_KERNEL)
    }

    /// Completes the hello of a channel to the servers at `address`, and chooses the vector.
    #[inline(never)]
    pub(super) fn prepare(&self, setup: &mut QpSetup<'_>, address: Ipv6Addr) {
        let (place, hello) = (&self.place, &mut setup.hello);
        if setup.side == Side::Primary {
            let vector = place
                .first_vector
                .map(|it| u32::from(it) + place.index as u32);
            (hello.size, hello.count) = (vector.map_or(0, |it| it + 1), place.voucher);
        } else if let Some(other) = self.paths.other_address(address) {
            hello.identity.name = name_of(other);
        }
        setup.config.vector = hello.size.checked_sub(1);
    }

    /// On a primary: the node that has `address` has answered with `theirs`. It does not sleep.
    #[inline(never)]
    pub(super) fn answered(&self, theirs: &Hello, address: Ipv6Addr) {
        let other = address_of(&theirs.identity.name).filter(|_| self.place.is_told);
        if let Some(other) = other.filter(|&it| it != address && paths::is_foreign(it)) {
            let mut course = self.course.lock();
            (course.told, course.is_news) = (Some(other), true);
        }
    }

    pub(super) fn told(&self) -> Option<Ipv6Addr> {
        self.course.lock().told
    }

    /// See [`Persistent::steer`](crate::connection::workload::Persistent::steer).
    pub(super) fn steer(&self, settings: &mut Settings, route: Option<Route>) -> Option<Route> {
        let mut course = self.course.lock();
        let (news, turn) = (take(&mut course.is_news), course.turn.take());
        let (told, has_moved) = (course.told.filter(|_| news), course.route != route);
        course.route = route.filter(|_| turn.is_none());
        course.has_alternate = course.told.is_some() || settings.alt_peer.is_some();
        drop(course);
        if let Some(address) = told {
            // Every address is a valid value.
            let _ = paths::set_alternate(settings, address);
        }
        if has_moved && self.is_away() {
            self.timers.wake();
        }
        turn
    }

    /// On a primary: the path of the connection, while there is one.
    pub(super) fn route(&self) -> Option<Route> {
        self.course.lock().route
    }

    /// Whether it is connected on the other path than its own. A peer's only lane has no own path.
    pub(super) fn is_away(&self) -> bool {
        let course = self.course.lock();
        self.place.first_vector.is_some()
            && course.has_alternate
            && course.route == Some(home(self.place.index).other())
    }

    /// Makes the primary connect on its own path, at its next run.
    pub(super) fn send_home(&self) {
        self.course.lock().turn = Some(home(self.place.index));
    }

    pub(super) fn refused(&self, reason: Reason) {
        let mut course = self.course.lock();
        course.is_crowded |= reason == Reason::Crowded;
        course.is_full |= matches!(reason, Reason::Full | Reason::Resources);
    }

    /// Whether a channel that has never had a peer goes on, although its round number `round` has
    /// failed with `code`. Beside a channel that has a peer, an outage is only a delay for it too.
    pub(super) fn keeps_trying(&self, code: Code, round: u32) -> bool {
        let mut course = self.course.lock();
        course.lacks_room =
            take(&mut course.is_full) || matches!(code, Code::NoMemory | Code::Verbs);
        let is_crowded = take(&mut course.is_crowded) && self.place.first_vector.is_some();
        !course.lacks_room && (self.place.voucher != 0 || (is_crowded && round < CROWDED_ROUNDS))
    }

    /// Whether it was one channel too many, so that its sockets would have fitted on the others.
    pub(super) fn is_turned_away(&self) -> bool {
        self.place.is_extra && self.course.lock().lacks_room
    }
}
